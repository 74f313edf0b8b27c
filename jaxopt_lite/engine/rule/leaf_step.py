"""Run `Rule.step` on one leaf. `LeafStep` is the `leaf` argument of that method."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lite import xla
from jaxopt_lite.base.frozen import get_fields, is_array, replace_fields
from jaxopt_lite.base.numerics import get_compute_dtype, get_max_abs, safe_sqrt
from jaxopt_lite.engine import Context, StepPredicate
from jaxopt_lite.engine.manual_axes import AxisName, check_unsharded, get_reduction_axes
from jaxopt_lite.engine.rule.moments import Moment, Moments
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.precision.bits import is_low_precision
from jaxopt_lite.precision.formats import EncodedMoment
from jaxopt_lite.precision.remainder import Param, get_exact_value

_POSITION_ATTRIBUTES = ("path", "depth", "depth_offsets", "head")
"""The attributes that `Leaf.without_position` clears."""


class TraceCacheKey(NamedTuple):
    """The static arguments of `step_leaf`. Leaves with equal keys share one trace."""

    leaf: Leaf
    """Without its position in the model, unless the rule has raised `LeafPathRequired`."""
    moment_specs: tuple[tuple[str, Moment], ...]
    rereads: bool
    is_gradient_in_memory: bool
    """Whether the gradient is an input buffer, as opposed to the output of an earlier stage."""


class LeafInputs(NamedTuple):
    """The traced arguments of `step_leaf`."""

    gradient: Array
    """Must be the first field, from which `xla.map_in_batches` reads the leaf's size."""
    moments: dict[str, EncodedMoment]
    param: Param | None
    learning_rate_factor: Any
    """The leaf's entry in `LearningRateScale.leaf_factors`, or `None`."""
    is_active: Array | None
    """The leaf's entry in `StepPredicate.is_leaf_active`, or `None`."""
    scalar_index: xla.DynamicIndex | None
    """The leaf's index in the per-leaf scalars, or `None` if the rule has no state."""


class LeafOutputs(NamedTuple):
    update: Array
    moments: dict[str, Array]
    """By state key, which is the moment's name plus a suffix of its storage format."""
    next_token: xla.OrderingToken
    """The token for the next leaf. It is empty if this leaf used no temporary."""


class LeafPathRequired(BaseException):
    """A rule read its leaf's position in a shared trace. This is no `Exception`, so that a rule does not catch it."""


def step_leaf(
    rule: Any,
    transform_name: str,
    ctx: Context,
    scalars: tuple[Array, Any],
    cache_key: TraceCacheKey,
    inputs: LeafInputs,
    token: xla.OrderingToken,
) -> LeafOutputs:
    """Build the arguments `g`, `m` and `leaf`, call `rule.step`, and collect the update and the new moments.

    `scalars` is the step number and the result of `rule.prepare`, as vectors over all leaves if the rule has state.
    `token` affects only the order of execution on a CPU, never a value.
    """
    g = inputs.gradient
    is_16_bit = is_low_precision(cache_key.leaf.dtype)
    if inputs.scalar_index is not None:
        # A 16-bit leaf's kernel also updates its remainder, and is too long to compile once for each leaf.
        scalars = inputs.scalar_index.read(scalars, separate_kernel=is_16_bit)
    t, shared = scalars

    moments_token = token
    if cache_key.rereads:
        # A gradient that is read twice needs a temporary, which all leaves can share if they run in sequence.
        g = token.delay(g) if cache_key.is_gradient_in_memory else token.materialize_after(g)
        moments_token = token.advance_past(g) if is_16_bit else token
    leaf_context = ctx.with_predicate(StepPredicate(inputs.is_active))
    m = Moments(dict(cache_key.moment_specs), inputs.moments, g.dtype, leaf_context, moments_token)
    shared = jax.tree.map(partial(_cast_float_array, dtype=g.dtype), shared)
    leaf = LeafStep(cache_key, t, shared, inputs.param, m, transform_name)

    update = _specialize_rule(rule, inputs.learning_rate_factor, g.dtype).step(g, m, leaf)
    if jnp.shape(update) != g.shape:
        raise ValueError(f"{transform_name} returned shape {jnp.shape(update)} for a gradient of shape {g.shape}.")
    moments = {name + suffix: x for name, encoded in m._encoded.items() for suffix, x in encoded.items()}

    if cache_key.rereads:
        if is_16_bit and leaf._param_reads:
            update, moments = _order_update_after_moments(update, moments, token)
        next_token = token.advance_past(update)
    else:
        next_token = xla.OrderingToken() if m._token is token else m._token
    return LeafOutputs(update.astype(get_compute_dtype(leaf.dtype)), moments, next_token)


def _specialize_rule(rule: Any, learning_rate_factor: Any, dtype: Any) -> Any:
    """Return `rule` with one leaf's learning rate, and with its floating-point arrays in the gradient's `dtype`."""
    fields = dict(get_fields(rule))
    if learning_rate_factor is not None:
        fields["learning_rate"] = rule.learning_rate * learning_rate_factor
    return replace_fields(rule, **{name: _cast_float_array(value, dtype) for name, value in fields.items()})


def _cast_float_array(value: Any, dtype: Any) -> Any:
    return value.astype(dtype) if is_array(value) and value.dtype.kind == "f" else value


def _order_update_after_moments(
    update: Array, moments: dict[str, Array], token: xla.OrderingToken
) -> tuple[Array, dict[str, Array]]:
    """The update overwrites a 16-bit parameter in place, so it must run after the moments have read the old value."""
    moments = {key: token.materialize(x) for key, x in moments.items()}
    for x in moments.values():
        update = token.advance_past(x).delay(update)
    return update, moments


class LeafStep(Leaf):
    """The `leaf` argument of `Rule.step`: the attributes of a `Leaf`, and `t`, `shared`, `param`, `norm` and `rms`."""

    def __init__(
        self, cache_key: TraceCacheKey, t: Array, shared: Any, param: Any, moments: Moments, transform_name: str
    ) -> None:
        vars(self).update(vars(cache_key.leaf))
        self.t = t
        """The number of this step for this leaf, an integer that starts at 1."""
        self.shared = shared
        """The result of the rule's `prepare`."""
        self._cache_key = cache_key
        self._param = param
        self._moments = moments
        self._transform_name = transform_name
        self._param_reads: list[Array] = []

    def __getattribute__(self, name: str) -> Any:
        if name in _POSITION_ATTRIBUTES and self._cache_key.leaf.path is None:
            raise LeafPathRequired
        return super().__getattribute__(name)

    @property
    def param(self) -> Array:
        """The parameter, in at least float32 and with its remainder added."""
        token = xla.OrderingToken()
        if self._cache_key.rereads and self._param is not None and self._param.remainder is not None:
            # XLA stores weight plus remainder if two loops read that sum. With a token, each read recomputes it.
            token = self._moments._token
        value = token.delay(get_exact_value(jax.tree.map(token.delay, self._param), self._transform_name))
        self._param_reads.append(value)
        return value

    def norm(self, x: Array, axis_name: AxisName = None) -> Array:
        """The L2 norm of each layer of `x`, broadcastable to `x`. In `shard_map`, it reduces over `axis_name`."""
        needs_temporary = False
        if any(x is value for value in self._param_reads) and self._param.remainder is not None:
            # The norm of a 16-bit parameter omits the remainder, so that the sum can read the parameter in place.
            x = xla.prevent_cse(self._param.value).astype(x.dtype)
            needs_temporary = not xla.can_sum_in_place(self._param.value)
        if needs_temporary:
            x = self._moments._token.delay(x)
        mesh_axes = get_reduction_axes(x, axis_name, self._transform_name)
        squares = jnp.square(x).sum(self.layer_axes, keepdims=bool(self.axes.stack))
        if needs_temporary:
            self._moments._token = self._moments._token.advance_past(squares)
        return safe_sqrt(jax.lax.psum(squares, mesh_axes) if mesh_axes else squares)

    def rms(self, x: Array, axis_name: AxisName = None) -> Array:
        """The root mean square of each layer of `x`. In `shard_map`, `axis_name=()` makes it device-local."""
        check_unsharded(x, axis_name, self._transform_name)
        return self.norm(x, ()) / math.sqrt(max(1, math.prod(self.layer_shape)))

    def get_max_abs(self, g: Array, axis_name: AxisName = None) -> Array | None:
        """Return a divisor for each layer that keeps `g²` in range, or `None` if `g` is already normalized."""
        if self._moments._ctx.update_kind != "gradient":
            return None
        max_abs = get_max_abs(g, self.layer_axes)
        mesh_axes = get_reduction_axes(g, axis_name, self._transform_name)
        return jax.lax.pmax(max_abs, mesh_axes) if mesh_axes else max_abs
