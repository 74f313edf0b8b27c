"""Handlers for the primitives that use a parameter as a matrix."""

from typing import Any

from jax.extend.core import JaxprEqn

from jaxopt_lite.model import names
from jaxopt_lite.model.jaxpr.indexing import index_axes
from jaxopt_lite.model.jaxpr.interpreter import (
    AbstractValue,
    Handlers,
    JaxprInterpreter,
    Product,
    Values,
    get_rank,
    get_shape,
)
from jaxopt_lite.model.jaxpr.param_views import AxisSources, drop_axes, merge_views
from jaxopt_lite.model.jaxpr.use_graph import ROOT_VERTEX
from jaxopt_lite.model.leaf import Leaf


def _handle_dot_general(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    return [_evaluate_dot(interpreter, eqn, operands, *eqn.params["dimension_numbers"])]


def _handle_ragged_dot_general(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    tokens, experts, group_sizes = operands
    dimension_numbers = eqn.params["ragged_dot_dimension_numbers"]
    experts_shape = get_shape(eqn.invars[1])
    if list(dimension_numbers.rhs_group_dimensions) != [0] or len(experts_shape) != 3:
        return interpreter.handle_default(eqn, operands)
    expert_index = group_sizes._replace(is_data=True)
    expert = index_axes(interpreter, experts, experts_shape, {0: expert_index}, [group_sizes])
    result = _evaluate_dot(interpreter, eqn, [tokens, expert], *dimension_numbers.dot_dimension_numbers)
    return [result._replace(views=result.live_views)]


def _evaluate_dot(
    interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values, contracting_axes: Any, batch_axes: Any
) -> AbstractValue:
    free_axes = [drop_axes([*contracting_axes[side], *batch_axes[side]], get_rank(eqn.invars[side])) for side in (0, 1)]
    # The result has the batch axes, then the free axes of the left operand, then those of the right operand.
    sources = [
        [*([axis] for axis in batch_axes[0]), *free_axes[0], *([] for _ in free_axes[1])],
        [*([axis] for axis in batch_axes[1]), *([] for _ in free_axes[0]), *free_axes[1]],
    ]
    scores = [
        max((_score_weight(interpreter.leaves[view.path]) for view in operand.live_views), default=0)
        for operand in operands
    ]
    if scores[0] == scores[1]:
        # The operands are two activations, or the two factors of a weight.
        return interpreter.merge_values(list(map(AbstractValue.move_axes, operands, sources, strict=True)))
    side = scores.index(max(scores))
    weight = operands[side]
    if any(view.get_param_axes(batch_axes[side]) for view in weight.live_views):
        for operand, axes in zip(operands, batch_axes, strict=True):
            for view in operand.views:
                interpreter.stack_axes[view.path] |= view.get_param_axes(axes)
    output_axes = [axis for (axis,) in free_axes[side]]
    return _apply_weight(interpreter, weight, operands[1 - side], contracting_axes[side], output_axes, sources[side])


def _score_weight(leaf: Leaf) -> int:
    """Rank `leaf` as the weight of a product. The other operand can be a parameter too, such as learned queries."""
    if leaf.role != "weight":
        return 0 if leaf.role in ("bias", "norm") else 1
    return 3 if leaf.low_rank or names.MATRIX.intersection(leaf.name_tokens) else 2


def _handle_convolution(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    images, kernel = operands
    if not kernel.live_views:
        return interpreter.handle_default(eqn, operands)
    lhs_spec, (output_axis, *input_axes), out_spec = eqn.params["dimension_numbers"]
    group_count = eqn.params["feature_group_count"]
    if group_count > 1:
        # `vmap` folds the members of an ensemble into the feature groups.
        for operand, feature_axis in ((kernel, output_axis), (images, lhs_spec[1])):
            for view in operand.views:
                param_axes = view.get_param_axes([feature_axis])
                if len(param_axes) > 1 and group_count % view.shape[min(param_axes)] == 0:
                    interpreter.stack_axes[view.path].add(min(param_axes))
    sources = [[output_axis] if axis == out_spec[1] else [] for axis in range(len(out_spec))]
    return [_apply_weight(interpreter, kernel, images, input_axes, [output_axis], sources, group_count)]


def _apply_weight(
    interpreter: JaxprInterpreter,
    weight: AbstractValue,
    operand: AbstractValue,
    input_axes: list[int],
    output_axes: list[int],
    sources: AxisSources,
    group_count: int = 1,
) -> AbstractValue:
    """Record the product of `weight` and `operand`. `sources` maps the axes of `weight` to those of the result."""
    parent = interpreter.consume_params(operand, [weight.vertex]).vertex
    uses = []
    result_views = []
    for view in weight.live_views:
        is_first_data_use = operand.is_data and view.path not in interpreter.paths_applied_to_data
        param_outputs = view.get_param_axes(output_axes)
        if is_first_data_use or view.path not in interpreter.products:
            interpreter.products[view.path] = Product(view.get_param_axes(input_axes), param_outputs, group_count)
        # Spectral normalization multiplies by a weight earlier, but only to rescale it.
        replace_first_use = is_first_data_use and weight.vertex != ROOT_VERTEX
        uses.append(interpreter.graph.add_use(view, parent, len(view.shape) > 1, replace_first_use))
        if len(param_outputs) > 1:
            # A later product may show that one of these axes indexes experts or ensemble members.
            result_views.append(view.move_axes(sources)._replace(is_consumed=True))
    if operand.is_data:
        interpreter.paths_applied_to_data |= {view.path for view in weight.live_views}
    vertex = interpreter.graph.join_vertices(uses)
    return AbstractValue(merge_views(result_views), vertex, operand.is_data or weight.is_data)


HANDLERS: Handlers = {
    "dot_general": _handle_dot_general,
    "ragged_dot_general": _handle_ragged_dot_general,
    "conv_general_dilated": _handle_convolution,
}
