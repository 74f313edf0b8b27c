"""Adam and its variants: AdamW, LAMB, NAdam, RAdam and Adamax."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.annotations import StaticFlag
from jaxopt_lite.base.numerics import (
    compute_bias_correction,
    divide_by_sqrt,
    divide_with_eps,
    fast_sqrt,
    safe_divide,
    safe_sqrt,
)
from jaxopt_lite.engine import GradientTransformation, chain, recipe
from jaxopt_lite.engine.hyperparameters.types import Beta, DefaultFloat, NonNegative, is_zero
from jaxopt_lite.engine.manual_axes import AxisName
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import DECAY_MASK, EVERY_LEAF, Mask
from jaxopt_lite.precision.bits import is_low_precision
from jaxopt_lite.transforms.scaling import scale_by_learning_rate, scale_by_trust_ratio
from jaxopt_lite.transforms.weight_decay import add_decayed_weights

NO_MOMENTUM_WARMUP = 1e3
"""A `momentum_decay` for which NAdam's `μₜ` equals `b1` from the first step, as in Optax's Nesterov Adam."""


class TwoMomentRule(Rule):
    """A rule with a first moment `mu` and a second moment `nu`. `prepare` returns their bias correction factors."""

    b1: Beta = 0.9
    b2: Beta = 0.999
    eps: NonNegative = 1e-8

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {"nu": Moment(nonnegative=True)} | ({} if self._unused_moments else {"mu": Moment()})

    @property
    def _unused_moments(self) -> tuple[str, ...]:
        return ("mu",) if is_zero(self.b1) else ()

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        return 1 / compute_bias_correction(self.b1, t), 1 / compute_bias_correction(self.b2, t)

    def _update_first_moment(self, g: Array, m: Moments) -> Array:
        if "mu" not in m:
            return g
        m["mu"] = self.b1 * m["mu"] + (1 - self.b1) * g
        return m["mu"]

    def _update_moments(self, g: Array, m: Moments) -> Array:
        """Update both moments in `m`, and return the first moment."""
        mu = self._update_first_moment(g, m)
        m["nu"] = self.b2 * m["nu"] + (1 - self.b2) * g * g
        return mu


class scale_by_adam(TwoMomentRule):
    """Adam (arXiv 1412.6980): `m̂/(√(v̂ + eps_root) + eps)`. AMSGrad takes the maximum of `v` before bias correction.

    Args:
        b1: The exponential decay rate of the first moment. With a literal 0, it is not stored.
        b2: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
        eps_root: A term added to the second moment inside the square root.
        amsgrad: Whether to use the running maximum of the second moment (AMSGrad).
    """

    eps_root: NonNegative = 0
    _: KW_ONLY
    amsgrad: bool = False

    _state_key = "adam"

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return super().moments(leaf) | ({"nu_max": Moment(nonnegative=True, optional=True)} if self.amsgrad else {})

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        # Folding both bias corrections into the denominator saves operations per element.
        mu_correction, nu_correction = compute_bias_correction(self.b1, t), compute_bias_correction(self.b2, t)
        return mu_correction / jnp.sqrt(nu_correction), mu_correction * self.eps, nu_correction * self.eps_root

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        mu = self._update_moments(g, m)
        if self.amsgrad:
            m["nu_max"] = jnp.maximum(m["nu_max"], m["nu"])
        nu = m["nu_max" if self.amsgrad else "nu"]
        sqrt_scale, eps, eps_root = leaf.shared
        # `fast_sqrt` avoids the hardware divider at the cost of more operations. That is a net loss for a 16-bit
        # parameter, whose compensated update already has many operations per element.
        sqrt = safe_sqrt if is_low_precision(leaf.dtype) else fast_sqrt
        denominator = sqrt(nu if is_zero(self.eps_root) else nu + eps_root) * sqrt_scale + eps
        is_denominator_positive = isinstance(self.eps, float) and self.eps > 1e-30
        return mu / denominator if is_denominator_positive else safe_divide(mu, denominator)


class scale_by_nadam(TwoMomentRule):
    """NAdam (Dozat, 2016): Adam with Nesterov momentum `μₜ = b1·(1 − 0.5·0.96^(t·momentum_decay))`.

    Args:
        b1: The exponential decay rate of the first moment. With a literal 0, it is not stored.
        b2: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
        momentum_decay: The rate at which the momentum coefficient increases from `b1/2` to `b1`.
    """

    momentum_decay: NonNegative = 4e-3

    tallies: ClassVar[Mapping[str, float]] = {"mu_product": 1.0}

    _state_key = "nadam"

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        momentum, next_momentum = (self.b1 * (1 - 0.5 * 0.96 ** (step * self.momentum_decay)) for step in (t, t + 1))
        product = tallies["mu_product"] = tallies["mu_product"] * momentum
        g_scale = (1 - momentum) / (1 - product)
        mu_scale = next_momentum / (1 - product * next_momentum)
        return g_scale, mu_scale, 1 / compute_bias_correction(self.b2, t)

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        mu = self._update_moments(g, m)
        g_scale, mu_scale, nu_scale = leaf.shared
        return divide_by_sqrt(g_scale * g + mu_scale * mu, m["nu"] * nu_scale, self.eps)


class scale_by_radam(TwoMomentRule):
    """RAdam (arXiv 1908.03265): SGD with momentum until the variance is tractable (`ρₜ > 5`), then rectified Adam.

    Args:
        b1: The exponential decay rate of the first moment. With a literal 0, it is not stored.
        b2: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
    """

    _state_key = "radam"

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        rho_inf = 2 / (1 - self.b2) - 1
        nu_correction = compute_bias_correction(self.b2, t)
        rho = self._compute_rho(t, rho_inf, nu_correction)
        rectification_squared = jnp.where(
            rho > 5, (rho - 4) * (rho - 2) * rho_inf / jnp.maximum((rho_inf - 4) * (rho_inf - 2) * rho, 1), 1
        )
        return rho > 5, 1 / compute_bias_correction(self.b1, t), jnp.sqrt(rectification_squared * nu_correction)

    def _compute_rho(self, t: Array, rho_inf: Any, nu_correction: Array) -> Array:
        """Return `ρₜ = ρ∞ − 2t·b2ᵗ/(1 − b2ᵗ)`. For small `t` that difference cancels, so a series replaces it."""
        total_decay = -jnp.log1p(-nu_correction)  # −t·log(b2)
        step_decay = -jnp.log1p(jnp.maximum(self.b2 - 1, -0.5))  # −log(b2)
        series = _compute_rho_series(jnp.minimum(total_decay, 0.25)) - _compute_rho_series(step_decay)
        closed_form = rho_inf - 2 * t * (1 - nu_correction) / nu_correction
        return jnp.where(total_decay < 0.25, 1 + 2 / step_decay * series, closed_form)

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        mu = self._update_moments(g, m)
        is_tractable, mu_scale, rectification = leaf.shared
        # Until the variance is tractable, `denominator + eps` is 1.
        denominator = jnp.where(is_tractable, safe_sqrt(m["nu"]), 1 - self.eps)
        return divide_with_eps(mu * (mu_scale * jnp.where(is_tractable, rectification, 1)), denominator, self.eps)


def _compute_rho_series(x: Array) -> Array:
    """Return the Taylor approximation of `1 − x/expm1(x)`."""
    return x / 2 - x**2 / 12 + x**4 / 720 - x**6 / 30240 + x**8 / 1209600 - x**10 / 47900160


class scale_by_adamax(TwoMomentRule):
    """Adamax (arXiv 1412.6980): `m̂/u` with `u = max(b2·u, |g| + eps)`.

    Args:
        b1: The exponential decay rate of the first moment. With a literal 0, it is not stored.
        b2: The exponential decay rate of the infinity norm.
        eps: A term added to `|g|` for numerical stability.
    """

    _state_key = "adamax"

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        mu = self._update_first_moment(g, m)
        m["nu"] = jnp.maximum(self.b2 * m["nu"], jnp.abs(g) + self.eps)
        mu_scale, _ = leaf.shared
        return divide_with_eps(mu * mu_scale, m["nu"], 0)


@recipe
def adam(
    learning_rate: NonNegative,
    *,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0,
    weight_decay: NonNegative = 0,
    amsgrad: bool = False,
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """Adam (arXiv 1412.6980), as `torch.optim.Adam`. `weight_decay` is L2 regularization, not decoupled.

    Args:
        learning_rate: The learning rate.
        b1: The exponential decay rate of the first moment. With a literal 0, it is not stored.
        b2: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
        eps_root: A term added to the second moment inside the square root.
        weight_decay: The L2 regularization coefficient: `weight_decay·p` is added to the gradient.
        amsgrad: Whether to use the running maximum of the second moment (AMSGrad).
        mask: The leaves to apply weight decay to. `None` selects all leaves.
    """
    return chain(
        add_decayed_weights(weight_decay, mask),
        scale_by_adam(b1, b2, eps, eps_root, amsgrad=amsgrad),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def adamw(
    learning_rate: NonNegative,
    *,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0,
    weight_decay: NonNegative = DefaultFloat(0.01),
    amsgrad: bool = False,
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """AdamW (arXiv 1711.05101), as `torch.optim.AdamW`: `p −= lr·(m̂/(√v̂ + eps) + weight_decay·p)`.

    By default, weight decay applies only to weights and embeddings.

    Args:
        learning_rate: The learning rate.
        b1: The exponential decay rate of the first moment. With a literal 0, it is not stored.
        b2: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
        eps_root: A term added to the second moment inside the square root.
        weight_decay: The decoupled weight decay coefficient: each step subtracts `learning_rate·weight_decay·p`.
        amsgrad: Whether to use the running maximum of the second moment (AMSGrad).
        mask: The leaves to apply weight decay to. `None` selects all leaves.

    >>> params = {"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1)}
    >>> tx = jo.adamw(1.0, weight_decay=0.5)
    >>> updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    >>> jo.apply_updates(params, updates)
    {'bias': Array([1.], dtype=float32), 'kernel': Array([[0.5]], dtype=float32)}
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, amsgrad=amsgrad),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def lamb(
    learning_rate: NonNegative,
    *,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0,
    weight_decay: NonNegative = DefaultFloat(0.01),
    mask: Mask = DECAY_MASK,
    trust_mask: Mask = DECAY_MASK,
    axis_name: AxisName = None,
    sharded: Mask = EVERY_LEAF,
) -> GradientTransformation:
    """LAMB (arXiv 1904.00962): AdamW with each layer's update scaled to the norm `lr·‖p‖`.

    Args:
        learning_rate: The learning rate.
        b1: The exponential decay rate of the first moment. With a literal 0, it is not stored.
        b2: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
        eps_root: A term added to the second moment inside the square root.
        weight_decay: The weight decay coefficient: `weight_decay·p` is added to Adam's update before the trust ratio.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
        trust_mask: The leaves to apply the trust ratio to.
        axis_name: Inside `shard_map`, the mesh axes that shard the leaves, or `()` for device-local parameters.
        sharded: The leaves that are sharded. Needed where JAX does not track sharding, as under `pmap`.
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(mask=trust_mask, axis_name=axis_name, sharded=sharded),
        scale_by_learning_rate(learning_rate),
    )


@recipe
def nadam(
    learning_rate: NonNegative,
    *,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    momentum_decay: NonNegative = 4e-3,
    weight_decay: NonNegative = 0,
    decoupled_weight_decay: StaticFlag = False,
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """Adam with Nesterov momentum, as `torch.optim.NAdam`.

    Args:
        learning_rate: The learning rate.
        b1: The exponential decay rate of the first moment. With a literal 0, it is not stored.
        b2: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
        momentum_decay: The rate at which the momentum coefficient increases from `b1/2` to `b1`.
        weight_decay: The L2 regularization coefficient: `weight_decay·p` is added to the gradient.
        decoupled_weight_decay: Whether to apply decoupled weight decay, as in AdamW, instead of L2 regularization.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
    """
    rule = scale_by_nadam(b1, b2, eps, momentum_decay)
    return _chain_with_weight_decay(rule, learning_rate, weight_decay, mask, decoupled_weight_decay)


@recipe
def radam(
    learning_rate: NonNegative,
    *,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    decoupled_weight_decay: StaticFlag = False,
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """Rectified Adam (arXiv 1908.03265), as `torch.optim.RAdam`.

    Args:
        learning_rate: The learning rate.
        b1: The exponential decay rate of the first moment. With a literal 0, it is not stored.
        b2: The exponential decay rate of the second moment.
        eps: A term added to the denominator for numerical stability.
        weight_decay: The L2 regularization coefficient: `weight_decay·p` is added to the gradient.
        decoupled_weight_decay: Whether to apply decoupled weight decay, as in AdamW, instead of L2 regularization.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
    """
    rule = scale_by_radam(b1, b2, eps)
    return _chain_with_weight_decay(rule, learning_rate, weight_decay, mask, decoupled_weight_decay)


@recipe
def adamax(
    learning_rate: NonNegative,
    *,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    mask: Mask = DECAY_MASK,
) -> GradientTransformation:
    """Adam with the infinity norm, as `torch.optim.Adamax`.

    Args:
        learning_rate: The learning rate.
        b1: The exponential decay rate of the first moment. With a literal 0, it is not stored.
        b2: The exponential decay rate of the infinity norm.
        eps: A term added to `|g|` for numerical stability.
        weight_decay: The L2 regularization coefficient: `weight_decay·p` is added to the gradient.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
    """
    return chain(
        add_decayed_weights(weight_decay, mask), scale_by_adamax(b1, b2, eps), scale_by_learning_rate(learning_rate)
    )


def _chain_with_weight_decay(
    rule: Rule, learning_rate: NonNegative, weight_decay: NonNegative, mask: Mask, is_decoupled: bool
) -> GradientTransformation:
    decay = add_decayed_weights(weight_decay, mask)
    transforms = (rule, decay) if is_decoupled else (decay, rule)
    return chain(*transforms, scale_by_learning_rate(learning_rate))
