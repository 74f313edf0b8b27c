"""Declare, create, read and write a rule's per-parameter state."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lite import xla
from jaxopt_lite.base.flags import parse_static_flag
from jaxopt_lite.base.mesh import (
    create_filled_like,
    replicate_on_mesh,
    reshard_array,
    shard_array_axis,
    shard_over_mesh_axes,
)
from jaxopt_lite.base.numerics import get_compute_dtype
from jaxopt_lite.base.tree import SourceAxes
from jaxopt_lite.engine import Context
from jaxopt_lite.engine.hyperparameters.types import Hyper
from jaxopt_lite.engine.manual_axes import check_unsharded, mark_varying_like
from jaxopt_lite.precision import formats
from jaxopt_lite.precision.bits import create_seed

_INT8_TRANSFORM_NAME = "low_memory with 8-bit moments"


@dataclasses.dataclass(frozen=True)
class Moment:
    """One array that a rule stores for a parameter. By default it has the parameter's shape and sharding.

    Args:
        fill: The initial value: a number, an array that broadcasts to the moment, or a function of the parameter.
        nonnegative: The moment averages squares: 8-bit storage drops the sign, and `skip_nonfinite` detects overflow.
        exact: `low_memory` does not reduce its precision.
        reduce: The axes of the parameter that the moment omits. The rule reads them with size 1.
        shape: The shape of the moment, if it is not derived from the parameter's.
        from_param: The parameter is added to the initial value.
        optional: If it is missing, `restore` still loads the leaf's other moments. Otherwise all are reinitialized.
        split: With `shape`, an axis to shard over the parameter's mesh. Otherwise the moment is replicated.
        delicate: It is stored in bfloat16 when `low_memory` requests 8 bits.
    """

    # A step never reads `fill`, so it is not part of a `TraceCacheKey`.
    fill: Hyper | Callable[[Array], Array] = dataclasses.field(default=0, compare=False)
    nonnegative: bool = False
    exact: bool = False
    reduce: tuple[int, ...] = ()
    shape: tuple[int, ...] | None = None
    from_param: bool = False
    optional: bool = False
    split: int | None = None
    delicate: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is bool:
                vars(self)[field.name] = parse_static_flag(field.name, getattr(self, field.name))

    def _create_arrays(self, name: str, path: str, ctx: Context) -> dict[str, tuple[Array, SourceAxes | None]]:
        """Return the initial arrays by key suffix, each with the axes of the parameter that it has."""
        leaf = ctx.get_leaf(path)
        param = ctx.model.tree.values[path]
        fill = self.fill(ctx.get_param(path, name)) if callable(self.fill) else self.fill
        dtype = get_compute_dtype(leaf.dtype)
        if self.shape is not None:
            x = mark_varying_like(jnp.full(self.shape, fill, dtype), param)
            if ctx.state_axis and self.split is None:
                x = shard_over_mesh_axes(replicate_on_mesh(param, x), ctx.state_axis)
            return {"": (shard_array_axis(x, self.split, param), [None] * len(self.shape))}

        def list_axes_except(*omitted_axes: int) -> list[int]:
            return [axis for axis in range(len(leaf.shape)) if axis not in omitted_axes]

        x = create_filled_like(param, fill, dtype)
        if self.from_param:
            x = x + ctx.get_param(path, name)
        if self.reduce:
            return {"": (x.max(self.reduce), list_axes_except(*self.reduce))}
        storage_format = formats.select_format(self._get_format_name(name, ctx), x, self.nonnegative)
        encoded = storage_format.encode(x, np.uint32(0))
        if formats.QUANTIZED_SUFFIX in encoded:
            check_unsharded(x, ctx.precision.axis_name, _INT8_TRANSFORM_NAME)
        scale_axes = {suffix: list_axes_except(axis) for suffix, axis in formats.get_scale_axes(leaf.shape).items()}
        return {suffix: (array, scale_axes.get(suffix)) for suffix, array in encoded.items()}

    def _get_format_name(self, name: str, ctx: Context) -> str:
        if self.exact:
            return "float32"
        requested = ctx.precision.moments.get(name, ctx.precision.moments.get("", "float32"))
        return "bfloat16" if self.delicate and requested == "int8" else requested

    def _get_stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.shape is not None:
            return self.shape
        return tuple(size for axis, size in enumerate(shape) if axis not in self.reduce)


@dataclasses.dataclass
class Moments:
    """The moments of one leaf, to read and assign by name: `m["mu"] = 0.9 * m["mu"] + g`.

    A read returns the stored value, including its rounding. The update therefore depends only on the
    new state, and XLA can overwrite the old state in place.
    """

    _specs: Mapping[str, Moment]
    _encoded: dict[str, formats.EncodedMoment]
    _dtype: Any
    _ctx: Context
    _token: xla.OrderingToken

    def __contains__(self, name: str) -> bool:
        return name in self._specs

    def __getitem__(self, name: str) -> Array:
        x = formats.decode_moment(self._encoded[name], self._dtype)
        spec = self._specs[name]
        return jnp.expand_dims(x if spec.split is None else reshard_array(x, jax.P()), spec.reduce)

    def __setitem__(self, name: str, value: Array) -> None:
        old = self._encoded[name]
        spec = self._specs[name]
        old_array = formats.get_main_array(old)
        if spec._get_stored_shape(value.shape) != old_array.shape or (spec.shape and spec.shape != value.shape):
            raise ValueError(f"The moment {name!r} has shape {old_array.shape}, but the rule assigned {value.shape}.")
        is_quantized = formats.QUANTIZED_SUFFIX in old
        if is_quantized:
            check_unsharded(value, self._ctx.precision.axis_name, _INT8_TRANSFORM_NAME)
        value = shard_array_axis(value.squeeze(spec.reduce), spec.split, old_array)
        get_seed = partial(create_seed, name, self._ctx.step)
        self._encoded[name] = formats.get_format(old_array.dtype).encode_update(
            old, value, get_seed, self._ctx.predicate.select_state, self._token
        )
        if is_quantized:
            self._token = self._token.advance_past(self._encoded[name][formats.COLUMN_SCALE_SUFFIX])
