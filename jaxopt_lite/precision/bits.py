"""Round a float32 by bit operations. A downcast followed by an upcast is unreliable, because XLA may remove both."""

import itertools
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_GOLDEN_RATIO_STRIDE = np.uint32(0x9E3779B9)
_AXIS_STRIDES = (0xC13FA9A9, 0x91E10DA5, 0xD1B54A33, 0xABC98389)


def is_low_precision(dtype: Any) -> bool:
    return jnp.dtype(dtype).itemsize < 4


def to_unsigned_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def to_signed_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def mask_bits(x: Array, mask: int) -> Array:
    return from_bits(lax.bitwise_and(to_unsigned_bits(x), np.uint32(mask)))


def round_mantissa(x: Array, dtype: Any) -> Array:
    """Round a float32 to the mantissa of the 16-bit `dtype`, ties to even."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)


def upcast_exactly(x: Array) -> Array:
    """Return a 16-bit array in float32. After a plain cast, XLA may keep precision that `x` had before its rounding."""
    return round_mantissa(x.astype(jnp.float32), x.dtype)


def create_seed(name: str, step: Any) -> Array:
    """Return a seed that all leaves share. With a constant for each leaf, XLA would compile separate loops for each."""
    return np.uint32(zlib.crc32(name.encode())) + jnp.asarray(step).astype(jnp.uint32) * _GOLDEN_RATIO_STRIDE


def generate_noise_bits(shape: tuple[int, ...], seed: Array) -> Array:
    """Return a uniformly distributed uint32 for each element, independent of the sharding.

    This is a low-discrepancy sequence, with an irrational stride along each axis and between steps. Stochastic rounding
    with it tracks a slowly changing value more closely than with random numbers.
    """
    bits = seed
    for axis, stride in zip(range(len(shape)), itertools.cycle(_AXIS_STRIDES)):
        bits += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
    return bits
