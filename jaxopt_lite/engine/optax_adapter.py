"""Run an Optax transformation, or any other object with `init` and `update`, as a stage."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.annotations import get_signature
from jaxopt_lite.base.mesh import inherit_sharding
from jaxopt_lite.base.numerics import get_compute_dtype
from jaxopt_lite.base.tree import PyTree, Tree, find_param_path, format_list
from jaxopt_lite.engine.context import Context, Updates
from jaxopt_lite.engine.stage import Stage, StageResult, State, Trait, get_entry
from jaxopt_lite.engine.state_spec import OpaqueStateSpec
from jaxopt_lite.model.names import tokenize_name

_CHAIN_ADVICE = "Put it outermost, with optax.chain, and the jaxopt_lite transformation inside it or after it."
_UNSUPPORTED_STATES = {
    "LookaheadState": "takes a fast and a slow copy of the parameters",
    "DifferentiallyPrivateAggregateState": "takes a gradient for each example",
}


class OptaxAdapter(Stage):
    """The transformation receives parameters and gradients in at least float32, and `None` outside `ctx.paths`."""

    init_fn: Callable[..., Any]
    update_fn: Callable[..., Any]

    name = "optax_adapter"
    traits = Trait.EXTERNAL | Trait.UNKNOWN_OUTPUT_KIND

    def init_state(self, ctx: Context) -> State:
        optax_state = self.init_fn(self._get_params(ctx))
        for record in list_nested_records(optax_state):
            if reason := _UNSUPPORTED_STATES.get(type(record).__name__):
                raise TypeError(f"{self!r} {reason}, so it cannot run inside jaxopt_lite. {_CHAIN_ADVICE}")
        if has_shared_count(optax_state, ctx.paths) and len(ctx.predicate.group_by_predicate(ctx.paths)) > 1:
            raise ValueError(
                f"{self!r} keeps one step count for all leaves, so the first steps of "
                f"{format_list(ctx.predicate.is_leaf_active)} would be too large. Use a jaxopt_lite optimizer, or "
                "give those leaves a separate optimizer with jo.groups."
            )
        if not jax.tree.leaves(optax_state):
            return {}
        return {_get_state_key(optax_state): {"state": OpaqueStateSpec(_copy_state(optax_state, ctx), self)}}

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        grads = ctx.model.tree.unflatten(updates | _create_missing_gradients(updates, ctx))
        # The lambda prevents `eval_shape` from reusing a trace of `init_fn`, which may read values that have changed.
        state_template = jax.eval_shape(lambda params: self.init_fn(params), grads)
        has_state = bool(jax.tree.leaves(state_template))
        key = _get_state_key(state_template)
        old_state = get_entry(state, key, "state") if has_state else state_template
        params = None if ctx.params is None else self._get_params(ctx)

        output_tree, new_state = self.update_fn(grads, old_state, params, **self._select_extras(ctx))
        outputs = Tree(output_tree).values
        self._check_outputs(updates, outputs, old_state, new_state)

        outputs = {path: outputs[path].astype(g.dtype) for path, g in updates.items()}
        entries = {key: {"state": _select_next_state(new_state, old_state, ctx)}} if has_state else {}
        return StageResult(ctx.predicate.zero_inactive_leaves(outputs), entries)

    def get_weight_decays(self, ctx: Context) -> dict[str, Any]:
        params = self._get_params(ctx)
        try:
            jax.eval_shape(lambda: self.update_fn(params, self.init_fn(params), None))
        except Exception:
            return dict.fromkeys(ctx.paths, "unknown")
        return {}  # `update_fn` runs without the parameters, so it cannot decay them.

    def uses_extra(self, name: str) -> bool:
        return name in get_signature(self.update_fn).parameters

    def _get_params(self, ctx: Context) -> PyTree:
        return ctx.model.tree.unflatten({path: ctx.get_param(path, self) for path in ctx.paths})

    def _select_extras(self, ctx: Context) -> dict[str, Any]:
        """Return the extras that `update_fn` accepts, except `lr_scale`, which `ctx.learning_rate_scale` applies."""
        parameters = get_signature(self.update_fn).parameters.values()
        accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        return {
            name: _restrict_extra(value, ctx)
            for name, value in ctx.extra.items()
            if name != "lr_scale" and (accepts_any or self.uses_extra(name))
        }

    def _check_outputs(self, updates: Updates, outputs: dict[str, Any], old_state: PyTree, new_state: PyTree) -> None:
        if len({jax.tree.structure(new_state), jax.tree.structure(old_state)}) > 1:
            raise TypeError(
                f"{self!r} changes the structure of its state, which jaxopt_lite fixes at init. {_CHAIN_ADVICE}"
            )
        mismatched_paths = [path for path, g in updates.items() if getattr(outputs.get(path), "shape", None) != g.shape]
        if mismatched_paths:
            raise TypeError(
                f"{self!r} does not return an update in the shape of {format_list(mismatched_paths)}. {_CHAIN_ADVICE}"
            )

    def __repr__(self) -> str:
        name = getattr(self.update_fn, "__qualname__", "update").partition(".")[0]
        return f"{getattr(self.update_fn, '__module__', '').partition('.')[0]}.{name}(...)"


def _create_missing_gradients(updates: Updates, ctx: Context) -> Updates:
    """Return zeros for the leaves without a gradient, because `update_fn` needs the tree that `init_fn` received."""
    leaves = (ctx.get_leaf(path) for path in ctx.paths if path not in updates)
    return {leaf.path: jnp.zeros(leaf.shape, get_compute_dtype(leaf.dtype)) for leaf in leaves}


def _copy_state(state: PyTree, ctx: Context) -> PyTree:
    """Copy `state`, which may alias the parameters and prevent their donation. Under `jit`, also set its sharding."""
    leaves = ctx.model.leaves

    def copy_array(keys: Any, x: Any) -> Array:
        path = find_param_path(jax.tree_util.keystr(keys, simple=True, separator="/"), leaves)
        if (
            path is not None
            and isinstance(x, jax.core.Tracer)
            and x.shape == leaves[path].shape
            and jnp.issubdtype(x.dtype, jnp.inexact)
        ):
            return inherit_sharding(ctx.model.tree.values[path], x)
        return jnp.array(x)

    return jax.tree.map_with_path(copy_array, state)


def _restrict_extra(extra: Any, ctx: Context) -> Any:
    """If `extra` is a tree like the parameters, or a function of such trees, restrict it to `ctx.paths`."""
    tree = ctx.model.tree
    excluded_params = {path: x for path, x in tree.non_null_leaves.items() if path not in ctx.paths}
    if not excluded_params:
        return extra

    def has_param_paths(value: Any) -> bool:
        return Tree(value).values.keys() == tree.values.keys()

    def add_excluded_params(argument: Any) -> Any:
        return tree.unflatten(Tree(argument).values | excluded_params) if has_param_paths(argument) else argument

    if has_param_paths(extra):
        return tree.unflatten(ctx.filter_updates(Tree(extra).values))
    if not callable(extra):
        return extra

    @functools.wraps(extra)
    def call_with_all_params(*args: Any, **kwargs: Any) -> Any:
        return extra(*map(add_excluded_params, args), **kwargs)

    return call_with_all_params


def _select_next_state(new_state: PyTree, old_state: PyTree, ctx: Context) -> PyTree:
    """Return `new_state` in the dtypes of `old_state`, with the old values wherever `ctx.predicate` skips the step."""
    new_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), new_state, old_state)
    if ctx.predicate.is_leaf_active.keys() & ctx.paths:
        new_state = _revert_inactive_leaves(new_state, old_state, ctx)
    return ctx.predicate.select_state(new_state, old_state)


def _revert_inactive_leaves(new_state: PyTree, old_state: PyTree, ctx: Context) -> PyTree:
    """An array that belongs to no parameter, such as a step count, is reverted only if all leaves are inactive."""
    is_leaf_active: dict[str, Any] = {path: ctx.predicate.is_leaf_active.get(path, True) for path in ctx.paths}
    is_any_active = jnp.array(list(is_leaf_active.values())).any()
    new_tree = Tree(new_state)
    old_values = Tree(old_state).values
    values = {}
    for state_path, x in new_tree.non_null_leaves.items():
        param_path = find_param_path(state_path, is_leaf_active)
        is_active = is_any_active if param_path is None else is_leaf_active[param_path]
        values[state_path] = jnp.where(is_active, x, old_values[state_path])
    return new_tree.unflatten(values)


def has_shared_count(state: PyTree, paths: Any) -> bool:
    """Return whether a record of an Optax state has both moments and a `count`, which may be for bias correction."""
    records = [record for record in list_nested_records(state) if "count" in record._fields]
    param_paths = set(paths)
    return any(find_param_path(path, param_paths) is not None for path in Tree(records).values)


def list_records(state: PyTree) -> list[Any]:
    """Return the outermost named tuples of an Optax state that contain arrays."""
    nodes = jax.tree.leaves(state, lambda node: hasattr(node, "_fields"))
    return [node for node in nodes if hasattr(node, "_fields") and jax.tree.leaves(node)]


def list_nested_records(state: PyTree) -> list[Any]:
    return [node for record in list_records(state) for node in (record, *list_nested_records(tuple(record)))]


def _get_state_key(state: PyTree) -> str:
    """Return a key such as `optax_scale_by_adam`, from the type of `state` and not its position in a chain."""
    records = list_records(state)
    name_tokens = tokenize_name(type(records[0]).__name__) if records else ()
    return "_".join(["optax", *(token for token in name_tokens if token != "state")])
