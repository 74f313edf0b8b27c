"""Represent a float32 as an int32 that counts fractions of a 16-bit dtype's ULP.

The low `count_fraction_bits(dtype)` bits are the position between two adjacent 16-bit values. A bfloat16 is the high
half of a float32, so for it the representation is the bit pattern. float16 needs a conversion, because its ULP stops
shrinking below 2⁻¹⁴.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lite.precision.bits import from_bits, mask_bits, to_signed_bits

_FLOAT16_MIN_NORMAL = 2.0**-14
_FLOAT16_MIN_INCREMENT = _FLOAT16_MIN_NORMAL * 2.0**-23
_FLOAT16_EXPONENT_OFFSET = (127 - 15) << 23
"""The difference between the exponent biases of float32 and float16, at the position of a float32's exponent."""


def count_fraction_bits(dtype: Any) -> int:
    return 23 - int(jnp.finfo(dtype).nmant)


def to_fixed_point(x: Array, dtype: Any) -> Array:
    if dtype == jnp.bfloat16:
        return to_signed_bits(x)
    subnormal = lax.round(abs(x) / _FLOAT16_MIN_INCREMENT).astype(jnp.int32)
    magnitude = lax.select(abs(x) < _FLOAT16_MIN_NORMAL, subnormal, to_signed_bits(abs(x)) - _FLOAT16_EXPONENT_OFFSET)
    return lax.select(x < 0, -magnitude, magnitude)


def from_fixed_point(value: Array, dtype: Any) -> Array:
    if dtype == jnp.bfloat16:
        return from_bits(value)
    subnormal = abs(value).astype(jnp.float32) * _FLOAT16_MIN_INCREMENT
    magnitude = lax.select(abs(value) < 2**23, subnormal, from_bits(abs(value) + _FLOAT16_EXPONENT_OFFSET))
    return lax.select(value < 0, -magnitude, magnitude)


def round_fixed_point(value: Array, dtype: Any) -> Array:
    """Return the nearest value of `dtype`, as a float32. A tie rounds to the larger fixed-point value."""
    ulp = np.int32(2 ** count_fraction_bits(dtype))
    return from_fixed_point(lax.bitwise_and(lax.add(value, ulp // 2), -ulp), dtype)


def get_increment(x: Array, dtype: Any) -> Array:
    """Return the float32 to add to `x` to increase its fixed-point value by 1."""
    increment = mask_bits(x, 0xFF800000) * 2.0**-23
    return increment if dtype == jnp.bfloat16 else jnp.maximum(abs(increment), _FLOAT16_MIN_INCREMENT)
