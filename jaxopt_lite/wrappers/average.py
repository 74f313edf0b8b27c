"""An exponential moving average of the parameters."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.numerics import safe_divide
from jaxopt_lite.engine import (
    Context,
    Stage,
    StageResult,
    State,
    Trait,
    Updates,
    Wrapper,
    make_constructor,
    merge_states,
)
from jaxopt_lite.engine.hyperparameters.types import Fraction
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.precision.bits import is_low_precision


class _ParamAverage(Rule):
    decay: Fraction
    debias: bool

    tallies: ClassVar[Mapping[str, float]] = {"total_weight": 0.0}
    """The summed weight of all steps so far. Without `debias`, the initial parameters have the remaining weight."""

    _state_key = "average_params"
    _traits = Trait.AVERAGES

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {"average": Moment(exact=True, from_param=True)}

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        tallies["total_weight"] += (1 - self.decay) * (1 - tallies["total_weight"])
        return safe_divide(1 - self.decay, tallies["total_weight"]) if self.debias else 1 - self.decay

    def rereads(self, leaf: Leaf) -> bool:
        # The average reuses the new value of a float32 parameter. A 16-bit value is rounded, so `g` is read again.
        return is_low_precision(leaf.dtype)

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        m["average"] = m["average"] + leaf.shared * (leaf.param + g - m["average"])
        return g


class AverageParams(Wrapper):
    """Track an exponential moving average of the parameters after each step of `tx`. `eval_params` returns it.

    With `debias=False` the average starts at the initial parameters and is biased toward them, as in a target
    network: `average = decay·average + (1 − decay)·params`.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        decay: The exponential decay rate of the average.
        debias: Whether to apply bias correction, which gives the initial parameters zero weight.
    """

    decay: Fraction
    _: KW_ONLY
    debias: bool = True

    name = "average_params"
    traits = Trait.AVERAGES

    @property
    def _average_stage(self) -> Stage:
        return _ParamAverage(self.decay, self.debias)._stage

    def __post_init__(self) -> None:
        if self.wrapped.has_trait(Trait.AVERAGES):
            raise ValueError(
                f"{self.tx!r} already averages the parameters. Remove average_params, and call jo.eval_params."
            )

    def init_state(self, ctx: Context) -> State:
        return merge_states(super().init_state(ctx), self._average_stage.init_state(ctx))

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        result = super().transform_updates(updates, state, ctx)
        average_context = ctx.replace(update_kind="step").with_predicate(result.predicate)
        # The average of a leaf without an update still converges toward its parameter.
        zero_updates = {
            path: jnp.zeros_like(ctx.get_param(path, self)) for path in ctx.paths if path not in result.updates
        }
        average_result = self._average_stage.transform_updates(result.updates | zero_updates, state, average_context)
        updates = {path: average_result.updates[path] for path in result.updates}
        return result._replace(updates=updates, entries=result.entries | average_result.entries)


average_params = make_constructor(AverageParams)
