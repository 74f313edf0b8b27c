"""The scalars that a rule stores for each leaf: the step count and `Rule.tallies`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lite import xla
from jaxopt_lite.base.frozen import is_array
from jaxopt_lite.engine import StepPredicate
from jaxopt_lite.engine.stage import increment_step
from jaxopt_lite.engine.state_spec import LEAF_STEPS, sort_leaf_paths
from jaxopt_lite.engine.static_value import StaticValue


class PerLeafScalars:
    """Holds one vector for each scalar, indexed in the order of `sort_leaf_paths`. `advance` replaces `vectors`."""

    def __init__(self, vectors: dict[str, Array], paths: Iterable[str], transform_name: str) -> None:
        self.vectors = vectors
        self._index_by_path = {path: index for index, path in enumerate(sort_leaf_paths(paths))}
        leaf_count = len(self._index_by_path)
        if any(x.shape != (leaf_count,) for x in vectors.values()):
            raise ValueError(
                f"The state of {transform_name} was made for {vectors[LEAF_STEPS].size} leaves, not {leaf_count}. "
                "Call update with the parameters that init received, or convert the state with jo.restore."
            )
        self._runtime_zero = jnp.minimum(vectors[LEAF_STEPS][0], 0)

    def get_index(self, path: str) -> xla.DynamicIndex:
        return xla.DynamicIndex.create(self._index_by_path[path], self._runtime_zero)

    def advance(self, prepare: Callable[..., Any], paths: list[str], predicate: StepPredicate) -> tuple[Array, Any]:
        """Count a step for the active `paths`. Return the step number and the result of `prepare` for all leaves."""
        t = increment_step(self.vectors[LEAF_STEPS])
        tallies = {name: x for name, x in self.vectors.items() if name != LEAF_STEPS}
        shared, tallies = _map_prepare(prepare, t, tallies)
        new_vectors = tallies | {LEAF_STEPS: t}
        if len(paths) < len(self._index_by_path) or predicate.is_leaf_active:
            is_active = self._create_active_mask(paths, predicate)
            new_vectors = {name: jnp.where(is_active, x, self.vectors[name]) for name, x in new_vectors.items()}
        self.vectors = predicate.select_state(new_vectors, self.vectors)
        return t, shared

    def _create_active_mask(self, paths: list[str], predicate: StepPredicate) -> Any:
        indices = np.arange(len(self._index_by_path))
        is_active: Any = np.zeros(len(indices), bool)
        for group in predicate.group_by_predicate(paths):
            is_in_group = np.isin(indices, [self._index_by_path[path] for path in group])
            is_active = is_active | (is_in_group & predicate.is_leaf_active.get(group[0], True))
        return is_active


def _map_prepare(prepare: Callable[..., Any], t: Array, tallies: dict[str, Array]) -> tuple[Any, dict[str, Array]]:
    """Call `prepare` under `vmap`. Return its result, in which Python numbers stay constants, and the new tallies."""

    def prepare_leaf(leaf_t: Array, leaf_tallies: dict[str, Array]) -> tuple[Any, dict[str, Array]]:
        shared = prepare(leaf_t.astype(float), leaf_tallies)  # Assigns to `leaf_tallies`.
        return jax.tree.map(lambda value: value if is_array(value) else StaticValue(value), shared), leaf_tallies

    def is_static(node: Any) -> bool:
        return isinstance(node, StaticValue)

    shared, tallies = jax.vmap(prepare_leaf)(t, tallies)
    return jax.tree.map(lambda node: node.value if is_static(node) else node, shared, is_leaf=is_static), tallies
