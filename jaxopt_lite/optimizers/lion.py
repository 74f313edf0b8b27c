"""Lion (arXiv 2302.06675)."""

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.engine import GradientTransformation, chain, recipe
from jaxopt_lite.engine.hyperparameters.types import Beta, DefaultFloat, NonNegative
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import DECAY_MASK, Mask
from jaxopt_lite.transforms.scaling import scale_by_learning_rate
from jaxopt_lite.transforms.weight_decay import add_decayed_weights


class scale_by_lion(Rule):
    """Lion (arXiv 2302.06675): `sign(b1·m + (1 − b1)·g)`, then `m = b2·m + (1 − b2)·g`.

    Args:
        b1: The weight of the momentum in its interpolation with the gradient.
        b2: The decay rate of the momentum.
    """

    b1: Beta = 0.9
    b2: Beta = 0.99

    _state_key = "lion"

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {"mu": Moment()}

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        previous_mu = m["mu"]
        m["mu"] = self.b2 * previous_mu + (1 - self.b2) * g
        if isinstance(self.b2, float) and self.b2 >= 0.5:
            # The same interpolation in terms of the new `mu`, so that `previous_mu` can be overwritten in place.
            return jnp.sign(self.b1 / self.b2 * m["mu"] + (1 - self.b1 / self.b2) * g)
        return jnp.sign(self.b1 * previous_mu + (1 - self.b1) * g)


@recipe
def lion(
    learning_rate: NonNegative,
    *,
    b1: Beta = 0.9,
    b2: Beta = 0.99,
    weight_decay: NonNegative = DefaultFloat(1e-3),
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """Lion (arXiv 2302.06675): sign momentum with decoupled weight decay. It stores one moment.

    Args:
        learning_rate: The learning rate.
        b1: The weight of the momentum in its interpolation with the gradient.
        b2: The decay rate of the momentum.
        weight_decay: The decoupled weight decay coefficient: each step subtracts `learning_rate·weight_decay·p`.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
    """
    return chain(scale_by_lion(b1, b2), add_decayed_weights(weight_decay, mask), scale_by_learning_rate(learning_rate))
