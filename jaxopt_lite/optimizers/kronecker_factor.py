"""The block-diagonal Kronecker factors of Shampoo and SOAP."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lite.model.leaf import Leaf


class KroneckerFactor(NamedTuple):
    """The layout of a block-diagonal matrix that acts on the input axis (1) or the output axis (2) of a weight.

    In the methods, `x` has the shape (layers, inputs, outputs), and `blocks` is a stack of the shape `self.shape`.
    """

    axis: int
    layer_count: int
    block_count: int
    block_size: int

    @property
    def name(self) -> str:
        return "in" if self.axis == 1 else "out"

    @property
    def gram_key(self) -> str:
        return f"{self.name}_gram"

    @property
    def is_diagonal(self) -> bool:
        return self.block_size == 1

    @property
    def size(self) -> int:
        """The number of rows of the full matrix, including padding."""
        return self.block_count * self.block_size

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.layer_count * self.block_count, self.block_size, self.block_size

    def compute_gram(self, x: Array) -> Array:
        """Return the diagonal blocks of `x·xᵀ` for the input axis, or of `xᵀ·x` for the output axis."""
        chunks = self._split_chunks(x)
        if self.is_diagonal:
            return jnp.square(chunks).sum((1, 2), keepdims=True)
        return chunks @ chunks.mT if self.axis == 1 else chunks.mT @ chunks

    def multiply_blocks(self, blocks: Array, x: Array) -> Array:
        """Return `blocks·x` for the input axis, or `x·blocks` for the output axis."""
        chunks = self._split_chunks(x)
        if self.is_diagonal:
            products = blocks * chunks
        elif self.axis == 1:
            products = blocks @ chunks
        else:
            products = chunks @ blocks
        products = products.reshape(self.layer_count, self.block_count, *products.shape[1:])
        padded = lax.collapse(jnp.moveaxis(products, 1, self.axis), self.axis, self.axis + 2)
        return lax.slice_in_dim(padded, 0, x.shape[self.axis], axis=self.axis)

    def compute_layer_mean(self, values: Array) -> Array:
        """Return, for each block, the mean of `values` over all blocks of the same layer."""
        return values.reshape(self.layer_count, -1).mean(1).repeat(self.block_count)[:, None, None]

    def _split_chunks(self, x: Array) -> Array:
        """Pad `x` along `self.axis`, and split it into a stack with one chunk per block."""
        padding = self.size - x.shape[self.axis]
        x = jnp.pad(x, [(0, padding if axis == self.axis else 0) for axis in range(3)])
        x = x.reshape(*x.shape[: self.axis], self.block_count, self.block_size, *x.shape[self.axis + 1 :])
        return lax.collapse(jnp.moveaxis(x, self.axis, 1), 0, 2)


type ArraysByFactor = dict[KroneckerFactor, Array]


def create_factors(leaf: Leaf, select_block_size: Callable[[int, int, int], int]) -> list[KroneckerFactor]:
    """Return the input and output factors of `leaf`.

    `select_block_size(axis, size, max_block_size)` chooses the block size for a matrix axis of length `size`.
    `max_block_size` keeps the cost for a thin matrix, such as a LoRA factor, proportional to its element count.
    """
    layer_count, fan_in, fan_out = leaf.matrix_shape
    factors = []
    for axis, size, other_size in ((1, fan_in, fan_out), (2, fan_out, fan_in)):
        block_size = select_block_size(axis, size, max(64, 4 * other_size))
        factors.append(KroneckerFactor(axis, layer_count, math.ceil(size / block_size), block_size))
    return factors
