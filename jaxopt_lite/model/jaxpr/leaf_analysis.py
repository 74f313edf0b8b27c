"""Derive each leaf's axes, depth and head flag from the uses that the interpreter recorded."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxopt_lite.base.frozen import FrozenRecord
from jaxopt_lite.model.jaxpr.interpreter import JaxprInterpreter
from jaxopt_lite.model.jaxpr.param_views import UNKNOWN, AxisIndex
from jaxopt_lite.model.jaxpr.use_graph import DepthLevel, ParamSlice, ParamUse
from jaxopt_lite.model.leaf import Axes, Leaf
from jaxopt_lite.model.modules import Module, get_input_channels

_FACTOR_NAME = re.compile(r"(.*(?:lora|[^a-z])|)(?:a|b|down|up)(?![a-z])", re.IGNORECASE)
"""Matches a path up to the last token that names one factor of an adapter."""


class LeafAnalysis(FrozenRecord):
    """The properties of one leaf, with `None` where the jaxpr does not determine them. Field names are config keys."""

    path: str
    shape: tuple[int, ...]
    stack: tuple[int, ...] | None = None
    inputs: tuple[int, ...] | None = None
    outputs: tuple[int, ...] | None = None
    below: Any = None
    """The distance to the output in depth levels. For stacked layers, nested tuples that broadcast against the leaf."""
    head: bool = False
    depthwise: bool = False
    is_ambiguous: bool = False
    """Whether the outputs depend on the leaf at a depth that the jaxpr does not determine."""


class _InferredAxes(NamedTuple):
    stack: tuple[int, ...] | None = None
    inputs: tuple[int, ...] | None = None
    outputs: tuple[int, ...] | None = None


def analyze_uses(interpreter: JaxprInterpreter, output_vertex: int) -> list[LeafAnalysis]:
    leaves = interpreter.leaves
    blocks_by_path = {
        leaf.path: block for block in Module(list(leaves.values())).find_blocks() for leaf in block.leaves
    }
    slice_distances = _compute_slice_distances(interpreter, output_vertex, blocks_by_path)
    distances = _collect_distances(slice_distances, leaves)
    used_paths = {param_slice.path for param_slice in slice_distances}
    indexed_axes: dict[str, set[int]] = defaultdict(set)
    for path, indices in slice_distances:
        indexed_axes[path].update(_combine_indices(indices, leaves[path]))
    axes = {path: _infer_axes(leaf, interpreter, indexed_axes[path]) for path, leaf in leaves.items()}

    # An adapter is an output layer if a factor is among the last matrices, and no such factor ends a block.
    last_paths = interpreter.graph.find_last_matrices(output_vertex)
    block_outputs = [
        path for path in last_paths if _is_block_output(leaves[path], axes[path], blocks_by_path.get(path))
    ]
    output_layer_keys = {_get_layer_key(leaves[path]) for path in last_paths}
    output_layer_keys -= {_get_layer_key(leaves[path]) for path in block_outputs}

    def analyze_leaf(leaf: Leaf) -> LeafAnalysis:
        path = leaf.path
        create_analysis = partial(LeafAnalysis, path, leaf.shape, *axes[path])
        if path in interpreter.graph.ambiguous_paths:
            return create_analysis(is_ambiguous=True)
        is_depthwise = _is_depthwise(leaf, axes[path], interpreter)
        if path not in distances:
            return create_analysis(depthwise=is_depthwise, is_ambiguous=path in used_paths)
        is_last_layer = _get_layer_key(leaf) in output_layer_keys and not np.any(distances[path])
        is_head = is_last_layer and leaf.role == "weight" and not is_depthwise
        return create_analysis(below=np.asarray(distances[path]).tolist(), head=is_head, depthwise=is_depthwise)

    return list(map(analyze_leaf, leaves.values()))


def _compute_slice_distances(
    interpreter: JaxprInterpreter, output_vertex: int, blocks_by_path: dict[str, Module]
) -> dict[ParamSlice, int]:
    """Return the distance of each slice. A repeated block, or one layer of a stack, counts as one level."""

    def get_layer_level(use: ParamUse) -> DepthLevel | None:
        leaf = interpreter.leaves[use.param_slice.path]
        if use.is_repeat:
            return DepthLevel("tied head") if use.is_matmul and leaf.path in interpreter.lookup_table_paths else None
        if leaf.low_rank:
            return DepthLevel(("adapter", _get_layer_key(leaf)))
        return DepthLevel(use.param_slice) if use.is_matmul or leaf.axes.outputs else None

    # With one level per layer, distances vary along an axis of stacked layers, but not along an ensemble axis.
    compute_distances = partial(interpreter.graph.compute_distances_to_output, output_vertex)
    layer_distances = _collect_distances(compute_distances(get_layer_level), interpreter.leaves)

    def get_block_level(use: ParamUse) -> DepthLevel | None:
        path, indices = use.param_slice
        if use.is_repeat or path not in layer_distances:
            return get_layer_level(use)
        shape = np.shape(layer_distances[path])
        if layer_index := tuple((index.size, index.value) for index in indices if shape and shape[index.axis] > 1):
            return DepthLevel(layer_index, is_block=True)
        return DepthLevel(id(blocks_by_path[path]), is_block=True) if path in blocks_by_path else get_layer_level(use)

    return compute_distances(get_block_level)


def _is_block_output(leaf: Leaf, axes: _InferredAxes, block: Module | None) -> bool:
    """Return whether the output width of `leaf` is the input width of a layer in its `block`."""
    if not axes.outputs or block is None:
        return False
    return any(leaf.count_elements(axes.outputs) == block.get_widths(matrix).input for matrix in block.matrices)


def _is_depthwise(leaf: Leaf, axes: _InferredAxes, interpreter: JaxprInterpreter) -> bool:
    if not axes.inputs or not axes.outputs:
        return False
    group_count = interpreter.products[leaf.path].feature_group_count // leaf.count_elements(axes.stack or ())
    return group_count > 1 and get_input_channels(replace(leaf, axes=Axes((), axes.inputs, axes.outputs))) == 1


def _get_layer_key(leaf: Leaf) -> str:
    """Return the path of `leaf`, or for both factors of an adapter the same string."""
    return _FACTOR_NAME.sub(r"\1*", leaf.path, count=1) if leaf.low_rank else leaf.path


def _combine_indices(indices: tuple[AxisIndex, ...], leaf: Leaf) -> dict[int, int]:
    """Return the index on each fully indexed axis of `leaf`. After a reshape, one axis can have several `indices`."""
    indices_by_axis = {}
    for axis in {index.axis for index in indices}:
        _, sizes, values = zip(*(index for index in indices if index.axis == axis), strict=True)
        if math.prod(sizes) == leaf.shape[axis]:
            indices_by_axis[axis] = min(values) if min(values) < 0 else int(np.ravel_multi_index(values, sizes))
    return indices_by_axis


def _collect_distances(slice_distances: dict[ParamSlice, int], leaves: dict[str, Leaf]) -> dict[str, Any]:
    """Return the distance of each leaf: a number, or an array if its slices differ. Omit ambiguous stacks."""
    slices_by_path = defaultdict(list)
    for (path, indices), distance in slice_distances.items():
        slices_by_path[path].append((_combine_indices(indices, leaves[path]), distance))
    return {
        path: _merge_distances(slices, leaves[path])
        for path, slices in slices_by_path.items()
        if len(leaves[path].shape) <= 2 or not any(UNKNOWN in indices.values() for indices, _ in slices)
    }


def _merge_distances(slices: list[tuple[dict[int, int], int]], leaf: Leaf) -> Any:
    """Merge the (indices by axis, distance) pairs of `leaf`. Where slices overlap, the maximum distance applies."""
    max_distance = max(distance for _, distance in slices)
    if leaf.role == "embedding":
        return max_distance
    axes = {axis for indices, _ in slices for axis, index in indices.items() if index >= 0}
    distances = np.full([size if axis in axes else 1 for axis, size in enumerate(leaf.shape)], max_distance)
    for indices, distance in sorted(slices, key=lambda pair: pair[1]):
        key = tuple(
            indices[axis] if axis in axes and axis in indices else slice(None) for axis in range(distances.ndim)
        )
        distances[key] = distance
    for axis in axes:
        if not np.ptp(distances, axis).any():
            distances = distances.take([0], axis)
    return distances if distances.size > 1 else max_distance


def _infer_axes(leaf: Leaf, interpreter: JaxprInterpreter, indexed_axes: set[int]) -> _InferredAxes:
    stack = indexed_axes | interpreter.stack_axes[leaf.path]
    stack_from_names = set(leaf.axes.stack)
    product = interpreter.products.get(leaf.path)
    if product is None or leaf.role == "embedding" or leaf.path in interpreter.lookup_table_paths:
        # A row of a lookup table is not a layer.
        min_layer_rank = 2 if leaf.axes.outputs else 0
        is_stack = stack and len(leaf.shape) - len(stack) >= min_layer_rank
        return _InferredAxes(tuple(sorted(stack | stack_from_names)) if is_stack else None)
    inputs = product.inputs - stack
    outputs = product.outputs - stack
    # These are axes of size 1, which a reshape does not track, and the inner axis of two low-rank factors.
    unassigned = frozenset(range(len(leaf.shape))) - stack - inputs - outputs
    if not outputs:
        outputs = unassigned
    elif not inputs:
        inputs = unassigned
    else:
        inputs |= unassigned - stack_from_names
        stack |= unassigned & stack_from_names
    if not inputs or not outputs or inputs & outputs:
        return _InferredAxes()
    # An ensemble axis whose members are only summed, or never combined, appears as an input or output axis.
    if inputs - stack_from_names and outputs - stack_from_names:
        stack |= stack_from_names
        inputs -= stack_from_names
        outputs -= stack_from_names
    return _InferredAxes(tuple(sorted(stack)), tuple(sorted(inputs)), tuple(sorted(outputs)))
