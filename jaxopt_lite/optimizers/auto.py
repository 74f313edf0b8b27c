"""A complete optimizer that needs no tuning. benchmarks/README.md describes how its constants were chosen."""

from collections.abc import Sequence
from typing import Any

from jaxopt_lite import schedules
from jaxopt_lite.base.annotations import StaticFlag
from jaxopt_lite.base.validation import PositiveInt
from jaxopt_lite.engine import Context, GradientTransformation, Wrapper, chain, make_constructor, recipe
from jaxopt_lite.engine.compose import identity
from jaxopt_lite.engine.hyperparameters.per_leaf import per_leaf
from jaxopt_lite.engine.hyperparameters.types import ClipLimit, NonNegative, evaluate_hyperparameter
from jaxopt_lite.engine.manual_axes import NoCollectiveAxis
from jaxopt_lite.model.model import Model
from jaxopt_lite.model.selectors import ALL_IF_MODEL_HAS_NORMS, DECAY_MASK, MATRICES, NORMS, Mask
from jaxopt_lite.optimizers.adam import NO_MOMENTUM_WARMUP, scale_by_nadam
from jaxopt_lite.optimizers.route import route
from jaxopt_lite.optimizers.shampoo import scale_by_shampoo
from jaxopt_lite.transforms import scaling
from jaxopt_lite.transforms.clipping import clip_by_global_norm
from jaxopt_lite.transforms.layer_size import scale_by_layer_size
from jaxopt_lite.transforms.weight_decay import add_decayed_weights
from jaxopt_lite.wrappers.complex import split_complex
from jaxopt_lite.wrappers.rate_search import search_rate


@recipe
def auto(
    total_steps: PositiveInt,
    *,
    pretrained: StaticFlag,
    scale: NonNegative = 1.0,
    weight_decay: NonNegative | None = None,
    mask: Mask = DECAY_MASK,
    clip_norm: ClipLimit | None = 1.0,
    axis_name: NoCollectiveAxis = None,
) -> GradientTransformation:
    """Clipping, Shampoo, per-layer scaling, weight decay and a schedule, with the same settings for every model.

    The learning rate warms up for 5% of `total_steps` and then decays linearly to 0. Later updates are zero.

    Args:
        total_steps: The number of optimizer steps in the run. Under `accumulate`, count windows, not `update` calls.
        pretrained: Whether the model is pretrained, including under LoRA. If so, the learning rate starts 100 times
            lower, `search_rate` may increase it during the first third of the run, and there is no weight decay.
        scale: A multiplier on the learning rate. For a sweep, try 0.5 and 2.
        weight_decay: Replaces the default weight decay: each step subtracts `learning_rate·weight_decay·p`. The default
            has the shape of the learning rate's schedule, and peaks at 0.15, or at 0.01 without normalization layers.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
        clip_norm: The maximum global gradient norm. `None` disables clipping.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.

    >>> jo.auto(10_000, pretrained=False)
    auto(total_steps=10000, pretrained=False)
    """
    # Update noise accumulates as a random walk, so 1/√total_steps makes its total independent of the run length.
    peak_learning_rate = (0.011 if pretrained else 1.1) / total_steps**0.5
    if weight_decay is None:
        weight_decay = 0 if pretrained else _create_default_weight_decay(total_steps)
        # The default applies to matrices only, and is not an error for a model that has none.
        mask = MATRICES if mask is DECAY_MASK else mask
    matrix_tx = chain(
        scale_by_shampoo(consistent_rms=1, axis_name=axis_name),
        scale_by_layer_size(embedding_gain=1 if pretrained else 2, axis_name=axis_name),
    )
    # A normalization gain multiplies every activation, so large updates to it are harmful, most of all with QK-norm.
    vector_scale = per_leaf({NORMS: 0.15}, default=0.5)
    vector_tx = chain(
        scale_by_nadam(b1=0.9, b2=0.99, eps=1e-18, momentum_decay=NO_MOMENTUM_WARMUP), scaling.scale(vector_scale)
    )
    tx = chain(
        identity() if clip_norm is None else clip_by_global_norm(clip_norm, axis_name=axis_name),
        route(MATRICES, matrix_tx, vector_tx, "nadam"),
        add_decayed_weights(weight_decay, mask),
        scaling.scale_by_learning_rate(_create_warmup_decay_schedule(peak_learning_rate, total_steps)),
    )
    tx = _scale_learning_rate(tx, scale)
    if pretrained:
        # The best learning rate differs more than tenfold between fine-tuning on the same task and on a new one.
        tx = search_rate(tx, total_steps // 3 + 1, axis_name=axis_name)
    return split_complex(tx)


def _create_default_weight_decay(total_steps: int) -> per_leaf:
    # A weight followed by normalization is scale-invariant, so its growth only lowers its effective learning rate.
    # Without normalization layers the scale of a weight affects the output, so the decay is weaker.
    strong_decay = _create_warmup_decay_schedule(0.15, total_steps)
    weak_decay = _create_warmup_decay_schedule(0.01, total_steps)
    return _PerModel({ALL_IF_MODEL_HAS_NORMS: strong_decay}, default=weak_decay)


class _PerModel(per_leaf):
    """A `per_leaf` whose selectors match all leaves or none. It resolves to one value, so `metrics` reports one."""

    def resolve_values(self, model: Model, paths: Sequence[str]) -> tuple[list[Any], dict[str, int]]:
        values, value_indices = super().resolve_values(model, paths)
        return [values[next(iter(value_indices.values()), -1)]], dict.fromkeys(paths, 0)


class _ScaleLearningRate(Wrapper):
    """Multiply the learning rate of `tx` by `scale`. Unlike a `scale` transform, this is reflected in `metrics`."""

    scale: NonNegative

    name = "scale_learning_rate"

    def create_child_context(self, ctx: Context) -> Context:
        if isinstance(self.scale, per_leaf):
            return ctx.scale_leaf_learning_rates(ctx.resolve_leaf_values("scale", self.scale))
        return ctx.scale_learning_rate(evaluate_hyperparameter("scale", self.scale, ctx.step))


_scale_learning_rate = make_constructor(_ScaleLearningRate)


def _create_warmup_decay_schedule(peak: Any, total_steps: int) -> schedules.Schedule:
    warmup_steps = total_steps // 20
    return schedules.warmup_stable_decay(
        peak,
        warmup_steps=warmup_steps,
        decay_steps=total_steps - warmup_steps,
        total_steps=total_steps,
        start=peak / (warmup_steps + 1),
    )
