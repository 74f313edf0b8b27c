"""Adagrad, RMSprop and Adadelta, which divide the gradient by the square root of its accumulated squares."""

from dataclasses import KW_ONLY
from typing import Any, cast

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.numerics import compute_bias_correction, divide_by_sqrt, divide_with_eps, safe_divide, safe_sqrt
from jaxopt_lite.engine import GradientTransformation, chain, recipe
from jaxopt_lite.engine.hyperparameters.types import Fraction, Hyper, Momentum, NonNegative, is_zero
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import DECAY_MASK, Mask
from jaxopt_lite.transforms.momentum import trace
from jaxopt_lite.transforms.overflow import prevent_square_overflow
from jaxopt_lite.transforms.scaling import scale_by_learning_rate
from jaxopt_lite.transforms.weight_decay import add_decayed_weights


def _normalize_gradient(g: Array, squares: Array, eps: Any, eps_in_sqrt: bool) -> Array:
    return divide_by_sqrt(g, squares + eps, 0) if eps_in_sqrt else divide_by_sqrt(g, squares, eps)


class scale_by_adagrad(Rule):
    """Adagrad (Duchi et al., 2011): `g/(√Σg² + eps)`, divided by `1 + (t − 1)·lr_decay`.

    Args:
        initial_accumulator_value: The initial value of the sum of squared gradients.
        eps: A term added to the denominator for numerical stability.
        lr_decay: The learning rate decay: the update at step `t` is divided by `1 + (t − 1)·lr_decay`.
        eps_in_sqrt: Whether to add `eps` inside the square root instead of outside.
    """

    initial_accumulator_value: NonNegative = 0
    eps: NonNegative = 1e-10
    _: KW_ONLY
    lr_decay: NonNegative = 0
    eps_in_sqrt: bool = False

    _state_key = "adagrad"

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {"sum_of_squares": Moment(self.initial_accumulator_value, nonnegative=True)}

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        return 1 if is_zero(self.lr_decay) else 1 / (1 + (t - 1) * self.lr_decay)

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        m["sum_of_squares"] = m["sum_of_squares"] + g * g
        return _normalize_gradient(g, m["sum_of_squares"], self.eps, self.eps_in_sqrt) * leaf.shared


class scale_by_rmsprop(Rule):
    """RMSprop: `g/(√v + eps)`, where `v` is the exponential moving average of `g²`.

    Args:
        decay: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
        initial_scale: The initial value of the second moment.
        eps_in_sqrt: Whether to add `eps` inside the square root instead of outside.
        centered: Whether to divide by the gradient's standard deviation instead of its RMS.
        bias_correction: Whether to apply Adam's bias correction to the moments.
    """

    decay: Fraction = 0.99
    eps: NonNegative = 1e-8
    initial_scale: NonNegative = 0
    _: KW_ONLY
    eps_in_sqrt: bool = False
    centered: bool = False
    bias_correction: bool = False

    _state_key = "rmsprop"

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        # The variance `nu − mu²` is prone to cancellation, so neither moment may be stored in low precision.
        nu = Moment(self.initial_scale, nonnegative=True, exact=self.centered)
        return {"nu": nu, "mu": Moment(exact=True, optional=True)} if self.centered else {"nu": nu}

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        return 1 / compute_bias_correction(self.decay, t) if self.bias_correction else 1

    @prevent_square_overflow
    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        m["nu"] = self.decay * m["nu"] + (1 - self.decay) * g * g
        if self.centered:
            m["mu"] = self.decay * m["mu"] + (1 - self.decay) * g
        nu = m["nu"] * leaf.shared
        variance = jnp.maximum(nu - (m["mu"] * leaf.shared) ** 2, 0) if self.centered else nu
        return _normalize_gradient(g, variance, self.eps, self.eps_in_sqrt)


class scale_by_adadelta(Rule):
    """Adadelta (arXiv 1212.5701): `g·√(E[Δ²] + eps)/√(E[g²] + eps)`.

    Args:
        rho: The exponential decay rate of the averages of squared gradients and squared updates.
        eps: A term added to both averages inside the square root.
    """

    rho: Fraction = 0.9
    eps: NonNegative = 1e-6

    _state_key = "adadelta"

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {"e_g": Moment(nonnegative=True), "e_x": Moment(nonnegative=True)}

    @prevent_square_overflow
    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        m["e_g"] = self.rho * m["e_g"] + (1 - self.rho) * g * g
        g_squared = g * g
        weighted_ratio = (1 - self.rho) * divide_with_eps(g_squared, m["e_g"], self.eps)
        m["e_x"] = self.rho * m["e_x"] + weighted_ratio * (m["e_x"] + self.eps)
        # The paper's ratio in terms of the new E[Δ²], so that the previous E[Δ²] can be overwritten in place.
        denominator = self.rho * (m["e_g"] + self.eps) + (1 - self.rho) * g_squared
        return g * safe_sqrt(safe_divide(m["e_x"] + self.rho * self.eps, denominator))


@recipe
def adagrad(
    learning_rate: NonNegative,
    *,
    lr_decay: NonNegative = 0,
    initial_accumulator_value: NonNegative = 0,
    eps: NonNegative = 1e-10,
    eps_in_sqrt: bool = False,
    weight_decay: NonNegative = 0,
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """Adagrad, as `torch.optim.Adagrad`.

    To match Optax, use `adagrad(lr, initial_accumulator_value=0.1, eps=1e-7, eps_in_sqrt=True)`.

    Args:
        learning_rate: The learning rate.
        lr_decay: The learning rate decay: the update at step `t` is divided by `1 + (t − 1)·lr_decay`.
        initial_accumulator_value: The initial value of the sum of squared gradients.
        eps: A term added to the denominator for numerical stability.
        eps_in_sqrt: Whether to add `eps` inside the square root instead of outside.
        weight_decay: The L2 regularization coefficient: `weight_decay·p` is added to the gradient.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
    """
    rule = scale_by_adagrad(initial_accumulator_value, eps, lr_decay=lr_decay, eps_in_sqrt=eps_in_sqrt)
    return chain(add_decayed_weights(weight_decay, mask), rule, scale_by_learning_rate(learning_rate))


@recipe
def rmsprop(
    learning_rate: NonNegative,
    *,
    decay: Fraction = 0.99,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0,
    eps_in_sqrt: bool = False,
    centered: bool = False,
    bias_correction: bool = False,
    momentum: Momentum = 0,
    nesterov: bool = False,
    weight_decay: NonNegative = 0,
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """RMSprop, as `torch.optim.RMSprop`.

    To match Optax, use `rmsprop(lr, decay=0.9, eps_in_sqrt=True)`.

    Args:
        learning_rate: The learning rate.
        decay: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
        initial_scale: The initial value of the second moment.
        eps_in_sqrt: Whether to add `eps` inside the square root instead of outside.
        centered: Whether to divide by the gradient's standard deviation instead of its RMS.
        bias_correction: Whether to apply Adam's bias correction to the moments.
        momentum: The decay rate of the momentum. With `None` or a literal 0, it is not stored.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The L2 regularization coefficient: `weight_decay·p` is added to the gradient.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
    """
    rule = scale_by_rmsprop(
        decay, eps, initial_scale, eps_in_sqrt=eps_in_sqrt, centered=centered, bias_correction=bias_correction
    )
    return chain(
        add_decayed_weights(weight_decay, mask),
        rule,
        trace(cast(Hyper, momentum), nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def adadelta(
    learning_rate: NonNegative,
    *,
    rho: Fraction = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0,
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """Adadelta (arXiv 1212.5701), as `torch.optim.Adadelta`.

    Args:
        learning_rate: The learning rate.
        rho: The exponential decay rate of the averages of squared gradients and squared updates.
        eps: A term added to both averages inside the square root.
        weight_decay: The L2 regularization coefficient: `weight_decay·p` is added to the gradient.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
    """
    return chain(
        add_decayed_weights(weight_decay, mask), scale_by_adadelta(rho, eps), scale_by_learning_rate(learning_rate)
    )
