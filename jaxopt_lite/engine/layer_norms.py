"""Sums of squares for each layer, without a temporary of the model's size."""

from typing import Any

from jax import Array

from jaxopt_lite import xla
from jaxopt_lite.base.numerics import get_compute_dtype
from jaxopt_lite.engine.context import Context, GlobalNorm, Updates
from jaxopt_lite.engine.global_norm import compute_global_norm


def measure_gradients(
    gradients: Updates, ctx: Context, axis_name: Any, transform_name: str
) -> tuple[GlobalNorm, Updates]:
    """Return the global norm of `gradients`, and their sums of squares for each layer."""
    squares = {}
    token_chain = xla.TokenChain(ctx.step)
    for path, g in gradients.items():
        token = token_chain.get_token(g)
        squares[path] = xla.sum_layer_squares(g, ctx.get_leaf(path).layer_axes, ctx.gradients.get(path), token)
        token_chain.record_completion(token.advance_past(squares[path]))
    norm = compute_global_norm(
        gradients, axis_name, gradients, transform_name, inputs=ctx.gradients, start=ctx.step, layer_squares=squares
    )
    return norm, squares


def measure_updates(updates: Updates, params: Updates, ctx: Context) -> tuple[Updates, Updates, Updates]:
    """Return equal updates to use instead of `updates`, and each layer's sum of squares of `updates` and `params`."""
    ordered_updates = {}
    update_squares = {}
    param_squares = {}
    token_chain = xla.TokenChain(ctx.step)
    for path, param in params.items():
        axes = ctx.get_leaf(path).layer_axes
        token = token_chain.get_token(param)
        upcast = param.astype(get_compute_dtype(param.dtype))
        param_squares[path] = xla.sum_layer_squares(upcast, axes, (upcast, param), token)
        if path in updates:
            # The update overwrites the parameter in place, so it must run after the sum that reads the parameter.
            param_token = token.advance_past(token.delay(param_squares[path]))
            ordered_updates[path] = param_token.materialize_after(updates[path])
            update_squares[path] = xla.sum_layer_squares(ordered_updates[path], axes, None, xla.OrderingToken())
        token_chain.record_completion(token.advance_past(update_squares.get(path, param_squares[path])))
    return ordered_updates, update_squares, param_squares


def order_after_norm(updates: Updates, norm: Array) -> Updates:
    """Return `updates`, computed after `norm`. They can then overwrite the gradient of that norm without a copy."""
    token_chain = xla.TokenChain(norm)
    return {path: token_chain.get_token(x).delay(x) for path, x in updates.items()}
