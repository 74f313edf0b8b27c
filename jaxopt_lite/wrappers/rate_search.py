"""Adapt the learning rate during training, using the sign of its hypergradient."""

from dataclasses import KW_ONLY
from typing import Annotated

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.mesh import inherit_sharding
from jaxopt_lite.base.validation import PositiveInt, Scalar, ScalarRange
from jaxopt_lite.engine import (
    Context,
    StageResult,
    State,
    Trait,
    Updates,
    Wrapper,
    as_stage,
    get_entry,
    make_constructor,
    merge_states,
)
from jaxopt_lite.engine.context import LearningRateScale
from jaxopt_lite.engine.manual_axes import NoCollectiveAxis, check_unsharded, mark_device_local
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.model.leaf import Leaf

_STATE_KEY = "search_rate"
_SCALE_KEY = "scale"
_SEARCH_RESULT_KEY = "found"


class _DelayByOneStep(Rule):
    """Store the input, and return the input of the previous step."""

    _state_key = "last_step"
    _traits = Trait.NONE

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {"update": Moment()}

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        previous_update = m["update"]
        m["update"] = inherit_sharding(previous_update, g)
        return previous_update


_DELAY_STAGE = as_stage(_DelayByOneStep())  # type: ignore[call-arg]


class SearchRate(Wrapper):
    """Increase the learning rate of `tx` if the loss still decreases along the previous update, else decrease it.

    The multiplier on the learning rate starts at 1 and changes by `exp(±min(1/3, √(3/steps)))` per step. Its value
    after `steps` steps becomes its upper bound, so it cannot cancel a schedule's decay but can still correct a learning
    rate that is too high. The state stores one additional array per parameter.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax. Use the lowest learning rate of interest.
        steps: The number of steps in the search phase.
        max_scale: The upper bound of the multiplier during the search phase.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """

    steps: PositiveInt
    _: KW_ONLY
    max_scale: Annotated[Scalar, ScalarRange("[1, inf)")] = 100.0
    axis_name: NoCollectiveAxis = None

    name = "search_rate"

    def init_state(self, ctx: Context) -> State:
        scale = mark_device_local(jnp.ones((), float), self.axis_name, ctx)
        entry = {_SCALE_KEY: scale, _SEARCH_RESULT_KEY: scale + 0}  # Separate buffers, so that both can be donated.
        entries = {_STATE_KEY: entry} | _DELAY_STAGE.init_state(ctx)
        return merge_states(entries, super().init_state(ctx.scale_learning_rate(scale)))

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        previous_entry = {key: get_entry(state, _STATE_KEY, key) for key in (_SCALE_KEY, _SEARCH_RESULT_KEY)}
        unscaled_context = ctx.replace(learning_rate_scale=LearningRateScale())
        previous_updates = _DELAY_STAGE.transform_updates(updates, state, unscaled_context).updates
        dot_products = ((g * previous_updates[path]).sum() for path, g in updates.items())
        hypergradient = sum(dot_products, jnp.zeros_like(previous_entry[_SCALE_KEY]))
        check_unsharded(hypergradient, self.axis_name, self.name)
        entry = self._update_scale(previous_entry, hypergradient, ctx.step)

        result = self.wrapped.transform_and_scale(updates, state, ctx.scale_learning_rate(entry[_SCALE_KEY]))
        unscaled_context = unscaled_context.with_predicate(result.predicate)
        entry = unscaled_context.predicate.select_state(entry, previous_entry)
        delay_entries = _DELAY_STAGE.transform_updates(result.updates, state, unscaled_context).entries
        return result._replace(entries=result.entries | {_STATE_KEY: entry} | delay_entries)

    def _update_scale(self, entry: State, hypergradient: Array, step: Array) -> State:
        is_searching = step < self.steps
        search_result = entry[_SEARCH_RESULT_KEY]
        # With 1/√steps, the distance that a random walk covers during the search does not depend on `steps`.
        log_step_size = (3 / jnp.maximum(self.steps, 27).astype(float)) ** 0.5
        # Using only the sign makes the search invariant to the scale of the loss.
        scale = entry[_SCALE_KEY] * jnp.exp(-jnp.sign(hypergradient) * log_step_size)
        scale = jnp.clip(scale, 1, jnp.where(is_searching, self.max_scale, search_result))
        return {_SCALE_KEY: scale, _SEARCH_RESULT_KEY: jnp.where(is_searching, scale, search_result)}


search_rate = make_constructor(SearchRate)
