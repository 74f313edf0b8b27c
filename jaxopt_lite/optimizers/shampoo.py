"""Shampoo (arXiv 1802.09568) with the statistics of KL-Shampoo (arXiv 2509.03378)."""

import math
from dataclasses import KW_ONLY
from itertools import permutations
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lite.base.mesh import replicate_array
from jaxopt_lite.base.numerics import get_max_abs, safe_divide, safe_sqrt
from jaxopt_lite.base.validation import PositiveInt, StaticSize
from jaxopt_lite.engine import GradientTransformation, chain, recipe
from jaxopt_lite.engine.hyperparameters.types import Beta, DefaultFloat, NonNegative, StaticInt
from jaxopt_lite.engine.manual_axes import NoCollectiveAxis, check_unsharded, mark_varying_like
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.engine.rule.matrices import recompute_if, use_tensor_cores
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import DECAY_MASK, MATRICES, Mask
from jaxopt_lite.optimizers.adam import scale_by_adam
from jaxopt_lite.optimizers.kronecker_factor import ArraysByFactor, KroneckerFactor, create_factors
from jaxopt_lite.optimizers.newton_schulz import compute_inverse_root
from jaxopt_lite.optimizers.route import route
from jaxopt_lite.transforms.overflow import prevent_square_overflow
from jaxopt_lite.transforms.row_axis import get_row_axis
from jaxopt_lite.transforms.scaling import scale_by_learning_rate
from jaxopt_lite.transforms.weight_decay import add_decayed_weights

BLOCK_SIZE: Any = StaticInt(256)
_DAMPING = 1e-4
"""The term added to each eigenvalue, relative to the mean eigenvalue."""

_MAX_BLOCKED_AXIS_SIZE = 2**14
"""A larger axis is assumed to index a vocabulary or classes. Adjacent indices are unrelated, so it has no blocks."""


class scale_by_shampoo(Rule):
    """Precondition each matrix's Nesterov momentum `M` as `L^(−1/2)·M·R^(−1/2)`, and scale it to a fixed RMS.

    `L` is a moving average of `G·R⁻¹·Gᵀ`, and `R` of `Gᵀ·L⁻¹·G`. A factor is block-diagonal for a large dimension, and
    diagonal for an embedding's rows or a vocabulary. The RMS is measured over the active rows. It is reduced if the
    gradient is smaller than `M`, so a layer's update is zero when its gradient is.

    Args:
        b1: The decay rate of the momentum.
        b2: The exponential decay rate of `L` and `R`. A diagonal factor uses `1 − (1 − b2)/4`.
        precondition_frequency: The interval in steps between inverse root updates (1 during the first two intervals).
        block_size: The maximum size of a diagonal block of `L` or `R`.
        consistent_rms: The target RMS of each matrix's update.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """

    b1: Beta = 0.9
    b2: Beta = 0.9
    _: KW_ONLY
    precondition_frequency: PositiveInt = 5
    block_size: StaticSize = BLOCK_SIZE
    consistent_rms: NonNegative = 0.2
    axis_name: NoCollectiveAxis = None

    _state_key = "shampoo"
    _batches_leaves = True

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        # Preconditioning amplifies the directions with the smallest eigenvalues, where int8 noise would dominate.
        moments = {"mu": Moment(delicate=True)}
        for factor in self._get_factors(leaf):
            moments[factor.gram_key] = Moment(nonnegative=True, shape=factor.shape, split=int(not factor.is_diagonal))
            if not factor.is_diagonal:
                moments[_get_root_key(factor)] = Moment(np.eye(factor.block_size), shape=factor.shape, split=1)
        return moments

    def rereads(self, leaf: Leaf) -> bool:
        return True

    @prevent_square_overflow
    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        check_unsharded(g, self.axis_name, "Shampoo")
        m["mu"] = self.b1 * m["mu"] + (1 - self.b1) * g
        factors = self._get_factors(leaf)
        if not factors:
            return g
        with use_tensor_cores(g.dtype):
            nesterov_momentum = self.b1 * m["mu"] + (1 - self.b1) * g
            gradient, momentum = (replicate_array(leaf.as_matrices(x)) for x in (g, nesterov_momentum))
            roots = {factor: _get_root(factor, m) for factor in factors}
            self._update_statistics(gradient, roots, m)
            block_roots = {factor: mark_varying_like(roots[factor], g) for factor in factors if not factor.is_diagonal}
            self._update_roots(block_roots, m, leaf.t)
            update = self._precondition_momentum(momentum, gradient, m, leaf)
            return leaf.from_matrices(replicate_array(update), g)

    def _update_statistics(self, gradient: Array, roots: ArraysByFactor, m: Moments) -> None:
        """Update the Gram matrix of each factor with `gradient`, whitened by the inverse root of the other factor."""
        for factor, other_factor in permutations(roots):
            weight = (1 - self.b2) / (4 if factor.is_diagonal else 1)
            # A root of norm 1 cannot increase the norm of `gradient`, so `gram` is finite if that norm is.
            whitened = other_factor.multiply_blocks(roots[other_factor] / math.sqrt(other_factor.size), gradient)
            gram = factor.compute_gram(whitened)
            m[factor.gram_key] = (1 - weight) * m[factor.gram_key] + weight * gram

    def _update_roots(self, roots: ArraysByFactor, m: Moments, t: Array) -> None:
        should_recompute = (t <= 2 * self.precondition_frequency) | (t % self.precondition_frequency == 0)
        grams = {factor: m[factor.gram_key] for factor in roots}

        def compute_roots() -> ArraysByFactor:
            return {factor: _compute_root(factor, grams[factor], root) for factor, root in roots.items()}

        for factor, root in recompute_if(should_recompute, compute_roots, roots).items():
            m[_get_root_key(factor)] = root

    def _precondition_momentum(self, momentum: Array, gradient: Array, m: Moments, leaf: LeafStep) -> Array:
        """Multiply `momentum` by both inverse roots, and scale the result to the target RMS."""
        max_abs = get_max_abs(momentum, (1, 2))
        direction = momentum = momentum / max_abs
        for factor in self._get_factors(leaf):
            direction = factor.multiply_blocks(_get_root(factor, m), direction)
        # Take the minimum before dividing: if `momentum` cancels to 0, the squares of `gradient / max_abs` overflow.
        gradient_squares = jnp.minimum(_sum_squares(gradient / max_abs), _sum_squares(momentum))
        gradient_to_momentum_ratio = safe_sqrt(safe_divide(gradient_squares, _sum_squares(momentum)))
        column_axis = 3 - get_row_axis(leaf)
        row_squares = jnp.square(direction).mean(column_axis, keepdims=True)
        # Weight each row by its mean square. Otherwise the zero rows of a sparse gradient would lower `rms`, and
        # the few active rows would get an oversized update.
        rms = safe_sqrt(safe_divide(_sum_squares(row_squares), row_squares.sum((1, 2), keepdims=True)))
        return direction * safe_divide(self.consistent_rms * gradient_to_momentum_ratio, rms)

    def _get_factors(self, leaf: Leaf) -> list[KroneckerFactor]:
        def select_block_size(axis: int, size: int, max_block_size: int) -> int:
            if size > _MAX_BLOCKED_AXIS_SIZE or (leaf.role == "embedding" and axis == get_row_axis(leaf)):
                return 1
            return _select_padded_block_size(size, min(max(1, self.block_size), max_block_size))

        return create_factors(leaf, select_block_size) if math.prod(leaf.shape) else []


def _select_padded_block_size(size: int, max_block_size: int) -> int:
    """Return a divisor of `size` if that less than doubles the block count. Otherwise the last block is padded."""
    min_count = math.ceil(size / max_block_size)
    # Blocks that divide `size` tend to align with attention heads and fused projections.
    block_count = next((count for count in range(min_count, 2 * min_count) if size % count == 0), min_count)
    return math.ceil(size / block_count)


def _get_root_key(factor: KroneckerFactor) -> str:
    return f"{factor.name}_root"


def _get_root(factor: KroneckerFactor, m: Moments) -> Array:
    """Return the inverse square root of `factor`. A diagonal root is cheap to compute, so it is not stored."""
    if factor.is_diagonal:
        return _normalize_root(factor, lax.rsqrt(_damp_statistics(factor, m[factor.gram_key])))
    return m[_get_root_key(factor)]


def _compute_root(factor: KroneckerFactor, gram: Array, previous_root: Array) -> Array:
    """Return the damped inverse square root, or `previous_root` for a layer on which the iteration diverges."""
    root, has_converged = compute_inverse_root(_damp_statistics(factor, gram))
    return jnp.where(factor.compute_layer_mean(~has_converged) == 0, _normalize_root(factor, root), previous_root)


def _damp_statistics(factor: KroneckerFactor, gram: Array) -> Array:
    """Divide `gram` by its mean eigenvalue, and add the damping.

    With zero gradients, `gram` decays until some elements underflow, which makes it indefinite. The lower bound on
    `mean_eigenvalue` keeps that error as small as rounding error, and the result tends to a multiple of the identity.
    """
    finfo = jnp.finfo(gram.dtype)
    mean_eigenvalue = jnp.maximum(factor.compute_layer_mean(gram.diagonal(0, 1, 2)), float(finfo.tiny / finfo.eps))
    return gram / mean_eigenvalue + _DAMPING * jnp.eye(factor.block_size, dtype=gram.dtype)[None]


def _normalize_root(factor: KroneckerFactor, root: Array) -> Array:
    """Scale each layer's root to the norm of the identity."""
    return root * lax.rsqrt(factor.compute_layer_mean(_sum_squares(root)) / factor.block_size)


def _sum_squares(x: Array) -> Array:
    return jnp.square(x).sum((1, 2), keepdims=True)


@recipe
def shampoo(
    learning_rate: NonNegative,
    *,
    b1: Beta = 0.9,
    b2: Beta = 0.9,
    precondition_frequency: PositiveInt = 5,
    block_size: StaticSize = BLOCK_SIZE,
    adam_b2: Beta = 0.999,
    adam_eps: NonNegative = 1e-8,
    weight_decay: NonNegative = DefaultFloat(0.1),
    mask: Mask = DECAY_MASK,
    matrix_mask: Mask = MATRICES,
    axis_name: NoCollectiveAxis = None,
) -> GradientTransformation:
    """KL-Shampoo (arXiv 2509.03378) on weights and embeddings, and AdamW on the rest; `matrix_mask` overrides that.

    The update is scaled to AdamW's RMS, so both share one learning rate. `scale_by_shampoo` has the formula.

    Args:
        learning_rate: The learning rate.
        b1: The decay rate of the momentum, and AdamW's `b1`.
        b2: The exponential decay rate of the Kronecker factors.
        precondition_frequency: The interval in steps between inverse root updates (1 during the first two intervals).
        block_size: The maximum size of a diagonal block of a Kronecker factor.
        adam_b2: AdamW's `b2`, for the leaves outside `matrix_mask`.
        adam_eps: AdamW's `eps`.
        weight_decay: The decoupled weight decay coefficient: each step subtracts `learning_rate·weight_decay·p`.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
        matrix_mask: The leaves to treat as matrices. All other leaves use AdamW.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """
    matrix_tx = scale_by_shampoo(
        b1, b2, precondition_frequency=precondition_frequency, block_size=block_size, axis_name=axis_name
    )
    return chain(
        route(matrix_mask, matrix_tx, scale_by_adam(b1, adam_b2, adam_eps), "adamw"),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
