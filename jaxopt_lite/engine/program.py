"""Compile `update` when it is called outside `jit`, and cache the compiled function."""

import enum
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.base.frozen import FrozenRecord, is_array, is_plain_data, list_field_values, map_fields
from jaxopt_lite.base.tree import PyTree, get_current_value
from jaxopt_lite.engine import entry_points, state_sharding
from jaxopt_lite.engine.extras import parse_extras
from jaxopt_lite.engine.stage import Stage, Trait
from jaxopt_lite.engine.transformation import OptState

_ArrayPlaceholder = enum.Enum("_ArrayPlaceholder", "ARRAY")


class Program:
    """The `update` function of `stage`.

    If `stage` contains no user callable, its jitted `update` is cached across instances. Otherwise the cache belongs
    to this instance, because the callable may read a value that changes, such as a swept learning rate.
    """

    def __init__(self, stage: Stage) -> None:
        # Hyperparameters that are arrays become arguments, so that new values do not cause a recompilation.
        self.static_stage = map_fields(stage, lambda value: _ArrayPlaceholder.ARRAY if is_array(value) else value)
        self._array_hyperparameters = list(filter(is_array, list_field_values(stage)))
        self.is_shared = is_plain_data(self.static_stage)
        self._has_external_stage = stage.has_trait(Trait.EXTERNAL)

    @cached_property
    def _jitted_update(self) -> Callable[..., Any]:
        return _get_shared_update(self.static_stage) if self.is_shared else _jit_update(self.static_stage)

    def __call__(self, updates: PyTree, state: Any, params: PyTree, extra: dict[str, Any]) -> tuple[Any, OptState]:
        extra = parse_extras(self.static_stage, extra)
        # `jit` traces only arrays. A Python number in `params` is a setting of the model, so it is static.
        params, static_params = _partition_tree(params, is_array)
        extra, static_extra = _partition_tree(extra, lambda leaf: is_array(leaf) or type(leaf) in (int, float))
        updates, _ = _partition_tree(updates, lambda leaf: is_array(leaf) or isinstance(leaf, int | float | complex))
        if not self._has_external_stage:
            static_extra = None  # Built-in stages read only numbers and arrays.
        update_fn = self._select_update_function(static_extra)
        return update_fn(static_params, static_extra, updates, state, params, extra, self._array_hyperparameters)

    def _select_update_function(self, static_extra: _StaticLeaves | None) -> Callable[..., Any]:
        if isinstance(lax.iota(jnp.int32, 1), jax.core.Tracer):
            # Even a constant is traced, so this is inside the caller's `jit`, which decides when to trace again.
            return partial(_run_static_stage, self.static_stage)
        # The trace of a callable in `extra` is valid for one call only.
        return self._jitted_update if is_plain_data(static_extra) else _jit_update(self.static_stage)


def _run_static_stage(static_stage: Stage, static_params: Any, static_extra: Any, *arrays: Any) -> tuple[Any, OptState]:
    """Merge the static and traced parts of the arguments, and call `run_update`."""

    def merge_and_run(
        updates: PyTree, state: Any, params: PyTree, extra: Any, array_hyperparameters: list[Any]
    ) -> tuple[Any, OptState]:
        remaining = iter(array_hyperparameters)
        stage = map_fields(static_stage, lambda value: next(remaining) if value is _ArrayPlaceholder.ARRAY else value)
        params = _merge_static_leaves(params, static_params)
        return entry_points.run_update(stage, updates, state, params, _merge_static_leaves(extra, static_extra))

    return state_sharding.call_preserving_shardings(static_stage, merge_and_run, *arrays)


def _jit_update(static_stage: Stage) -> Callable[..., Any]:
    return jax.jit(partial(_run_static_stage, static_stage), static_argnums=(0, 1))


# The cache is large enough for a loop that rebuilds its optimizers, and bounds the memory of a hyperparameter sweep.
_get_shared_update = lru_cache(maxsize=32)(_jit_update)


class _StaticLeaves(FrozenRecord):
    """The leaves of a tree that are not traced, each with its index in the flattened tree."""

    leaves: tuple[tuple[int, Any], ...]


def _partition_tree(tree: PyTree, should_trace: Callable[[Any], bool]) -> tuple[PyTree, _StaticLeaves | None]:
    """Return `tree` with `None` for each static leaf, and those leaves."""
    if all(map(should_trace, jax.tree.leaves(tree))):
        return tree, None
    leaves, treedef = jax.tree.flatten(jax.tree.map(get_current_value, tree), lambda node: node is None)
    static_leaves = tuple((index, leaf) for index, leaf in enumerate(leaves) if not should_trace(leaf))
    traced_leaves = (leaf if should_trace(leaf) else None for leaf in leaves)
    return jax.tree.unflatten(treedef, traced_leaves), _StaticLeaves(static_leaves)


def _merge_static_leaves(tree: PyTree, static: _StaticLeaves | None) -> PyTree:
    if static is None:
        return tree
    leaves, treedef = jax.tree.flatten(tree, lambda node: node is None)
    for index, leaf in static.leaves:
        leaves[index] = leaf
    return jax.tree.unflatten(treedef, leaves)
