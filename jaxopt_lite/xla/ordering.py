"""Order the leaves on a CPU, so that they share one temporary buffer.

XLA stores an array that two loops read in a temporary. It reuses one leaf's temporary for another only if the second
leaf depends on the first; otherwise the temporaries add up to a copy of the model. So each leaf gets a false
dependence on a token, a scalar that is computed from the previous leaf's result.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lite.xla.hints import create_opaque_false, materialize
from jaxopt_lite.xla.platform import create_cpu_hint, is_cpu_target, is_single_device

MIN_LEAF_SIZE = 2**14
"""Below this element count, launching a loop costs more than running it."""


@jax.jit
def _compute_token_value(x: Array) -> Array:
    # XLA never duplicates a square root, so this is computed once, after `x`.
    first_element = lax.stop_gradient(x)[(0,) * x.ndim]
    return lax.sqrt(lax.abs(jnp.float32(first_element)))


@create_cpu_hint
def _add_dependence(x: Array, token_value: Array) -> Array:
    return jnp.where(create_opaque_false(token_value), 0, x)


@create_cpu_hint
def _materialize_with_dependence(x: Array, token_value: Array) -> Array:
    return x / jnp.where(create_opaque_false(token_value), x, 1)


class OrderingToken(NamedTuple):
    """A point in the order of execution. Every method preserves values, and does nothing if `value` is `None`."""

    value: Array | None = None

    def delay(self, x: Array) -> Array:
        """Return `x`, such that whatever reads it runs after this token."""
        return x if self.value is None else _add_dependence(x, self.value)

    def materialize_after(self, x: Array) -> Array:
        """Return `x`, written to a temporary after this token."""
        return x if self.value is None else _materialize_with_dependence(x, self.value)

    def materialize_pair(self, high: Array, dtype: Any, low: Array) -> tuple[Array, Array]:
        """Return `high` in the 16-bit `dtype` and the integer `low`, both computed by one loop.

        A CPU loop has one output, so the two are packed into an int32. `dtype` must represent `high` exactly.
        """
        if self.value is None:
            return high.astype(dtype), low
        if dtype == jnp.bfloat16:
            high_bits = lax.bitcast_convert_type(high, jnp.int32) & -0x10000
        else:
            high_bits = lax.bitcast_convert_type(high.astype(dtype), jnp.int16).astype(jnp.int32) << 16
        packed = materialize(high_bits | low.astype(jnp.int32) & 0xFFFF)
        return lax.bitcast_convert_type((packed >> 16).astype(jnp.int16), dtype), packed.astype(low.dtype)

    def materialize(self, x: Array) -> Array:
        """Return `x`, written to memory, so that `advance_past` does not compute it again."""
        return x if self.value is None else materialize(x)

    def advance_past(self, x: Array) -> OrderingToken:
        """Return a token that is ready once `x` has been computed."""
        return self if self.value is None else OrderingToken(_compute_token_value(x))


class TokenChain:
    """Gives each leaf the token that the previous leaf completed. `start` is any scalar that is not a constant."""

    def __init__(self, start: Array) -> None:
        self._start = start
        self._token = OrderingToken()

    def get_token(self, x: Array) -> OrderingToken:
        """Return the token for the leaf `x`. It is empty for a small leaf, on a mesh and on an accelerator."""
        is_on_mesh = not is_single_device(x) or jax.sharding.get_abstract_mesh().manual_axes
        if x.size < MIN_LEAF_SIZE or is_on_mesh or not is_cpu_target():
            return OrderingToken()
        if self._token.value is None:
            self._token = OrderingToken(_compute_token_value(self._start))
        return self._token

    def record_completion(self, token: OrderingToken) -> None:
        """Record that the current leaf's temporary is free once `token` is ready."""
        if token.value is not None:
            self._token = token
