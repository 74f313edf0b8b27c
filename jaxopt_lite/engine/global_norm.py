"""Reductions over all leaves of a tree and, inside `shard_map`, over its devices."""

from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lite import xla
from jaxopt_lite.base.numerics import safe_sqrt
from jaxopt_lite.engine.context import Context, GlobalNorm, Updates
from jaxopt_lite.engine.manual_axes import get_reduction_axes


def is_all_finite(
    updates: Updates, squared_paths: Container[str], ctx: Context, axis_name: Any, transform_name: str
) -> Array:
    """Return whether every element is finite, and for the leaves in `squared_paths` also its square."""

    def sum_elements(leaves: Updates) -> Array:
        # A sum is finite only if all its terms are, and it reads each leaf once.
        linear_leaves = {path: x for path, x in leaves.items() if path not in squared_paths}
        squared_leaves = {path: x for path, x in leaves.items() if path in squared_paths}
        linear_sum = xla.sum_leaves(linear_leaves, ctx.gradients, ctx.step, squared=False)
        return linear_sum + xla.sum_leaves(squared_leaves, ctx.gradients, ctx.step, squared=True)

    return jnp.isfinite(xla.materialize(_sum_over_devices(sum_elements, updates, axis_name, updates, transform_name)))


def compute_global_norm(
    updates: Updates, axis_name: Any, sharded_paths: Container[str], transform_name: str, **sum_options: Any
) -> GlobalNorm:
    """Return the L2 norm over all leaves. `sum_options` are the other arguments of `xla.sum_squares_safely`."""
    arrays = updates
    if len({jnp.finfo(x.dtype).bits for x in updates.values()}) > 1:
        # The overflow scale depends on the dtype, and all leaves must use the same scale.
        arrays = {path: x.astype(jnp.promote_types(x.dtype, jnp.float64)) for path, x in updates.items()}
    sum_squares = partial(xla.sum_squares_safely, **sum_options)
    sums = _sum_over_devices(sum_squares, arrays, axis_name, sharded_paths, transform_name)
    unscaled_sum, scaled_sum = jnp.broadcast_to(sums, 2)
    scale = jnp.where(jnp.isinf(unscaled_sum), xla.get_overflow_scale(unscaled_sum.dtype), jnp.ones_like(unscaled_sum))
    scaled_norm = safe_sqrt(jnp.where(jnp.isinf(unscaled_sum), scaled_sum, unscaled_sum))
    return GlobalNorm(scaled_norm, scale, updates, axis_name)


def get_global_norm(
    updates: Updates, ctx: Context, axis_name: Any, transform_name: str, sharded_paths: Container[str] | None = None
) -> GlobalNorm:
    """Return `ctx.known_norm` if it was computed from the same array objects. Otherwise compute the norm."""
    sharded_paths = updates if sharded_paths is None else sharded_paths
    known_norm = ctx.known_norm
    if (
        known_norm is not None
        and known_norm.axis_name == axis_name
        and known_norm.updates.keys() == updates.keys()
        and all(x is known_norm.updates[path] and path in sharded_paths for path, x in updates.items())
    ):
        return known_norm
    return compute_global_norm(updates, axis_name, sharded_paths, transform_name, inputs=ctx.gradients, start=ctx.step)


def compute_clip_factors(norm: GlobalNorm, limits: list[Any]) -> list[Array]:
    """Return the norm, its `overflow_scale`, and for each limit the factor that clips `updates · overflow_scale`."""
    factors = [
        jnp.minimum(1 / norm.overflow_scale, limit / (norm.scaled_value + 1e-6 * norm.overflow_scale))
        for limit in limits
    ]
    return list(xla.materialize(jnp.stack([norm.value, norm.overflow_scale, *factors])))


def _sum_over_devices(
    sum_locally: Callable[..., Array],
    updates: Updates,
    axis_name: Any,
    sharded_paths: Container[str],
    transform_name: str,
) -> Array:
    """Sum `sum_locally` over devices. A leaf that is replicated, or not in `sharded_paths`, is counted once."""
    leaves_by_axes = defaultdict[Any, Updates](dict)
    for path, x in updates.items():
        axes = get_reduction_axes(x, axis_name, transform_name) if path in sharded_paths else ()
        leaves_by_axes[axes][path] = x
    sums = [
        lax.psum(sum_locally(leaves), axes) if axes else sum_locally(leaves) for axes, leaves in leaves_by_axes.items()
    ]
    return reduce(jnp.add, sums) if sums else jnp.zeros((), jnp.float32)
