"""Muon: Nesterov momentum followed by Newton–Schulz orthogonalization."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lite.base.annotations import Convert, StaticFlag
from jaxopt_lite.base.frozen import is_array, to_builtin
from jaxopt_lite.base.validation import PositiveInt
from jaxopt_lite.engine import (
    Context,
    GradientTransformation,
    Stage,
    StageResult,
    State,
    Trait,
    Updates,
    chain,
    make_constructor,
    recipe,
)
from jaxopt_lite.engine.hyperparameters.per_leaf import per_leaf
from jaxopt_lite.engine.hyperparameters.types import Beta, DefaultFloat, NonNegative, StaticInt
from jaxopt_lite.engine.manual_axes import NoCollectiveAxis, check_unsharded
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.engine.rule.matrices import map_matrices
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.selectors import DECAY_MASK, HIDDEN_WEIGHTS, Complement, Mask, as_selector
from jaxopt_lite.optimizers.adam import NO_MOMENTUM_WARMUP, scale_by_adam, scale_by_nadam
from jaxopt_lite.optimizers.newton_schulz import orthogonalize_matrices
from jaxopt_lite.optimizers.route import route
from jaxopt_lite.transforms.scaling import scale_by_learning_rate
from jaxopt_lite.transforms.weight_decay import add_decayed_weights

NS_COEFFS = (3.4445, -4.775, 2.0315)
NS_STEPS: Any = StaticInt(5)


def _convert_concrete_array(value: Any) -> Any:
    return to_builtin(value.tolist()) if is_array(value) and not isinstance(value, jax.core.Tracer) else value


type NewtonSchulzCoefficients = Annotated[
    Sequence[float] | Sequence[Sequence[float]] | Array | np.ndarray, Convert(_convert_concrete_array)
]


class scale_by_muon(Rule):
    """Muon's momentum: `m = beta·m + (1 − beta)·g`. The update is `m`, or `beta·m + (1 − beta)·g` with `nesterov`.

    Args:
        beta: The decay rate of the momentum.
        nesterov: Whether to use Nesterov momentum.
    """

    beta: Beta = 0.9
    _: KW_ONLY
    nesterov: bool = True

    _state_key = "muon"
    _traits = Trait.NONE

    def moments(self, leaf: Leaf) -> dict[str, Moment]:
        return {"mu": Moment()}

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        m["mu"] = self.beta * m["mu"] + (1 - self.beta) * g
        return self.beta * m["mu"] + (1 - self.beta) * g if self.nesterov else m["mu"]


class Orthogonalize(Stage):
    """Replace each matrix by an approximation of the nearest orthogonal matrix, scaled to an RMS of `consistent_rms`.

    Args:
        ns_coeffs: The Newton–Schulz coefficients `(a, b, c)`, or one triple per iteration. The last triple repeats.
        ns_steps: The number of Newton–Schulz iterations.
        eps: The lower bound of the norm by which a matrix is divided before the iteration.
        consistent_rms: The target RMS of each matrix's update. `None` scales by `√max(1, fan_out/fan_in)` instead.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """

    ns_coeffs: NewtonSchulzCoefficients = NS_COEFFS
    ns_steps: PositiveInt = NS_STEPS
    eps: NonNegative = 0
    consistent_rms: NonNegative | None = 0.2
    _: KW_ONLY
    axis_name: NoCollectiveAxis = None

    name = "orthogonalize"
    traits = Trait.NORMALIZES

    def __post_init__(self) -> None:
        shape = _get_nested_shape(self.ns_coeffs)
        if shape[-1:] != (3,) or len(shape) > 2:
            raise ValueError(f"ns_coeffs must be (a, b, c) or a list of such triples, got {self.ns_coeffs!r}.")

    def init_state(self, ctx: Context) -> State:
        for path in ctx.paths:
            _ = ctx.get_leaf(path).matrix_shape  # Raises if the leaf is not a matrix.
        return {}

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        coefficients: Any = self.ns_coeffs if len(_get_nested_shape(self.ns_coeffs)) == 2 else (self.ns_coeffs,)
        if any(map(is_array, jax.tree.leaves(coefficients))):
            coefficients = jnp.asarray(coefficients)
        eps_values, eps_index_by_path = ctx.resolve_hyperparameter("eps", self.eps)
        rms_by_path = ctx.resolve_leaf_values("consistent_rms", self.consistent_rms)
        for g in updates.values():
            check_unsharded(g, self.axis_name, "Muon")

        def orthogonalize_batch(x: Array, eps_index: int) -> Array:
            return orthogonalize_matrices(x, coefficients, self.ns_steps, jnp.asarray(eps_values[eps_index], x.dtype))

        new_updates = {}
        for path, x in map_matrices(orthogonalize_batch, updates, eps_index_by_path, ctx).items():
            _, fan_in, fan_out = x.shape
            rms = rms_by_path[path]
            scale = max(1, fan_out / fan_in) ** 0.5 if rms is None else rms * math.sqrt(max(fan_in, fan_out))
            new_updates[path] = ctx.get_leaf(path).from_matrices(x * jnp.asarray(scale, x.dtype), updates[path])
        return StageResult(new_updates, {})


orthogonalize = make_constructor(Orthogonalize)


def _get_nested_shape(values: Any) -> tuple[int, ...]:
    """Return `np.shape(values)` for nested sequences that may contain tracers."""
    return np.shape(jax.tree.map(lambda value: np.zeros(np.shape(value)), values))


@recipe
def muon(
    learning_rate: NonNegative,
    *,
    beta: Beta = 0.9,
    nesterov: bool = True,
    ns_coeffs: NewtonSchulzCoefficients = NS_COEFFS,
    ns_steps: PositiveInt = NS_STEPS,
    eps: NonNegative = 0,
    consistent_rms: NonNegative | None = 0.2,
    adam_b1: Beta = 0.9,
    adam_b2: Beta = 0.999,
    adam_eps: NonNegative = 1e-8,
    adam_nesterov: StaticFlag = False,
    adam_learning_rate: NonNegative | None = None,
    adam_weight_decay: NonNegative | None = None,
    weight_decay: NonNegative = DefaultFloat(0.1),
    mask: Mask = DECAY_MASK,
    matrix_mask: Mask = HIDDEN_WEIGHTS,
    axis_name: NoCollectiveAxis = None,
) -> GradientTransformation:
    """Muon on the hidden weights, and AdamW on embeddings, heads, depthwise filters, biases and norms.

    The update is scaled to AdamW's RMS, so both share one learning rate. `explain` shows which leaves use Muon.
    `read_model` derives that from the model's computation instead of heuristics, and `matrix_mask` overrides it.

    Args:
        learning_rate: The learning rate.
        beta: The decay rate of the momentum.
        nesterov: Whether to use Nesterov momentum.
        ns_coeffs: The Newton–Schulz coefficients `(a, b, c)`, or one triple per iteration. The last triple repeats.
        ns_steps: The number of Newton–Schulz iterations.
        eps: The lower bound of the norm by which a matrix is divided before the iteration.
        consistent_rms: The target RMS of each matrix's update. `None` scales by `√max(1, fan_out/fan_in)` instead.
        adam_b1: AdamW's `b1`, for the leaves outside `matrix_mask`.
        adam_b2: AdamW's `b2`.
        adam_eps: AdamW's `eps`.
        adam_nesterov: Whether AdamW uses Nesterov momentum, as in Optax's Muon.
        adam_learning_rate: AdamW's learning rate. `None` uses `learning_rate`.
        adam_weight_decay: AdamW's weight decay, on the leaves that `mask` selects. `None` uses `weight_decay`.
        weight_decay: The decoupled weight decay coefficient: each step subtracts `learning_rate·weight_decay·p`.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
        matrix_mask: The leaves to treat as matrices. All other leaves use AdamW.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.
    """
    matrix_tx = chain(
        scale_by_muon(beta, nesterov=nesterov),
        orthogonalize(ns_coeffs, ns_steps, eps, consistent_rms, axis_name=axis_name),
    )
    adam_tx = (
        scale_by_nadam(adam_b1, adam_b2, adam_eps, momentum_decay=NO_MOMENTUM_WARMUP)
        if adam_nesterov
        else scale_by_adam(adam_b1, adam_b2, adam_eps)
    )

    def apply_adam_override(value: Any, adam_value: Any) -> Any:
        if adam_value is None:
            return value
        return per_leaf({Complement(as_selector(matrix_mask)): adam_value}, default=value)

    return chain(
        route(matrix_mask, matrix_tx, adam_tx, "adamw"),
        add_decayed_weights(apply_adam_override(weight_decay, adam_weight_decay), mask),
        scale_by_learning_rate(apply_adam_override(learning_rate, adam_learning_rate)),
    )
