"""Hyperparameters: a number, a traced array, a schedule or `per_leaf`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.base.annotations import Check, Convert, list_allowed_types
from jaxopt_lite.base.frozen import is_array
from jaxopt_lite.base.validation import Scalar, ScalarRange, check_interval, get_concrete_value, parse_number
from jaxopt_lite.engine.hyperparameters.per_leaf import per_leaf
from jaxopt_lite.model.selectors import Mask
from jaxopt_lite.schedules import BuiltinSchedule, Schedule

if TYPE_CHECKING:
    # Inside a rule's `step`, every member of `Hyper` has been resolved to a number. With `Any` as a base class, a
    # type checker allows arithmetic on these protocols, but still rejects an argument that matches none of them.
    class _Schedule(Protocol, Any):
        def __call__(self, step: Any, /) -> jax.typing.ArrayLike: ...

    class _PerLeaf(Protocol, Any):
        def resolve_values(self, model: Any, paths: Any) -> Any: ...

    class _NumPyScalar(Protocol, Any):
        def item(self) -> Any: ...

    type Hyper = float | jax.Array | _NumPyScalar | _Schedule | _PerLeaf
else:
    Hyper = Scalar | np.ndarray | Schedule | per_leaf


class Range(ScalarRange):
    """Restricts a rule's field or a recipe's argument to an interval: `b1: Annotated[Hyper, Range("[0, 1)")]`.

    Args:
        interval: The allowed values. It also applies to the bounds of a built-in schedule and to each value of
            `per_leaf`.
    """

    def __call__(self, name: str, value: Any) -> Any:
        value = parse_number(value)
        for bound in list_bounds(value):
            if not callable(bound):
                super().__call__(name, bound)
        return value.validate_values(name, self) if isinstance(value, per_leaf) else value


@dataclasses.dataclass(frozen=True)
class _NonZero(Check):
    """Rejects a clipping limit of 0, which many configs use to disable clipping."""

    def __call__(self, name: str, value: Any) -> Any:
        limits = value.known_values if isinstance(value, per_leaf) else [parse_number(value)]
        if 0 in map(get_concrete_value, limits):
            raise ValueError(
                f"{name}=0 would zero the gradient. "
                "To disable clipping, pass None to the optimizer, or remove the clipping transformation."
            )
        return value.validate_values(name, self) if isinstance(value, per_leaf) else value


type Beta = Annotated[Hyper, Range("[0, 1)")]
type Fraction = Annotated[Hyper, Range("[0, 1]")]
type Momentum = Annotated[Hyper | None, Convert(lambda value: 0 if value is None else value), Range("[0, 1]")]
type NonNegative = Annotated[Hyper, Range("[0, inf)")]
type ClipLimit = Annotated[Hyper, _NonZero(), Range("[0, inf]")]


class DefaultFloat(float):
    """Marks a default, to distinguish it from a value that the caller passed."""


class StaticInt(np.int64):
    """An integer default that stays static under `optax.inject_hyperparams`, which would trace an `int`."""

    def __repr__(self) -> str:
        return str(int(self))


def with_mask_annotations(annotations: dict[str, Any]) -> dict[str, Any]:
    """Return `annotations` with `Mask` for each name that ends in `mask`, whatever its declared type."""
    return {name: Mask if name.endswith("mask") else annotation for name, annotation in annotations.items()}


def takes_schedules(annotation: Any) -> bool:
    """Return whether a callable argument with `annotation` is a schedule. With `Callable`, it is not."""
    return any(allowed in (float, int, bool, jax.Array, Any) for allowed in list_allowed_types(annotation))


def list_bounds(value: Hyper) -> list[Any]:
    """Return the numbers, arrays and user functions in `value`, recursing into `per_leaf` and built-in schedules."""
    if not isinstance(value, per_leaf | BuiltinSchedule):
        return [value]
    components = value.known_values if isinstance(value, per_leaf) else value.get_bounds()
    if any(isinstance(component, per_leaf) for component in components):
        raise TypeError(f"The schedule {value!r} contains a per_leaf. Nest the schedule inside the per_leaf instead.")
    return [bound for component in components for bound in list_bounds(component)]


def is_zero(value: Hyper) -> bool:
    """Return whether `value` is a Python 0, for which computation and state can be omitted."""
    return isinstance(value, int | float) and value == 0


def is_schedule(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def evaluate_hyperparameter(name: str, value: Any, step: Any) -> Any:
    """Evaluate a schedule at `step` and upcast an array. A Python number is unchanged, so that `1 - b2` is exact."""
    if is_schedule(value):
        value = value(step)
        check_interval(f"The value of the schedule for {name}", value, "[-inf, inf]")
    return jnp.asarray(value, jnp.promote_types(value.dtype, jnp.float32)) if is_array(value) else value
