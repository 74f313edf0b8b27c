"""Protect a rule whose result would be NaN if the squares of a finite gradient overflowed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array


def prevent_square_overflow(step: Callable[..., Array]) -> Callable[..., Array]:
    """Decorate a rule's `step` to clip `g` so that its sum of squares is finite: in float32, at 4.6e18/√size."""

    @functools.wraps(step)
    def run_clipped_step(rule: Any, g: Array, m: Any, leaf: Any) -> Array:
        limit = math.sqrt(float(jnp.finfo(g.dtype).max) / max(1, g.size)) / 4
        update = step(rule, jnp.minimum(jnp.maximum(g, -limit), limit), m, leaf)
        return update + 0 * g  # An infinite gradient still gives NaN, so the clip does not hide it.

    return run_clipped_step
