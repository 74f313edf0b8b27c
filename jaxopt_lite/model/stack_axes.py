"""Find the axes along which `scan` or `vmap` stacked layers.

In a stacked subtree, all leaves have the same size on one axis, and biases and norm scales have more than one axis.
"""

from collections import defaultdict
from dataclasses import replace

from jaxopt_lite.model import names
from jaxopt_lite.model.leaf import Axes, Leaf, squeeze_shape

_STACK_TOKENS = frozenset({"scan", "scanned", "vmap", "stack", "stacked", "experts"})
_PLURAL_TOKENS = frozenset({"layers", "blocks"})


def assign_stack_axes(leaves: list[Leaf], prefix_length: int = 0) -> list[Leaf]:
    """Set `axes.stack` of `leaves`, whose paths share their first `prefix_length` segments."""
    while (axis := _find_stack_axis(leaves, prefix_length)) is not None:
        leaves = [replace(leaf, axes=Axes((*leaf.axes.stack, leaf.layer_axes[axis]))) for leaf in leaves]
    result = []
    subtrees = defaultdict(list)
    for leaf in leaves:
        segments = leaf.path.split("/")
        if len(segments) > prefix_length + 1:
            subtrees[segments[prefix_length]].append(leaf)
        else:
            result.append(leaf)
    for subtree in subtrees.values():
        result += assign_stack_axes(subtree, prefix_length + 1)
    return result


def _find_stack_axis(leaves: list[Leaf], prefix_length: int) -> int | None:
    """Return the axis of `layer_shape` along which all `leaves` are stacked, or `None`."""
    shapes = [leaf.layer_shape for leaf in leaves]
    # MaxText stacks on axis 1.
    common_axes = [
        axis for axis in (0, 1) if all(len(shape) > axis and shape[axis] == shapes[0][axis] for shape in shapes)
    ]
    if not leaves or not common_axes:
        return None
    # If both axes qualify, assume that there are fewer layers than features.
    axis = min(common_axes, key=lambda axis: (shapes[0][axis] == 1, shapes[0][axis]))
    if any(_is_unstacked_matrix(leaf, axis) for leaf in leaves):
        return None
    vector_shapes = [leaf.layer_shape for leaf in leaves if _has_vector_name(leaf)]
    if not vector_shapes:
        is_stack = _has_stack_name(leaves, prefix_length) and not _may_have_trailing_expert_axis(leaves, axis)
        return axis if is_stack else None
    if min(map(len, vector_shapes)) < 2 or all(len(squeeze_shape(shape)) < 2 for shape in vector_shapes):
        return None
    # A kernel (in, heads, dim) and its bias (heads, dim) can have equal sizes on an axis by coincidence.
    suffix = vector_shapes[0]
    if all(shape[-len(suffix) :] == suffix for shape in shapes) and len(set(shapes)) > 1:
        is_attention = any(names.QKV.intersection(leaf.module_tokens) for leaf in leaves)
        return 0 if 0 in common_axes and not is_attention else None
    return axis


def _has_vector_name(leaf: Leaf) -> bool:
    """Return whether `leaf` is named like a bias or a norm scale, which has one axis unless it is stacked."""
    if leaf.has_bias_name:
        return "lora" not in leaf.module_tokens
    is_norm = names.is_norm_name(leaf.module_tokens) or names.is_norm_name(leaf.name_tokens)
    return leaf.name_tokens == ("scale",) or (is_norm and "kernel" not in leaf.name_tokens)


def _is_unstacked_matrix(leaf: Leaf, axis: int) -> bool:
    """Return whether `leaf` is a matrix with too few axes to be stacked on `axis`."""
    if len(leaf.layer_shape) >= 3 or _has_vector_name(leaf) or names.MATRIX.isdisjoint(leaf.name_tokens):
        return False
    # Two unstacked matrices often have the same size on axis 1.
    return axis == 1 or leaf.name_tokens == ("kernel",) or not names.LINEAR.isdisjoint(leaf.module_tokens)


def _may_have_trailing_expert_axis(leaves: list[Leaf], axis: int) -> bool:
    """Return whether experts may be stacked on the last axis instead of `axis`. A Flax `kernel` never is."""
    if any("experts" not in leaf.parent or leaf.name_tokens == ("kernel",) for leaf in leaves):
        return False
    last_sizes = {leaf.layer_shape[-1] for leaf in leaves}
    return len(last_sizes) == 1 and 0 < min(last_sizes) < leaves[0].layer_shape[axis]


def _has_stack_name(leaves: list[Leaf], prefix_length: int) -> bool:
    """Return whether the common prefix of `leaves` ends in a name such as `scan`, or `layers` without an index."""
    if prefix_length == 0 or any(len(leaf.layer_shape) < 3 for leaf in leaves):
        return False
    prefix = leaves[0].path.split("/")[:prefix_length]
    stack_rank = len(leaves[0].axes.stack)
    if names.has_token(prefix[-1], _STACK_TOKENS):
        return stack_rank < sum(names.has_token(segment, _STACK_TOKENS) for segment in prefix)
    has_index = prefix[-1][-1:].isdigit() or any(leaf.path.split("/")[prefix_length].isdigit() for leaf in leaves)
    return names.has_token(prefix[-1], _PLURAL_TOKENS) and not has_index and stack_rank == 0
