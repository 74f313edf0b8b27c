"""Gradient accumulation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lite.base.mesh import create_filled_like
from jaxopt_lite.base.numerics import get_compute_dtype, safe_divide
from jaxopt_lite.base.tree import Tree
from jaxopt_lite.base.validation import PositiveInt, check_scalar
from jaxopt_lite.engine import (
    Context,
    Stage,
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
from jaxopt_lite.engine.context import GradientSizes
from jaxopt_lite.engine.extras import is_valid_extra, zero_if_invalid
from jaxopt_lite.engine.layer_norms import order_after_norm
from jaxopt_lite.engine.manual_axes import mark_varying_like
from jaxopt_lite.engine.state_spec import PerParamSpec

_STATE_KEY = "accumulate"


class Accumulate(Wrapper):
    """Run `tx` once per window of `steps` calls, on the mean of their gradients. The other calls return zero updates.

    `update(..., weight=size)` weights a micro-batch. Schedules inside `tx` count windows, not calls.
    `update(..., flush=True)` closes the window early, such as at the end of the data. The flag may be traced.
    A traced `weight` or `flush` that is negative or non-finite is treated as 0, unless `skip_nonfinite` skips it.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        steps: The number of micro-batches per optimizer step.

    >>> tx = jo.accumulate(jo.sgd(1.0), 2)
    >>> _, state = tx.update(jnp.array(1.0), tx.init(jnp.array(0.0)), weight=1)
    >>> float(tx.update(jnp.array(0.0), state, weight=3)[0])
    -0.25
    """

    steps: PositiveInt

    name = "accumulate"
    traits = Trait.MAY_SKIP_STEP | Trait.ACCUMULATES

    def __post_init__(self) -> None:
        for stage in self.wrapped.list_descendants():
            if isinstance(stage, Accumulate):
                raise ValueError("Two accumulate wrappers are nested. Write one, with the product of their steps.")
            if stage.children and stage.uses_extra("value"):
                raise ValueError(
                    f"Inside accumulate, {stage.name} would only receive the `value` of a window's last call. "
                    f"Write {stage.name}(accumulate(tx, steps))."
                )

    def uses_extra(self, name: str) -> bool:
        return name in ("weight", "flush")

    def create_child_context(self, ctx: Context) -> Context:
        extra = {name: value for name, value in ctx.extra.items() if not self.uses_extra(name)}
        return ctx.replace(predicate=StepPredicate(is_leaf_active=ctx.predicate.is_leaf_active), extra=extra)

    def init_state(self, ctx: Context) -> State:
        tree = ctx.model.tree
        means = {
            path: create_filled_like(tree.values[path], 0, get_compute_dtype(ctx.get_leaf(path).dtype))
            for path in ctx.paths
        }
        window = {"count": jnp.zeros((), jnp.int32), "weight": jnp.zeros((), float), "mean": PerParamSpec(tree, means)}
        return merge_states({_STATE_KEY: window}, super().init_state(ctx))

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        window = get_entry(state, _STATE_KEY)
        mean_tree = Tree(window["mean"])
        previous_means = mean_tree.non_null_leaves
        weight, gradient_factor = self._resolve_weight(ctx, window["weight"].dtype)
        previous_weight = jnp.where(window["count"] == 0, 0, window["weight"])
        total_weight = previous_weight + weight
        is_empty = previous_weight == 0
        fraction = jnp.where(is_empty, 1, safe_divide(weight, total_weight)) * gradient_factor
        means = {}
        for path, mean in previous_means.items():
            g = _get_gradient(path, updates, mean)
            means[path] = _update_mean(mean, g, fraction.astype(mean.dtype), weight, is_empty)
        is_last_call = (window["count"] + 1 >= self.steps) | should_flush(ctx)
        counters = {"count": jnp.where(is_last_call, 0, window["count"] + 1), "weight": total_weight}
        previous_counters = {key: window[key] for key in counters}
        means, counters = ctx.predicate.select_state((means, counters), (previous_means, previous_counters))

        should_step = (ctx.predicate & StepPredicate(is_last_call & (total_weight > 0))).is_step
        wrapped_state = {key: entry for key, entry in state.items() if key != _STATE_KEY}
        run_wrapped = partial(self._run_wrapped, ctx, set(updates), total_weight > 0)
        result = _run_if(should_step, run_wrapped, ctx.filter_updates(means), wrapped_state)
        # `result.updates` reuses the buffers of `means`, which are not read until the next window overwrites them.
        window = counters | {"mean": mean_tree.unflatten(means | result.updates)}
        updates = result.predicate.zero_if_skipped(ctx.filter_updates(result.updates))
        return result._replace(updates=updates, entries=result.entries | {_STATE_KEY: window})

    def _run_wrapped(
        self, ctx: Context, gradient_paths: set[str], has_weight: Array, means: Updates, state: State
    ) -> StageResult:
        """Run `tx` on the mean gradients. `gradient_paths` are the leaves that have a gradient in this call."""
        child_context = self.create_child_context(ctx).with_gradients(means, means)
        means = child_context.filter_updates(means)
        gradient_sizes = []
        for norm_hook in ctx.norm_hooks:
            norm, layer_squares = norm_hook(means, child_context)
            child_context = child_context.replace(known_norm=norm)
            gradient_sizes.append(GradientSizes(norm.value, layer_squares))
        # A leaf with no gradient in this call is active only if an earlier call of the window had one.
        has_gradient = {path: mean.any() for path, mean in means.items() if path not in gradient_paths}
        child_context = child_context.with_predicate(StepPredicate(is_leaf_active=has_gradient))
        result = self.wrapped.transform_and_scale(means, state, child_context)
        updates = order_after_norm(result.updates, gradient_sizes[-1].norm) if gradient_sizes else result.updates
        return StageResult(updates, result.entries, StepPredicate(has_weight) & result.predicate, (gradient_sizes,))

    def _resolve_weight(self, ctx: Context, dtype: Any) -> tuple[Array, Array | int]:
        """Return the weight of this micro-batch, and a factor on its gradient that is 1 or NaN.

        An invalid weight counts as 0. If `tx` skips non-finite gradients on every leaf, it counts as a NaN
        gradient instead, so that `tx` skips the window and reports it.
        """
        if "weight" not in ctx.extra:
            return jnp.ones((), dtype), 1
        check_scalar("weight", ctx.extra["weight"])
        weight = jnp.asarray(ctx.extra["weight"], dtype)
        skippable_paths = _get_paths_with_trait(self.wrapped, Trait.MAY_SKIP_STEP, ctx)
        if not set(ctx.paths) <= skippable_paths:
            return zero_if_invalid("weight", weight), 1
        is_valid = is_valid_extra("weight", weight)
        return jnp.where(is_valid, weight, 1), jnp.where(is_valid, 1, jnp.nan)


accumulate = make_constructor(Accumulate)


def _run_if(
    condition: Array | None, run: Callable[[Updates, State], StageResult], means: Updates, state: State
) -> StageResult:
    """Return `run(means, state)` if `condition` holds. Otherwise return both unchanged, with False predicates."""
    run = jax.jit(run, inline=True)  # `eval_shape` and `cond` share one trace.
    template = jax.eval_shape(run, means, state)

    def skip_step(means: Updates, state: State) -> StageResult:
        predicate, hook_results = jax.tree.map(
            lambda spec: mark_varying_like(jnp.zeros_like(spec), spec), (template.predicate, template.hook_results)
        )
        updates = {path: means[path] for path in template.updates}
        return StageResult(updates, {key: state[key] for key in template.entries}, predicate, hook_results)

    return lax.cond(condition, run, skip_step, means, state)


def get_accumulated_paths(stage: Stage, ctx: Context) -> set[str]:
    """Return the leaves whose gradients are accumulated somewhere in `stage`."""
    return _get_paths_with_trait(stage, Trait.ACCUMULATES, ctx)


def _get_paths_with_trait(stage: Stage, trait: Trait, ctx: Context) -> set[str]:
    descendants = stage.walk_descendants(ctx)
    return {path for child in descendants if trait in child.stage.traits for path in child.context.paths}


def should_flush(ctx: Context) -> Array | bool:
    """Return whether this call passes `flush=True`, which closes the current window."""
    if (flush := ctx.extra.get("flush")) is None:
        return False
    check_scalar("flush", flush)
    return zero_if_invalid("flush", flush) != 0


def _get_gradient(path: str, updates: Updates, mean: Array) -> Array:
    """Return the gradient to add to `mean`, or zeros if this call has none for `path`."""
    g = updates.get(path)
    if g is None:
        return jnp.zeros_like(mean)
    if g.shape != mean.shape:
        raise ValueError(f"The gradient of {path!r} has shape {g.shape}, but its accumulator has {mean.shape}.")
    return g


@jax.jit
def _update_mean(mean: Array, g: Array, fraction: Array, weight: Array, is_empty: Array) -> Array:
    # Multiplying by 0 would propagate a NaN from the previous window, or from the 0/0 gradient of an empty batch.
    return jnp.where(is_empty, 0, (1 - fraction) * mean) + jnp.where(weight == 0, 0, fraction * g)
