"""Arithmetic that several transforms share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lite.base.frozen import is_array


def get_compute_dtype(dtype: Any) -> Any:
    """Return float32 for a `dtype` of fewer than 32 bits, and otherwise `dtype`."""
    return jnp.dtype(jnp.float32) if jnp.dtype(dtype).itemsize < 4 else jnp.dtype(dtype)


def compute_bias_correction(decay: Any, t: jax.Array) -> jax.Array:
    """Return `1 − decayᵗ`, without the cancellation that a decay near 1 causes."""
    if is_array(decay):
        return jnp.where(decay > 0, -jnp.expm1(t * jnp.log(jnp.where(decay > 0, decay, 1))), 1)
    return -jnp.expm1(t * math.log(decay)) if decay else jnp.ones_like(t)


@jax.custom_jvp
def safe_sqrt(x: jax.Array) -> jax.Array:
    """Return `√x`, with a derivative of 0 rather than infinity at 0."""
    return jnp.sqrt(x)


def _compute_sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = safe_sqrt(*primals)
    return root, tangents[0] * safe_divide(0.5, root)


safe_sqrt.defjvp(_compute_sqrt_jvp)


@jax.custom_jvp
def straight_through(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """Return `rounded`, with the derivative of `exact`."""
    return rounded


straight_through.defjvp(lambda primals, tangents: (primals[1], tangents[0].astype(primals[1].dtype)))


def safe_divide(x: Any, y: Any) -> jax.Array:
    """Return `x / y`, or 0 where `y` is 0."""
    return x / jnp.where(y == 0, jnp.inf, y)


def divide_with_eps(x: jax.Array, y: jax.Array, eps: Any) -> jax.Array:
    """Return `x / (y + eps)`, which is 0 for `0 / 0` even if `eps` is 0."""
    return x / (y + eps) if isinstance(eps, float) and eps > 1e-37 else safe_divide(x, y + eps)


@jax.custom_jvp
def fast_sqrt(x: jax.Array) -> jax.Array:
    """Return `√x` as `x · rsqrt(x)`, which keeps the CPU's division unit free for a subsequent division."""
    limits = jnp.finfo(x.dtype)
    return lax.mul(x, lax.rsqrt(lax.clamp(limits.tiny, x, limits.max)))


fast_sqrt.defjvp(_compute_sqrt_jvp)


def divide_by_sqrt(x: jax.Array, squares: jax.Array, eps: Any) -> jax.Array:
    """Return `x / (√squares + eps)`."""
    return divide_with_eps(x, fast_sqrt(squares), eps)


def get_max_abs(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Return `max |x|` along `axes`, clamped to be invertible: a scale that prevents overflow and underflow of `x²`."""
    tiny = float(jnp.finfo(x.dtype).tiny)
    return jnp.clip(jnp.abs(lax.stop_gradient(x)).max(axes, keepdims=True, initial=0), tiny, 1 / tiny)


def abs_square(x: jax.Array) -> jax.Array:
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else lax.square(x)
