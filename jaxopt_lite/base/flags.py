"""Validate boolean arguments, for which Python's truth value of `"False"` or `None` would be a silent error."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np


@runtime_checkable
class _PerLeaf(Protocol):
    def validate_values(self, name: str, check: Callable[[str, Any], Any]) -> Any: ...


def parse_flag_text(value: Any) -> Any:
    """Convert `"true"` or `"false"`, in any letter case, to a `bool`. Return any other `value` unchanged."""
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


def parse_static_flag(name: str, value: Any) -> bool:
    """Return `value` as a `bool`. It must be a concrete scalar equal to 0 or 1, or the text of a boolean."""
    value = parse_flag_text(value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be True or False, and cannot be traced. Pass a Python bool.")
    is_scalar = isinstance(value, int | float | np.generic | np.ndarray | jax.Array) and np.ndim(value) == 0
    if not is_scalar or np.asarray(value).item() not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def parse_flag(name: str, value: Any) -> Any:
    """Like `parse_static_flag`, but also accept a traced scalar, a schedule or `per_leaf`, to be resolved later."""
    if isinstance(value, _PerLeaf):
        return value.validate_values(name, parse_flag)
    is_traced_scalar = isinstance(value, jax.core.Tracer) and value.ndim == 0
    is_schedule = callable(value) and not isinstance(value, type)
    return value if is_traced_scalar or is_schedule else parse_static_flag(name, value)
