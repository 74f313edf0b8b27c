"""Shard and replicate arrays over the devices of a mesh."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def reshard_array(x: Array, spec: jax.P) -> Array:
    """Reshard `x` to `spec` on an Explicit mesh, where the sharding is part of its type. Otherwise return `x`."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=spec)) if sharding.mesh.explicit_axes else x


def constrain_sharding(x: Array, spec: jax.P) -> Array:
    """Shard `x` by `spec` on an Auto or Explicit mesh."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.auto_axes:
        return reshard_array(x, spec)
    return jax.lax.with_sharding_constraint(x, sharding.update(spec=spec))


def replicate_array(x: Array) -> Array:
    """Replicate `x` on every device. On an Auto mesh, this also stops sharding propagation through `x`."""
    mesh = jax.typeof(x).sharding.mesh
    return constrain_sharding(x, jax.P()) if mesh.size > 1 and supports_sharding_constraints(mesh) else x


def supports_sharding_constraints(mesh: jax.sharding.AbstractMesh) -> bool:
    """Return whether `constrain_sharding` may name every axis of `mesh`: not inside `shard_map` or on a mixed mesh."""
    return not mesh.manual_axes and not (mesh.auto_axes and mesh.explicit_axes)


def _apply_traced_sharding(x: Array, sharding: jax.NamedSharding) -> Array:
    if sharding.mesh.explicit_axes:
        return jax.sharding.reshard(x, sharding)
    return jax.lax.with_sharding_constraint(x, sharding)


def shard_array_axis(x: Array, axis: int | None, template: Array) -> Array:
    """Shard `axis` of `x` over as many axes of the mesh of `template` as divide its length."""
    mesh = jax.typeof(template).sharding.mesh
    if axis is None or mesh.size <= 1 or not supports_sharding_constraints(mesh):
        return x
    axis_names: tuple[str, ...] = ()
    for name in mesh.axis_names:
        if x.shape[axis] % _count_shards(mesh, (*axis_names, name)) == 0:
            axis_names += (name,)
    spec = jax.P(*[None] * (axis % x.ndim), axis_names)
    if isinstance(template, jax.core.Tracer):
        return _apply_traced_sharding(x, jax.NamedSharding(mesh, spec))
    return jax.device_put(x, jax.NamedSharding(template.sharding.mesh, spec))  # type: ignore[attr-defined]


def create_filled_like(x: Array, value: Any, dtype: Any) -> Array:
    """Return a new array filled with `value` that has the shape and sharding of `x`, also under `jit`."""
    if jnp.ndim(value) == 0:
        filled = jnp.full_like(x, value, dtype)
    else:
        filled = jnp.zeros_like(x, dtype) + jnp.asarray(value, dtype)
    return inherit_sharding(x, filled) if isinstance(x, jax.core.Tracer) else filled


def inherit_sharding(template: Array, x: Array) -> Array:
    """Return `x` with a data dependence on `template`. Under `jit`, a sharding propagates only along dependences."""
    return jnp.where(False, template.astype(x.dtype), x)


def get_partition_spec(x: Any) -> jax.P:
    return jax.typeof(x).sharding.spec


def as_axis_names(spec_entry: Any) -> tuple[Any, ...]:
    if spec_entry is None:
        return ()
    return spec_entry if isinstance(spec_entry, tuple) else (spec_entry,)


def _count_shards(mesh: Any, axis_names: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[name] for name in axis_names)


def _get_named_sharding(x: Array) -> jax.NamedSharding:
    """Return the sharding of `x`, or replication over the current mesh if `x` is not on a mesh."""
    is_traced = isinstance(x, jax.core.Tracer)
    sharding = jax.typeof(x).sharding if is_traced else x.sharding
    if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty:
        return sharding
    return jax.NamedSharding(jax.sharding.get_abstract_mesh() if is_traced else jax.sharding.get_mesh(), jax.P())


def shard_over_mesh_axes(x: Array, axis_name: str | tuple[str, ...]) -> Array:
    """Also shard `x` over the mesh axes `axis_name`. Return `x` unchanged if they divide none of its axes.

    Among the divisible axes of `x`, an unsharded axis is preferred, and then the longest.
    """
    x = jnp.asarray(x)
    sharding = _get_named_sharding(x)
    mesh = sharding.mesh
    if not set(as_axis_names(axis_name)) <= set(mesh.axis_names) - set(mesh.manual_axes):
        raise ValueError(
            f"shard_state needs a mesh with the axis {axis_name!r}, outside shard_map, but found {mesh.axis_names}. "
            "Shard the parameters over the mesh before init, or call init under jax.set_mesh."
        )
    spec = [*sharding.spec, *[None] * (x.ndim - len(sharding.spec))]
    used_names = {name for entry in spec for name in as_axis_names(entry)}
    new_names = tuple(name for name in as_axis_names(axis_name) if name not in used_names)
    extended_spec = [as_axis_names(entry) + new_names for entry in spec]
    divisible_axes = [axis for axis in range(x.ndim) if x.shape[axis] % _count_shards(mesh, extended_spec[axis]) == 0]
    if not new_names or not divisible_axes:
        return x
    sharded_axis = max(divisible_axes, key=lambda axis: (spec[axis] is None, x.shape[axis]))
    spec[sharded_axis] = extended_spec[sharded_axis]
    if not isinstance(x, jax.core.Tracer):
        return jax.device_put(x, sharding.update(spec=jax.P(*spec)))
    if new_names[0] in mesh.explicit_axes:
        return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))
    # Under `jit`, only the compiler knows how the other axes of `x` are sharded on an Auto mesh.
    partial_spec = jax.P(*(entry or jax.P.UNCONSTRAINED for entry in spec))
    return jax.lax.with_sharding_constraint(x, sharding.update(spec=partial_spec))


def gather_over_mesh_axes(x: Array, axis_name: str | tuple[str, ...]) -> Array:
    """Replicate `x` over the axes `axis_name` of an Auto mesh, and preserve its sharding over the other axes."""
    mesh = jax.typeof(x).sharding.mesh
    axis_names = set(as_axis_names(axis_name))
    if not axis_names <= set(mesh.auto_axes):
        return x
    return jax.shard_map(lambda x: x, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names=axis_names)(x)


def replicate_on_mesh(template: Array, x: Array) -> Array:
    """Replicate the constant `x` over the mesh of `template`."""
    if isinstance(template, jax.core.Tracer):
        return _apply_traced_sharding(x, jax.typeof(template).sharding.update(spec=jax.P()))
    if isinstance(template.sharding, jax.NamedSharding):
        return jax.device_put(x, template.sharding.update(spec=jax.P()))
    return x
