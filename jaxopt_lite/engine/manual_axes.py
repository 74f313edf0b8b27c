"""Inside `shard_map`, distinguish a replicated leaf from a shard by the mesh axes along which JAX says it varies."""

from typing import Annotated, Any

import jax
from jax import Array, lax

from jaxopt_lite.base.annotations import Convert
from jaxopt_lite.base.mesh import as_axis_names
from jaxopt_lite.base.tree import format_list
from jaxopt_lite.engine.context import Context

type AxisName = str | tuple[str, ...] | None


def _check_no_collective_axis(axis_name: AxisName) -> AxisName:
    if axis_name not in (None, ()):
        raise ValueError(
            f"This transform cannot reduce across shards, so axis_name must be None or (), got {axis_name!r}. "
            "Call update outside shard_map."
        )
    return axis_name


type NoCollectiveAxis = Annotated[tuple[()] | None, Convert(_check_no_collective_axis)]
"""The `axis_name` of a transform that needs unsharded leaves."""


def get_varying_axes(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def get_reduction_axes(x: Array, axis_name: AxisName, transform_name: str) -> tuple[Any, ...]:
    """Return the mesh axes over which to `psum` a sum of `x`. With `axis_name=()`, the sum is device-local."""
    if axis_name == ():
        return ()
    named_axes = as_axis_names(axis_name)
    varying_axes = get_varying_axes(x)
    if varying_axes - set(named_axes):
        raise ValueError(
            f"{transform_name} sums over an array that varies between devices along "
            f"{format_list(sorted(varying_axes))}. If it is a shard, pass "
            f"axis_name={tuple(sorted(varying_axes | set(named_axes)))}. If each device trains independently, pass "
            "axis_name=(). If the parameters are replicated, average the gradients first."
        )
    # Under `vmap`, `pmap` or `check_vma=False`, not even `axis_index` is marked as varying, so `axis_name` decides.
    return tuple(
        axis for axis in named_axes if axis in varying_axes or axis not in get_varying_axes(lax.axis_index(axis))
    )


def check_unsharded(x: Array, axis_name: AxisName, transform_name: str) -> None:
    """Raise if `x` may be a shard, unless `axis_name` declares it device-local."""
    if axis_name is None and get_varying_axes(x):
        raise ValueError(
            f"{transform_name} needs unsharded leaves, but inside shard_map this leaf varies along "
            f"{format_list(sorted(get_varying_axes(x)))}. Call update outside shard_map, or pass axis_name=() if each "
            "device trains independently."
        )


def mark_varying_like(x: Array, *others: Any) -> Array:
    """Mark `x` as varying along every mesh axis that one of `others` varies along, as loops and branches require."""
    axes = frozenset().union(*map(get_varying_axes, others)) - get_varying_axes(x)
    return lax.pcast(x, tuple(sorted(axes)), to="varying") if axes else x


def mark_device_local(scalar: Array, axis_name: AxisName, ctx: Context) -> Array:
    """With `axis_name=()`, mark the initial value `scalar` as varying like the parameters, as its later values will."""
    if axis_name != ():
        return scalar
    return mark_varying_like(scalar, *(ctx.model.tree.values[path] for path in ctx.paths))
