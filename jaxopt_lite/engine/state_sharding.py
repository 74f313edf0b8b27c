"""Keep the shardings of the state and of the parameters from propagating to each other when they differ."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxopt_lite.base.mesh import gather_over_mesh_axes, get_partition_spec, shard_over_mesh_axes
from jaxopt_lite.base.tree import PyTree, Tree, find_param_path
from jaxopt_lite.engine.context import Context
from jaxopt_lite.engine.stage import Stage, Trait
from jaxopt_lite.engine.static_value import StaticValue


def _get_state_axes(stage: Stage, ctx: Context) -> dict[str, Any]:
    """Return the `state_axis` of each leaf that is inside a `shard_state`."""
    if not stage.has_trait(Trait.SHARDS_STATE):
        return {}
    contexts = (node.context for node in stage.walk_descendants(ctx))
    return {path: context.state_axis for context in contexts if context.state_axis for path in context.paths}


def shard_params_for_state(stage: Stage, ctx: Context) -> PyTree:
    """Return the parameters with the sharding that their state should inherit."""
    params = ctx.model.tree.values
    sharded = {path: shard_over_mesh_axes(params[path], axis) for path, axis in _get_state_axes(stage, ctx).items()}
    return ctx.model.tree.unflatten(params | sharded)


def constrain_param_sharding(stage: Stage, ctx: Context) -> Context:
    """On an Auto mesh, stop the state's sharding from propagating back to parameters computed in the same program."""
    if ctx.params is None:
        return ctx
    params = dict(ctx.params)
    for path, axis in _get_state_axes(stage, ctx).items():
        params[path] = params[path]._replace(value=gather_over_mesh_axes(params[path].value, axis))
    return ctx.replace(params=params)


def constrain_update_sharding(stage: Stage, updates: dict[str, Any], ctx: Context) -> dict[str, Any]:
    """On an Auto mesh, stop the state's sharding from propagating through the updates to the parameters."""
    axes = _get_state_axes(stage, ctx)
    return updates | {path: gather_over_mesh_axes(updates[path], axes[path]) for path in ctx.paths if path in axes}


def call_preserving_shardings(
    stage: Stage, update: Callable[..., Any], grads: Any, state: Any, params: Any, *other_arguments: Any
) -> Any:
    """Call `update`, under `auto_axes` if the state and the parameters have different shardings on an Explicit mesh.

    An Explicit mesh does not allow an operation on operands with different shardings.
    """
    arguments = (grads, state, params, *other_arguments)
    if not any(map(_is_on_explicit_mesh, jax.tree.leaves(state))):
        return update(*arguments)
    param_leaves, state_leaves = _flatten_params_and_state(*arguments)
    if not _has_mismatched_sharding(param_leaves, state_leaves) and not stage.has_trait(Trait.SHARDS_STATE):
        return update(*arguments)

    def run_flat_update(*auto_arguments: Any) -> tuple[list[dict[str, Array]], StaticValue[list[Tree]]]:
        trees = list(map(Tree, update(*auto_arguments)))
        # `out_sharding` has an entry for every input leaf, so an input substitutes for an update that is `None`.
        inputs = _flatten_params_and_state(*auto_arguments)
        return [leaves | tree.non_null_leaves for leaves, tree in zip(inputs, trees, strict=True)], StaticValue(trees)

    mesh = next(jax.typeof(x).sharding.mesh for x in state_leaves.values() if _is_on_explicit_mesh(x))
    with jax.sharding.use_abstract_mesh(mesh):
        specs = [{path: get_partition_spec(x) for path, x in leaves.items()} for leaves in (param_leaves, state_leaves)]
        outputs, trees = jax.sharding.auto_axes(run_flat_update, out_sharding=(specs, jax.P()))(*arguments)
    return tuple(
        tree.unflatten({path: leaves[path] for path in tree.non_null_leaves})
        for tree, leaves in zip(trees.value, outputs, strict=True)
    )


def _flatten_params_and_state(grads: Any, state: Any, params: Any, *_: Any) -> list[dict[str, Array]]:
    return [Tree(grads if params is None else params).non_null_leaves, Tree(state).non_null_leaves]


def _has_mismatched_sharding(param_leaves: dict[str, Array], state_leaves: dict[str, Array]) -> bool:
    """Return whether a state array has its parameter's shape but another sharding on an Explicit mesh."""
    for path, x in state_leaves.items():
        param = param_leaves.get(find_param_path(path, param_leaves) or "", x)
        is_comparable = _is_on_explicit_mesh(x) and _is_on_explicit_mesh(param) and x.shape == param.shape
        if is_comparable and get_partition_spec(x) != get_partition_spec(param):
            return True
    return False


def _is_on_explicit_mesh(x: Any) -> bool:
    return isinstance(x, Array) and bool(jax.typeof(x).sharding.mesh.explicit_axes)
