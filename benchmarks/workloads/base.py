"""The `Workload` type, model helpers, and the modules from examples/ that some workloads reuse."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import digits
import gpt2
import language_model

__all__ = ["Workload", "apply_mlp", "create_initializer", "digits", "gpt2", "language_model"]


class Workload(NamedTuple):
    step_count: int
    init_params: Callable[[int], Any]
    """Takes a seed."""
    compute_loss: Callable[[Any, Any], jax.Array]
    """Takes the parameters and a batch."""
    sample_batch: Callable[[np.random.Generator], Any]
    validation_batch: Any
    compute_error: Callable[[Any, Any], jax.Array] | None = None
    """The validation metric, if it is not `compute_loss`."""

    def evaluate_params(self, params: Any) -> float:
        return float(jax.jit(self.compute_error or self.compute_loss)(params, self.validation_batch))


def create_initializer(model: nn.Module, *inputs: Any) -> Callable[[int], Any]:
    return jax.jit(lambda seed: model.init(jax.random.key(seed), *inputs)["params"])


def apply_mlp(x: jax.Array, *widths: int, activation: Callable[[jax.Array], jax.Array] = nn.gelu) -> jax.Array:
    """Apply dense layers inside a compact module, with no activation after the last layer."""
    for width in widths[:-1]:
        x = activation(nn.Dense(width)(x))
    return nn.Dense(widths[-1])(x)
