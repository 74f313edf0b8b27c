"""Skip steps whose gradient is non-finite or an outlier."""

from dataclasses import KW_ONLY
from functools import reduce
from typing import Annotated

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lite.base.validation import IntegerRange, Scalar, ScalarRange, is_scalar
from jaxopt_lite.engine import (
    Context,
    StageResult,
    State,
    StepPredicate,
    Trait,
    Updates,
    Wrapper,
    get_entry,
    make_constructor,
    merge_states,
)
from jaxopt_lite.engine.extras import is_valid_extra, may_read_extra
from jaxopt_lite.engine.global_norm import get_global_norm, is_all_finite
from jaxopt_lite.engine.manual_axes import AxisName
from jaxopt_lite.engine.rule.rule_stage import RuleStage
from jaxopt_lite.wrappers.accumulate import get_accumulated_paths, should_flush

# Keys in saved state. Changing a string breaks existing checkpoints.
_SKIPPED_STEPS_KEY = "skipped_steps"
_CONSECUTIVE_SKIPS_KEY = "consecutive_skips"
_SPIKES_STATE_KEY = "skip_spikes"
_RECENT_NORMS_KEY = "norms"

_STEP_EXTRAS = ("lr_scale", "value", "flush")
"""The extra arguments that must be valid to close a window. An invalid `weight` only excludes its micro-batch."""

_NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745
"""The median absolute deviation of the standard normal distribution."""


class SkipWrapper(Wrapper):
    """The base class of wrappers that skip steps and count them. A subclass computes the condition for `_run_if`."""

    metric_names = (_SKIPPED_STEPS_KEY, _CONSECUTIVE_SKIPS_KEY)
    traits = Trait.MAY_SKIP_STEP

    def init_state(self, ctx: Context) -> State:
        counters = {key: jnp.zeros((), jnp.int32) for key in self.metric_names}
        return merge_states(counters, super().init_state(ctx))

    def _run_if(self, is_valid: Array, updates: Updates, state: State, ctx: Context) -> StageResult:
        """Run `tx` under the predicate `is_valid`. If it is False, the updates are 0 and `tx` keeps its state."""
        child_context = ctx
        predicate = StepPredicate(is_valid)
        if "flush" in ctx.extra and set(ctx.paths) <= get_accumulated_paths(self.wrapped, ctx):
            # `flush` must close the window even if the last micro-batch is invalid, so pass that with weight 0.
            weight = jnp.where(is_valid, ctx.extra.get("weight", 1), 0)
            child_context = ctx.replace(extra={**ctx.extra, "weight": weight})
            predicate = StepPredicate(is_valid | (should_flush(ctx) & self._has_valid_extras(ctx, _STEP_EXTRAS)))
        result = self.wrapped.transform_and_scale(updates, state, child_context.with_predicate(predicate))
        return result._replace(
            updates=predicate.zero_if_skipped(result.updates),
            entries=result.entries | self._update_counters(is_valid, state, result.entries, ctx),
            predicate=predicate & result.predicate,
        )

    def _update_counters(self, is_valid: Array, state: State, child_entries: State, ctx: Context) -> State:
        skipped_steps = get_entry(state, _SKIPPED_STEPS_KEY)
        consecutive_skips = get_entry(state, _CONSECUTIVE_SKIPS_KEY)
        # A `SkipWrapper` inside `tx` shares the counters, and may have skipped a step that is valid here.
        child_skipped_steps = child_entries.get(_SKIPPED_STEPS_KEY, skipped_steps)
        child_consecutive_skips = child_entries.get(_CONSECUTIVE_SKIPS_KEY, 0)
        counters = {
            _SKIPPED_STEPS_KEY: jnp.where(is_valid, child_skipped_steps, skipped_steps + 1),
            _CONSECUTIVE_SKIPS_KEY: jnp.where(is_valid, child_consecutive_skips, consecutive_skips + 1),
        }
        # If an outer wrapper skips this step, the counters must not change.
        return ctx.predicate.select_state(counters, {key: state[key] for key in counters})

    def _has_valid_extras(self, ctx: Context, names: tuple[str, ...] = ("weight", *_STEP_EXTRAS)) -> Array | bool:
        """Return whether the scalar extra arguments among `names` are valid on every device along `axis_name`."""
        names = tuple(name for name in names if is_scalar(ctx.extra.get(name)) and may_read_extra(name, self.wrapped))
        if not names:
            return True
        is_valid = reduce(jnp.logical_and, (is_valid_extra(name, ctx.extra[name]) for name in names))
        axis_name = self.arguments["axis_name"]
        if axis_name in (None, ()):
            return is_valid
        return lax.pmin(is_valid.astype(jnp.int32), axis_name) > 0


class SkipNonfinite(SkipWrapper):
    """Skip a step with a NaN or infinite gradient: return zero updates and leave the state of `tx` unchanged.

    A step is also skipped if the squared gradient overflows and `tx` stores a second moment without clipping first,
    if `value` is non-finite, or if `weight`, `lr_scale` or `flush` is non-finite or negative. `metrics` reports
    `skipped_steps` and `consecutive_skips`.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        axis_name: Inside `shard_map`, the mesh axes along which devices skip together, or `()` to skip independently.
    """

    _: KW_ONLY
    axis_name: AxisName = None

    name = "skip_nonfinite"

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        is_finite = is_all_finite(updates, self._get_squared_paths(ctx), ctx, self.axis_name, self.name)
        return self._run_if(is_finite & self._has_valid_extras(ctx), updates, state, ctx)

    def _get_squared_paths(self, ctx: Context) -> set[str]:
        """Return the leaves whose gradient may reach a second moment without being clipped."""
        squared_paths = set[str]()
        clipped_paths = set[str]()
        for stage, child_context, _ in self.wrapped.walk_descendants(ctx):
            if Trait.EXTERNAL in stage.traits:  # Its moments are unknown, so assume that it has a second moment.
                squared_paths |= set(child_context.paths) - clipped_paths
            elif isinstance(stage, RuleStage):
                for path, moments in stage.get_moment_specs(child_context).items():
                    if path not in clipped_paths and any(moment.nonnegative for moment in moments.values()):
                        squared_paths.add(path)
            if Trait.CLIPS in stage.traits:
                clipped_paths.update(child_context.paths)
        return squared_paths


skip_nonfinite = make_constructor(SkipNonfinite)


class SkipSpikes(SkipWrapper):
    """Skip a step whose gradient norm is non-finite, or far above the median of the recent norms.

    The recent norms include those of skipped spikes, so a persistent change of scale is accepted within `window/2`
    steps. Spike detection starts once `window/4` norms are recorded. `clip_by_global_norm` inside `tx` reuses the norm.
    Invalid extra arguments are handled as in `skip_nonfinite`. `metrics` reports `skipped_steps` and
    `consecutive_skips`.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        factor: The ratio to the median norm that a spike must exceed.
        deviations: The z-score that a spike's log norm must also exceed, so that noisy gradients are not skipped.
        window: The number of recent norms to store.
        axis_name: Inside `shard_map`, the mesh axes that shard the leaves, or `()` for device-local parameters.
    """

    _: KW_ONLY
    factor: Annotated[Scalar, ScalarRange("[1, inf)")] = 2.5
    deviations: Annotated[Scalar, ScalarRange("[0, inf)")] = 5.0
    window: Annotated[int, IntegerRange(4, is_static=True)] = 32
    axis_name: AxisName = None

    name = "skip_spikes"

    def init_state(self, ctx: Context) -> State:
        entry = {_RECENT_NORMS_KEY: jnp.zeros(self.window, jnp.float32)}
        return merge_states({_SPIKES_STATE_KEY: entry}, super().init_state(ctx))

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        global_norm = get_global_norm(updates, ctx, self.axis_name, self.name)
        recent_norms = get_entry(state, _SPIKES_STATE_KEY, _RECENT_NORMS_KEY)
        norm = lax.stop_gradient(global_norm.value).astype(jnp.float32)
        # `overflow_scale` differs from 1 if the squares overflow, which would make a second moment infinite.
        is_finite = jnp.isfinite(norm) & (global_norm.overflow_scale == 1)
        is_valid = is_finite & self._has_valid_extras(ctx)
        is_spike = self._is_spike(norm, recent_norms)
        result = self._run_if(is_valid & ~is_spike, updates, state, ctx.replace(known_norm=global_norm))
        # 0 marks an empty slot of `recent_norms`, and a norm of 0 does not indicate the scale, so it is not recorded.
        record_predicate = ctx.predicate & StepPredicate(is_valid & (norm > 0))
        recent_norms = record_predicate.select_state(jnp.append(norm, recent_norms[:-1]), recent_norms)
        return result._replace(entries=result.entries | {_SPIKES_STATE_KEY: {_RECENT_NORMS_KEY: recent_norms}})

    def _is_spike(self, norm: Array, recent_norms: Array) -> Array:
        is_recorded = recent_norms > 0
        tiny = jnp.finfo(recent_norms.dtype).tiny
        log_norms = jnp.log(jnp.maximum(recent_norms, tiny))
        log_median = jnp.maximum(_compute_masked_median(log_norms, is_recorded), jnp.log(tiny))
        median_deviation = jnp.maximum(_compute_masked_median(jnp.abs(log_norms - log_median), is_recorded), 0)
        standard_deviation = median_deviation / _NORMAL_MEDIAN_ABSOLUTE_DEVIATION
        margin = jnp.maximum(jnp.log(self.factor), self.deviations * standard_deviation)
        has_enough_norms = is_recorded.sum() >= recent_norms.size // 4
        return has_enough_norms & (jnp.log(jnp.maximum(norm, tiny)) > log_median + margin)


skip_spikes = make_constructor(SkipSpikes)


def _compute_masked_median(x: Array, mask: Array) -> Array:
    """Return the upper median of the elements of `x` that `mask` selects, or `-inf` if it selects none."""
    descending = jnp.sort(jnp.where(mask, x, -jnp.inf), descending=True)
    return descending[jnp.maximum(mask.sum() - 1, 0) // 2]
