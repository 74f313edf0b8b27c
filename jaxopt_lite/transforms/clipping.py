"""Gradient clipping."""

import math
from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lite.base.validation import get_concrete_value
from jaxopt_lite.engine import Context, Stage, StageResult, State, Trait, Updates, get_entry, make_constructor
from jaxopt_lite.engine.global_norm import compute_clip_factors, get_global_norm
from jaxopt_lite.engine.hyperparameters.types import ClipLimit, Hyper, list_bounds
from jaxopt_lite.engine.manual_axes import AxisName, mark_device_local
from jaxopt_lite.engine.rule import LeafStep, Moments, Rule
from jaxopt_lite.model.selectors import EVERY_LEAF, Mask, match_mask

_GRAD_NORM_KEY = "grad_norm"


class ClipByGlobalNorm(Stage):
    """Multiply by `min(1, max_norm/(‖g‖ + 1e-6))`, where `‖g‖` is the global norm of all leaves.

    `metrics` reports the norm before clipping as `grad_norm`.

    Args:
        max_norm: The maximum global norm. With `inf`, the norm is reported and nothing is clipped.
        axis_name: Inside `shard_map`, the mesh axes that shard the leaves, or `()` for device-local parameters.
        sharded: The leaves that are sharded. Needed where JAX does not track sharding, as under `pmap`.

    >>> tx = jo.clip_by_global_norm(1.0)
    >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
    >>> float(jo.metrics(state)["grad_norm"])
    5.0
    """

    max_norm: ClipLimit
    _: KW_ONLY
    axis_name: AxisName = None
    sharded: Mask = EVERY_LEAF

    name = "clip_by_global_norm"
    metric_names = (_GRAD_NORM_KEY,)

    @property
    def traits(self) -> Trait:  # type: ignore[override]
        return Trait.SUPPORTS_COMPLEX | _get_clip_trait(self.max_norm)

    def init_state(self, ctx: Context) -> State:
        return {_GRAD_NORM_KEY: mark_device_local(jnp.zeros((), jnp.float32), self.axis_name, ctx)}

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        max_norms, index_by_path = ctx.resolve_hyperparameter("max_norm", self.max_norm)
        sharded_paths = match_mask(self.sharded, ctx.model)
        global_norm = get_global_norm(updates, ctx, self.axis_name, self.name, sharded_paths)
        norm, overflow_scale, *clip_factors = compute_clip_factors(global_norm, max_norms)
        clipped = {
            path: _scale_gradient(g, overflow_scale, clip_factors[index_by_path[path]]) for path, g in updates.items()
        }
        grad_norm = ctx.predicate.select_metric(norm.astype(jnp.float32), get_entry(state, _GRAD_NORM_KEY))
        return StageResult(clipped, {_GRAD_NORM_KEY: grad_norm})


clip_by_global_norm = make_constructor(ClipByGlobalNorm)


def _scale_gradient(g: Array, overflow_scale: Array, clip_factor: Array) -> Array:
    """Apply the factors separately, because their product may underflow."""
    return lax.mul(lax.mul(g, overflow_scale.astype(g.dtype)), clip_factor.astype(g.dtype))


class clip_by_value(Rule):
    """Clip each element to `[−max_delta, max_delta]`.

    Args:
        max_delta: The maximum absolute value of an element.
    """

    max_delta: ClipLimit

    @property
    def _traits(self) -> Trait:
        return _get_clip_trait(self.max_delta)

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        return jnp.clip(g, -self.max_delta, self.max_delta)


def _get_clip_trait(limit: Hyper) -> Trait:
    """An infinite `limit` does not bound the gradient. It is used to report the norm."""
    return Trait.NONE if math.inf in map(get_concrete_value, list_bounds(limit)) else Trait.CLIPS
