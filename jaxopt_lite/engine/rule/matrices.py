"""Map a function of a stack of matrices over a tree, and control the precision of matrix products."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lite import xla
from jaxopt_lite.base.mesh import constrain_sharding, replicate_array, supports_sharding_constraints
from jaxopt_lite.engine import Context, Updates

_MAX_BATCH_ELEMENT_COUNT = 2**26


def map_matrices(function: Callable[..., Array], updates: Updates, settings: dict[str, int], ctx: Context) -> Updates:
    """Return `function(matrices, settings[path])` for each leaf. Leaves of one shape and setting are batched."""
    outputs = Updates()
    token_chain = xla.TokenChain(ctx.step)
    for paths in _create_batches(updates, settings, ctx):
        stacks = [ctx.get_leaf(path).as_matrices(updates[path]) for path in paths]
        x = _concatenate_and_shard(stacks)
        token = token_chain.get_token(x)
        x = function(token.materialize_after(x), settings[paths[0]])
        token_chain.record_completion(token.advance_past(x))
        outputs.update(zip(paths, _split_and_replicate(x, len(paths)), strict=True))
    return outputs


def _concatenate_and_shard(stacks: list[Array]) -> Array:
    """Shard the batch axis, so that each device has complete matrices and their products need no communication."""
    if len(stacks) == 1:
        return stacks[0]
    # The arrays before and after the batch are replicated, because any other sharding would propagate to the params.
    x = replicate_array(jnp.concatenate([replicate_array(stack) for stack in stacks]))
    return constrain_sharding(x, jax.P(jax.typeof(x).sharding.mesh.axis_names))


def _split_and_replicate(x: Array, leaf_count: int) -> list[Array]:
    if leaf_count == 1:
        return [x]
    return [replicate_array(stack) for stack in jnp.split(replicate_array(x), leaf_count)]


def _create_batches(updates: Updates, settings: dict[str, int], ctx: Context) -> Iterator[Sequence[str]]:
    paths_by_signature = defaultdict(list)
    for path, x in updates.items():
        signature = (ctx.get_leaf(path).matrix_shape, x.dtype, settings[path], jax.typeof(x).sharding.mesh)
        paths_by_signature[signature].append(path)
    for (shape, *_, mesh), paths in paths_by_signature.items():
        # A batch has the same number of leaves for each device. Each remaining leaf is processed separately.
        device_count = max(1, mesh.size)
        min_element_count = max(1, math.prod(shape)) * device_count
        can_batch = min_element_count <= _MAX_BATCH_ELEMENT_COUNT and supports_sharding_constraints(mesh)
        batched_count = len(paths) - len(paths) % device_count if can_batch else 0
        leaves_per_device = max(1, xla.get_batch_limit(_MAX_BATCH_ELEMENT_COUNT) // min_element_count)
        yield from batched(paths[:batched_count], leaves_per_device * device_count, strict=False)
        yield from ([path] for path in paths[batched_count:])


def recompute_if(should_recompute: Array, compute: Callable[[], Any], old: Any) -> Any:
    """Return `compute()` if `should_recompute`, and otherwise `old`. Under `vmap`, skip it if no element needs it."""
    return jax.lax.cond(
        xla.any_over_batch(should_recompute),
        lambda: jax.tree.map(partial(jnp.where, should_recompute), compute(), old),
        lambda: old,
    )


def use_tensor_cores(dtype: Any) -> AbstractContextManager[None]:
    """Return a context in which matrix products of `dtype` have at least 16 bits of precision on every device."""
    return jax.default_matmul_precision(xla.get_matmul_precision(dtype))


def round_matmul_operands(left: Array, right: Array) -> tuple[Array, Array]:
    """Round both operands of a matrix product to bfloat16."""
    return xla.round_matmul_operand(left), xla.round_matmul_operand(right)


def transpose_product(x: Array) -> Array:
    """Return `x.mT`. XLA would fold a plain transpose into the product, a form that a CPU cannot run in bfloat16."""
    return xla.materialize(x).mT
