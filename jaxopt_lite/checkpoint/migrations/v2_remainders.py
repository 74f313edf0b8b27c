"""Convert saved remainders, of any state format and integer width, to the dtype that the new state uses."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.frozen import use_standard_promotion
from jaxopt_lite.base.tree import PyTree, Tree
from jaxopt_lite.checkpoint.array_reader import copy_through_host
from jaxopt_lite.checkpoint.paths import join_path
from jaxopt_lite.engine import State
from jaxopt_lite.precision import formats
from jaxopt_lite.precision.bits import to_signed_bits
from jaxopt_lite.precision.fixed_point import count_fraction_bits
from jaxopt_lite.precision.remainder import STATE_KEYS, Param, add_offset, encode_remainder, get_exact_value

_FORMAT_1_DTYPES = {"remainder": ("float32", "bfloat16", "int8")}
_FORMAT_2_DTYPES = {"remainder": ("int32",), "remainder_codes": ("int16", "int8")}

_FORMAT_2_FLAG_BIT_COUNT = 3
_FORMAT_2_ABSOLUTE_FLAG = 2
_FORMAT_2_FLOAT16_THRESHOLD = 1536.5 * 2.0**-24
"""Format 2 represents a smaller float16 weight in units of 2⁻³⁷, and any other weight by its float32 bits."""


@use_standard_promotion()
def migrate_remainders(arrays: dict[str, Any], state_spec: State, params: PyTree, is_format_1: bool) -> None:
    """Move each remainder in `arrays` to the key, and convert it to the dtype, that `state_spec` has for its leaf."""
    weights = Tree(params).values
    # A legacy key that is in `state_spec` is the name of a group.
    source_keys = [*STATE_KEYS, *(key for key in _FORMAT_2_DTYPES if key not in state_spec)]
    target_keys = {leaf_path: key for key in STATE_KEYS if key in state_spec for leaf_path in state_spec[key].values}
    for leaf_path, target_key in target_keys.items():
        dtype = STATE_KEYS[target_key]
        for source_key in source_keys:
            remainder = arrays.pop(join_path(source_key, leaf_path), None)
            if remainder is None:
                continue
            if remainder.shape == weights[leaf_path].shape and (source_key, remainder.dtype) != (target_key, dtype):
                weight = copy_through_host(weights[leaf_path])
                exact_value = _decode_remainder(
                    source_key, leaf_path, copy_through_host(remainder), weight, is_format_1
                )
                remainder = encode_remainder(exact_value, weight, dtype)
            arrays[join_path(target_key, leaf_path)] = remainder


def _decode_remainder(key: str, leaf_path: str, remainder: Array, weight: Array, is_format_1: bool) -> Array:
    """Return the float32 value of `weight` plus the `remainder` that was saved under `key`."""
    if key in STATE_KEYS and remainder.dtype == STATE_KEYS[key]:
        return get_exact_value(Param(weight, remainder), "restore")
    if remainder.dtype.name in _FORMAT_2_DTYPES.get(key, ()):
        return _decode_format_2(remainder, weight)
    if is_format_1 and remainder.dtype.name in _FORMAT_1_DTYPES.get(key, ()):
        scale = abs(jnp.spacing(weight)).astype(jnp.float32) / 254 if remainder.dtype == jnp.int8 else 1
        return weight.astype(jnp.float32) + remainder.astype(jnp.float32) * scale
    formats.raise_cast_error(join_path(key, leaf_path), remainder.dtype)


def _decode_format_2(remainder: Array, weight: Array) -> Array:
    """The low bits are flags. Those above them, up to the weight's own bits, are a signed fraction of a ULP."""
    packed = remainder.astype(jnp.int32)
    upcast_weight = weight.astype(jnp.float32)
    fraction_bit_count = count_fraction_bits(weight.dtype)
    stored_bit_count = min(8 * remainder.dtype.itemsize, fraction_bit_count) - _FORMAT_2_FLAG_BIT_COUNT
    left_aligned = (packed >> _FORMAT_2_FLAG_BIT_COUNT) << (32 - stored_bit_count)
    offset = left_aligned >> (32 - fraction_bit_count)
    uses_float_bits = (weight.dtype == jnp.bfloat16) | (abs(upcast_weight) > _FORMAT_2_FLOAT16_THRESHOLD)
    if remainder.dtype == jnp.int32:
        # After a large step the entire int32 is the weight's exact value, which is valid within 16 ULPs of `weight`.
        origin = jnp.where(uses_float_bits, to_signed_bits(upcast_weight), (upcast_weight * 2.0**37).astype(jnp.int32))
        distance = (packed & -(2**_FORMAT_2_FLAG_BIT_COUNT)) - origin
        is_absolute = (packed & _FORMAT_2_ABSOLUTE_FLAG != 0) & (abs(distance) <= 16 << fraction_bit_count)
        offset = jnp.where(is_absolute, distance, offset)
    # The bits of a negative number grow with its magnitude, while float16's fixed-point value decreases.
    is_reversed = (weight.dtype == jnp.float16) & uses_float_bits & (upcast_weight < 0)
    return add_offset(weight, jnp.where(is_reversed, -offset, offset))
