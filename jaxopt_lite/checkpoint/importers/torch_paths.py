"""Match each torch parameter with its path in `params`."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence

import jax

from jaxopt_lite.base.tree import PyTree, Tree, format_list
from jaxopt_lite.checkpoint.importers.torch_state_dict import TorchParam
from jaxopt_lite.checkpoint.paths import get_last_segment

_LEAF_ALIASES = {"weight": ("kernel", "w", "scale", "embedding", "embeddings"), "bias": ("b", "offset")}
_WRAPPER_SEGMENTS = re.compile(r"(?<![^/])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)/")
"""The segments that `torch.compile`, activation checkpointing and FSDP insert into a name."""


def list_name_variants(name: str) -> list[str]:
    """Return `name` as a path, then without wrapper segments, then also without the prefix of `DataParallel`."""
    path = name.replace(".", "/")
    unwrapped = _WRAPPER_SEGMENTS.sub("", path)
    return [path, unwrapped, unwrapped.removeprefix("module/")]


def match_paths(torch_params: list[TorchParam], names: Sequence[str] | None, params: PyTree) -> list[str]:
    """Return a path for each of `torch_params`. A parameter that `params` lacks gets a path that no leaf has."""
    leaves = Tree(params).values
    saved_paths = [_resolve_name(param.name, leaves) for param in torch_params if param.name is not None]
    if names is not None:
        paths = [_resolve_name(name, leaves) for name in names]
    elif not saved_paths and _is_order_known(torch_params, params):
        paths = list(leaves)
    else:
        paths = saved_paths
    if len(paths) != len(torch_params):
        group_count = len({param.group_index for param in torch_params})
        group_hint = f", which lists its {group_count} groups one after another" if group_count > 1 else ""
        raise ValueError(
            f"Pass `names`: a path for each of the optimizer's {len(torch_params)} parameters, "
            f"in its order{group_hint}. The paths of params are {format_list(leaves)}."
        )
    if duplicates := [path for path, count in Counter(paths).items() if count > 1 and path in leaves]:
        raise ValueError(f"Several torch parameters have the path {format_list(duplicates)}. Correct `names`.")
    if paths != saved_paths and set(paths) == set(saved_paths):
        raise ValueError(f"`names` is not in the optimizer's order, which is {format_list(saved_paths)}. Omit `names`.")
    return paths


def check_order(
    torch_params: list[TorchParam], paths: list[str], mismatched_paths: Container[str], params: PyTree
) -> None:
    """Raise if a moment whose shape differs from its leaf's has the shape of another leaf without a matching moment."""
    shapes = {path: _get_sorted_shape(leaf) for path, leaf in Tree(params).non_null_leaves.items()}
    saved_shapes = dict(zip(paths, map(_get_moment_shape, torch_params), strict=True))
    misordered_paths = [path for path in paths if path in mismatched_paths and saved_shapes[path] != shapes[path]]
    # A parameter with no gradient so far has no moments, so any leaf may belong at its index.
    unmatched_shapes = {shapes.get(path) for path in paths if path in misordered_paths or saved_shapes[path] is None}
    if not any(saved_shapes[path] in unmatched_shapes for path in misordered_paths):
        return
    message = (
        "The parameters are not in the optimizer's order: the moments at the indices of "
        f"{format_list(misordered_paths, 4)} have the shapes of other leaves. That order lists the groups one after "
        "another, and transformers.Trainer has the decayed weights first, then the biases and norms. "
        "Pass `names` in that order."
    )
    groups_by_shape = _index_groups_by_shape(torch_params)
    if None not in groups_by_shape and all(len(groups_by_shape[shapes.get(path)]) == 1 for path in paths):
        ordered_paths = sorted(paths, key=lambda path: min(groups_by_shape[shapes[path]]))
        if [shapes[path] for path in ordered_paths] == list(saved_shapes.values()):
            message += f" If the parameters were given in the order of named_parameters(), pass names={ordered_paths}"
    raise ValueError(message)


def _resolve_name(name: str, leaves: Container[str]) -> str:
    variants = list_name_variants(name)
    for path in variants:
        leaf_name = get_last_segment(path)
        for alias in (leaf_name, *_LEAF_ALIASES.get(leaf_name, ())):
            aliased_path = path.removesuffix(leaf_name) + alias
            # Parameters that were read without a template have a `value` key instead of each box.
            for candidate in (aliased_path, f"{aliased_path}/value"):
                if candidate in leaves:
                    return candidate
    return variants[1]


def _is_order_known(torch_params: list[TorchParam], params: PyTree) -> bool:
    """A sequence has the optimizer's order, unless groups or sorted dict keys may have swapped leaves of one shape."""
    if not isinstance(params, list | tuple):
        return len(torch_params) == 1
    shapes: list[tuple[int, ...] | None] = list(map(_get_sorted_shape, jax.tree.leaves(params)))
    groups_by_shape = _index_groups_by_shape(torch_params)
    has_dict = any(
        isinstance(key, jax.tree_util.DictKey) for keys, _ in jax.tree.leaves_with_path(params) for key in keys
    )
    if has_dict and len(set(shapes)) < len(shapes):
        return False
    stateless_groups = groups_by_shape.pop(None, set())
    return all(
        len(groups | stateless_groups) == 1 or shapes.count(shape) < 2 for shape, groups in groups_by_shape.items()
    )


def _get_sorted_shape(array: object) -> tuple[int, ...]:
    """Return a shape that does not depend on the layout."""
    return tuple(sorted(getattr(array, "shape", ())))


def _get_moment_shape(param: TorchParam) -> tuple[int, ...] | None:
    shapes = [_get_sorted_shape(array) for array in param.state.values() if array is not None]
    return max(shapes, key=len, default=None)


def _index_groups_by_shape(torch_params: list[TorchParam]) -> defaultdict[tuple[int, ...] | None, set[int]]:
    groups = defaultdict[tuple[int, ...] | None, set[int]](set)
    for param in torch_params:
        groups[_get_moment_shape(param)].add(param.group_index)
    return groups
