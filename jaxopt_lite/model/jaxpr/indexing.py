"""Handlers for the primitives that stack, reorder or index parameters."""

import itertools

import numpy as np
from jax.extend.core import JaxprEqn

from jaxopt_lite.model.jaxpr.interpreter import (
    AbstractValue,
    Handlers,
    JaxprInterpreter,
    Values,
    align_operands,
    get_rank,
    get_shape,
)
from jaxopt_lite.model.jaxpr.param_views import DATA_DEPENDENT, MAX_LAYER_COUNT, OUT_OF_RANGE, UNKNOWN, drop_axes


def _handle_stack(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    values = align_operands(eqn, operands, get_shape(eqn.outvars[0]))
    return [_concatenate_values(interpreter, values, eqn.params["axis"], [1] * len(values))]


def _handle_concatenate(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    axis = eqn.params["dimension"]
    return [_concatenate_values(interpreter, operands, axis, [get_shape(atom)[axis] for atom in eqn.invars])]


def _concatenate_values(interpreter: JaxprInterpreter, values: Values, axis: int, sizes: list[int]) -> AbstractValue:
    """Concatenate `values`, whose lengths on `axis` are `sizes`."""
    total_size = sum(sizes)
    if total_size == len(values):
        values = [value._replace(views=value.live_views) for value in values]
    padded_values = []
    start = 0
    for value, size in zip(values, sizes, strict=True):
        order = None
        if total_size <= MAX_LAYER_COUNT:
            order = [OUT_OF_RANGE] * total_size
            order[start : start + size] = range(size)
        padded_values.append(value.reorder_axis(axis, size, order))
        start += size
    return interpreter.merge_values(padded_values)


def _handle_unstack(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    shape = get_shape(eqn.invars[0])
    return [take_index(operands[0], shape, eqn.params["axis"], index) for index in range(len(eqn.outvars))]


def _handle_split(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    axis = eqn.params["axis"]
    bounds = [0, *itertools.accumulate(map(int, eqn.params["sizes"]))]
    return [_select_range(operands[0], axis, bounds[-1], range(*pair)) for pair in itertools.pairwise(bounds)]


def _select_range(value: AbstractValue, axis: int, size: int, indices: range | None) -> AbstractValue:
    """Select `indices` from an axis of length `size`. `indices=None` is a range whose start is unknown."""
    if indices == range(size):
        return value
    # Parameters that were concatenated without an index map, as by `ravel_pytree`, cannot be separated again.
    unmapped_paths = {
        view.path
        for view in value.live_views
        for index_map in view.index_maps
        if index_map.axis in view.axes[axis] and not index_map.indices
    }
    if len(unmapped_paths) > 1:
        value = value.mark_ambiguous()
    if indices is not None and len(indices) == 1:
        return value.select_index(axis, size, indices[0])
    return value.reorder_axis(axis, size, indices)


def _handle_reverse(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    (value,) = operands
    shape = get_shape(eqn.invars[0])
    for axis in eqn.params["dimensions"]:
        value = value.reorder_axis(axis, shape[axis], range(shape[axis])[::-1])
    return [value]


def _handle_slice(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    (value,) = operands
    shape = get_shape(eqn.invars[0])
    strides = eqn.params["strides"] or [1] * len(shape)
    ranges = map(range, eqn.params["start_indices"], eqn.params["limit_indices"], strides, strict=True)
    for axis, indices in enumerate(ranges):
        value = _select_range(value, axis, shape[axis], indices)
    return [value]


def _handle_dynamic_slice(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    value, *starts = operands
    shape = get_shape(eqn.invars[0])
    indices_by_axis = {}
    for axis, (size, slice_size) in enumerate(zip(shape, get_shape(eqn.outvars[0]), strict=True)):
        start = starts[axis].scalar
        if size > slice_size == 1:
            indices_by_axis[axis] = starts[axis]
        elif size > slice_size and start is None:
            value = _select_range(value, axis, size, None)
        elif start is not None:
            start = min(max(0, start), size - slice_size)
            value = _select_range(value, axis, size, range(start, start + slice_size))
    return [index_axes(interpreter, value, shape, indices_by_axis, starts)]


def _handle_gather(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    value, indices = operands
    dimensions, slice_sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    shape = get_shape(eqn.invars[0])
    result_rank = get_rank(eqn.outvars[0])
    indexed_axes = [axis for axis in dimensions.start_index_map if shape[axis] > slice_sizes[axis] == 1]
    if len(indexed_axes) == 1 and indices.constant is not None and indices.constant.shape[1:] == (1,):
        # A constant index vector, as in `stack[permutation]`, only reorders the layers.
        (axis,) = indexed_axes
        order = indices.constant[:, 0].tolist()
        other_axes = [other for other in range(result_rank) if other != axis]
        preserves_axes = result_rank == len(shape) and list(dimensions.offset_dims) == other_axes
        is_in_range = all(0 <= index < shape[axis] for index in order)
        if preserves_axes and is_in_range and not _find_tables(interpreter, value, 1):
            return [value.reorder_axis(axis, shape[axis], order)]
    for axis in dimensions.start_index_map:
        if shape[axis] > slice_sizes[axis] > 1:
            value = value.reorder_axis(axis, shape[axis], None)
    value = index_axes(interpreter, value, shape, dict.fromkeys(indexed_axes, indices), [indices])
    offset_sources = drop_axes(dimensions.collapsed_slice_dims + dimensions.operand_batching_dims, len(shape))
    sources = dict(zip(dimensions.offset_dims, offset_sources, strict=True))
    return [value.move_axes([sources.get(axis, []) for axis in range(result_rank)])]


def _handle_sort(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    axis = eqn.params["dimension"]
    size = get_shape(eqn.invars[0])[axis]
    return interpreter.merge_operands(eqn, [operand.reorder_axis(axis, size, None) for operand in operands])


def _handle_scatter(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    """Evaluate a primitive that writes its other operands into the first, at indices that are not tracked."""
    target, *updates = operands
    # A token or a bias that is written into an activation is consumed there, so its index does not matter.
    is_activation = target.is_data and not target.live_views
    if not is_activation:
        updates = [update.mark_ambiguous() for update in updates]
    return interpreter.merge_operands(eqn, [target, *updates])


def _find_tables(interpreter: JaxprInterpreter, value: AbstractValue, axis_count: int) -> set[str]:
    """Return the matrices in `value` of which at most a vector remains when `axis_count` axes are indexed."""
    matrix_views = [view for view in value.live_views if interpreter.leaves[view.path].axes.outputs]
    return {view.path for view in matrix_views if sum(map(bool, view.axes)) - axis_count < 2}


def index_axes(
    interpreter: JaxprInterpreter,
    value: AbstractValue,
    shape: tuple[int, ...],
    indices_by_axis: dict[int, AbstractValue],
    dependencies: Values,
) -> AbstractValue:
    """Index `value`, which has `shape`, to select a layer, an expert or a row of a lookup table."""
    is_data = any(operand.is_data for operand in (value, *dependencies))
    vertex = interpreter.graph.join_vertices(operand.vertex for operand in (value, *dependencies))
    table_paths = _find_tables(interpreter, value, len(indices_by_axis))
    if table_paths and any(index.scalar is None for index in indices_by_axis.values()):
        interpreter.lookup_table_paths |= table_paths
        return interpreter.consume_params(value, [vertex])._replace(is_data=is_data)
    for axis, index in indices_by_axis.items():
        placeholder = DATA_DEPENDENT if index.is_data else UNKNOWN
        value = value.select_index(axis, shape[axis], placeholder if index.scalar is None else index.scalar)
    return value._replace(vertex=vertex, is_data=is_data, constant=None)


def take_index(value: AbstractValue, shape: tuple[int, ...], axis: int, index: int) -> AbstractValue:
    """Select `index` on `axis` of `value`, which has `shape`, and remove that axis."""
    if value.constant is not None and index >= 0:
        return AbstractValue(constant=np.asarray(value.constant.take(index, axis)))
    return value.select_index(axis, shape[axis], index).move_axes(drop_axes([axis], len(shape)))


HANDLERS: Handlers = {
    "concatenate": _handle_concatenate,
    "unstack": _handle_unstack,
    "split": _handle_split,
    "slice": _handle_slice,
    "dynamic_slice": _handle_dynamic_slice,
    "gather": _handle_gather,
    "stack": _handle_stack,
    "rev": _handle_reverse,
    "sort": _handle_sort,
    "scatter": _handle_scatter,
    "dynamic_update_slice": _handle_scatter,
}
