"""Validate scalar and string arguments. Each error message names the argument."""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.base.annotations import Check
from jaxopt_lite.base.frozen import is_array, to_builtin
from jaxopt_lite.base.tree import format_list

type Scalar = float | jax.Array | np.floating[Any] | np.integer[Any]
"""A number or a scalar array, which may be traced."""


def get_concrete_value(value: Any) -> float | None:
    """Return `value` as a `float`, or `None` if it is traced or not a scalar."""
    return float(value) if is_scalar(value) and not isinstance(value, jax.core.Tracer) else None


def parse_number(value: Any) -> Any:
    """Convert a numeric string to a `float`, because YAML loads `1e-3` as a string. Return other values unchanged."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (is_array(value) and value.ndim == 0)


def check_scalar(name: str, value: Any) -> None:
    if not is_scalar(value):
        raise TypeError(f"{name} must be a scalar, got {value!r}.")


def check_interval(name: str, value: Any, interval: str) -> None:
    """Raise unless `value` is a scalar in `interval`, such as `"[0, 1)"`. A traced `value` passes the bounds."""
    check_scalar(name, value)
    if interval.endswith(" 1)") and is_array(value) and value.dtype in (jnp.bfloat16, jnp.float16):
        raise TypeError(
            f"{name} has dtype {value.dtype}, which may round a value such as 0.999 to 1. Use float32. "
            "Under optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
        )
    number = get_concrete_value(value)
    if number is None:
        return
    lower, upper = map(float, interval[1:-1].split(","))
    is_closed_endpoint = (number == lower and interval[0] == "[") or (number == upper and interval[-1] == "]")
    if not (lower < number < upper or is_closed_endpoint):
        raise ValueError(f"{name} must be in {interval}, got {number:g}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose from {format_list(choices, len(choices))}.")


@dataclasses.dataclass(frozen=True)
class ScalarRange(Check):
    """Accepts a scalar in `interval`. It rejects a schedule and `per_leaf`, which the subclass `Range` accepts."""

    interval: str

    def __call__(self, name: str, value: Any) -> Any:
        value = parse_number(value)
        check_interval(name, value, self.interval)
        return value


@dataclasses.dataclass(frozen=True)
class IntegerRange(Check):
    """Converts an integral value, such as `1e4` or `0.1 * 30`, to `int`. Accepts a tracer unless `is_static` is set."""

    minimum: int
    is_static: bool = False

    def __call__(self, name: str, value: Any) -> Any:
        value = parse_number(value)
        check_interval(name, value, f"[{self.minimum}, 2147483647]")
        number = get_concrete_value(value)
        if number is None and self.is_static:
            raise TypeError(
                f"{name} determines the shapes of the state, so it cannot be traced. "
                f"Under optax.inject_hyperparams, pass static_args={name!r}."
            )
        if number is not None and abs(number - round(number)) > 1e-6:
            raise ValueError(f"{name} must be an integer, got {to_builtin(value)}.")
        return value if number is None else round(number)


type NonNegativeInt = Annotated[int, IntegerRange(0)]
type PositiveInt = Annotated[int, IntegerRange(1)]
type StaticSize = Annotated[int, IntegerRange(0, is_static=True)]
