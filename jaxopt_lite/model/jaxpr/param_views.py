"""Track a parameter's axes through the operations that only rearrange or rescale it."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

type AxisSources = Sequence[Sequence[int]]
"""For each axis of a result, the axes of an operand that map to it."""

DATA_DEPENDENT = -1
"""An index that depends on the model's inputs, as that of a routed expert does."""
UNKNOWN = -2
"""An index that does not depend on the inputs, but could not be evaluated."""
OUT_OF_RANGE = -3
"""An index outside the parameter."""

MAX_LAYER_COUNT = 1024
"""A longer axis or loop is assumed not to run over layers."""


class AxisIndex(NamedTuple):
    """The index `value` into an axis of length `size`, which is the parameter's `axis` or a reshaped factor of it."""

    axis: int
    size: int
    value: int


class IndexMap(NamedTuple):
    """How an array reorders one axis of a parameter."""

    axis: int
    indices: tuple[int, ...]
    """The parameter's index at each index of the array. Empty if unknown."""


class ParamView(NamedTuple):
    """The mapping from an intermediate array to a parameter that it contains."""

    path: str
    shape: tuple[int, ...]
    """The shape of the parameter."""
    axes: tuple[frozenset[int], ...]
    """For each array axis, the parameter axes that map to it. `~k` means that the parameter is stacked at index k."""
    indices: tuple[AxisIndex, ...] = ()
    """The indices that select this slice of the parameter."""
    is_consumed: bool = False
    """Whether the array is an activation, which only inherits `axes` from the parameter."""
    index_maps: frozenset[IndexMap] = frozenset()
    """One for each axis of the parameter that was sliced, reversed, permuted or concatenated."""
    is_ambiguous: bool = False
    """Whether it is unknown which layers, or which of several parameters, the array contains."""

    def get_index_map(self, param_axis: int) -> IndexMap | None:
        return next((index_map for index_map in self.index_maps if index_map.axis == param_axis), None)

    def get_param_axes(self, axes: Iterable[int]) -> frozenset[int]:
        return frozenset(entry for axis in axes for entry in self.axes[axis] if entry >= 0)

    def get_stack_indices(self, axis: int) -> set[int]:
        """Return the indices on the array's `axis` at which the parameter was stacked with other arrays."""
        return {~entry for entry in self.axes[axis] if entry < 0}

    def replace_axis(self, axis: int, entries: Iterable[int]) -> ParamView:
        return self._replace(axes=(*self.axes[:axis], frozenset(entries), *self.axes[axis + 1 :]))

    def move_axes(self, sources: AxisSources) -> ParamView:
        # Transposing the axes into which a reshape split one parameter axis permutes the indices of that axis.
        permuted_axes: set[int] = set()
        for first, second in itertools.combinations(itertools.chain.from_iterable(sources), 2):
            if first > second and not self.is_consumed:
                permuted_axes |= self.get_param_axes([first]) & self.get_param_axes([second])
        index_maps = {index_map for index_map in self.index_maps if index_map.axis not in permuted_axes}
        index_maps |= {IndexMap(axis, ()) for axis in permuted_axes}
        axes = tuple(frozenset().union(*(self.axes[axis] for axis in group)) for group in sources)
        return self._replace(axes=axes, index_maps=frozenset(index_maps))

    def select_index(self, axis: int, size: int, index: int) -> ParamView | None:
        """Return the view at `index` on `axis`, which keeps size 1, or `None` if the parameter is not at `index`."""
        stack_indices = self.get_stack_indices(axis)
        if index >= 0 and stack_indices and index not in stack_indices:
            return None
        param_axes = self.get_param_axes([axis])
        indices = self.indices
        if len(param_axes) == 1 and not self.is_consumed:
            # If a reshape split the parameter axis, indices combine only from the outermost factor inwards.
            is_inner_factor = param_axes & self.get_param_axes(range(axis)) and index != DATA_DEPENDENT
            param_index = self._resolve_index(min(param_axes), size, UNKNOWN if is_inner_factor else index)
            if param_index.value == OUT_OF_RANGE:
                return None
            indices += (param_index,)
        # After `stack[permutation]`, the indexed axis is no longer a parameter axis.
        is_gathered = not self.axes[axis] and size > 1 and any(previous.value < 0 for previous in self.indices)
        is_merged = len(param_axes) > 1 and len(self.shape) > 3 and index != DATA_DEPENDENT
        is_ambiguous = self.is_ambiguous or is_gathered or is_merged or (bool(stack_indices) and index == UNKNOWN)
        return self.replace_axis(axis, ())._replace(indices=indices, is_ambiguous=is_ambiguous)

    def _resolve_index(self, param_axis: int, size: int, index: int) -> AxisIndex:
        """Convert `index`, on an array axis of length `size`, to an index into the parameter."""
        index_map = self.get_index_map(param_axis)
        if index_map is None:
            return AxisIndex(param_axis, size, index)
        if index >= 0:
            index = index_map.indices[index] if index < size == len(index_map.indices) else UNKNOWN
        return AxisIndex(param_axis, self.shape[param_axis], index)

    def reorder_axis(self, axis: int, size: int, order: Sequence[int] | None) -> ParamView | None:
        """Return the view of an array whose index `i` on `axis` is index `order[i]` of an axis of length `size`.

        An entry of `order` may be `OUT_OF_RANGE`, and `order=None` is an unknown reordering. The result is `None` if
        `order` selects nothing of the parameter.
        """
        if order is not None and len(order) > MAX_LAYER_COUNT:
            order = None
        if self.is_consumed or (order is None and not self.axes[axis]):
            return self
        stack_indices = self.get_stack_indices(axis)
        if param_axes := self.get_param_axes([axis]):
            param_order = order if len(param_axes) == 1 else None
            index_maps = {index_map for index_map in self.index_maps if index_map.axis not in param_axes}
            index_maps |= {self._compose_index_map(param_axis, size, param_order) for param_axis in param_axes}
            if any(set(index_map.indices) == {OUT_OF_RANGE} for index_map in index_maps):
                return None
            is_ambiguous = self.is_ambiguous or bool(stack_indices)
            return self._replace(index_maps=frozenset(index_maps), is_ambiguous=is_ambiguous)
        if order is None:
            return self._replace(is_ambiguous=True)
        entries = [~target for target, source in enumerate(order) if source in (stack_indices or range(size))]
        return self.replace_axis(axis, entries) if entries else None

    def _compose_index_map(self, param_axis: int, size: int, order: Sequence[int] | None) -> IndexMap:
        previous = self.get_index_map(param_axis)
        indices = previous.indices if previous else range(self.shape[param_axis])
        if order is None or len(indices) != size:
            return IndexMap(param_axis, ())
        return IndexMap(param_axis, tuple(indices[index] if index >= 0 else index for index in order))


def merge_views(views: Iterable[ParamView]) -> tuple[ParamView, ...]:
    """Merge the views that differ only in `axes`, such as those of a weight and of its norm."""
    merged: dict[ParamView, ParamView] = {}
    for view in views:
        key = view._replace(axes=())
        previous = merged.get(key, view)
        merged[key] = view._replace(axes=tuple(map(operator.or_, previous.axes, view.axes, strict=False)))
    return tuple(view for view in merged.values() if any(view.axes) or not view.is_consumed)


def drop_axes(axes: Iterable[int], rank: int) -> list[list[int]]:
    """Return the axis sources of an operation that removes `axes` from an operand of rank `rank`."""
    return [[axis] for axis in range(rank) if axis not in axes]


def insert_axis(axis: int, rank: int) -> list[list[int]]:
    """Return the axis sources of an operation that inserts `axis` into an operand of rank `rank`."""
    sources = drop_axes((), rank)
    sources.insert(axis, [])
    return sources


def get_axis_sources(eqn: JaxprEqn, operand_shape: tuple[int, ...], result_shape: tuple[int, ...]) -> AxisSources:
    """Return how `eqn` maps the axes of an operand. For an unknown primitive that changes the rank, none is mapped."""
    name, params = eqn.primitive.name, eqn.params
    operand_rank, result_rank = len(operand_shape), len(result_shape)
    if name == "transpose":
        return [[axis] for axis in params["permutation"]]
    if name == "broadcast_in_dim":
        targets = list(params["broadcast_dimensions"])
        return [[targets.index(axis)] if axis in targets else [] for axis in range(result_rank)]
    if name == "reshape":
        return _get_reshape_sources(operand_shape, result_shape, params["dimensions"] or range(operand_rank))
    if name == "stack":
        return insert_axis(params["axis"], operand_rank)
    if operand_rank == result_rank:
        return drop_axes((), operand_rank)
    dropped_axes = params.get("axes", params.get("dimensions")) or ((params["axis"],) if "axis" in params else ())
    sources = drop_axes(dropped_axes, operand_rank)
    return sources if len(sources) == result_rank else [[] for _ in result_shape]


def _get_reshape_sources(
    operand_shape: tuple[int, ...], result_shape: tuple[int, ...], order: Sequence[int]
) -> AxisSources:
    """Each axis spans an interval of cumulative sizes. An operand axis maps to the result axes that it overlaps."""

    def get_intervals(shape: Iterable[int]) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))

    operand_intervals = dict(zip(order, get_intervals(operand_shape[axis] for axis in order), strict=True))
    return [
        [axis for axis, (low, high) in operand_intervals.items() if max(low, start) < min(high, end)]
        for start, end in get_intervals(result_shape)
    ]
