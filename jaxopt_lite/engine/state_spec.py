"""State keys, and the specs by which `Stage.init_state` describes its entries."""

import dataclasses
import re
from collections.abc import Iterable
from functools import reduce
from typing import Any

import jax
from jax import Array

from jaxopt_lite.base.tree import PyTree, SourceAxes, Tree

LEAF_STEPS = "leaf_steps"
"""The key of a rule's step count for each leaf."""

LAYER_RMS = "layer_rms"
"""The key of `monitor`'s per-leaf metrics: the RMS of the gradient, update and parameter, stacked on axis 0."""

LAST_LEARNING_RATE = "last_learning_rate"
"""Not `learning_rate`, which users and Optax's tools would set and expect to take effect."""

_TRAILING_VALUE_KEYS = re.compile(r"(^|/)value(/value)*$")


@dataclasses.dataclass(frozen=True)
class PerParamSpec:
    """Arrays by path, which the state stores with the structure of the parameter tree.

    Only `init_state` returns a spec. `transform_updates` flattens the entry with `Tree(entry).non_null_leaves`, and
    rebuilds it with `Tree.unflatten`, as `wrappers/accumulate.py` does.
    """

    tree: Tree
    values: dict[str, Array]
    axes: dict[str, SourceAxes] | None = None
    optional: bool = False
    """Whether `restore` may reinitialize this entry and still load the leaf's other moments."""


@dataclasses.dataclass(frozen=True)
class PerLeafScalarSpec:
    """One scalar for each of `paths`. They share one vector, because every buffer adds to the step time."""

    paths: list[str]
    values: Array


@dataclasses.dataclass(frozen=True)
class OpaqueStateSpec:
    """Another library's state, and the stage that runs it."""

    state: PyTree
    stage: Any


@dataclasses.dataclass(frozen=True)
class MetricsSpec:
    """Metrics by path, which the state stores as nested dicts. No stage reads them."""

    values: dict[str, Array]

    @property
    def nested(self) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for path, x in self.values.items():
            *parents, name = path.split("/")
            reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[name] = x
        return tree


def sort_leaf_paths(paths: Iterable[str]) -> list[str]:
    """Return the order of a `PerLeafScalarSpec` vector, which can be computed from the paths of a saved state.

    The order is part of the saved format. It ignores trailing `value` keys, so a checkpoint that stores boxes under
    that key has the same order as the boxed tree.
    """
    return sorted(set(paths), key=lambda path: (_TRAILING_VALUE_KEYS.sub("", path), path))


def build_state(state_spec: Any) -> Any:
    """Replace each spec in the tree `state_spec` by the arrays that it describes."""

    def build_entry(entry: Any) -> Any:
        match entry:
            case PerParamSpec():
                return entry.tree.unflatten(entry.values, entry.axes)
            case PerLeafScalarSpec():
                return entry.values
            case OpaqueStateSpec():
                return entry.state
            case MetricsSpec():
                return entry.nested
        return entry

    return jax.tree.map(build_entry, state_spec)
