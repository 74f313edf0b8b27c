"""Apply a per-leaf function to a stack of leaves, so that an accelerator launches fewer kernels."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from itertools import batched
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lite.xla.platform import is_cpu_target, is_single_device

_MAX_BATCH_ELEMENT_COUNT = 2**24
"""A batch is a copy of its leaves, and a larger leaf saturates the device by itself."""


def map_in_batches(function: Callable[..., Any], calls: Mapping[str, tuple[Hashable, Any]]) -> dict[str, Any]:
    """Return `function(static_key, *arrays)` for each call that shares a batch with another. Omit the other calls.

    `calls` maps a path to `(static_key, arrays)`, where the first array has the leaf's shape.
    """
    if is_cpu_target():
        return {}
    paths_by_signature = defaultdict(list)
    for path, (static_key, arrays) in calls.items():
        leaves, treedef = jax.tree.flatten(arrays)
        if all(map(is_single_device, leaves)):
            paths_by_signature[static_key, treedef, *map(jax.typeof, leaves)].append(path)
    results: dict[str, Any] = {}
    for paths in paths_by_signature.values():
        static_key, arrays = calls[paths[0]]
        batch_size = max(1, _MAX_BATCH_ELEMENT_COUNT // max(1, arrays[0].size))
        for batch_paths in batched(paths, batch_size, strict=False):
            if len(batch_paths) > 1:
                stacks = jax.tree.map(lambda *xs: jnp.stack(xs), *(calls[path][1] for path in batch_paths))
                outputs = jax.vmap(partial(function, static_key))(*stacks)
                results |= {path: jax.tree.map(itemgetter(index), outputs) for index, path in enumerate(batch_paths)}
    return results


@jax.custom_batching.custom_vmap
def any_over_batch(flag: Array) -> Array:
    """Return `flag`, or under `vmap` whether any element is True. `vmap` turns a batched `cond` into a `select`."""
    return flag


@any_over_batch.def_vmap
def _reduce_batch_axis(axis_size: int, is_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_over_batch(flags.any(0) if is_batched[0] else flags), False
