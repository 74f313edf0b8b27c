"""`init` and `update` of the root stage: validate and flatten the caller's trees, run the stage, build the output."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lite.base.frozen import is_array, use_standard_promotion
from jaxopt_lite.base.numerics import get_compute_dtype
from jaxopt_lite.base.tree import PyTree, Tree, find_ancestor, format_list
from jaxopt_lite.engine import compensated_update, schedule_metrics, state_sharding
from jaxopt_lite.engine.context import Context, StepPredicate, Updates
from jaxopt_lite.engine.extras import with_extras
from jaxopt_lite.engine.manual_axes import mark_device_local
from jaxopt_lite.engine.stage import (
    METRIC_NAMES,
    Stage,
    State,
    Trait,
    check_single_learning_rate,
    get_entry,
    increment_step,
    is_nested_entry,
    merge_states,
)
from jaxopt_lite.engine.state_spec import MetricsSpec, PerLeafScalarSpec
from jaxopt_lite.model.model import Model
from jaxopt_lite.precision.remainder import Param


def create_context(stage: Stage, params: PyTree, state: State | None = None) -> Context:
    """Return the context of the root `stage`. Without `state`, it is the context before the first step."""
    model = Model.from_params(params)
    step = jnp.zeros((), jnp.int32) if state is None else get_entry(state, "step")
    remainders = compensated_update.get_remainders(state or {})
    params_by_path = {path: Param(model.tree.values[path], remainders.get(path)) for path in model.leaves}
    return _exclude_frozen_leaves(stage, Context(model, tuple(model.leaves), params_by_path, step))


def _exclude_frozen_leaves(stage: Stage, ctx: Context) -> Context:
    """Apply each `freeze` to all stages, including those that precede it in the chain."""
    if not stage.has_trait(Trait.FREEZES):
        return ctx
    trained_paths = set(ctx.paths)
    predicate = StepPredicate()
    is_active_by_key: dict[int | str, jax.Array] = {}
    for index, (node, node_context, _) in enumerate(stage.walk_descendants(ctx)):
        frozen_paths, until = node.get_frozen_paths(node_context)
        if until is None:
            trained_paths -= frozen_paths
        else:
            # Leaves with an equal constant `until` share one array, which `group_by_predicate` relies on.
            key = until if isinstance(until, int) else str(index)
            is_active = is_active_by_key.setdefault(key, ctx.step >= until)
            predicate &= StepPredicate(is_leaf_active=dict.fromkeys(frozen_paths, is_active))
    return ctx.restrict_to_paths(trained_paths).with_predicate(predicate)


@use_standard_promotion()
def create_state_spec(stage: Stage, params: PyTree) -> State:
    """Return the entries of the initial state, which `state_spec.build_state` converts to the state."""
    ctx = create_context(stage, jax.tree.map(_move_to_device, params))
    if stage.has_trait(Trait.SHARDS_STATE):
        ctx = create_context(stage, state_sharding.shard_params_for_state(stage, ctx))
    _check_dtypes(stage, ctx)
    check_single_learning_rate((node.stage, node.context.paths) for node in stage.walk_descendants(ctx))
    entries = merge_states(
        {"step": ctx.step} | compensated_update.init_remainders(stage, ctx) | schedule_metrics.init_metrics(stage, ctx),
        stage.init_state(ctx),
    )
    # If each device skips steps independently, step counts and metrics differ between devices.
    skips_per_device = any(
        Trait.MAY_SKIP_STEP in node.traits and node.arguments.get("axis_name") == ()
        for node in stage.list_descendants()
    )
    return _mark_scalars_device_local(entries, ctx) if skips_per_device else entries


def _mark_scalars_device_local(entries: State, ctx: Context) -> State:
    def mark_entry(entry: Any) -> Any:
        if isinstance(entry, MetricsSpec | PerLeafScalarSpec):
            return dataclasses.replace(entry, values=jax.tree.map(mark_entry, entry.values))
        return mark_device_local(entry, (), ctx) if is_array(entry) else entry

    return jax.tree.map(mark_entry, entries)


def _move_to_device(param: Any) -> Any:
    """Return `param` in device memory, where the state is created. It may be a `ShapeDtypeStruct` or on the host."""
    if isinstance(param, jax.ShapeDtypeStruct):
        return jnp.zeros_like(param)
    if not isinstance(param, jax.Array) or jax.typeof(param).memory_space == jax.memory.Space.Device:
        return param
    is_tracer = isinstance(param, jax.core.Tracer)
    return jax.device_put(param, jax.memory.Space.Device if is_tracer else param.sharding.with_memory_kind("device"))


@use_standard_promotion()
def run_update(
    stage: Stage, grads: PyTree, state: State, params: PyTree, extra: dict[str, Any]
) -> tuple[PyTree, State]:
    """Run one call of `update` on the root `stage`, and return the updates and the next state."""
    raw_gradients = Tree(grads).values
    ctx = _create_update_context(stage, grads, state, params, extra)
    gradients = _parse_gradients(raw_gradients, ctx)
    ctx = ctx.with_gradients(gradients, raw_gradients)

    result = stage.transform_and_scale(ctx.predicate.zero_inactive_leaves(gradients), state, ctx)
    compensated_updates, remainder_entries = compensated_update.apply_compensated_update(result.updates, state, ctx)

    updates = _cast_updates(stage, result.updates, raw_gradients, ctx) | compensated_updates
    updates = state_sharding.constrain_update_sharding(stage, updates, ctx)
    next_state = {
        **state,
        **result.entries,
        **remainder_entries,
        **schedule_metrics.update_metrics(stage, state, ctx, result.predicate),
        "step": increment_step(ctx.step, result.predicate.is_step),
    }
    return ctx.model.tree.unflatten(updates), next_state


def _create_update_context(stage: Stage, grads: PyTree, state: State, params: PyTree, extra: dict[str, Any]) -> Context:
    """Return the root context for one call of `update`, and validate `state` against it."""
    ctx = with_extras(stage, create_context(stage, grads if params is None else params, state), extra)
    check_scalar_entries(state)
    ctx = ctx.replace(params=None) if params is None else state_sharding.constrain_param_sharding(stage, ctx)
    compensated_update.check_remainders(stage, ctx, state)
    _check_dtypes(stage, ctx)
    return ctx


def _parse_gradients(raw_gradients: dict[str, Any], ctx: Context) -> Updates:
    """Validate the gradients against the parameters, and upcast those of the trained leaves."""
    params = ctx.model.tree.values
    if unexpected_paths := [path for path, g in raw_gradients.items() if g is not None and params.get(path) is None]:
        raise ValueError(
            f"There is a gradient but no parameter at {format_list(unexpected_paths)}. "
            f"Parameters: {format_list(params)}."
        )
    gradients = {}
    for path in ctx.paths:
        gradient_path = find_ancestor(path, raw_gradients)
        if gradient_path is None:
            raise ValueError(f"There is no gradient for {path!r}. Pass None for a leaf that is not trained.")
        g = raw_gradients[gradient_path]
        if g is None or getattr(g, "dtype", None) == jax.dtypes.float0:
            continue
        leaf = ctx.get_leaf(path)
        if jnp.shape(g) != leaf.shape:
            raise ValueError(f"The gradient of {path!r} has shape {jnp.shape(g)}, but the parameter has {leaf.shape}.")
        if jnp.iscomplexobj(g) and leaf.dtype.kind != "c":
            raise TypeError(f"The gradient of {path!r} is complex, but the parameter is real.")
        gradients[path] = jnp.asarray(g, get_compute_dtype(leaf.dtype))
    return gradients


def _cast_updates(stage: Stage, updates: Updates, raw_gradients: dict[str, Any], ctx: Context) -> dict[str, Any]:
    """Return an update for every leaf of the parameter tree, in the dtype that the caller receives."""
    outputs_step = any(node.outputs_step for node in stage.list_descendants())
    may_output_step = outputs_step or stage.has_trait(Trait.UNKNOWN_OUTPUT_KIND)
    outputs = {}
    for path, param in ctx.model.tree.values.items():
        if path not in updates:
            outputs[path] = _create_zero_update(param)
        elif outputs_step and ctx.params is None:
            outputs[path] = updates[path]  # The parameter's dtype is unknown.
        elif may_output_step:
            outputs[path] = updates[path].astype(jnp.result_type(param))
        else:
            # A direction keeps the gradient's precision for the transformation that receives it next.
            outputs[path] = updates[path].astype(jnp.result_type(param, raw_gradients[path]))
    return outputs


def _create_zero_update(param: Any) -> jax.Array | None:
    if not is_array(param) or jnp.issubdtype(param.dtype, jax.dtypes.prng_key):
        return None
    # Without `params`, an integer leaf is known only by its `float0` gradient. False can be added to any dtype.
    return jnp.zeros(param.shape, bool) if param.dtype == jax.dtypes.float0 else jnp.zeros_like(param)


def check_scalar_entries(state: State) -> None:
    """Raise if `state` has a top-level scalar that no stage reads, such as a learning rate that the caller added."""
    known_keys = ("step", *METRIC_NAMES, *compensated_update.REMAINDER_KEYS)
    if unexpected_keys := [key for key, entry in state.items() if not is_nested_entry(entry) and key not in known_keys]:
        raise ValueError(
            f"The state has the entry {format_list(unexpected_keys)}, which nothing reads. To change the learning "
            "rate, pass update(..., lr_scale=x). If an earlier version saved the state, convert it with "
            "jo.restore(tx, params, state)."
        )


def _check_dtypes(stage: Stage, ctx: Context) -> None:
    paths_below_16_bits = [path for path in ctx.paths if ctx.get_leaf(path).dtype.itemsize < 2]
    if ctx.params is not None and paths_below_16_bits:
        raise TypeError(
            f"{format_list(paths_below_16_bits)} is {ctx.get_leaf(paths_below_16_bits[0]).dtype}, and a trained "
            "parameter needs at least 16 bits. Store it in bfloat16 and cast it in the forward pass, or exclude it "
            "with jo.freeze."
        )
    if all(leaf.dtype.kind != "c" for leaf in ctx.model.leaves.values()):
        return
    for node, node_context, _ in stage.walk_descendants(ctx):
        complex_paths = [path for path in node_context.paths if node_context.get_leaf(path).dtype.kind == "c"]
        if complex_paths and not node.children and Trait.SUPPORTS_COMPLEX not in node.traits:
            raise TypeError(
                f"{format_list(complex_paths)} is complex. Wrap the whole optimizer in jo.split_complex(tx)."
            )
