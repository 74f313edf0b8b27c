"""Schedules: traceable functions from the optimizer step, counted from 0, to a value.

Values are absolute, `total_steps` includes the warmup, and a phase of length 0 is skipped. A schedule that is not
periodic returns its final value after its last step.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_lite.base.annotations import Convert
from jaxopt_lite.base.frozen import FrozenRecord, as_item_pairs, get_fields, is_array, use_standard_promotion
from jaxopt_lite.base.validation import (
    IntegerRange,
    NonNegativeInt,
    PositiveInt,
    Scalar,
    ScalarRange,
    check_choice,
    get_concrete_value,
    is_scalar,
    parse_number,
)

__all__ = [
    "Schedule", "constant", "cool_down", "cosine", "cosine_restarts", "cyclic", "exponential", "inverse_sqrt", "join",
    "linear", "one_cycle", "piecewise", "polynomial", "step_decay", "warmup", "warmup_cosine", "warmup_stable_decay",
]  # fmt: skip

type Schedule = Callable[[Any], ArrayLike]

_MAX_CYCLE_COUNT = 32
"""With `period_mult` of at least 2, this many cycles cover every int32 step."""


def _parse_phase(phase: Any) -> Any:
    """Return `phase` as a scalar or a schedule. A `per_leaf` passes, so that `Range` can reject it and name the fix."""
    phase = parse_number(phase)
    if not (is_scalar(phase) or callable(phase) or isinstance(phase, FrozenRecord)):
        raise TypeError(f"A phase of a schedule must be a number or a schedule, got {phase!r}.")
    return phase


type ScheduleValue = Annotated[Scalar, ScalarRange("(-inf, inf)")]
"""An output value of a schedule. `get_bounds` returns it, so it must be in the range of the hyperparameter."""
type ScalarOrSchedule = Annotated[Scalar | Schedule, Convert(_parse_phase)]
type PositiveScalar = Annotated[Scalar, ScalarRange("(0, inf)")]


class BuiltinSchedule(FrozenRecord):
    @use_standard_promotion()
    def __call__(self, step: ArrayLike) -> jax.Array:
        return jnp.asarray(self.compute_value(jnp.maximum(step, 0)), float)

    def compute_value(self, step: jax.Array) -> Any:
        """Return the value at the non-negative `step`."""
        raise NotImplementedError

    def get_bounds(self) -> list[Any]:
        """Return the values and nested schedules that bound this schedule's output, for range checks."""
        return [
            value
            for name, value in get_fields(self).items()
            if self.__hints__[name] in (ScheduleValue, ScheduleValue | None) and value is not None
        ]

    def __post_init__(self) -> None:
        concrete_fields = {name: get_concrete_value(value) for name, value in get_fields(self).items()}
        peak, end, total_steps = map(concrete_fields.get, ("peak", "end", "total_steps"))
        if peak is not None and end is not None and end > peak:
            raise ValueError(f"end={end} is above peak={peak}. `end` is an absolute value, not a factor.")
        phase_names = [name for name in ("warmup_steps", "decay_steps") if name in concrete_fields]
        if total_steps is not None and sum(concrete_fields[name] or 0 for name in phase_names) > total_steps:
            raise ValueError(f"{' + '.join(phase_names)} must not exceed total_steps={total_steps:.0f}.")


def _get_remaining_fraction(step: jax.Array, start_step: Any, end_step: Any) -> jax.Array:
    """Return the fraction of a phase that remains at `step`. Integer subtraction keeps large steps exact."""
    length = end_step - start_step
    return jnp.where(step >= end_step, 0.0, jnp.minimum((end_step - step) / jnp.where(length > 0, length, 1), 1.0))


def _lerp(start: Any, end: Any, start_weight: jax.Array) -> jax.Array:
    return start * start_weight + end * (1 - start_weight)


def _compute_half_cosine(remaining_fraction: jax.Array) -> jax.Array:
    # Equals (1 + cos(π·(1 − remaining_fraction))) / 2, without the cancellation near the end of the phase.
    return jnp.sin(math.pi / 2 * remaining_fraction) ** 2


def _compute_power(base: Any, exponent: jax.Array) -> jax.Array:
    # Rounding a `base` such as 0.999999 to float32 would compound over millions of steps.
    log_base = jnp.log(jnp.asarray(base, float)) if is_array(base) else math.log(base)
    return jnp.exp(exponent * log_base)


def _apply_warmup(step: jax.Array, warmup_steps: Any, start: Any, peak: Any, value_after_warmup: Any) -> jax.Array:
    is_warmup = step < warmup_steps
    warmup_value = start + (peak - start) * (step / jnp.maximum(warmup_steps, 1))
    return jnp.where(is_warmup, warmup_value, value_after_warmup)


def _evaluate_phase(phase: Any, step: jax.Array) -> Any:
    return phase(step) if callable(phase) else phase


class constant(BuiltinSchedule):
    """`value` at every step.

    Args:
        value: The value.
    """

    value: ScheduleValue

    def compute_value(self, step: jax.Array) -> Any:
        return jnp.full(step.shape, self.value, float)


class linear(BuiltinSchedule):
    """Linear interpolation from `start` at step 0 to `end` at `total_steps`.

    Args:
        start: The value at step 0.
        end: The final value, which is absolute rather than a factor.
        total_steps: The total number of steps.
    """

    start: ScheduleValue
    end: ScheduleValue
    total_steps: NonNegativeInt

    def compute_value(self, step: jax.Array) -> Any:
        return _lerp(self.start, self.end, _get_remaining_fraction(step, 0, self.total_steps))


class polynomial(BuiltinSchedule):
    """`end + (start − end)·(1 − step/total_steps)^power`.

    Args:
        start: The value at step 0.
        end: The final value, which is absolute rather than a factor.
        total_steps: The total number of steps.
        power: The exponent.
    """

    start: ScheduleValue
    end: ScheduleValue
    _: KW_ONLY
    total_steps: NonNegativeInt
    power: PositiveScalar = 1.0

    def compute_value(self, step: jax.Array) -> Any:
        return _lerp(self.start, self.end, _get_remaining_fraction(step, 0, self.total_steps) ** self.power)


class cosine(BuiltinSchedule):
    """Cosine decay from `peak` to `end`: torch's `CosineAnnealingLR`, but constant after `total_steps`.

    Args:
        peak: The maximum value.
        total_steps: The total number of steps.
        end: The final value, which is absolute rather than a factor.
    """

    peak: ScheduleValue
    total_steps: NonNegativeInt
    _: KW_ONLY
    end: ScheduleValue = 0

    def compute_value(self, step: jax.Array) -> Any:
        return _lerp(self.peak, self.end, _compute_half_cosine(_get_remaining_fraction(step, 0, self.total_steps)))


class warmup_cosine(BuiltinSchedule):
    """Linear warmup from `start` to `peak`, then cosine decay that reaches `end` at `total_steps`.

    Args:
        peak: The maximum value.
        warmup_steps: The number of steps of the linear warmup to `peak`.
        total_steps: The total number of steps.
        start: The value at step 0.
        end: The final value, which is absolute rather than a factor.

    >>> float(jo.schedules.warmup_cosine(1.0, warmup_steps=10, total_steps=100)(5))
    0.5
    """

    peak: ScheduleValue
    _: KW_ONLY
    warmup_steps: NonNegativeInt
    total_steps: NonNegativeInt
    start: ScheduleValue = 0
    end: ScheduleValue = 0

    def compute_value(self, step: jax.Array) -> Any:
        remaining_fraction = _get_remaining_fraction(step, self.warmup_steps, self.total_steps)
        decayed = _lerp(self.peak, self.end, _compute_half_cosine(remaining_fraction))
        return _apply_warmup(step, self.warmup_steps, self.start, self.peak, decayed)


class warmup_stable_decay(BuiltinSchedule):
    """Linear warmup from `start` to `peak`, a constant phase, then linear decay to `end` over the last `decay_steps`.

    Args:
        peak: The maximum value.
        warmup_steps: The number of steps of the linear warmup to `peak`.
        decay_steps: The number of steps of the linear decay to `end`.
        total_steps: The total number of steps.
        start: The value at step 0.
        end: The final value, which is absolute rather than a factor.
    """

    peak: ScheduleValue
    _: KW_ONLY
    warmup_steps: NonNegativeInt
    decay_steps: NonNegativeInt
    total_steps: NonNegativeInt
    start: ScheduleValue = 0
    end: ScheduleValue = 0

    def compute_value(self, step: jax.Array) -> Any:
        remaining_fraction = _get_remaining_fraction(step, self.total_steps - self.decay_steps, self.total_steps)
        decayed = _lerp(self.peak, self.end, jnp.where(self.decay_steps > 0, remaining_fraction, 1.0))
        return _apply_warmup(step, self.warmup_steps, self.start, self.peak, decayed)


class cosine_restarts(BuiltinSchedule):
    """torch's `CosineAnnealingWarmRestarts`.

    Args:
        peak: The maximum value.
        period: The length of the first cycle.
        period_mult: Multiplies the length after each cycle.
        end: The value at the end of each cycle.
        peak_decay: Multiplies the peak after each cycle.
    """

    peak: ScheduleValue
    period: PositiveInt
    _: KW_ONLY
    period_mult: PositiveInt = 1
    end: ScheduleValue = 0
    peak_decay: PositiveScalar = 1

    def compute_value(self, step: jax.Array) -> Any:
        period, period_mult = (jnp.round(count).astype(jnp.int32) for count in (self.period, self.period_mult))
        constant_location = (*jnp.divmod(step, period), period)
        if get_concrete_value(self.period_mult) == 1:
            cycle, offset, length = constant_location
        else:
            growing_location = _locate_in_growing_cycles(step, period, period_mult)
            alternatives = zip(constant_location, growing_location, strict=True)
            cycle, offset, length = (jnp.where(period_mult == 1, *pair) for pair in alternatives)
        peak = jnp.maximum(self.peak * jnp.asarray(self.peak_decay, float) ** cycle.astype(float), self.end)
        return _lerp(peak, self.end, _compute_half_cosine(_get_remaining_fraction(offset, 0, length)))


def _locate_in_growing_cycles(step: jax.Array, period: jax.Array, period_mult: jax.Array) -> tuple[jax.Array, ...]:
    """Return the index of the cycle that contains `step`, the offset of `step` in it, and its length.

    It searches a table of integer starts, because a floating-point logarithm misplaces the step of a restart.
    """
    factors = jnp.where(jnp.arange(_MAX_CYCLE_COUNT) == 0, period, period_mult)
    lengths = jnp.cumprod(factors, dtype=jnp.int32)
    float_lengths = jnp.cumprod(factors.astype(float))
    ends = jnp.cumsum(lengths, dtype=jnp.int32)
    # An end past the int32 range wraps: to a negative number below 2³², and to any number above it.
    is_in_range = (ends > 0) & (jnp.cumsum(float_lengths) < 1.5 * 2.0**31)
    has_ended = is_in_range & (ends <= step[..., None])
    cycle = has_ended.sum(-1)
    return cycle, step - jnp.where(has_ended, ends, 0).max(-1), float_lengths[cycle]


class one_cycle(BuiltinSchedule):
    """torch's `OneCycleLR`: from `peak/div_factor` to `peak`, then to `peak/div_factor/final_div_factor`.

    torch's momentum cycle is `one_cycle(0.85, total_steps, div_factor=0.85 / 0.95, final_div_factor=1)`.

    Args:
        peak: The maximum value.
        total_steps: The total number of steps.
        pct_start: The fraction of `total_steps` that is spent in the warmup to `peak`.
        div_factor: The ratio of `peak` to the initial value.
        final_div_factor: The ratio of the initial value to the final value.
        anneal: `"cos"` or `"linear"`.
    """

    peak: ScheduleValue
    total_steps: NonNegativeInt
    _: KW_ONLY
    pct_start: Annotated[Scalar, ScalarRange("[0, 1]")] = 0.3
    div_factor: PositiveScalar = 25
    final_div_factor: PositiveScalar = 1e4
    anneal: str = "cos"

    def __post_init__(self) -> None:
        check_choice("anneal", self.anneal, ("cos", "linear"))

    def compute_value(self, step: jax.Array) -> Any:
        apply_curve = _compute_half_cosine if self.anneal == "cos" else jnp.asarray
        start = self.peak / self.div_factor
        last_step = self.total_steps - 1
        peak_step = self.pct_start * self.total_steps - 1
        warmup_value = _lerp(start, self.peak, apply_curve(_get_remaining_fraction(step, 0, peak_step)))
        end = start / self.final_div_factor
        decay_value = _lerp(self.peak, end, apply_curve(_get_remaining_fraction(step, peak_step, last_step)))
        return jnp.where(jnp.minimum(step, last_step) <= peak_step, warmup_value, decay_value)


class exponential(BuiltinSchedule):
    """`start·decay_rate^(step/transition_steps)`, clamped at `end` for both decay and growth.

    Args:
        start: The value at step 0.
        decay_rate: The factor by which the value changes in `transition_steps` steps.
        transition_steps: The number of steps in which the value changes by `decay_rate`.
        end: The value at which to clamp, or `None` for no limit.
    """

    start: ScheduleValue
    _: KW_ONLY
    decay_rate: PositiveScalar
    transition_steps: PositiveInt = 1
    end: ScheduleValue | None = None

    def __post_init__(self) -> None:
        start, decay_rate, end = map(get_concrete_value, (self.start, self.decay_rate, self.end))
        if start is None or decay_rate is None or end is None:
            return
        if (end - start) * (decay_rate - 1) * start < 0:
            raise ValueError(f"decay_rate={decay_rate:g} moves the value from start={start:g} away from end={end:g}.")

    def compute_value(self, step: jax.Array) -> Any:
        value = self.start * _compute_power(self.decay_rate, step / self.transition_steps)
        if self.end is None:
            return value
        return jnp.clip(value, jnp.minimum(self.start, self.end), jnp.maximum(self.start, self.end))


class step_decay(BuiltinSchedule):
    """torch's `StepLR`: multiply by `gamma` every `step_size` steps.

    Args:
        start: The value at step 0.
        step_size: The number of steps between multiplications.
        gamma: The factor of each multiplication.
    """

    start: ScheduleValue
    step_size: PositiveInt
    gamma: PositiveScalar = 0.1

    def compute_value(self, step: jax.Array) -> Any:
        return self.start * _compute_power(self.gamma, step // self.step_size)


class inverse_sqrt(BuiltinSchedule):
    """Linear warmup from 0 to `peak`, then `peak·√(warmup_steps/step)`.

    Args:
        peak: The maximum value.
        warmup_steps: The number of steps of the linear warmup to `peak`.
    """

    peak: ScheduleValue
    warmup_steps: NonNegativeInt

    def compute_value(self, step: jax.Array) -> Any:
        peak_step = jnp.maximum(self.warmup_steps, 1)
        decayed = self.peak * jnp.sqrt(peak_step / jnp.maximum(step, peak_step))
        return _apply_warmup(step, self.warmup_steps, 0, self.peak, decayed)


class cyclic(BuiltinSchedule):
    """torch's `CyclicLR`: a triangular wave between `start` and `peak`. `peak_decay=0.5` is its `triangular2`.

    Args:
        start: The value at step 0.
        peak: The maximum value.
        up_steps: The number of steps from `start` to `peak`.
        down_steps: The number of steps from `peak` to `start`. The default is `up_steps`.
        peak_decay: Multiplies the peak after each cycle.
    """

    start: ScheduleValue
    peak: ScheduleValue
    up_steps: PositiveInt
    down_steps: PositiveInt | None = None
    _: KW_ONLY
    peak_decay: PositiveScalar = 1

    def compute_value(self, step: jax.Array) -> Any:
        period = self.up_steps + (self.up_steps if self.down_steps is None else self.down_steps)
        cycle, offset = jnp.divmod(step, period)
        peak_weight = jnp.minimum(offset / self.up_steps, _get_remaining_fraction(offset, self.up_steps, period))
        return _lerp(self.peak, self.start, peak_weight * _compute_power(self.peak_decay, cycle))


class warmup(BuiltinSchedule):
    """`schedule` times a factor that increases linearly from 0 to 1 in the first `steps`. `schedule` is not delayed.

    Args:
        schedule: A schedule or a number.
        steps: The number of warmup steps.
    """

    schedule: ScalarOrSchedule
    steps: NonNegativeInt

    def get_bounds(self) -> list[Any]:
        return [self.schedule]

    def compute_value(self, step: jax.Array) -> Any:
        return _evaluate_phase(self.schedule, step) * _apply_warmup(step, self.steps, 0, 1, 1.0)


class cool_down(BuiltinSchedule):
    """`schedule` until `start_step`, then linear decay from its value at that step to `end`, to finish a run.

    Args:
        schedule: A schedule or a number.
        start_step: The step at which the decay begins, such as `jo.metrics(state)["step"]`.
        steps: The number of decay steps.
        end: The final value, which is absolute rather than a factor.

    >>> float(jo.schedules.cool_down(1.0, 100, 10)(105))
    0.5
    """

    schedule: ScalarOrSchedule
    start_step: Annotated[int | jax.Array, IntegerRange(0)]
    steps: NonNegativeInt
    _: KW_ONLY
    end: ScheduleValue = 0

    def get_bounds(self) -> list[Any]:
        return [self.schedule, self.end]

    def compute_value(self, step: jax.Array) -> Any:
        start_value = _evaluate_phase(self.schedule, jnp.minimum(step, self.start_step))
        return _lerp(
            start_value, self.end, _get_remaining_fraction(step, self.start_step, self.start_step + self.steps)
        )


def _parse_boundaries(steps: Any) -> tuple[int, ...]:
    return tuple(IntegerRange(0)("boundaries", step) for step in steps)


def _parse_phases(phases: Any) -> tuple[Any, ...]:
    return tuple(map(_parse_phase, phases))


class join(BuiltinSchedule):
    """A sequence of schedules. Each starts at its boundary, and counts steps from 0 there.

    Args:
        schedules: Schedules or numbers.
        boundaries: The steps at which the second and later schedules start.
    """

    schedules: Annotated[Sequence[Scalar | Schedule], Convert(_parse_phases)]
    boundaries: Annotated[Sequence[int], Convert(_parse_boundaries)]

    def __post_init__(self) -> None:
        concrete_steps = [step for step in map(get_concrete_value, self.boundaries) if step is not None]
        if len(self.schedules) != len(self.boundaries) + 1 or concrete_steps != sorted(concrete_steps):
            raise ValueError(f"boundaries must be {len(self.schedules) - 1} ascending steps, got {self.boundaries}.")

    def get_bounds(self) -> list[Any]:
        return list(self.schedules)

    def compute_value(self, step: jax.Array) -> Any:
        value = constant(0)(step) + _evaluate_phase(self.schedules[0], step)
        for boundary, schedule in zip(self.boundaries, self.schedules[1:], strict=True):
            value = jnp.where(step >= boundary, _evaluate_phase(schedule, jnp.maximum(step - boundary, 0)), value)
        return value


def _parse_piecewise_values(values: Any) -> tuple[tuple[int, Any], ...]:
    phases = {
        IntegerRange(0)("A step of piecewise", step): _parse_phase(phase) for step, phase in as_item_pairs(values)
    }
    if 0 not in phases:
        raise ValueError(f"piecewise needs a dict from step to value that includes step 0, got {values!r}.")
    return tuple(sorted(phases.items()))


class piecewise(BuiltinSchedule):
    """A piecewise schedule: each value applies from its step until the next step in `values`.

    Args:
        values: A dict from step to value, which includes step 0.

    >>> float(jo.schedules.piecewise({0: 1.0, 100: 0.5})(100))
    0.5
    """

    values: Annotated[Mapping[int, Scalar | Schedule], Convert(_parse_piecewise_values)]

    def get_bounds(self) -> list[Any]:
        return list(dict(self.values).values())

    def compute_value(self, step: jax.Array) -> Any:
        start_steps, phases = zip(*self.values, strict=True)
        return join(phases, start_steps[1:]).compute_value(step)

    def __repr__(self) -> str:
        return f"piecewise({dict(self.values)})"
