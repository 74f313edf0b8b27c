"""Heavy-ball and Nesterov momentum."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.engine import Trait
from jaxopt_lite.engine.hyperparameters.types import Fraction, is_zero
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.model.leaf import Leaf


class trace(Rule):
    """Momentum: `b = decay·b + (1 − dampening)·g`, starting from `b = g`.

    The update is `b`, or `g + decay·b` with `nesterov`.

    Args:
        decay: The decay rate of the momentum. With a literal 0, it is not stored.
        dampening: The dampening of the momentum: gradients after the first are multiplied by `1 − dampening`.
        nesterov: Whether to use Nesterov momentum.
    """

    decay: Fraction
    _: KW_ONLY
    dampening: Fraction = 0
    nesterov: bool = False

    _state_key = "trace"
    _traits = Trait.NONE

    def __post_init__(self) -> None:
        if self.nesterov and is_zero(self.decay):
            raise ValueError("nesterov=True requires a momentum above 0. Set the momentum, or pass nesterov=False.")

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {} if is_zero(self.decay) else {"trace": Moment()}

    @property
    def passes_through(self) -> bool:
        return is_zero(self.decay)

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        dampened = g
        if not is_zero(self.dampening):
            # As in torch, dampening applies neither at the first step nor without momentum.
            dampened = g * jnp.where((leaf.t == 1) | (self.decay == 0), 1, 1 - self.dampening)
        m["trace"] = self.decay * m["trace"] + dampened
        return g + self.decay * m["trace"] if self.nesterov else m["trace"]
