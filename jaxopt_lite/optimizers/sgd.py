"""SGD and LARS."""

from typing import cast

from jaxopt_lite.engine import GradientTransformation, chain, recipe
from jaxopt_lite.engine.hyperparameters.types import Fraction, Hyper, Momentum, NonNegative
from jaxopt_lite.engine.manual_axes import AxisName
from jaxopt_lite.model.selectors import DECAY_MASK, EVERY_LEAF, Mask
from jaxopt_lite.transforms.momentum import trace
from jaxopt_lite.transforms.scaling import scale_by_learning_rate, scale_by_trust_ratio
from jaxopt_lite.transforms.weight_decay import add_decayed_weights


@recipe
def sgd(
    learning_rate: NonNegative,
    *,
    momentum: Momentum = 0,
    dampening: Fraction = 0,
    nesterov: bool = False,
    weight_decay: NonNegative = 0,
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """Stochastic gradient descent with optional momentum and L2 regularization, as `torch.optim.SGD`.

    Args:
        learning_rate: The learning rate.
        momentum: The decay rate of the momentum. With `None` or a literal 0, it is not stored.
        dampening: The dampening of the momentum: gradients after the first are multiplied by `1 − dampening`.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The L2 regularization coefficient: `weight_decay·p` is added to the gradient.
        mask: The leaves to apply weight decay to. `None` selects all leaves.

    >>> tx = jo.sgd(0.5, momentum=0.9)
    >>> tx.update(jnp.ones(2), tx.init(jnp.zeros(2)))[0]
    Array([-0.5, -0.5], dtype=float32)
    """
    return chain(
        add_decayed_weights(weight_decay, mask),
        trace(cast(Hyper, momentum), dampening=dampening, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def lars(
    learning_rate: NonNegative,
    *,
    momentum: Momentum = 0.9,
    nesterov: bool = False,
    trust_coefficient: NonNegative = 0.001,
    eps: NonNegative = 0.0,
    weight_decay: NonNegative = 0,
    mask: Mask = DECAY_MASK,
    trust_mask: Mask = DECAY_MASK,
    axis_name: AxisName = None,
    sharded: Mask = EVERY_LEAF,
) -> GradientTransformation:
    """LARS (arXiv 1708.03888): SGD with momentum, with each layer's update proportional to its parameter norm.

    Args:
        learning_rate: The learning rate.
        momentum: The decay rate of the momentum. With `None` or a literal 0, it is not stored.
        nesterov: Whether to use Nesterov momentum.
        trust_coefficient: The ratio of a layer's update norm to its parameter norm.
        eps: A term added to the gradient norm for numerical stability.
        weight_decay: The L2 regularization coefficient: `weight_decay·p` is added to the gradient.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
        trust_mask: The leaves to apply the trust ratio to.
        axis_name: Inside `shard_map`, the mesh axes that shard the leaves, or `()` for device-local parameters.
        sharded: The leaves that are sharded. Needed where JAX does not track sharding, as under `pmap`.
    """
    return chain(
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(
            trust_coefficient=trust_coefficient, eps=eps, mask=trust_mask, axis_name=axis_name, sharded=sharded
        ),
        scale_by_learning_rate(learning_rate),
        trace(cast(Hyper, momentum), nesterov=nesterov),
    )
