"""Train complex parameters as pairs of real ones."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_lite.base.tree import Tree
from jaxopt_lite.engine import Context, StageResult, State, Updates, Wrapper, make_constructor
from jaxopt_lite.model.leaf import Axes, Leaf
from jaxopt_lite.model.model import Model
from jaxopt_lite.precision.remainder import Param


class SplitComplex(Wrapper):
    """Pass each complex leaf to `tx` as a stack of its real and imaginary parts.

    Pass gradients as `jax.grad` returns them. This wrapper conjugates them.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
    """

    name = "split_complex"

    def create_child_context(self, ctx: Context) -> Context:
        paths = _get_complex_paths(ctx)
        if not paths:
            return ctx
        tree = ctx.model.tree
        real_values = {path: _split_array(tree.values[path]) for path in paths}
        source_axes = {path: [None, *range(x.ndim - 1)] for path, x in real_values.items()}
        real_tree = Tree(tree.unflatten(tree.values | real_values, source_axes))
        leaves = ctx.model.leaves | {path: _split_leaf(ctx.get_leaf(path)) for path in paths}
        params = None if ctx.params is None else {**ctx.params, **{path: Param(x) for path, x in real_values.items()}}
        return ctx.replace(model=Model(real_tree, leaves), params=params)

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        paths = _get_complex_paths(ctx)
        real_updates = {path: _split_array(updates[path].conj()) for path in paths if path in updates}
        result = super().transform_updates(updates | real_updates, state, ctx)
        split_paths = [path for path in paths if path in result.updates and not jnp.iscomplexobj(result.updates[path])]
        complex_updates = {path: lax.complex(*result.updates[path]) for path in split_paths}
        return result._replace(updates=result.updates | complex_updates)


split_complex = make_constructor(SplitComplex)


def _get_complex_paths(ctx: Context) -> list[str]:
    return [path for path in ctx.paths if ctx.get_leaf(path).dtype.kind == "c"]


def _split_array(x: Any) -> Array:
    return jnp.stack([x.real, x.imag])


def _split_leaf(leaf: Leaf) -> Leaf:
    """Return the description of `leaf` with a new leading stack axis for the real and imaginary parts."""
    stack, inputs, outputs = (
        tuple(axis + 1 for axis in axes) for axes in (leaf.axes.stack, leaf.axes.inputs, leaf.axes.outputs)
    )
    axes = Axes((0, *stack), inputs, outputs, leaf.axes.guessed)
    return dataclasses.replace(leaf, shape=(2, *leaf.shape), dtype=jnp.finfo(leaf.dtype).dtype, axes=axes)
