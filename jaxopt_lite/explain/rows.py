"""Collect the optimizer, weight decay, learning rate factor and state size of each leaf."""

import math
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import jax
import numpy as np

from jaxopt_lite.base.frozen import is_array
from jaxopt_lite.base.tree import PyTree, Tree, find_param_path
from jaxopt_lite.base.validation import get_concrete_value
from jaxopt_lite.engine import Context, Stage, Trait, Transformation, as_stage, entry_points
from jaxopt_lite.engine.compose import Recipe
from jaxopt_lite.engine.hyperparameters.per_leaf import has_default, per_leaf, resolve_per_leaf
from jaxopt_lite.engine.hyperparameters.types import is_schedule, list_bounds
from jaxopt_lite.engine.rule.rule_stage import RuleStage
from jaxopt_lite.engine.stage import ChildStage
from jaxopt_lite.engine.state_spec import OpaqueStateSpec, PerParamSpec, build_state
from jaxopt_lite.explain.table import Explanation, Row
from jaxopt_lite.model.names import get_natural_sort_key
from jaxopt_lite.model.selectors import HIDDEN_WEIGHTS
from jaxopt_lite.optimizers.route import Route
from jaxopt_lite.transforms.scaling import scale


def explain(tx: Transformation, params: PyTree) -> Explanation:
    """Show each leaf's path, shape, role, optimizer, weight decay, learning rate factor and state size in bytes.

    `rows` has one entry for each leaf, with `path`, `optimizer`, `decay` and `lr_factor`. For a built-in schedule,
    `decay` is its peak, printed as `≤0.1`. It is `"varies"` for any other function, and `"unknown"` under an Optax
    transformation that reads the parameters. No parameter-sized array is allocated.

    Args:
        tx: A jaxopt_lite or Optax transformation.
        params: The parameters, or their shapes from `jax.eval_shape`.

    >>> jo.explain(jo.adamw(1e-3), {"kernel": jnp.ones((8, 4)), "bias": jnp.ones(4)})
    path    shape   role    optimizer  decay  lr factor  state
    bias    (4,)    bias    adamw      0      1          32 B
    kernel  (8, 4)  weight  adamw      0.01   1          256 B
    total: 2 leaves, 36 parameters, 36 trained, 32 decayed, 304 B of state
    """
    stage = as_stage(tx)
    tree = Tree(params)
    arrays = {path: leaf for path, leaf in tree.values.items() if hasattr(leaf, "shape")}
    rows: dict[str, Row] = {}
    state_bytes: Counter[str | None] = Counter()

    def inspect_stage(traced_arrays: dict[str, Any]) -> None:
        traced_params = tree.unflatten(tree.values | traced_arrays)
        rows.update(_collect_rows(stage, traced_params))
        state_bytes.update(_count_state_bytes(stage, traced_params, arrays))

    jax.eval_shape(inspect_stage, arrays)
    sorted_paths = sorted(arrays, key=get_natural_sort_key)
    sorted_rows = tuple(rows[path]._replace(state_bytes=state_bytes[path]) for path in sorted_paths)
    return Explanation(sorted_rows, state_bytes.total())


def _count_state_bytes(stage: Stage, params: PyTree, param_paths: Container[str]) -> Counter[str | None]:
    """Return the size of the state by parameter path. State that belongs to no parameter has the key `None`."""
    state_bytes: Counter[str | None] = Counter()
    for spec in jax.tree.leaves(entry_points.create_state_spec(stage, params)):
        arrays = spec.values if isinstance(spec, PerParamSpec) else Tree(build_state(spec)).values
        is_per_param = isinstance(spec, PerParamSpec | OpaqueStateSpec)
        for path, x in arrays.items():
            if x is not None:
                param_path = find_param_path(path, param_paths) if is_per_param else None
                state_bytes[param_path] += x.size * x.dtype.itemsize
    return state_bytes


def _collect_rows(stage: Stage, params: PyTree) -> dict[str, Row]:
    """Return a row, without `state_bytes`, for each array in `params`."""
    ctx = entry_points.create_context(stage, params)
    descendants = list(stage.walk_descendants(ctx))
    transforms = [descendant for descendant in descendants if not descendant.stage.children]
    # A wrapper may annotate a leaf, so the leaf is read in the context of its first transform.
    first_contexts = {path: transform.context for transform in reversed(transforms) for path in transform.context.paths}
    optimizer_names = _collect_optimizer_names(stage, transforms)
    weight_decays = _collect_weight_decays(transforms)
    learning_rate_factors = _collect_learning_rate_factors(transforms)
    scale_factors = _collect_scale_factors(transforms)
    is_route_guessed = _collect_route_guesses(descendants)

    def create_row(path: str, shape: tuple[int, ...]) -> Row:
        if path not in ctx.model.leaves:
            return Row(path, shape, "other", "not trained")
        if path not in first_contexts:
            role = ctx.get_leaf(path).role
            return Row(path, shape, role, "frozen", guessed_optimizer=is_route_guessed.get(path, False))
        leaf = first_contexts[path].get_leaf(path)
        return Row(
            path,
            shape,
            leaf.role,
            optimizer_names[path],
            decay=_summarize_weight_decay(weight_decays.get(path, 0)),
            is_decay_scheduled=is_schedule(weight_decays.get(path)),
            lr_factor=tuple(factor * scale_factors.get(path, 1) for factor in learning_rate_factors.get(path, [1])),
            guessed_axes=leaf.axes.guessed,
            guessed_optimizer=is_route_guessed.get(path, False),
        )

    return {path: create_row(path, leaf.shape) for path, leaf in ctx.model.tree.values.items() if is_array(leaf)}


def _collect_optimizer_names(stage: Stage, transforms: list[ChildStage]) -> dict[str, str]:
    """Name each leaf's optimizer after the first of its `transforms` with the highest priority."""
    names: dict[str, str] = {}
    priorities: dict[str, int] = {}
    for (transform, ctx, keys), label in zip(transforms, _iterate_recipe_labels(stage, ""), strict=True):
        transform_name = label or (repr(transform) if Trait.EXTERNAL in transform.traits else transform.name)
        priority = _get_name_priority(transform, label)
        for path in ctx.paths:
            if priority > priorities.get(path, -1):
                names[path] = ": ".join([*keys, transform_name])
                priorities[path] = priority
    return names


def _get_name_priority(transform: Stage, label: str) -> int:
    """Prefer a recipe's transform other than clipping, then a built-in one that outputs the step, then Optax's."""
    if label and Trait.CLIPS not in transform.traits:
        return 3
    if Trait.EXTERNAL in transform.traits:
        return 1
    return 2 if transform.outputs_step else 0


def _iterate_recipe_labels(stage: Stage, label: str) -> Iterator[str]:
    """Yield, for each transform in `stage`, the name of the outermost recipe that contains it, or `""`."""
    if not label and isinstance(stage, Recipe):
        label = stage.function_name
    child_labels = [label, stage.rest_label] if isinstance(stage, Route) else [label] * len(stage.children)
    for child, child_label in zip(stage.children, child_labels, strict=True):
        yield from _iterate_recipe_labels(child, child_label)
    if not stage.children:
        yield label


def _collect_weight_decays(transforms: list[ChildStage]) -> dict[str, Any]:
    """Return each leaf's last weight decay, or `"unknown"`, which no later one overrides."""
    weight_decays: dict[str, Any] = {}
    for transform, ctx, _ in transforms:
        for path, decay in transform.get_weight_decays(ctx).items():
            if not isinstance(weight_decays.get(path), str):
                weight_decays[path] = decay
    return weight_decays


def _summarize_weight_decay(decay: Any) -> float | str:
    """Return a number, the peak of a built-in schedule, or `"varies"` for a tracer or a user's function."""
    if isinstance(decay, str):
        return decay
    peak = _get_peak_magnitude(decay)
    return "varies" if math.isnan(peak) else peak


def _collect_learning_rate_factors(transforms: list[ChildStage]) -> dict[str, list[float]]:
    """Return the factors from layer-wise decay and a `per_leaf` learning rate. A traced factor is NaN."""
    factors: dict[str, list[float]] = {}
    for transform, ctx, _ in transforms:
        ratios = _compute_learning_rate_ratios(transform.arguments.get("learning_rate"), ctx)
        leaf_factors = ctx.learning_rate_scale.leaf_factors
        for path in ctx.paths:
            if path in leaf_factors or path in ratios:
                leaf_factor = leaf_factors.get(path, 1)
                concrete_factor = np.nan if isinstance(leaf_factor, jax.core.Tracer) else leaf_factor
                factors[path] = np.ravel(concrete_factor * ratios.get(path, 1)).tolist()
    return factors


def _collect_scale_factors(transforms: list[ChildStage]) -> dict[str, float]:
    """Return the product of the `scale` transforms that affect each leaf's update."""
    factors: dict[str, float] = {}
    for transform, ctx, _ in transforms:
        if isinstance(transform, RuleStage) and isinstance(transform.rule, scale):
            for path, factor in _resolve_scale_factors(transform, ctx).items():
                factors[path] = factors.get(path, 1) * factor
        elif Trait.NORMALIZES in transform.traits:
            # Normalization cancels every preceding `scale`.
            factors |= dict.fromkeys(ctx.paths, 1)
    return factors


def _collect_route_guesses(descendants: list[ChildStage]) -> dict[str, bool]:
    """Return, for each leaf that `hidden_weights` routes, whether it was excluded by name or shape alone."""
    is_guessed = {}
    for stage, ctx, _ in descendants:
        if isinstance(stage, Route) and stage.selector == HIDDEN_WEIGHTS:
            for leaf in map(ctx.get_leaf, ctx.paths):
                is_guessed[leaf.path] = (leaf.head or leaf.depthwise) and not leaf.traced
    return is_guessed


def _resolve_scale_factors(transform: RuleStage, ctx: Context) -> dict[str, float]:
    """Treat a positive `step_size` as a factor on the learning rate, and any other as the learning rate itself."""
    if transform.outputs_step is not False:
        return _compute_learning_rate_ratios(transform.rule.step_size, ctx)
    values, value_indices = resolve_per_leaf(transform.rule.step_size, ctx.model, ctx.paths)
    return {path: _get_peak_magnitude(values[index]) for path, index in value_indices.items()}


def _get_peak_magnitude(hyperparameter: Any) -> float:
    """Return the largest absolute value of `hyperparameter`, or NaN if any bound is not a concrete number."""
    bounds = map(get_concrete_value, list_bounds(hyperparameter))
    return float(np.max([math.nan if bound is None else abs(bound) for bound in bounds]))


def _compute_learning_rate_ratios(learning_rate: Any, ctx: Context) -> dict[str, float]:
    """For a `per_leaf`, return each leaf's peak learning rate divided by the default's, or else by the largest."""
    if not isinstance(learning_rate, per_leaf):
        return {}
    values, value_indices = resolve_per_leaf(learning_rate, ctx.model, ctx.paths)
    peaks = list(map(_get_peak_magnitude, values))
    default_peak = peaks[-1] if has_default(learning_rate) else 0
    reference_peak = default_peak or max(peaks, default=0) or 1
    return {path: peaks[index] / reference_peak for path, index in value_indices.items()}
