"""Infer the input and output axes of a weight from names and shapes."""

import re
from collections.abc import Sequence

from jaxopt_lite.model import names
from jaxopt_lite.model.leaf import Axes, Leaf, squeeze_shape

_MAX_WINDOW_SIZE = 7
_ATTENTION_NAME = re.compile(r"attn|attention|(?<![a-z])mha(?![a-z])")
_SINGLE_EXPERT = re.compile(r"experts?[_/]?\d+/", re.IGNORECASE)


def infer_matrix_axes(leaf: Leaf, bias: Leaf | None, neighbors: Sequence[Leaf] = ()) -> Axes:
    """Return the axes of a weight whose `axes.stack` is already set.

    `neighbors` are the leaves with the same `get_module_path`. The result has `guessed=True` if names and shapes
    do not determine the axes.
    """
    stack = leaf.axes.stack
    axes = leaf.layer_axes
    shape = leaf.layer_shape
    tokens = _get_layer_tokens(leaf)
    # torch and Equinox put outputs first; Flax and Haiku put them last.
    outputs_first = "weight" in leaf.name_tokens or ("lora" in leaf.module_tokens and leaf.name_tokens == ("weights",))

    def create_axes(outputs: tuple[int, ...], guessed: bool = False) -> Axes:
        return Axes(stack, tuple(axis for axis in axes if axis not in outputs), outputs, guessed)

    default_outputs = axes[:1] if outputs_first else axes[-1:]
    if len(axes) <= 2:
        return create_axes(default_outputs)
    *leading, rows, columns = axes
    inputs, outputs = (columns, rows) if outputs_first else (rows, columns)
    matrix_stack = Axes((*stack, *leading), (inputs,), (outputs,))
    is_convolution = any("conv" in token for token in tokens)
    is_attention = _is_attention_projection(leaf, neighbors)
    is_expert = _is_in_experts(leaf) and not (is_convolution or is_attention or len(squeeze_shape(shape)) <= 2)
    bias_axes = _find_bias_axes(leaf, bias, outputs_first)
    has_window = _has_convolution_window(leaf, outputs_first)
    if is_expert and not (stack and (has_window or bias_axes)):
        # A bias or a window suggests a single matrix, which contradicts the name.
        is_single_matrix = bias_axes or (has_window and names.MATRIX.intersection(leaf.name_tokens))
        candidates = [other for other in neighbors if not _is_attention_projection(other, neighbors)]
        if not is_single_matrix and _has_leading_expert_axes(leaf, candidates):
            return matrix_stack
        return create_axes(default_outputs, guessed=True)
    if bias_axes or is_convolution:
        return create_axes(bias_axes or default_outputs)
    is_input_projection = tokens & names.QKV or any(_is_projection_pair(leaf, other) for other in neighbors)
    if is_attention and is_input_projection and not outputs_first and (_is_in_attention(leaf) or not has_window):
        # The shape is (in, heads, dim) or (heads, in, dim), and `in` exceeds `heads`.
        input_axis = max(axes[:-1], key=lambda axis: leaf.shape[axis])
        return create_axes(tuple(axis for axis in axes if axis != input_axis))
    has_input_projection = any(_is_projection_pair(other, leaf) for other in neighbors)
    is_output_projection = tokens & names.ATTENTION_OUTPUT or has_input_projection
    if has_window or (is_attention and is_output_projection) or len(squeeze_shape(shape)) <= 2:
        return create_axes(default_outputs)
    if tokens & {"dense", "linear"} and "general" not in tokens:
        return matrix_stack
    is_torch_conv1d = outputs_first and max(shape[2:]) <= _MAX_WINDOW_SIZE
    # The last axis of an embedding is its width, and all other axes index rows.
    return create_axes(default_outputs, guessed=not is_torch_conv1d and leaf.role != "embedding")


def get_module_path(leaf: Leaf) -> str:
    """Return the path of the module that contains the leaf's layer: `mlp` for both `mlp/wi` and `mlp/wi/kernel`."""
    has_generic_name = leaf.path.rpartition("/")[2] in names.MATRIX
    return leaf.parent.rpartition("/")[0] if has_generic_name else leaf.parent


def _get_layer_tokens(leaf: Leaf) -> set[str]:
    """Return the name tokens of the leaf and its layer. A list element such as `convs/0` has those of the list."""
    list_name = re.search(r"([^/]*convs?)/\d+$", leaf.parent)
    return {*leaf.name_tokens, *leaf.module_tokens, *names.tokenize_name(list_name[1] if list_name else "")}


def _find_bias_axes(leaf: Leaf, bias: Leaf | None, outputs_first: bool) -> tuple[int, ...]:
    """Return the axes of `leaf` that have the shape of `bias`, or `()`."""
    bias_shape = squeeze_shape(bias.layer_shape) if bias else ()
    rank = len(bias_shape)
    if rank and outputs_first and leaf.layer_shape[:rank] == bias_shape:
        return leaf.layer_axes[:rank]
    is_suffix = 0 < rank < len(leaf.layer_shape) and leaf.layer_shape[-rank:] == bias_shape
    return leaf.layer_axes[-rank:] if is_suffix else ()


def _has_convolution_window(leaf: Leaf, outputs_first: bool) -> bool:
    window = leaf.layer_shape[2:] if outputs_first else leaf.layer_shape[:-2]
    if len(window) < 2:
        return False
    # A bare `wi` of shape (4, 2, in, out) is more often a stack of fused projections than a 4×2 convolution.
    may_be_rectangular = 1 in window or not {"kernel", "weight"}.isdisjoint(leaf.name_tokens)
    return window[-1] == window[-2] or (may_be_rectangular and max(window) <= _MAX_WINDOW_SIZE)


def _is_in_attention(leaf: Leaf) -> bool:
    """Return whether the path names attention, and names no experts inside that module."""
    *prefixes, suffix = _ATTENTION_NAME.split(leaf.path.lower())
    return bool(prefixes) and not names.has_token(suffix, names.EXPERTS)


def _is_in_experts(leaf: Leaf) -> bool:
    """Return whether the path names a mixture of experts, and does not select a single expert by index."""
    return names.has_token(_SINGLE_EXPERT.split(leaf.path)[-1], names.EXPERTS)


def _is_attention_projection(leaf: Leaf, neighbors: Sequence[Leaf]) -> bool:
    """Return whether the path names attention, or `leaf` is a projection that shares two axis sizes with a query."""
    if _is_in_attention(leaf):
        return True
    tokens = _get_layer_tokens(leaf)
    if names.has_token(leaf.path.removeprefix(get_module_path(leaf)), names.EXPERTS):
        return False
    queries = [
        other for other in (leaf, *neighbors) if len(other.layer_shape) > 2 and _get_layer_tokens(other) & names.QUERY
    ]
    if not tokens & (names.QKV | names.ATTENTION_OUTPUT):
        return any(_is_projection_pair(query, leaf) for query in queries)
    # Keys and values may have fewer heads than the query. The output projection starts with (heads, dim).
    sizes = leaf.layer_shape[-1:] if tokens & names.QKV else leaf.layer_shape[:2]
    return any(set(sizes) <= set(query.layer_shape) for query in queries)


def _is_projection_pair(first: Leaf, second: Leaf) -> bool:
    """Return whether `first` has shape (width, ..., heads, dim) and `second` (heads, dim, width)."""
    shape = first.layer_shape
    return len(shape) > 2 and shape[0] > max(shape[1:]) and second.layer_shape == (*shape[-2:], shape[0])


def _has_leading_expert_axes(leaf: Leaf, neighbors: Sequence[Leaf]) -> bool:
    """Return whether the leading axes are the smallest ones on which all neighbors of the same rank agree."""
    shape = leaf.layer_shape
    neighbor_shapes = [neighbor.layer_shape for neighbor in neighbors]
    stack_shapes = [other for other in neighbor_shapes if len(other) == len(shape) and len(squeeze_shape(other)) > 2]
    common_axes = [axis for axis in range(len(shape)) if all(other[axis] == shape[axis] for other in stack_shapes)]
    stack_rank = len(shape) - 2
    smallest_axes = sorted(common_axes, key=lambda axis: shape[axis])[:stack_rank]
    return set(smallest_axes) == set(range(stack_rank))
