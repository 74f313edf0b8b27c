"""Control what XLA fuses into one loop, and which intermediate arrays it stores."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lite.base.frozen import is_array
from jaxopt_lite.xla.platform import create_cpu_hint, is_cpu_target


def create_opaque_false(x: Array) -> Array:
    """Return False for each element. XLA cannot fold it, so the dependence on `x` stays; LLVM can, so it is free."""
    return lax.lt(x, x)


@create_cpu_hint
def materialize(x: Array) -> Array:
    """Return `x`, computed once and then read from memory.

    XLA duplicates cheap operations into each loop that uses their result, but never a division, so this divides by 1.
    """
    if jnp.issubdtype(x.dtype, jnp.integer):
        return lax.div(x, (x | 1) & 1)
    if x.dtype == jnp.bfloat16:  # XLA does not duplicate the cast that produced it.
        return x
    return lax.div(x, lax.select(create_opaque_false(x), x, lax.full_like(x, 1)))


@create_cpu_hint
def prevent_cse(x: Array) -> Array:
    """Return `x` as a distinct value. A reduction upcasts its input in place only if no other loop shares that cast."""
    return lax.optimization_barrier(x)


def can_sum_in_place(x: Array) -> bool:
    """Return whether a CPU can sum `x` in float32 without a float32 copy of it."""
    return x.dtype == jnp.bfloat16 or x.dtype.itemsize >= 4


def reuse_buffer(old: Array, new: Array) -> Array:
    """Return `new` with a dependence on `old`.

    XLA does not reuse a donated input that nothing reads, and a changed address makes it record a CUDA graph again.
    """
    return jnp.where(True, new, old)


class DynamicIndex(NamedTuple):
    """An index that XLA cannot constant-fold. A constant index would give each leaf its own compiled loops."""

    candidates: np.ndarray
    """The index, then an unused value that prevents folding."""
    zero: Array
    """A 0 that is computed at run time, and selects the index from `candidates`."""
    constant: np.int32
    """The same index, for use behind an optimization barrier."""

    @classmethod
    def create(cls, index: int, zero: Array) -> DynamicIndex:
        return cls(np.array([index, -1], np.int32), zero, np.int32(index))

    def read(self, vectors: Any, separate_kernel: bool) -> Any:
        """Return the element at this index of every array in the tree `vectors`.

        For a GPU, XLA merges the leaves that read one vector into a few large kernels, and compiles each of those.
        With `separate_kernel`, a barrier prevents that, so that leaves of one shape share one compiled kernel.
        """
        get_element = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        index = get_element(self.candidates, self.zero)

        def read_vector(vector: Array) -> Array:
            if separate_kernel and not is_cpu_target():
                return get_element(*lax.optimization_barrier((vector, self.constant)))
            return get_element(vector, index)

        return jax.tree.map(lambda leaf: read_vector(leaf) if is_array(leaf) else leaf, vectors)
