"""Newton–Schulz iterations, which orthogonalize a matrix or compute its inverse square root using only matmuls."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lite.base.numerics import get_max_abs, safe_divide, safe_sqrt
from jaxopt_lite.engine.rule.matrices import round_matmul_operands, transpose_product

Coefficients = tuple[float, float, float]
"""`(a, b, c)` maps each singular value `s` to `a·s + b·s³ + c·s⁵`."""

_MIN_BFLOAT16_SIZE = 256
"""The minimum size of the smaller matrix dimension at which bfloat16 matmuls are faster."""

_MAX_INITIAL_GAIN = 12.5
"""The maximum product of the first two `a` coefficients for which three steps can share a Gram matrix."""

_INVERSE_ROOT_COEFFICIENTS = (
    (8.0966, -23.2481, 16.8506),
    (3.7142, -2.7238, 0.5202),
    (2.8253, -2.074, 0.4494),
    (2.0086, -1.3772, 0.3779),
)
"""Each is the quintic closest to 1 on the image of [0.008, 1] under the earlier ones, with a 1% rounding margin."""

_MAX_ROOT_GAIN = math.prod(a for a, _, _ in _INVERSE_ROOT_COEFFICIENTS)
"""The result of the iteration for an eigenvalue of 0. Only a negative eigenvalue exceeds it, and then diverges."""


def orthogonalize_matrices(
    x: Array, coefficients: Sequence[Coefficients] | Array, step_count: int | Array, eps: Any
) -> Array:
    """Scale each matrix in the stack `x` to norm 1, and apply `step_count` steps. The last `coefficients` repeat."""
    if isinstance(step_count, int) and isinstance(coefficients, tuple):
        last_index = len(coefficients) - 1
        return _run_iteration(x, eps, tuple(coefficients[min(index, last_index)] for index in range(step_count)))
    return _run_iteration(x, eps, (), jnp.asarray(coefficients, x.dtype), step_count)


@partial(jax.jit, static_argnums=2)
def _run_iteration(
    x: Array,
    eps: Any,
    static_steps: Sequence[Coefficients],
    traced_steps: Array | None = None,
    traced_step_count: int | Array = 0,
) -> Array:
    """Apply `static_steps` unrolled, or `traced_step_count` rows of `traced_steps` in a loop."""
    chex.assert_rank(x, 3)
    is_tall = x.shape[-2] > x.shape[-1]
    max_abs = get_max_abs(x, (1, 2))
    x = x / max_abs
    norms = safe_sqrt(jnp.square(x).sum((1, 2), keepdims=True))
    x = safe_divide(x.mT if is_tall else x, jnp.maximum(norms, eps / max_abs))
    if traced_steps is not None:

        def apply_traced_step(index: Array, x: Array) -> Array:
            return _apply_steps(x, [traced_steps[jnp.minimum(index, len(traced_steps) - 1)]])

        x = lax.fori_loop(0, traced_step_count, apply_traced_step, x)
    _, row_count, column_count = x.shape
    should_share_gram = column_count >= 1.5 * row_count
    for steps in _group_steps(static_steps) if should_share_gram else [[step] for step in static_steps]:
        x = _apply_steps(x, steps)
    return transpose_product(x) if is_tall else x


def _apply_steps(x: Array, steps: Sequence[Any]) -> Array:
    """Apply `steps` to matrices that have no more rows than columns.

    Each step multiplies `x` by a polynomial in the smaller matrix `x·xᵀ`. The polynomials are multiplied together
    first, so that all `steps` share the two matmuls that involve `x`.
    """
    row_count = x.shape[1]
    should_round = x.dtype == jnp.float32 and row_count >= _MIN_BFLOAT16_SIZE

    def multiply_matrices(left: Array, right: Array, right_axis: int = 1) -> Array:
        if should_round:
            left, right = round_matmul_operands(left, right)
        dimension_numbers = (((2,), (right_axis,)), ((0,), (0,)))
        return lax.dot_general(left, right, dimension_numbers, "highest", x.dtype)

    gram = multiply_matrices(x, x, right_axis=2)
    product = None
    for index, (a, b, c) in enumerate(steps):
        polynomial = a * jnp.eye(row_count, dtype=x.dtype)[None] + b * gram + c * multiply_matrices(gram, gram)
        product = polynomial if product is None else multiply_matrices(polynomial, product)
        if index + 1 < len(steps):
            gram = multiply_matrices(multiply_matrices(polynomial, gram), polynomial)
    assert product is not None
    return multiply_matrices(product, x)


def _group_steps(steps: Sequence[Coefficients]) -> list[Sequence[Coefficients]]:
    """Group the steps that share a Gram matrix.

    Each step multiplies the rounding error of the Gram matrix by `a²`, and a singular value above about 1.26
    diverges. Only the first group, whose input has small singular values, has enough margin for three steps.
    """
    first_group_size = 3 if len(steps) > 2 and steps[0][0] * steps[1][0] <= _MAX_INITIAL_GAIN else 2
    groups = [steps[:first_group_size], *batched(steps[first_group_size:], 2, strict=False)]
    return groups if steps else []


def compute_inverse_root(gram: Array) -> tuple[Array, Array]:
    """Approximate `gram^(−1/2)` for a stack of symmetric matrices. Also return whether each iteration converged.

    The error is within 5% for eigenvalues down to 6.4e-5 of the matrix norm, and the result saturates below that.
    The caller sets `jax.default_matmul_precision`.
    """
    identity = jnp.eye(gram.shape[1], dtype=gram.dtype)[None]
    norm = jnp.sqrt(jnp.square(gram).sum((1, 2), keepdims=True))
    gram = gram / norm
    root = identity
    for a, b, c in _INVERSE_ROOT_COEFFICIENTS:
        polynomial = a * identity + b * gram + c * (gram @ gram)
        root = polynomial if root is identity else root @ polynomial
        gram = polynomial @ gram @ polynomial
    return root / jnp.sqrt(norm), (abs(root) <= 2 * _MAX_ROOT_GAIN).all((1, 2), keepdims=True)
