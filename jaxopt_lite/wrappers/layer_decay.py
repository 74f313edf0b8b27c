"""Layer-wise learning rate decay."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_lite.base.frozen import is_array
from jaxopt_lite.engine import Context, Wrapper, make_constructor
from jaxopt_lite.engine.hyperparameters.types import Fraction
from jaxopt_lite.model.leaf import Leaf


class LayerDecay(Wrapper):
    """Multiply each layer's learning rate by `decay` once for every layer between it and the head.

    Every head has the full learning rate, and a repeated block counts as one layer. It raises if names and shapes do
    not determine the layer order. In that case, pass the result of `read_model` to `annotate`.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        decay: The ratio of a layer's learning rate to that of the next layer.
        depth: A function that overrides the inferred order. It maps a leaf's path to its depth, or to one depth per
            layer of a stacked leaf.
    """

    decay: Fraction
    _: KW_ONLY
    depth: Callable[[str], Any] | None = None

    name = "layer_decay"

    def create_child_context(self, ctx: Context) -> Context:
        if self.depth is None:
            depths = ctx.model.get_depths(ctx.paths)
        else:
            depths = {path: _broadcast_depth(self.depth(path), leaf) for path, leaf in ctx.model.leaves.items()}
        max_depth = max(map(np.max, depths.values()), default=0)
        leaf_factors = {
            path: (jnp if is_array(decay) else np).power(decay * 1.0, max_depth - depths[path])
            for path, decay in ctx.resolve_leaf_values("decay", self.decay).items()
        }
        return ctx.scale_leaf_learning_rates(leaf_factors)


layer_decay = make_constructor(LayerDecay)


def _broadcast_depth(depth: Any, leaf: Leaf) -> Any:
    """Validate a result of the user's `depth` function, and reshape it to broadcast against `leaf`."""
    if np.asarray(depth).dtype.kind not in "iuf":
        raise TypeError(f"depth must return a number for {leaf.path!r}, got {depth!r}.")
    stack_shape = tuple(leaf.shape[axis] for axis in leaf.axes.stack)
    if np.shape(depth) not in ((), stack_shape):
        raise ValueError(
            f"depth returned shape {np.shape(depth)} for {leaf.path!r}, whose stacked axes are {stack_shape}. "
            "Return a scalar or an array of that shape."
        )
    return np.expand_dims(depth, leaf.layer_axes) if np.ndim(depth) else depth
