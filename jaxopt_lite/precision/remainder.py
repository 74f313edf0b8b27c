"""The remainder of a 16-bit weight: the signed distance to its float32 value, as a fixed-point integer.

A bfloat16 is the high half of a float32, so the weight and an int16 remainder together store a float32. For example,
a step of 0.001 on the weight 1.0, whose ULP is 2⁻⁷, gives the update 0 and a remainder worth 0.001. The fourth such
step exceeds half a ULP: its update is 2⁻⁷, and the remainder becomes 0.004 − 2⁻⁷.

A remainder never exceeds half a ULP, and it is added to whichever weight `update` receives. So a caller may replace or
project weights between steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lite import xla
from jaxopt_lite.base.numerics import get_compute_dtype, straight_through
from jaxopt_lite.precision.bits import is_low_precision, round_mantissa, upcast_exactly
from jaxopt_lite.precision.fixed_point import (
    count_fraction_bits,
    from_fixed_point,
    get_increment,
    round_fixed_point,
    to_fixed_point,
)

STATE_KEYS = {"remainder_int16": jnp.int16, "remainder_int8": jnp.int8}
"""Each dtype has its own state key, because a cast by a checkpoint reader would change the unit."""

KEY_BY_FORMAT = {"float32": "remainder_int16", "bfloat16": "remainder_int16", "int8": "remainder_int8"}
"""The state key by `low_memory(remainder=)`. 16 bits already complete a float32, so no format stores more."""


class Param(NamedTuple):
    value: Array
    """The parameter as the caller passed it."""
    remainder: Array | None = None


def get_exact_value(param: Param | None, required_by: object) -> Array:
    """Return a parameter in at least float32, with its remainder added."""
    if param is None:
        raise ValueError(f"{required_by} needs the parameters. Call update(grads, state, params).")
    upcast = jnp.asarray(param.value, get_compute_dtype(jnp.result_type(param.value)))
    if param.remainder is None or not is_low_precision(jnp.result_type(param.value)):
        return upcast
    return straight_through(upcast, _add_remainder(lax.stop_gradient(param.value), param.remainder))


def encode_remainder(value: Array, weight: Array, dtype: Any) -> Array:
    """Return the remainder of integer `dtype` that brings the 16-bit `weight` closest to the float32 `value`."""
    # `_compute_remainder` rounds down, so adding half the remainder's unit rounds to nearest.
    half_unit = get_increment(value, weight.dtype) * (2 ** _count_dropped_bits(weight.dtype, dtype) // 2)
    return _compute_remainder(value + half_unit, upcast_exactly(weight), weight.dtype, dtype)


@jax.jit(inline=True)
def split_step(
    step: Array, weight: Array, remainder: Array, noise: Array, token: xla.OrderingToken
) -> tuple[Array, Array]:
    """Split a float32 `step` into a 16-bit update and the next remainder. A step of 0 changes neither.

    Args:
        step: The float32 to add to `weight` plus `remainder`.
        weight: The 16-bit parameter.
        remainder: The current remainder of `weight`.
        noise: A scalar in [0, 1). An int8 remainder is rounded stochastically, so that smaller steps accumulate too.
        token: Orders this leaf's temporary after that of the previous leaf.
    """
    dtype = weight.dtype
    increment, weight = lax.stop_gradient((step, weight))
    weight = token.delay(weight)
    old_weight = upcast_exactly(weight)
    old_value = _add_remainder(weight, remainder)
    if dropped_bit_count := _count_dropped_bits(dtype, remainder.dtype):
        # The noise is added to the step first, because `old_value + step` could already lose a very small step.
        dither = get_increment(old_value, dtype) * (noise * 2**dropped_bit_count - 0.5)
        increment += jnp.where(increment == 0, 0, dither)
    new_value = old_value + increment

    nearest_weight = round_fixed_point(to_fixed_point(new_value, dtype), dtype)
    difference = round_mantissa(nearest_weight - old_weight, dtype)
    update = lax.select(lax.is_finite(new_value), difference, new_value)

    # The update also has 16 bits, so if it is larger than `nearest_weight`, the caller's sum can differ from that.
    # The remainder is relative to the caller's sum.
    new_weight = round_mantissa(old_weight + difference, dtype)
    new_remainder = _compute_remainder(new_value, new_weight, dtype, remainder.dtype)
    update, new_remainder = token.materialize_pair(update, dtype, new_remainder)
    return straight_through(step, update), token.materialize(new_remainder)


def add_offset(weight: Array, offset: Array) -> Array:
    """Return the float32 whose fixed-point value is that of the 16-bit `weight` plus `offset`."""
    upcast = upcast_exactly(weight)
    value = from_fixed_point(to_fixed_point(upcast, weight.dtype) + offset, weight.dtype)
    # An offset from the bits of 0 or infinity can be a NaN; only those two satisfy `x + x == x`.
    # float16's 0 is exempt, because float32 can subdivide its ULP.
    has_no_ulp = upcast + upcast == upcast if weight.dtype == jnp.bfloat16 else jnp.isinf(upcast)
    return lax.select(has_no_ulp, upcast, value)


@jax.jit(inline=True)
def _add_remainder(weight: Array, remainder: Array) -> Array:
    offset = remainder.astype(jnp.int32)
    shift = _count_dropped_bits(weight.dtype, remainder.dtype)
    return add_offset(weight, offset << shift if shift else offset)


def _compute_remainder(value: Array, weight: Array, weight_dtype: Any, remainder_dtype: Any) -> Array:
    """Return `value − weight`, rounded down and saturated at half a ULP. Both are float32."""
    half_ulp = np.int32(2 ** (count_fraction_bits(weight_dtype) - 1))
    offset = to_fixed_point(value, weight_dtype) - to_fixed_point(weight, weight_dtype)
    offset = lax.clamp(-half_ulp, offset, half_ulp - 1)
    shift = _count_dropped_bits(weight_dtype, remainder_dtype)
    return (offset >> shift if shift else offset).astype(remainder_dtype)


def _count_dropped_bits(weight_dtype: Any, remainder_dtype: Any) -> int:
    """Return the number of low bits of a fixed-point offset that do not fit in `remainder_dtype`."""
    return max(0, count_fraction_bits(weight_dtype) - jnp.iinfo(remainder_dtype).bits)
