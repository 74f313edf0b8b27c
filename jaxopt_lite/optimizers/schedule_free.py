"""Schedule-free AdamW (arXiv 2405.15682), which replaces learning rate decay with iterate averaging."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.numerics import safe_divide
from jaxopt_lite.base.validation import NonNegativeInt, get_concrete_value
from jaxopt_lite.engine import GradientTransformation, Trait, chain, recipe
from jaxopt_lite.engine.hyperparameters.per_leaf import per_leaf
from jaxopt_lite.engine.hyperparameters.types import Beta, NonNegative
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import DECAY_MASK, Mask
from jaxopt_lite.optimizers.rms import scale_by_rmsprop
from jaxopt_lite.schedules import warmup
from jaxopt_lite.transforms.weight_decay import add_decayed_weights


class scale_by_schedule_free(Rule):
    """Add `−lr·g` to the base iterate `z`, update its average `x`, and set the parameters to `y = b1·x + (1 − b1)·z`.

    The state stores only `x − y`, which determines `z`.

    Args:
        learning_rate: The learning rate.
        b1: The interpolation weight between the base iterate (0) and the average (1). It cannot be a schedule.
        weight_lr_power: The exponent on the maximum learning rate so far, which weights each step in the average.
    """

    learning_rate: NonNegative
    b1: Beta = 0.9
    _: KW_ONLY
    weight_lr_power: NonNegative = 2.0

    tallies: ClassVar[Mapping[str, float]] = {"max_lr": 0.0, "weight_sum": 0.0}
    _state_key = "schedule_free"
    _traits = Trait.NORMALIZES | Trait.AVERAGES

    def __post_init__(self) -> None:
        if callable(self.b1):
            raise TypeError("b1 cannot be a schedule, because the stored average depends on it. Pass a constant.")

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {"to_average": Moment(exact=True)}

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        tallies["max_lr"] = jnp.maximum(tallies["max_lr"], self.learning_rate)
        weight = tallies["max_lr"] ** self.weight_lr_power
        tallies["weight_sum"] = tallies["weight_sum"] + weight
        return safe_divide(weight, tallies["weight_sum"])

    def rereads(self, leaf: Leaf) -> bool:
        return True

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        average_weight = leaf.shared  # The paper's cₜ.
        z_update = -self.learning_rate * g
        m["to_average"] = (1 - average_weight) * m["to_average"] - (1 - average_weight) * (1 - self.b1) * z_update
        # The update of `y` in terms of the new `x − y`, so that the previous `x − y` can be overwritten in place.
        offset_scale = safe_divide(average_weight * self.b1, (1 - self.b1) * (1 - average_weight))
        return jnp.where(average_weight == 1, 1, 1 - self.b1) * z_update - offset_scale * m["to_average"]


@recipe
def schedule_free_adamw(
    learning_rate: NonNegative,
    *,
    warmup_steps: NonNegativeInt = 0,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    weight_lr_power: NonNegative = 2.0,
    weight_decay: NonNegative = 0,
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """Schedule-free AdamW (arXiv 2405.15682). Train at a constant learning rate, and evaluate `jo.eval_params`.

    Args:
        learning_rate: The learning rate.
        warmup_steps: The number of steps of linear learning rate warmup from 0.
        b1: The interpolation weight between the base iterate (0) and the average (1). It cannot be a schedule.
        b2: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
        weight_lr_power: The exponent on the maximum learning rate so far, which weights each step in the average.
        weight_decay: The decoupled weight decay coefficient: each step subtracts `learning_rate·weight_decay·p`.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
    """
    if get_concrete_value(warmup_steps) != 0:
        if isinstance(learning_rate, per_leaf):
            raise ValueError("With a per_leaf learning_rate, use schedules.warmup in its values, not warmup_steps.")
        learning_rate = warmup(learning_rate, warmup_steps)
    return chain(
        scale_by_rmsprop(b2, eps, bias_correction=True),
        add_decayed_weights(weight_decay, mask),
        scale_by_schedule_free(learning_rate, b1, weight_lr_power=weight_lr_power),
    )
