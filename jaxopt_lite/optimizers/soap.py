"""SOAP (arXiv 2409.11321): Adam in the eigenbasis of Shampoo's preconditioner."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lite.base.numerics import divide_by_sqrt, safe_divide
from jaxopt_lite.base.validation import PositiveInt, StaticSize
from jaxopt_lite.engine import GradientTransformation, chain, recipe
from jaxopt_lite.engine.hyperparameters.types import Beta, DefaultFloat, NonNegative, StaticInt
from jaxopt_lite.engine.manual_axes import NoCollectiveAxis, check_unsharded, mark_varying_like
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import DECAY_MASK, MATRICES, Mask
from jaxopt_lite.optimizers.adam import TwoMomentRule, scale_by_adam
from jaxopt_lite.optimizers.kronecker_factor import ArraysByFactor, KroneckerFactor, create_factors
from jaxopt_lite.optimizers.route import route
from jaxopt_lite.transforms.overflow import prevent_square_overflow
from jaxopt_lite.transforms.scaling import scale_by_learning_rate
from jaxopt_lite.transforms.weight_decay import add_decayed_weights

MAX_PRECONDITION_SIZE: Any = StaticInt(2048)
_MAX_UNBLOCKED_AXIS_SIZE = 256
"""An axis up to this size is never split into blocks."""


class scale_by_soap(TwoMomentRule):
    """Adam on gradients rotated into the eigenvectors of moving averages of `G·Gᵀ` and `Gᵀ·G`.

    The factor is block-diagonal for a dimension that exceeds both 256 and four times the other dimension, as in LoRA.

    Args:
        b1: The exponential decay rate of the first moment.
        b2: The exponential decay rate of the second moment and of the Kronecker factors.
        eps: A term added to the denominator for numerical stability.
        precondition_frequency: The interval in steps between eigenbasis updates (1 during the first interval).
        max_precondition_size: The maximum size of a matrix dimension that is preconditioned.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """

    b1: Beta = 0.9
    b2: Beta = 0.99
    _: KW_ONLY
    precondition_frequency: PositiveInt = 10
    max_precondition_size: StaticSize = MAX_PRECONDITION_SIZE
    axis_name: NoCollectiveAxis = None

    _state_key = "soap"

    def _get_factors(self, leaf: Leaf) -> list[KroneckerFactor]:
        """Return the factors of the axes that are rotated."""
        factors = create_factors(leaf, _select_unpadded_block_size)
        return [factor for factor in factors if not factor.is_diagonal and factor.size <= self.max_precondition_size]

    @property
    def _unused_moments(self) -> tuple[str, ...]:
        return ()

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        moments = super().moments(leaf)
        for factor in self._get_factors(leaf):
            moments[factor.gram_key] = moments[_get_basis_key(factor)] = Moment(shape=factor.shape)
        return moments

    @prevent_square_overflow
    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        check_unsharded(g, self.axis_name, "SOAP")
        with jax.default_matmul_precision("highest"):
            return self._compute_update(g, m, leaf)

    def _compute_update(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        gradient, mu, nu = (leaf.as_matrices(x) for x in (g, m["mu"], m["nu"]))
        grams, bases = {}, {}
        for factor in self._get_factors(leaf):
            m[factor.gram_key] = self.b2 * m[factor.gram_key] + (1 - self.b2) * factor.compute_gram(gradient)
            grams[factor] = m[factor.gram_key]
            bases[factor] = mark_varying_like(_get_basis(factor, m, g.dtype), g)

        rotated_gradient = _rotate_matrices(gradient, bases)
        mu = self.b1 * mu + (1 - self.b1) * rotated_gradient
        nu = self.b2 * nu + (1 - self.b2) * rotated_gradient * rotated_gradient
        mu_scale, nu_scale = leaf.shared
        rotated_update = divide_by_sqrt(mu * mu_scale, nu * nu_scale, self.eps)
        update = _rotate_matrices(rotated_update, {factor: basis.mT for factor, basis in bases.items()})

        should_recompute = (leaf.t <= self.precondition_frequency) | (leaf.t % self.precondition_frequency == 0)
        bases, mu, nu = lax.cond(should_recompute, _update_bases, lambda _, *unchanged: unchanged, grams, bases, mu, nu)
        m["mu"], m["nu"], update = (leaf.from_matrices(x, g) for x in (mu, nu, update))
        for factor, basis in bases.items():
            m[_get_basis_key(factor)] = basis
        return update


def _select_unpadded_block_size(axis: int, size: int, max_block_size: int) -> int:
    """Return a divisor of `size`. The rotated moments have the shape of the parameter, so they cannot store padding."""
    limit = size if size <= _MAX_UNBLOCKED_AXIS_SIZE else min(size, max_block_size)
    return max((block_size for block_size in range(1, limit + 1) if size % block_size == 0), default=1)


def _get_basis_key(factor: KroneckerFactor) -> str:
    return f"{factor.name}_basis"


def _get_basis(factor: KroneckerFactor, m: Moments, dtype: Any) -> Array:
    """Return the stored eigenbasis, or the identity for a block that still has its initial value of zero."""
    basis = m[_get_basis_key(factor)]
    is_unset = ~basis[:, :1].any(-1, keepdims=True)
    return jnp.where(is_unset, jnp.eye(factor.block_size, dtype=dtype)[None], basis)


def _rotate_matrices(x: Array, bases: ArraysByFactor) -> Array:
    for factor, basis in bases.items():
        x = factor.multiply_blocks(basis.mT if factor.axis == 1 else basis, x)
    return x


def rotate_moments(mu: Array, nu: Array, rotations: ArraysByFactor) -> tuple[Array, Array]:
    """Return both moments in new bases. Each of `rotations` is `old_basisᵀ·new_basis`."""
    mu = _rotate_matrices(mu, rotations)
    # The variances of independent elements transform by the elementwise square of a rotation.
    return mu, _rotate_matrices(nu, {factor: rotation * rotation for factor, rotation in rotations.items()})


def _update_bases(
    grams: ArraysByFactor, bases: ArraysByFactor, mu: Array, nu: Array
) -> tuple[ArraysByFactor, Array, Array]:
    """Apply one power iteration to `bases`, and rotate the moments into the new bases."""
    new_bases = {factor: _run_power_iteration(grams[factor], basis) for factor, basis in bases.items()}
    rotations = {factor: basis.mT @ new_bases[factor] for factor, basis in bases.items()}
    return new_bases, *rotate_moments(mu, nu, rotations)


def _run_power_iteration(gram: Array, basis: Array) -> Array:
    # The shift of 1e-6 preserves the basis vectors in the null space of `gram`.
    product = safe_divide(gram, jnp.trace(gram, axis1=1, axis2=2)[:, None, None]) @ basis + 1e-6 * basis
    eigenvalues = (basis * product).sum(1, keepdims=True)
    order = jnp.argsort(-eigenvalues, axis=2)
    return jnp.linalg.qr(jnp.take_along_axis(product, order, axis=2))[0]


@recipe
def soap(
    learning_rate: NonNegative,
    *,
    b1: Beta = 0.9,
    b2: Beta = 0.99,
    eps: NonNegative = 1e-8,
    precondition_frequency: PositiveInt = 10,
    max_precondition_size: StaticSize = MAX_PRECONDITION_SIZE,
    weight_decay: NonNegative = DefaultFloat(0.01),
    mask: Mask = DECAY_MASK,
    matrix_mask: Mask = MATRICES,
    axis_name: NoCollectiveAxis = None,
) -> GradientTransformation:
    """SOAP (arXiv 2409.11321) on weights and embeddings, and AdamW on the rest; `matrix_mask` overrides that.

    Args:
        learning_rate: The learning rate.
        b1: The exponential decay rate of the first moment.
        b2: The exponential decay rate of the second moment and of the Kronecker factors.
        eps: A term added to the denominator for numerical stability.
        precondition_frequency: The interval in steps between eigenbasis updates (1 during the first interval).
        max_precondition_size: The maximum size of a matrix dimension that is preconditioned.
        weight_decay: The decoupled weight decay coefficient: each step subtracts `learning_rate·weight_decay·p`.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
        matrix_mask: The leaves to treat as matrices. All other leaves use AdamW.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """
    matrix_tx = scale_by_soap(
        b1,
        b2,
        eps,
        precondition_frequency=precondition_frequency,
        max_precondition_size=max_precondition_size,
        axis_name=axis_name,
    )
    return chain(
        route(matrix_mask, matrix_tx, scale_by_adam(b1, b2, eps), "adamw"),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
