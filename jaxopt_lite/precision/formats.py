"""Storage formats of moments. Low-precision formats round stochastically, so that changes below one ULP accumulate."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lite import xla
from jaxopt_lite.base.numerics import straight_through
from jaxopt_lite.precision.bits import from_bits, generate_noise_bits, to_unsigned_bits

QUANTIZED_SUFFIX = "_codes"
ROW_SCALE_SUFFIX = "_row_scale"
COLUMN_SCALE_SUFFIX = "_column_scale"
SUFFIXES = ("", QUANTIZED_SUFFIX, ROW_SCALE_SUFFIX, COLUMN_SCALE_SUFFIX)
"""Appended to a moment's name to form its state keys. A separate key keeps quantized values distinct from floats."""

EncodedMoment = Mapping[str, Array]
"""The stored arrays of one moment of one leaf, by suffix."""

StateSelector = Callable[[Any, Any], Any]
"""`StepPredicate.select_state`: returns its first argument, or its second on a skipped step."""

_LEVEL_SHIFT = 20
"""A quantization level is a float32's exponent and top three mantissa bits, which is 8 levels for each power of two."""


@dataclasses.dataclass(frozen=True)
class FloatFormat:
    """Stores values unchanged, in at least float32."""

    dtype: Any

    def encode(self, x: Array, seed: Any) -> EncodedMoment:
        return {"": x.astype(self.dtype)}

    def decode(self, encoded: EncodedMoment, dtype: Any) -> Array:
        return encoded[""].astype(dtype)

    def encode_update(
        self,
        old: EncodedMoment,
        x: Array,
        get_seed: Callable[[], Array],
        select: StateSelector,
        token: xla.OrderingToken,
    ) -> EncodedMoment:
        """Return the arrays to store when a rule assigns `x`. They equal `old` on a skipped step."""
        return select(self.encode(x, None), dict(old))


class Bfloat16Format(FloatFormat):
    def encode(self, x: Array, seed: Any) -> EncodedMoment:
        noise = generate_noise_bits(x.shape, seed) >> 16
        magnitude_bits = (_get_magnitude_bits(x) + noise) >> 16 << 16
        sign_bit = to_unsigned_bits(x.astype(jnp.float32)) >> 31 << 31
        return {"": from_bits(magnitude_bits | sign_bit).astype(jnp.bfloat16)}

    def encode_update(
        self,
        old: EncodedMoment,
        x: Array,
        get_seed: Callable[[], Array],
        select: StateSelector,
        token: xla.OrderingToken,
    ) -> EncodedMoment:
        unrounded = select(x, self.decode(old, x.dtype))
        rounded = select(self.encode(x, get_seed())[""], old[""])
        return {"": straight_through(unrounded, rounded)}


class Int8Format(FloatFormat):
    """Stores each element in one byte on a logarithmic scale, relative to a power of two for its row and its column."""

    def encode(
        self, x: Array, seed: Any, old: Array | None = None, token: xla.OrderingToken = xla.OrderingToken()
    ) -> EncodedMoment:
        is_signed = self.dtype == jnp.int8
        axes = get_scale_axes(x.shape)
        magnitude_bits = _get_magnitude_bits(x)
        exponents = token.delay((magnitude_bits >> 23).astype(jnp.uint8))
        row_scales = exponents.max(axes[ROW_SCALE_SUFFIX], keepdims=True)
        relative_exponents = jnp.where(exponents > 0, exponents + (255 - row_scales), 0)
        column_scales = relative_exponents.max(axes[COLUMN_SCALE_SUFFIX], keepdims=True)

        if old is not None and not is_signed:
            magnitude_bits = _correct_log_rounding_bias(magnitude_bits, old)
        noise = generate_noise_bits(x.shape, seed) >> (32 - _LEVEL_SHIFT)
        level = ((magnitude_bits + noise) >> _LEVEL_SHIFT).astype(jnp.int32)
        # A value below the range rounds up in a second moment and to 0 in a first moment. Both reduce the step.
        minimum = 0 if is_signed else 1
        relative_level = level - self._get_lowest_level(row_scales, column_scales)
        quantized = jnp.clip(relative_level, minimum, jnp.iinfo(self.dtype).max)
        if is_signed:
            quantized = jnp.where(x < 0, -quantized, quantized)
        quantized = jnp.where(magnitude_bits >> 23 > 0, quantized, 0)  # Zero and subnormal values are stored as 0.
        return {
            QUANTIZED_SUFFIX: quantized.astype(self.dtype),
            ROW_SCALE_SUFFIX: row_scales.squeeze(axes[ROW_SCALE_SUFFIX]),
            COLUMN_SCALE_SUFFIX: column_scales.squeeze(axes[COLUMN_SCALE_SUFFIX]),
        }

    def decode(self, encoded: EncodedMoment, dtype: Any) -> Array:
        quantized = encoded[QUANTIZED_SUFFIX].astype(jnp.int32)
        axes = get_scale_axes(quantized.shape)
        row_scales = jnp.expand_dims(encoded[ROW_SCALE_SUFFIX], axes[ROW_SCALE_SUFFIX])
        column_scales = jnp.expand_dims(encoded[COLUMN_SCALE_SUFFIX], axes[COLUMN_SCALE_SUFFIX])
        level = jnp.abs(quantized) + self._get_lowest_level(row_scales, column_scales)
        magnitude = from_bits(jnp.where(quantized == 0, 0, level << _LEVEL_SHIFT))
        return jnp.where(quantized < 0, -magnitude, magnitude).astype(dtype)

    def encode_update(
        self,
        old: EncodedMoment,
        x: Array,
        get_seed: Callable[[], Array],
        select: StateSelector,
        token: xla.OrderingToken,
    ) -> EncodedMoment:
        new = self.encode(_reject_differentiation(x), get_seed(), self.decode(old, jnp.float32), token)
        selected = select(new, dict(old))
        return selected | {QUANTIZED_SUFFIX: xla.materialize(selected[QUANTIZED_SUFFIX])}

    def _get_lowest_level(self, row_scales: Array, column_scales: Array) -> Array:
        """Return the level of the quantized value 0. The maximum is the power of two above row scale × column scale."""
        return (row_scales.astype(jnp.int32) + column_scales.astype(jnp.int32) - 254) * 8 - jnp.iinfo(self.dtype).max


def get_format(dtype: Any) -> FloatFormat:
    """Return the format of a stored array of `dtype`."""
    if get_suffix(dtype):
        return Int8Format(dtype)
    return Bfloat16Format(dtype) if dtype == jnp.bfloat16 else FloatFormat(dtype)


def decode_moment(encoded: EncodedMoment, dtype: Any) -> Array:
    return get_format(get_main_array(encoded).dtype).decode(encoded, dtype)


def select_format(format_name: str, x: Array, nonnegative: bool) -> FloatFormat:
    """Return the format in which to store `x` if the user requests `format_name`."""
    if format_name == "float32":
        return FloatFormat(x.dtype)
    # For a vector or a thin matrix, the scales would use more memory than quantization saves.
    if format_name == "bfloat16" or x.ndim < 2 or sorted(x.shape)[-2] < 4 or not x.size:
        return Bfloat16Format(jnp.bfloat16)
    return Int8Format(jnp.uint8 if nonnegative else jnp.int8)


def get_suffix(dtype: Any) -> str:
    return QUANTIZED_SUFFIX if jnp.issubdtype(dtype, jnp.integer) else ""


def get_main_array(encoded: EncodedMoment) -> Array:
    """Return the array that has the moment's shape, as opposed to its scales."""
    return encoded[QUANTIZED_SUFFIX] if QUANTIZED_SUFFIX in encoded else encoded[""]


def check_format(encoded: EncodedMoment, name: str) -> None:
    """Raise if quantized values were cast to floats or floats to integers, such as by a checkpoint reader."""
    dtype = jnp.result_type(get_main_array(encoded))
    if get_suffix(dtype) not in encoded or (ROW_SCALE_SUFFIX in encoded and not get_suffix(dtype)):
        raise_cast_error(name, dtype)


def raise_cast_error(name: str, dtype: Any) -> NoReturn:
    raise ValueError(
        f"{name} has been cast to {dtype}, which changes the meaning of its values. Read the checkpoint without a "
        "template, and convert it with jo.restore."
    )


def get_scale_axes(shape: tuple[int, ...]) -> dict[str, int]:
    """Return the axis that each scale of an 8-bit moment is reduced over. They are the two longest axes."""
    longest_axes = sorted(range(len(shape)), key=lambda axis: shape[axis])[-2:]
    return dict(zip((COLUMN_SCALE_SUFFIX, ROW_SCALE_SUFFIX), sorted(longest_axes), strict=False))


def _get_magnitude_bits(x: Array) -> Array:
    """Return the bits of `|x|`, capped at the canonical NaN so that rounding up cannot carry into the sign bit."""
    return jnp.minimum(to_unsigned_bits(x.astype(jnp.float32)) & 0x7FFFFFFF, 0x7FC00000)


def _correct_log_rounding_bias(new_bits: Array, old: Array) -> Array:
    """Adjust `new_bits`, so that a given ratio to `old` is the same fraction of a level at every level.

    Adjacent levels differ by 6% to 12%. Rounding with low-discrepancy noise tracks a slow decay without bias only if
    the probability of leaving each level is equal, as it would be if the levels were exactly logarithmic.
    """
    new = from_bits(new_bits)
    old_bits = to_unsigned_bits(old)
    # The difference is within a quarter of a binade, and `new + old` is finite.
    is_small_change = (new_bits - old_bits + 2**21 < 2**22) & (old < 2.0**126)
    log2_ratio = (new - old) / (new + old + 2.0**-126) * (2 / math.log(2))
    # Adding 1.5 puts a small number in the mantissa bits, in the unit of `new_bits`: 2²³ for each binade.
    corrected_bits = old_bits + to_unsigned_bits(log2_ratio + 1.5) - np.float32(1.5).view(np.uint32)
    return jnp.where(is_small_change, corrected_bits, new_bits)


_reject_differentiation = jax.custom_jvp(lambda x: x)


@_reject_differentiation.defjvp
def _raise_derivative_error(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "8-bit moments are integers, which cannot propagate a derivative between steps. "
        "Use jo.low_memory(tx, moments='bfloat16')."
    )
