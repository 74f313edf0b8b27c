"""Sum many arrays in few loops, without a temporary of the model's size."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lite.base.numerics import abs_square, safe_sqrt
from jaxopt_lite.xla.hints import can_sum_in_place, materialize, prevent_cse
from jaxopt_lite.xla.ordering import MIN_LEAF_SIZE, OrderingToken, TokenChain
from jaxopt_lite.xla.platform import is_cpu_target, is_single_device

InputBuffers = Mapping[str, tuple[Array, Array]]
"""The arrays that are already in memory, by path: each upcast to at least float32, and as it is stored."""

_MAX_STACK_SIZE = 32
"""The number of small leaves that one reduction reads. A bound lets XLA compile it once for each shape."""


def get_overflow_scale(dtype: Any) -> float:
    """Return a factor that makes the square of the largest value of `dtype` finite, and a sum of many such squares."""
    return 2.0 ** (-jnp.finfo(dtype).maxexp * 5 // 8)


def sum_leaves(arrays: dict[str, Array], inputs: InputBuffers, start: Array, squared: bool) -> Array:
    """Sum all elements, or their squares. `start` is as for `TokenChain`."""
    return _reduce_leaves(_sum_squares if squared else _sum_elements, arrays, inputs, start)


def sum_squares_safely(
    arrays: dict[str, Array], inputs: InputBuffers, start: Array, layer_squares: Mapping[str, Array] | None = None
) -> Array:
    """Return two sums of squares: of `arrays`, and of `arrays · get_overflow_scale`, in case the first overflows.

    Pass the `sum_layer_squares` of each array as `layer_squares` if they exist. Otherwise a CPU stores the squares.
    """
    # An accelerator computes both in one pass. A CPU needs two, so it takes the second only after an overflow.
    # The operands of a `cond` are stored, so that applies only to large leaves that are already in memory.
    deferred = {
        path: x
        for path, x in arrays.items()
        if is_cpu_target() and not _is_small(x) and _find_buffer(x, inputs.get(path)) is not None
    }
    others = {path: x for path, x in arrays.items() if path not in deferred}
    both_sums = _reduce_leaves(_sum_squares_at_both_scales, others, inputs, start)
    if not deferred:
        return both_sums
    if layer_squares is None:
        unscaled_sum = _reduce_leaves(_sum_squares, deferred, inputs, start)
    else:
        unscaled_sum = reduce(jnp.add, (layer_squares[path].sum() for path in deferred))
    return both_sums + lax.cond(
        jnp.isinf(unscaled_sum),
        lambda: _reduce_leaves(_sum_squares_at_both_scales, deferred, inputs, start),
        lambda: _append_scaled_sum(unscaled_sum),
    )


def sum_layer_squares(
    x: Array, axes: tuple[int, ...], input_entry: tuple[Array, Array] | None, token: OrderingToken
) -> Array:
    """Sum the squares of `x` over `axes`. `input_entry` is the leaf's entry in `InputBuffers`."""
    buffer = _find_buffer(x, input_entry)
    sums = _upcast_and_reduce(_sum_squares, token.delay(x) if buffer is None else buffer, x.dtype, axes)
    # Otherwise XLA computes a total of `sums` in a second pass over the squares, and stores them for it.
    return materialize(sums) if sums.ndim else sums


def _reduce_leaves(
    reducer: Callable[..., Array], arrays: dict[str, Array], inputs: InputBuffers, start: Array
) -> Array:
    """Return the sum of `reducer` over all arrays. Small arrays of one shape are stacked first."""

    def reduce_array(x: Array, dtype: Any) -> Array:
        return _upcast_and_reduce(reducer, x, dtype, tuple(range(x.ndim)))

    small_arrays = defaultdict(list)
    sums = []
    token_chain = TokenChain(start)
    for path, x in arrays.items():
        if _is_small(x):
            small_arrays[x.shape, x.dtype].append(x)
        elif (buffer := _find_buffer(x, inputs.get(path))) is not None:
            sums.append(reduce_array(buffer, x.dtype))
        else:
            token = token_chain.get_token(x)
            sums.append(reduce_array(token.delay(x), x.dtype))
            token_chain.record_completion(token.advance_past(sums[-1]))
    for (_, dtype), group in small_arrays.items():
        sums += [reduce_array(jnp.stack(chunk), dtype) for chunk in batched(group, _MAX_STACK_SIZE, strict=False)]
    return reduce(jnp.add, sums) if sums else jnp.zeros((), jnp.float32)


def _is_small(x: Array) -> bool:
    return x.size < MIN_LEAF_SIZE and is_single_device(x)


def _find_buffer(x: Array, input_entry: tuple[Array, Array] | None) -> Array | None:
    """Return the stored array of which `x` is an upcast, if a sum can read it in place."""
    if input_entry is None:
        return None
    upcast, buffer = input_entry
    return buffer if x is upcast and can_sum_in_place(buffer) else None


@partial(jax.jit, static_argnums=(0, 2, 3))
def _upcast_and_reduce(reducer: Callable[..., Array], x: Array, dtype: Any, axes: tuple[int, ...]) -> Array:
    if x.dtype != dtype:
        x = prevent_cse(x)
        if reducer is _sum_elements:  # A second barrier separates its cast from that of a sum of squares.
            x = prevent_cse(x)
    return reducer(x.astype(dtype), axes)


def _sum_elements(x: Array, axes: tuple[int, ...]) -> Array:
    total = x.sum(axes)
    return total.real + total.imag if jnp.iscomplexobj(total) else total


def _sum_squares(x: Array, axes: tuple[int, ...]) -> Array:
    return lax.reduce_sum(abs_square(x), axes)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_squares_at_both_scales(x: Array, axes: tuple[int, ...]) -> Array:
    """A CPU would store the scaled copy of `x`, 4 bytes an element, so it takes a single sum in float64 instead."""
    if x.dtype != jnp.float32 or not is_cpu_target():
        return _sum_squares_twice(x, axes)
    return lax.platform_dependent(
        x, cpu=partial(_sum_squares_in_float64, axes=axes), default=partial(_sum_squares_twice, axes=axes)
    )


@_sum_squares_at_both_scales.defjvp
def _differentiate_both_sums(axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]) -> Any:
    return jax.jvp(partial(_sum_squares_twice, axes=axes), primals, tangents)


def _sum_squares_twice(x: Array, axes: tuple[int, ...]) -> Array:
    scale = np.array(get_overflow_scale(x.dtype), x.dtype)
    return jnp.stack([_sum_squares(x, axes), _sum_squares(lax.mul(x, scale), axes)])


def _sum_squares_in_float64(x: Array, axes: tuple[int, ...]) -> Array:
    with jax.enable_x64():
        total = _sum_squares(lax.convert_element_type(x, jnp.float64), axes)
        factors = jnp.where(jnp.arange(2) == 0, 1.0, get_overflow_scale(jnp.float32) ** 2)
        return (total * factors).astype(jnp.float32)


def _append_scaled_sum(unscaled_sum: Array) -> Array:
    scaled_norm = safe_sqrt(unscaled_sum) * get_overflow_scale(unscaled_sum.dtype)
    return jnp.stack([unscaled_sum, jnp.square(scaled_norm)])
