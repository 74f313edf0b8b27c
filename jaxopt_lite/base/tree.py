"""Pytrees as flat dicts from path to leaf. Only this module handles Flax's boxes."""

import difflib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax

type PyTree = Any
SourceAxes = Sequence[int | None]
"""For each axis of an array, the corresponding axis of its parameter, or `None`."""

_AXIS_NAME_FIELDS = ("out_sharding", "sharding_names", "sharding", "optimizer_sharding")


def _is_box(node: Any) -> bool:
    # Detects Linen's `AxisMetadata` and NNX's `Variable` without importing Flax.
    if not (hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")):
        return False
    contents = _get_box_contents(node)
    return len(contents) == 1 and contents[0] is not node


def _get_box_contents(box: Any) -> list[Any]:
    return jax.tree.leaves(box, is_leaf=lambda node: node is None)


def unbox(node: Any) -> Any:
    return _get_box_contents(node)[0] if _is_box(node) else get_current_value(node)


def get_current_value(leaf: Any) -> Any:
    """Return the array in an NNX `Variable` with `hijax=True`, or any other `leaf` unchanged.

    JAX treats such a variable as a leaf, and its updates are unboxed arrays.
    """
    is_traced_variable = (
        isinstance(leaf, jax.core.Tracer) and not isinstance(leaf, jax.Array) and hasattr(leaf, "get_value")
    )
    return cast(Any, leaf).get_value() if is_traced_variable or hasattr(type(leaf), "get_metadata") else leaf


def _select_axis_names(names: Sequence[Any], axes: SourceAxes) -> tuple[Any, ...]:
    return tuple(None if axis is None or axis >= len(names) else names[axis] for axis in axes)


def _select_axis_metadata(metadata: Mapping[str, Any], axes: SourceAxes) -> dict[str, Any]:
    """Return the entries of `metadata` that hold axis names, reindexed by `axes`."""
    selected: dict[str, Any] = {}
    for field in _AXIS_NAME_FIELDS:
        names = metadata.get(field)
        if isinstance(names, jax.P):
            selected[field] = jax.P(*_select_axis_names(tuple(names), axes))
        elif isinstance(names, tuple | list):
            selected[field] = _select_axis_names(names, axes)
    return selected


def _rebox_value(node: Any, value: Any, axes: SourceAxes | None) -> Any:
    """Return `value` in a copy of the box `node`, with the box's axis names reindexed by `axes`."""
    if value is None or not _is_box(node):
        return value
    box = jax.tree.map(lambda _: value, node, is_leaf=lambda child: child is None)
    if axes is None:
        return box
    if not hasattr(type(box), "unbox"):
        for field, names in _select_axis_metadata(box.get_metadata(), axes).items():
            box.set_metadata(field, names)
    elif hasattr(box, "names"):
        box = box.replace(names=_select_axis_names(box.names, axes))
    elif hasattr(box, "metadata"):  # An NNX variable inside a Linen model.
        box = box.replace(metadata=box.metadata | _select_axis_metadata(box.metadata, axes))
    return box


class Tree:
    """A pytree whose leaves, `None` included, are unboxed and keyed by their `/`-joined path."""

    def __init__(self, tree: PyTree) -> None:
        keyed_nodes, self.treedef = jax.tree.flatten_with_path(tree, lambda node: node is None or _is_box(node))
        self._nodes: dict[str, Any] = {}
        for keys, node in keyed_nodes:
            path = jax.tree_util.keystr(keys, simple=True, separator="/").replace(".", "/")
            if path in self._nodes:
                raise ValueError(f"Two leaves have the path {path!r}. Rename one of them.")
            self._nodes[path] = node
        self.values = {path: unbox(node) for path, node in self._nodes.items()}

    @property
    def non_null_leaves(self) -> dict[str, Any]:
        return {path: leaf for path, leaf in self.values.items() if leaf is not None}

    def unflatten(self, values: Mapping[str, Any], axes: Mapping[str, SourceAxes] | None = None) -> PyTree:
        """Return a pytree with this structure and these boxes that holds `values`, with `None` for missing paths.

        For a value whose shape differs from the original leaf's, `axes` selects the axis names of its box.
        """
        axes = axes or {}
        nodes = (_rebox_value(node, values.get(path), axes.get(path)) for path, node in self._nodes.items())
        return jax.tree.unflatten(self.treedef, nodes)

    def unflatten_unboxed(self, values: Mapping[str, Any]) -> PyTree:
        """Like `unflatten`, but omit the boxes."""
        return jax.tree.unflatten(self.treedef, map(values.get, self._nodes))

    def get_parent_classes(self) -> dict[str, type | None]:
        """Return the class of each leaf's parent node."""

        def visit_node(treedef: Any, parent_class: type | None) -> Iterator[type | None]:
            node_data = treedef.node_data()
            if node_data is None:
                yield parent_class
            else:
                for child in treedef.children():
                    yield from visit_node(child, node_data[0])

        return dict(zip(self._nodes, visit_node(self.treedef, None), strict=True))


def find_ancestor(path: str, paths: Container[str]) -> str | None:
    """Return `path` or its nearest ancestor among `paths`."""
    while path not in paths:
        if not path:
            return None
        path = path.rpartition("/")[0]
    return path


def list_path_suffixes(path: str) -> list[str]:
    """Return the suffixes of `path` that start at a segment, longest first: `["a/b", "b", ""]` for `"a/b"`."""
    segments = path.split("/") if path else []
    return ["/".join(segments[start:]) for start in range(len(segments) + 1)]


def find_param_path(path: str, param_paths: Container[str]) -> str | None:
    """Return the longest of `param_paths` that is a suffix of the state path `path`, such as `0/mu/Dense_0/kernel`."""
    return next((suffix for suffix in list_path_suffixes(path) if suffix in param_paths), None)


def format_list(items: Iterable[str], limit: int = 8) -> str:
    items = list(items)
    truncation_note = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(repr(item) for item in items[:limit]) + truncation_note


def suggest_paths(pattern: str, paths: Iterable[str]) -> str:
    """Format the `paths` that contain the consecutive segments most similar to `pattern`."""
    segment_count = pattern.count("/") + 1
    paths_by_subpath: dict[str, str] = {}
    for path in paths:
        segments = path.split("/")
        for start in range(max(1, len(segments) - segment_count + 1)):
            paths_by_subpath.setdefault("/".join(segments[start : start + segment_count]), path)
    closest_subpaths = difflib.get_close_matches(pattern, paths_by_subpath, n=4, cutoff=0)
    return format_list(dict.fromkeys(paths_by_subpath[subpath] for subpath in closest_subpaths))
