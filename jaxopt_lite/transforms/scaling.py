"""Transforms that multiply the update by a scalar."""

from dataclasses import KW_ONLY
from typing import Annotated

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.numerics import divide_with_eps
from jaxopt_lite.base.validation import get_concrete_value
from jaxopt_lite.engine import Trait
from jaxopt_lite.engine.hyperparameters.types import Hyper, NonNegative, Range, is_zero, list_bounds
from jaxopt_lite.engine.manual_axes import AxisName
from jaxopt_lite.engine.rule import LeafStep, Moments, Rule
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import DECAY_MASK, EVERY_LEAF, Mask


class scale(Rule):
    """Multiply by `step_size`. A negative `step_size` converts a gradient direction into a descent step.

    Args:
        step_size: The multiplier.
    """

    step_size: Annotated[Hyper, Range("(-inf, inf)")]

    @property
    def _traits(self) -> Trait:
        bounds = [get_concrete_value(bound) for bound in list_bounds(self.step_size)]
        if any(bound is not None and bound < 0 for bound in bounds):
            return Trait.NEGATES
        # A bound of None is not concrete, so its sign is unknown.
        return Trait.NEGATES | Trait.UNKNOWN_OUTPUT_KIND if None in bounds else Trait.NONE

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        return self.step_size * g


class scale_by_learning_rate(Rule):
    """Multiply by `−learning_rate`, which converts a gradient direction into a descent step.

    Args:
        learning_rate: The learning rate.
    """

    learning_rate: NonNegative

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        return -self.learning_rate * g


class scale_by_trust_ratio(Rule):
    """Multiply each layer's update by `trust_coefficient·‖p‖/(‖g‖ + eps)`, or by 1 if either norm is 0.

    Args:
        trust_coefficient: The ratio of a layer's update norm to its parameter norm.
        eps: A term added to the update norm for numerical stability.
        mask: The leaves to scale. `None` selects all leaves.
        axis_name: Inside `shard_map`, the mesh axes that shard the leaves, or `()` for device-local parameters.
        sharded: The leaves that are sharded. Needed where JAX does not track sharding, as under `pmap`.
    """

    _: KW_ONLY
    trust_coefficient: NonNegative = 1.0
    eps: NonNegative = 0.0
    mask: Mask = DECAY_MASK
    axis_name: AxisName = None
    sharded: Mask = EVERY_LEAF

    _traits = Trait.NORMALIZES

    @property
    def passes_through(self) -> bool:
        return not self.mask

    def rereads(self, leaf: Leaf) -> bool:
        return True

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        axis_name = self.axis_name if self.sharded else ()
        # Divide a raw gradient by its largest element, so that its squares neither overflow nor underflow.
        max_abs = leaf.get_max_abs(g, axis_name)
        if max_abs is not None:
            g = g * (1 / max_abs)
        g_scale = 1.0 if max_abs is None else max_abs
        param_norm = leaf.norm(leaf.param, axis_name)
        update_norm = leaf.norm(g, axis_name)
        eps = self.eps if is_zero(self.eps) else self.eps / g_scale
        trust_ratio = self.trust_coefficient * divide_with_eps(param_norm, update_norm, eps)
        return g * jnp.where((param_norm == 0) | (update_norm == 0), g_scale, trust_ratio)
