"""A saved state as arrays by path, with its per-leaf scalars unpacked."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxopt_lite.base.tree import PyTree, Tree
from jaxopt_lite.checkpoint.paths import get_parent_path, get_subtree, join_path, list_ancestors
from jaxopt_lite.engine.state_spec import LEAF_STEPS, sort_leaf_paths

_OPTAX_STATE_PATH = re.compile(r"(^|/)optax\w*/state/")


@dataclasses.dataclass
class SavedState:
    """The input of `load_state`. Migrations modify it in place."""

    arrays: dict[str, Any]
    """Keyed by paths such as `head/adam/mu/Dense_0/kernel`."""
    leaf_scalars: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Keyed by paths such as `adam/leaf_steps/bias`."""

    def find_step_path(self, path: str) -> str:
        """Return the path of the step count of the innermost scope that contains `path`."""
        step_paths = (join_path(scope_path, "step") for scope_path in list_ancestors(path))
        return next(step_path for step_path in step_paths if step_path in self.arrays)


def are_all_equal(arrays: Sequence[Any]) -> bool:
    """Return whether all `arrays` are known to be equal. A tracer is known to equal only itself."""

    def are_equal(x: Any, y: Any) -> bool:
        is_traced = isinstance(x, jax.core.Tracer) or isinstance(y, jax.core.Tracer)
        return x is y or (not is_traced and np.array_equal(x, y))

    return all(are_equal(x, arrays[0]) for x in arrays)


def check_integers(name: str, value: Any, dtype: Any = np.int32, *, nonnegative: bool = True) -> None:
    """Raise unless `dtype` represents each element of `value` exactly. A traced `value` is not checked."""
    if isinstance(value, jax.core.Tracer):
        return
    numbers = np.asarray(jax.device_get(value))
    floats = numbers.astype(np.float64)
    minimum = 0 if nonnegative else np.iinfo(dtype).min
    maximum = np.iinfo(dtype).max
    is_valid = (floats >= minimum) & (floats <= maximum) & (floats == np.floor(floats))
    if not is_valid.all():
        raise ValueError(f"{name} is {numbers[~is_valid][0]}, expected an integer from {minimum} to {maximum}.")


def unpack_leaf_scalars(arrays: dict[str, Any], params: PyTree) -> SavedState:
    """Return `arrays` with each vector of per-leaf scalars split by leaf path."""
    param_paths = [path for path, leaf in Tree(params).values.items() if hasattr(leaf, "shape")]
    # A jaxopt_lite state that is nested in an Optax state is loaded array by array, so its vectors stay packed.
    entry_paths = [
        get_parent_path(path)
        for path in arrays
        if path.endswith(f"/{LEAF_STEPS}") and not _OPTAX_STATE_PATH.search(path)
    ]
    entries = {entry_path: get_subtree(arrays, entry_path) for entry_path in entry_paths}
    leaves_by_entry = {
        entry_path: {path.partition("/")[2] for path in entry} - {""} for entry_path, entry in entries.items()
    }
    saved = SavedState(dict(arrays))
    for entry_path, entry in entries.items():
        leaf_count = np.size(entry[LEAF_STEPS])
        entry_leaves = leaves_by_entry[entry_path]
        # An entry that has no moments for some leaf has the leaves of its sibling entries.
        sibling_paths = [path for path in entry_paths if get_parent_path(path) == get_parent_path(entry_path)]
        sibling_leaves = set().union(*(leaves_by_entry[path] for path in sibling_paths))
        candidates = (entry_leaves, sibling_leaves, param_paths)
        leaf_order = next((sort_leaf_paths(paths) for paths in candidates if len(paths) == leaf_count), None)
        # If `params` is a bare array, a moment's path looks like a scalar's, and only the state spec tells them apart.
        scalar_names = [LEAF_STEPS] if leaf_order == [""] else [name for name in entry if "/" not in name]
        for name in scalar_names:
            path = join_path(entry_path, name)
            values = jax.device_get(saved.arrays.pop(path))
            if np.shape(values) != (leaf_count,):
                raise ValueError(f"The saved {path!r} has shape {np.shape(values)}, expected {(leaf_count,)}.")
            if leaf_order is not None:
                values_by_leaf = dict(zip(leaf_order, values, strict=True))
            elif are_all_equal(values):
                values_by_leaf = dict.fromkeys(entry_leaves or param_paths, values[0])
            else:
                raise ValueError(
                    f"The saved {path!r} has {leaf_count} values, but its state entry has {len(entry_leaves)} leaves."
                )
            saved.leaf_scalars |= {join_path(path, leaf_path): value for leaf_path, value in values_by_leaf.items()}
    return saved
