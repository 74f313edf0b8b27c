"""Evaluate the integer arithmetic that selects layers: loop counters and constant index vectors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn

from jaxopt_lite.model.jaxpr.param_views import MAX_LAYER_COUNT

_ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    "convert_element_type": lambda x: x,
    "select_n": lambda index, *cases: np.choose(index, cases, mode="clip"),
}


def read_constant(value: Any) -> np.ndarray | None:
    """Return `value` as an int64 array if it is a concrete integer or boolean array small enough to index layers."""
    dtype = np.dtype(type(value)) if type(value) in (bool, int) else getattr(value, "dtype", None)
    if isinstance(value, Tracer) or getattr(dtype, "kind", "f") not in "biu" or np.size(value) > MAX_LAYER_COUNT:
        return None
    return np.asarray(value).astype(np.int64)


def evaluate_constant(eqn: JaxprEqn, operands: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Return the result of `eqn`, or `None` if an operand is unknown or the primitive is not supported."""
    name = eqn.primitive.name
    values = [x for x in operands if x is not None]
    if len(values) < len(operands) or len(eqn.outvars) != 1:
        return None
    shape: tuple[int, ...] = getattr(eqn.outvars[0].aval, "shape", ())
    if name in _ELEMENTWISE_FUNCTIONS:
        return read_constant(np.asarray(_ELEMENTWISE_FUNCTIONS[name](*values)))
    if name == "iota" and len(shape) == 1 and shape[0] <= MAX_LAYER_COUNT:
        return np.arange(shape[0])
    if name == "rev":
        return np.flip(values[0], eqn.params["dimensions"])
    if name in ("broadcast_in_dim", "squeeze") and values[0].size == np.prod(shape):
        return values[0].reshape(shape)
    return None
