"""A checkpoint that is read without a template has `{"value": array}` where Flax had a box."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Mapping
from typing import Any

from jaxopt_lite.base.tree import find_param_path
from jaxopt_lite.checkpoint.paths import get_last_segment, list_ancestors, remove_path_suffix


def remove_box_keys(
    values: Mapping[str, Any],
    expected_paths: Container[str],
    param_paths: Collection[str] = (),
    *,
    all_boxed: bool = False,
) -> dict[str, Any]:
    """Return the non-null `values` by path, without the trailing `value` keys that represent boxes.

    Such a key has no siblings, and lies below an expected array or a parameter. Any other `value` key is a name.

    Args:
        values: The saved leaves by path.
        expected_paths: The paths of the arrays in the expected tree, which `Tree` has unboxed by type.
        param_paths: The parameter paths, for entries that the expected tree has under another prefix.
        all_boxed: Every array was in a box, as in `nnx.Optimizer`.
    """
    child_keys = defaultdict[str, set[str | None]](set)
    for path in values:
        child_keys[path].add(None)
        for child_path, parent_path in itertools.pairwise([path, *list_ancestors(path)]):
            child_keys[parent_path].add(get_last_segment(child_path))
    # If every array had a box, each last key represents one, unless the parameter paths end in those keys too.
    is_last_key_box = all_boxed and not all(path.endswith("/value") for path in param_paths)

    def resolve_path(path: str) -> str:
        box_paths = list(itertools.takewhile(lambda ancestor: child_keys[ancestor] == {"value"}, list_ancestors(path)))
        candidates = [path, *box_paths]
        for candidate in candidates:
            if candidate in expected_paths:
                return candidate
        prefix_lengths = {}
        for candidate in box_paths if is_last_key_box else candidates:
            if (param_path := find_param_path(candidate, param_paths)) is not None:
                prefix_lengths[candidate] = len(remove_path_suffix(candidate, param_path))
        return min(prefix_lengths, key=prefix_lengths.__getitem__, default=candidates[-1] if all_boxed else path)

    return {resolve_path(path): array for path, array in values.items() if array is not None}
