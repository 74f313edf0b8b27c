"""Reduce the learning rate when a metric stops improving."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.validation import NonNegativeInt, Scalar, ScalarRange, check_choice, check_scalar
from jaxopt_lite.engine import Context, StageResult, State, Updates, Wrapper, get_entry, make_constructor, merge_states

# Keys in saved state. Changing a string breaks existing checkpoints.
_STATE_KEY = "reduce_on_plateau"
_BEST_VALUE_KEY = "best"
_BAD_VALUE_COUNT_KEY = "bad_values"
_COOLDOWN_KEY = "cooldown"
_SCALE_KEY = "scale"


class ReduceOnPlateau(Wrapper):
    """torch's `ReduceLROnPlateau`. Call `update(..., value=loss)` on the steps where the metric is evaluated.

    After more than `patience` values without improvement, the learning rate is multiplied by `factor`, starting
    with the current step. A NaN or infinite `value` is not an improvement.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        mode: `"min"` if lower values are better, or `"max"` if higher values are.
        factor: The multiplier applied to the learning rate at each plateau.
        patience: The number of consecutive values without improvement that are allowed before a reduction.
        threshold: The change from the best value that an improvement must exceed.
        threshold_mode: `"rel"` if `threshold` is relative to the best value, or `"abs"` if it is absolute.
        cooldown: The number of values after a reduction that do not count toward `patience`.
        min_scale: The lower bound of the cumulative multiplier on the learning rate.
    """

    _: KW_ONLY
    mode: str = "min"
    factor: Annotated[Scalar, ScalarRange("(0, 1)")] = 0.1
    patience: NonNegativeInt = 10
    threshold: Annotated[Scalar, ScalarRange("[0, inf)")] = 1e-4
    threshold_mode: str = "rel"
    cooldown: NonNegativeInt = 0
    min_scale: Annotated[Scalar, ScalarRange("[0, 1]")] = 0.0

    name = "reduce_on_plateau"

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ("min", "max"))
        check_choice("threshold_mode", self.threshold_mode, ("rel", "abs"))

    def uses_extra(self, name: str) -> bool:
        return name == "value"

    def init_state(self, ctx: Context) -> State:
        entry = {
            _BEST_VALUE_KEY: jnp.array(jnp.inf if self.mode == "min" else -jnp.inf, float),
            _BAD_VALUE_COUNT_KEY: jnp.zeros((), jnp.int32),
            _COOLDOWN_KEY: jnp.zeros((), jnp.int32),
            _SCALE_KEY: jnp.ones((), float),
        }
        return merge_states({_STATE_KEY: entry}, super().init_state(ctx))

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        previous_entry = dict(get_entry(state, _STATE_KEY))
        value = ctx.extra.get("value")
        entry = previous_entry if value is None else self._record_value(previous_entry, value)
        result = self.wrapped.transform_and_scale(updates, state, ctx.scale_learning_rate(entry[_SCALE_KEY]))
        # If an outer wrapper skips this step, the entry must not change. `result.predicate` is not applied, so that
        # a `value` is recorded even if `tx` skips the step, as `accumulate` does within a window.
        entry = ctx.predicate.select_state(entry, previous_entry)
        return result._replace(entries=result.entries | {_STATE_KEY: entry})

    def _record_value(self, entry: State, value: Any) -> State:
        """Return the state entry after observing `value`."""
        check_scalar("value", value)
        best_value = entry[_BEST_VALUE_KEY]
        cooldown = entry[_COOLDOWN_KEY]
        scale = entry[_SCALE_KEY]
        value = jnp.asarray(value, best_value.dtype)
        is_improvement = self._is_improvement(value, best_value)
        bad_value_count = jnp.where(is_improvement | (cooldown > 0), 0, entry[_BAD_VALUE_COUNT_KEY] + 1)
        should_reduce = bad_value_count > self.patience
        return {
            _BEST_VALUE_KEY: jnp.where(is_improvement, value, best_value),
            _BAD_VALUE_COUNT_KEY: jnp.where(should_reduce, 0, bad_value_count),
            _COOLDOWN_KEY: jnp.where(should_reduce, self.cooldown, jnp.maximum(cooldown - 1, 0)),
            _SCALE_KEY: jnp.where(should_reduce, jnp.maximum(scale * self.factor, self.min_scale), scale),
        }

    def _is_improvement(self, value: Array, best_value: Array) -> Array:
        sign = 1 if self.mode == "min" else -1
        margin = sign * self.threshold
        # A relative margin is a fraction of |best_value|, so that it has the right direction for negative values.
        bound = (
            best_value * (1 - margin * jnp.sign(best_value)) if self.threshold_mode == "rel" else best_value - margin
        )
        # An infinite `value` is rejected, because no later value could improve on it.
        return jnp.isfinite(value) & (sign * value < sign * bound)


reduce_on_plateau = make_constructor(ReduceOnPlateau)
