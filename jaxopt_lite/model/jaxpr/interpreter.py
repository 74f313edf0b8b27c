"""An abstract interpreter for jaxprs that records where and how each parameter is used."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxopt_lite.model.jaxpr.constants import evaluate_constant, read_constant
from jaxopt_lite.model.jaxpr.param_views import AxisSources, ParamView, get_axis_sources, merge_views
from jaxopt_lite.model.jaxpr.use_graph import ROOT_VERTEX, UseGraph
from jaxopt_lite.model.leaf import Leaf


class AbstractValue(NamedTuple):
    """The parameters and dependencies of one array."""

    views: tuple[ParamView, ...] = ()
    vertex: int = ROOT_VERTEX
    """The vertex of the use graph that the array depends on."""
    is_data: bool = False
    """Whether the array depends on the model's inputs."""
    constant: np.ndarray | None = None
    """The value of a small integer array that depends on neither parameters nor inputs."""

    @property
    def scalar(self) -> int | None:
        return int(self.constant) if self.constant is not None and not self.constant.ndim else None

    @property
    def live_views(self) -> tuple[ParamView, ...]:
        return tuple(view for view in self.views if not view.is_consumed)

    def move_axes(self, sources: AxisSources) -> AbstractValue:
        return self._replace(views=tuple(view.move_axes(sources) for view in self.views))

    def select_index(self, axis: int, size: int, index: int) -> AbstractValue:
        views = (view.select_index(axis, size, index) for view in self.views)
        return self._replace(views=tuple(filter(None, views)), constant=None)

    def reorder_axis(self, axis: int, size: int, order: Sequence[int] | None) -> AbstractValue:
        views = (view.reorder_axis(axis, size, order) for view in self.views)
        return self._replace(views=tuple(filter(None, views)), constant=None)

    def mark_ambiguous(self) -> AbstractValue:
        return self._replace(views=tuple(view._replace(is_ambiguous=True) for view in self.views))


class Product(NamedTuple):
    """The axes of a parameter that a matmul or convolution contracts (`inputs`) and produces (`outputs`)."""

    inputs: frozenset[int]
    outputs: frozenset[int]
    feature_group_count: int = 1


type Values = list[AbstractValue]
type Handlers = dict[str, Callable[[JaxprInterpreter, JaxprEqn, Values], Values]]
"""By primitive name, the function that computes the results of an equation from its operands."""


class JaxprInterpreter:
    def __init__(self, leaves: dict[str, Leaf], handlers: Handlers) -> None:
        self.leaves = leaves
        self.handlers = handlers
        self.graph = UseGraph()
        self.products: dict[str, Product] = {}
        self.stack_axes: dict[str, set[int]] = defaultdict(set)
        self.lookup_table_paths: set[str] = set()
        self.paths_applied_to_data: set[str] = set()

    def evaluate_jaxpr(self, jaxpr: Jaxpr | ClosedJaxpr, operands: Values) -> Values:
        constants = getattr(jaxpr, "consts", ())
        jaxpr = jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr
        environment: dict[Any, AbstractValue] = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, value in zip(jaxpr.constvars, constants, strict=False):
            environment[variable] = AbstractValue(constant=read_constant(value))

        def read_atom(atom: Any) -> AbstractValue:
            if isinstance(atom, Literal):
                return AbstractValue(constant=read_constant(atom.val))
            return environment.get(atom, AbstractValue())

        for eqn in jaxpr.eqns:
            handler = self.handlers.get(eqn.primitive.name, JaxprInterpreter.handle_default)
            inputs = list(map(read_atom, eqn.invars))
            constant = evaluate_constant(eqn, [value.constant for value in inputs])
            results = handler(self, eqn, inputs) if constant is None else [AbstractValue(constant=constant)]
            environment.update(zip(eqn.outvars, results, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    def consume_params(self, value: AbstractValue, dependencies: Iterable[int] = ()) -> AbstractValue:
        """Record a non-matmul use, after the vertices `dependencies`, of each live view of `value`."""
        parent = self.graph.join_vertices([value.vertex, *dependencies])
        uses = [self.graph.add_use(view, parent, is_matmul=False) for view in value.live_views]
        consumed_views = tuple(view for view in value.views if view.is_consumed)
        return AbstractValue(consumed_views, self.graph.join_vertices(uses or [parent]), value.is_data)

    def merge_values(self, values: Values) -> AbstractValue:
        """Combine arrays of equal rank. Parameters stay live, as in weight normalization, until combined with data."""
        views = merge_views(view for value in values for view in value.views)
        vertex = self.graph.join_vertices(value.vertex for value in values)
        merged = AbstractValue(views, vertex, any(value.is_data for value in values))
        has_activation = any(value.is_data and not value.live_views for value in values)
        return self.consume_params(merged) if has_activation and merged.live_views else merged

    def handle_default(self, eqn: JaxprEqn, operands: Values) -> Values:
        """Evaluate a primitive that has no entry in `handlers`."""
        subjaxprs = list(jaxprs_in_params(eqn.params))
        if len(subjaxprs) == 1 and _get_rank_signature(subjaxprs[0]) == _get_rank_signature(eqn):
            return self.evaluate_jaxpr(subjaxprs[0], operands)  # `jit`, `remat`, `shard_map` or a custom derivative.
        if len(operands) > 1 and list(map(get_shape, eqn.invars)) == list(map(get_shape, eqn.outvars)):
            return operands  # A primitive such as `device_put` takes a pytree, and result i depends on operand i only.
        return self.merge_operands(eqn, operands)

    def merge_operands(self, eqn: JaxprEqn, operands: Values) -> Values:
        """Return results that each depend on all operands."""
        return [self.merge_values(align_operands(eqn, operands, get_shape(result))) for result in eqn.outvars]


def align_operands(eqn: JaxprEqn, operands: Values, result_shape: tuple[int, ...]) -> Values:
    """Map the axes of each operand to those of the result of `eqn` that has `result_shape`."""

    def align_operand(value: AbstractValue, shape: tuple[int, ...]) -> AbstractValue:
        if not value.views:
            return value
        if len(shape) == len(result_shape) and eqn.primitive.name not in ("reshape", "transpose", "broadcast_in_dim"):
            # A primitive such as `pad` or `tile` resizes an axis, and so changes the index of each layer on it.
            for axis, size in enumerate(shape):
                if size != result_shape[axis] and min(size, result_shape[axis]) > 1:
                    value = value.reorder_axis(axis, size, None)
        return value.move_axes(get_axis_sources(eqn, shape, result_shape))

    return [align_operand(value, get_shape(atom)) for value, atom in zip(operands, eqn.invars, strict=True)]


def get_shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def get_rank(atom: Any) -> int:
    return len(get_shape(atom))


def _get_rank_signature(function: Jaxpr | JaxprEqn) -> tuple[list[int], list[int]]:
    return list(map(get_rank, function.invars)), list(map(get_rank, function.outvars))
