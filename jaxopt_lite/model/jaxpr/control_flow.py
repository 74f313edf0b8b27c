"""Handlers for branches and loops. A loop over layers is unrolled."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxopt_lite.model.jaxpr.indexing import take_index
from jaxopt_lite.model.jaxpr.interpreter import AbstractValue, Handlers, JaxprInterpreter, Values, get_rank, get_shape
from jaxopt_lite.model.jaxpr.param_views import MAX_LAYER_COUNT, UNKNOWN, insert_axis

_MIN_ITERATION_COUNT = 2
"""A loop that is not over layers is evaluated this many times, which exposes the dependencies through its carry."""


def _handle_cond(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    branch_index, *arguments = operands
    branch_results = [interpreter.evaluate_jaxpr(branch, arguments) for branch in eqn.params["branches"]]
    condition = interpreter.consume_params(branch_index)._replace(views=())
    return [interpreter.merge_values([*results, condition]) for results in zip(*branch_results, strict=True)]


def _handle_scan(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    # The operands are constants, carry and `xs`, and the results are carry and `ys`. Only `xs` and `ys` have a
    # different rank in `body`, which identifies them in every JAX version.
    carry_count = _count_equal_ranks(eqn.outvars, body.out_avals)
    xs_start = _count_equal_ranks(eqn.invars, body.in_avals)
    constants = operands[: xs_start - carry_count]
    xs = operands[xs_start:]
    has_weight_xs = any(interpreter.leaves[view.path].role == "weight" for value in xs for view in value.live_views)
    has_stacked_constant = any(
        _may_be_layer_stack(value, atom) and length in get_shape(atom)
        for value, atom in zip(constants, eqn.invars, strict=False)
    )
    is_layer_loop = length <= MAX_LAYER_COUNT and (has_weight_xs or has_stacked_constant)
    indices = list(range(length)) if is_layer_loop else [UNKNOWN] * _MIN_ITERATION_COUNT
    carry = _initialize_carry(operands[len(constants) : xs_start], operands, keep_counters=is_layer_loop)
    iteration_outputs = []
    for index in reversed(indices) if eqn.params["reverse"] else indices:
        slices = [
            take_index(value, get_shape(atom), 0, index) for value, atom in zip(xs, eqn.invars[xs_start:], strict=True)
        ]
        results = interpreter.evaluate_jaxpr(body, constants + carry + slices)
        carry = results[:carry_count]
        iteration_outputs.append(results[carry_count:])
    ys = []
    for index, result in enumerate(eqn.outvars[carry_count:]):
        sources = insert_axis(0, get_rank(result) - 1)
        ys.append(interpreter.merge_values([outputs[index].move_axes(sources) for outputs in iteration_outputs]))
    return carry + ys


def _count_equal_ranks(atoms: Sequence[Any], avals: Sequence[Any]) -> int:
    return sum(get_rank(atom) == len(getattr(aval, "shape", ())) for atom, aval in zip(atoms, avals, strict=True))


def _handle_while(interpreter: JaxprInterpreter, eqn: JaxprEqn, operands: Values) -> Values:
    body_start = eqn.params["cond_nconsts"]
    carry_start = body_start + eqn.params["body_nconsts"]

    def should_continue(carry: Values) -> bool:
        """Return `False` also if the condition is not a known constant."""
        (condition,) = interpreter.evaluate_jaxpr(eqn.params["cond_jaxpr"], operands[:body_start] + carry)
        return bool(condition.scalar)

    carry = _initialize_carry(operands[carry_start:], operands, keep_counters=True)
    is_layer_loop = any(map(_may_be_layer_stack, operands, eqn.invars, strict=True)) and should_continue(carry)
    carry = _initialize_carry(carry, operands, keep_counters=is_layer_loop)
    for _ in range(MAX_LAYER_COUNT if is_layer_loop else _MIN_ITERATION_COUNT):
        carry = interpreter.evaluate_jaxpr(eqn.params["body_jaxpr"], operands[body_start:carry_start] + carry)
        if is_layer_loop and not should_continue(carry):
            break
    return carry


def _may_be_layer_stack(value: AbstractValue, atom: Any) -> bool:
    return bool(value.live_views) and get_rank(atom) > 2


def _initialize_carry(carry: Values, operands: Values, keep_counters: bool) -> Values:
    """Mark a carry such as a zero initial state as data, if any of `operands` is data.

    The value of a counter is valid only if every iteration is evaluated, which `keep_counters` indicates.
    """
    has_data = any(operand.is_data for operand in operands)

    def initialize_value(value: AbstractValue) -> AbstractValue:
        is_counter = value.scalar is not None
        if value.live_views or (keep_counters and is_counter):
            return value
        return value._replace(is_data=has_data and not is_counter, constant=None)

    return list(map(initialize_value, carry))


HANDLERS: Handlers = {"cond": _handle_cond, "scan": _handle_scan, "while": _handle_while}
