"""Adafactor (arXiv 1804.04235): the factored second moment and the relative step size."""

from dataclasses import KW_ONLY
from typing import Any, cast

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.numerics import safe_divide, safe_sqrt
from jaxopt_lite.base.validation import StaticSize
from jaxopt_lite.engine import GradientTransformation, chain, recipe
from jaxopt_lite.engine.hyperparameters.types import ClipLimit, Fraction, Hyper, Momentum, NonNegative, is_zero
from jaxopt_lite.engine.manual_axes import NoCollectiveAxis, check_unsharded
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import DECAY_MASK, Mask
from jaxopt_lite.transforms.overflow import prevent_square_overflow
from jaxopt_lite.transforms.weight_decay import WeightDecayStage


class scale_by_adafactor(Rule):
    """`g/max(√v, eps)` with `v` factored into rows and columns, clipped to an RMS of `clipping_threshold`.

    `v` is a moving average of `g² + eps_root`, in which step `t` has the weight `t^−decay_rate`.

    Args:
        decay_rate: The exponent of the second moment's decay schedule, `1 − t^−decay_rate`.
        eps: The lower bound of the denominator. `None` uses the machine epsilon of the dtype.
        eps_root: A term added to the squared gradient.
        clipping_threshold: The maximum RMS of a layer's normalized update. `None` disables clipping.
        factored: Whether to factor the second moment over a layer's last two axes.
        min_dim_size_to_factor: If set, factor the two largest axes instead, and only if both have at least this size.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """

    decay_rate: NonNegative = 0.8
    eps: NonNegative | None = None
    eps_root: NonNegative = 0
    clipping_threshold: ClipLimit | None = 1.0
    factored: bool = True
    min_dim_size_to_factor: StaticSize | None = None
    _: KW_ONLY
    axis_name: NoCollectiveAxis = None

    _state_key = "adafactor"

    def _get_factored_axes(self, leaf: Leaf) -> tuple[int, ...]:
        axes = leaf.layer_axes
        if self.min_dim_size_to_factor is not None:
            large_axes = (axis for axis in axes if leaf.shape[axis] >= self.min_dim_size_to_factor)
            axes = tuple(sorted(large_axes, key=lambda axis: leaf.shape[axis]))
        return axes[-2:] if self.factored and len(axes) >= 2 and 0 not in leaf.shape else ()

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        if axes := self._get_factored_axes(leaf):
            row_axis, column_axis = axes
            return {
                "v_row": Moment(nonnegative=True, reduce=(column_axis,)),
                "v_col": Moment(nonnegative=True, reduce=(row_axis,)),
            }
        return {"v": Moment(nonnegative=True)}

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        return t**-self.decay_rate

    def rereads(self, leaf: Leaf) -> bool:
        return True

    @prevent_square_overflow
    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        eps = float(jnp.finfo(g.dtype).eps) if self.eps is None else self.eps
        weight = leaf.shared

        def update_moment(name: str, squares: Array) -> Array:
            m[name] = (1 - weight) * m[name] + weight * (squares + self.eps_root)
            return m[name]

        if axes := self._get_factored_axes(leaf):
            check_unsharded(g, self.axis_name, "Adafactor")
            row_axis, column_axis = axes
            squares = g * g
            v_row = update_moment("v_row", squares.mean(column_axis, keepdims=True))
            v_col = update_moment("v_col", squares.mean(row_axis, keepdims=True))
            row_factor = safe_divide(v_row, jnp.maximum(v_row.mean(row_axis, keepdims=True), eps))
            sqrt_v = safe_sqrt(row_factor) * safe_sqrt(v_col)
        else:
            sqrt_v = safe_sqrt(update_moment("v", g * g))
        update = safe_divide(g, jnp.maximum(sqrt_v, eps))
        if self.clipping_threshold is None:
            return update
        return update * jnp.minimum(1, safe_divide(self.clipping_threshold, leaf.rms(update, self.axis_name)))


class scale_by_relative_step(Rule):
    """Adafactor's relative step: `−min(lr, 1/√t)·max(min_scale, RMS(p))·g − lr·weight_decay·p`.

    With `momentum`, the first term is replaced by its exponential moving average.

    Args:
        learning_rate: The learning rate.
        multiply_by_parameter_scale: Whether to multiply a layer's update by the RMS of its parameters.
        min_scale: The lower bound of the parameter RMS.
        relative_step: Whether to limit the learning rate to `1/√t`.
        momentum: The decay rate of the momentum. With a literal 0, it is not stored.
        weight_decay: The decoupled weight decay coefficient: each step subtracts `learning_rate·weight_decay·p`.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """

    learning_rate: NonNegative
    multiply_by_parameter_scale: bool = True
    min_scale: NonNegative = 1e-3
    relative_step: bool = True
    momentum: Fraction = 0
    weight_decay: NonNegative = 0
    mask: Mask = DECAY_MASK
    _: KW_ONLY
    axis_name: NoCollectiveAxis = None

    _state_key = "relative_step"
    _stage_class = WeightDecayStage

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {} if is_zero(self.momentum) else {"mu": Moment(optional=True)}

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        return t**-0.5

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        step_size = jnp.minimum(self.learning_rate, leaf.shared) if self.relative_step else self.learning_rate
        if self.multiply_by_parameter_scale:
            update = g * (step_size * jnp.maximum(self.min_scale, leaf.rms(leaf.param, self.axis_name)))
        else:
            update = step_size * g
        if "mu" in m:
            m["mu"] = self.momentum * m["mu"] + (1 - self.momentum) * update
            update = m["mu"]
        if self.mask and not is_zero(self.weight_decay):
            update = update + self.learning_rate * self.weight_decay * leaf.param
        return -update


@recipe
def adafactor(
    learning_rate: NonNegative,
    *,
    decay_rate: NonNegative = 0.8,
    eps: NonNegative | None = None,
    eps_root: NonNegative = 0,
    clipping_threshold: ClipLimit | None = 1.0,
    factored: bool = True,
    min_dim_size_to_factor: StaticSize | None = None,
    multiply_by_parameter_scale: bool = True,
    min_scale: NonNegative = 1e-3,
    relative_step: bool = True,
    momentum: Momentum = 0,
    weight_decay: NonNegative = 0,
    mask: Mask = DECAY_MASK,
    axis_name: NoCollectiveAxis = None,
) -> GradientTransformation:
    """Adafactor (arXiv 1804.04235), as `torch.optim.Adafactor`: a matrix stores only row and column statistics.

    To match Optax, use `adafactor(lr, eps=0, eps_root=1e-30, min_dim_size_to_factor=128, relative_step=False)`.

    Args:
        learning_rate: The learning rate.
        decay_rate: The exponent of the second moment's decay schedule, `1 − t^−decay_rate`.
        eps: The lower bound of the denominator. `None` uses the machine epsilon of the dtype.
        eps_root: A term added to the squared gradient.
        clipping_threshold: The maximum RMS of a layer's normalized update. `None` disables clipping.
        factored: Whether to factor the second moment over a layer's last two axes.
        min_dim_size_to_factor: If set, factor the two largest axes instead, and only if both have at least this size.
        multiply_by_parameter_scale: Whether to multiply a layer's update by the RMS of its parameters.
        min_scale: The lower bound of the parameter RMS.
        relative_step: Whether to limit the learning rate to `1/√t`.
        momentum: The decay rate of the momentum. With `None` or a literal 0, it is not stored.
        weight_decay: The decoupled weight decay coefficient: each step subtracts `learning_rate·weight_decay·p`.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """
    return chain(
        scale_by_adafactor(
            decay_rate, eps, eps_root, clipping_threshold, factored, min_dim_size_to_factor, axis_name=axis_name
        ),
        scale_by_relative_step(
            learning_rate,
            multiply_by_parameter_scale,
            min_scale,
            relative_step,
            cast(Hyper, momentum),
            weight_decay,
            mask,
            axis_name=axis_name,
        ),
    )
