"""Scale each layer's update by the RMS of its initial weights."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.engine.hyperparameters.types import NonNegative
from jaxopt_lite.engine.manual_axes import NoCollectiveAxis
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import is_matrix
from jaxopt_lite.transforms.row_axis import get_row_axis


class scale_by_layer_size(Rule):
    """Multiply each weight's update by `max(RMS(p₁), 1/√fan_in)`, where `p₁` is the weight at its first step.

    One learning rate then suits all widths, and zero-initialized weights are trained too. Vectors are unchanged.
    An embedding has no fan-in, so its lower bound is `embedding_gain/√width`. That of both factors of a LoRA adapter
    is `1/√rank`, so that the updates of the first factor exceed its random initialization.

    Args:
        embedding_gain: The multiplier on the lower bound for embeddings.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """

    embedding_gain: NonNegative = 1.0
    _: KW_ONLY
    axis_name: NoCollectiveAxis = None

    _state_key = "layer_size"

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {"first_rms": Moment(reduce=leaf.layer_axes)} if _is_nonempty_matrix(leaf) else {}

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        if not _is_nonempty_matrix(leaf):
            return g
        # Measured at the first step, because pretrained weights may be loaded after `init`.
        m["first_rms"] = jnp.where(leaf.t == 1, leaf.rms(leaf.param, self.axis_name), m["first_rms"])
        return g * jnp.maximum(m["first_rms"], self._get_min_scale(leaf))

    def _get_min_scale(self, leaf: Leaf) -> Any:
        _, fan_in, fan_out = leaf.matrix_shape
        if leaf.role == "embedding":
            width = fan_out if get_row_axis(leaf) == 1 else fan_in
            return self.embedding_gain * width**-0.5
        return (min(fan_in, fan_out) if leaf.low_rank else fan_in) ** -0.5


def _is_nonempty_matrix(leaf: Leaf) -> bool:
    return is_matrix(leaf) and math.prod(leaf.shape) > 0
