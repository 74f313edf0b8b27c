"""The context that a stage receives from its parent, and the types of its fields."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lite import xla
from jaxopt_lite.base.frozen import is_array
from jaxopt_lite.engine.hyperparameters.per_leaf import resolve_per_leaf
from jaxopt_lite.engine.hyperparameters.types import Hyper, evaluate_hyperparameter
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.model import Model
from jaxopt_lite.precision.remainder import Param, get_exact_value

Updates = dict[str, Array]
"""Arrays by path, in at least float32. A parameter whose path is absent is not updated."""


class StepPredicate(NamedTuple):
    """Traced booleans that say whether a call of `update` is a step or a skipped step.

    Stages also run on a skipped step, and must then leave their state unchanged. The stage that skips the step sets its
    output to 0, and `Chain` does so for later stages. A wrapper that changes the output of a child that may skip the
    step must call `zero_if_skipped` itself.
    """

    is_step: Array | None = None
    """Applies to all leaves, as for `skip_nonfinite`. `None` means always True."""
    is_leaf_active: Mapping[str, Array] = {}
    """Applies to single leaves, as for `freeze(until=)`. A path that is absent is always active."""

    def __and__(self, other: StepPredicate) -> StepPredicate:
        is_leaf_active = dict(self.is_leaf_active)
        for path, is_active in other.is_leaf_active.items():
            is_leaf_active[path] = _and_optional(is_leaf_active.get(path), is_active)
        is_step = self.is_step if other.is_step is None else _and_optional(self.is_step, other.is_step)
        return StepPredicate(is_step, is_leaf_active)

    def select_state(self, new: Any, old: Any) -> Any:
        """Return the tree `new`, or `old` on a skipped step. This ignores `is_leaf_active`."""
        return new if self.is_step is None else jax.tree.map(partial(jnp.where, self.is_step), new, old)

    def select_metric(self, new: Array, old: Array) -> Array:
        """Like `select_state`, for a metric. `new` does not depend on `old`, but must still reuse its buffer."""
        return self.select_state(xla.reuse_buffer(old, new), old)

    def zero_if_skipped(self, updates: Updates) -> Updates:
        return updates if self.is_step is None else {path: jnp.where(self.is_step, x, 0) for path, x in updates.items()}

    def zero_inactive_leaves(self, updates: Updates) -> Updates:
        return {
            path: jnp.where(self.is_leaf_active[path], x, 0) if path in self.is_leaf_active else x
            for path, x in updates.items()
        }

    def group_by_predicate(self, paths: Iterable[str]) -> list[list[str]]:
        """Group the paths that share one array in `is_leaf_active`, and so are always active on the same steps."""
        paths_by_id = defaultdict(list)
        for path in paths:
            paths_by_id[id(self.is_leaf_active.get(path))].append(path)
        return list(paths_by_id.values())


def _and_optional(first: Array | None, second: Array) -> Array:
    return second if first is None else first & second


class LearningRateScale(NamedTuple):
    """Multipliers of the learning rate."""

    global_factor: Any = None
    """Applies to all leaves, as for `lr_scale=`. `None` means 1."""
    leaf_factors: Mapping[str, Any] = {}
    """By path, as for `layer_decay`."""

    def apply_global_factor(self, learning_rate: Any) -> Any:
        return learning_rate if self.global_factor is None else learning_rate * self.global_factor


class GlobalNorm(NamedTuple):
    """The L2 norm of `updates`, summed over the mesh axes `axis_name`."""

    scaled_value: Array
    """The norm times `overflow_scale`."""
    overflow_scale: Array
    """1, unless the sum of squares overflows."""
    updates: Updates
    axis_name: Any

    @property
    def value(self) -> Array:
        return self.scaled_value / self.overflow_scale


type GradientNormHook = Callable[[Updates, Context], tuple[GlobalNorm, Updates]]
"""Returns the norm of a gradient, and its sums of squares for each layer.

The mean gradient of a window exists only inside the `cond` of `accumulate`, so `monitor` passes this function to it.
"""


class GradientSizes(NamedTuple):
    """The result of a `GradientNormHook`. It is zero on a call that does not end an accumulation window."""

    norm: Array
    layer_squares: Updates


class PrecisionConfig(NamedTuple):
    """The settings of the enclosing `low_memory` and `keep_remainder`."""

    moments: Mapping[str, str] = {}
    """The storage format by moment name. The key `""` is the default."""
    remainder: str = "float32"
    """A key of `precision.remainder.KEY_BY_FORMAT`."""
    keeps_remainder: bool | None = None
    """Whether 16-bit parameters have a remainder. `None` means that they do if the output is a step."""
    axis_name: Any = None


@dataclasses.dataclass(frozen=True)
class Context:
    """The inputs of a stage, apart from the updates and the state. A wrapper passes a modified copy to its child."""

    model: Model
    """The parameter tree, and the description of each leaf."""
    paths: tuple[str, ...]
    """The leaves that this stage applies to."""
    params: Mapping[str, Param] | None
    """`None` if `update` was called without parameters. Read them with `get_param`."""
    step: Array
    """The number of optimizer steps before this call."""
    gradients: xla.InputBuffers = dataclasses.field(default_factory=dict)
    """The gradients before any stage transformed them."""
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The keyword arguments of `update`."""
    update_kind: Literal["gradient", "direction", "step"] = "gradient"
    """The kind of the incoming updates: a direction is normalized, and a step is also scaled and negated."""
    learning_rate_scale: LearningRateScale = LearningRateScale()
    predicate: StepPredicate = StepPredicate()
    """Whether the enclosing and preceding stages skip this step."""
    precision: PrecisionConfig = PrecisionConfig()
    state_axis: Any = None
    """The mesh axis over which `shard_state` shards the state."""
    norm_hooks: tuple[GradientNormHook, ...] = ()
    known_norm: GlobalNorm | None = None
    """A norm that an enclosing wrapper has computed, which `clip_by_global_norm` can reuse."""

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def restrict_to_paths(self, paths: Container[str]) -> Self:
        return self.replace(paths=tuple(path for path in self.paths if path in paths))

    def with_predicate(self, predicate: StepPredicate) -> Self:
        """Return a context that also skips whatever `predicate` skips."""
        return self.replace(predicate=self.predicate & predicate)

    def scale_learning_rate(self, factor: Array) -> Self:
        scale = self.learning_rate_scale
        global_factor = factor if scale.global_factor is None else scale.global_factor * factor
        return self.replace(learning_rate_scale=scale._replace(global_factor=global_factor))

    def scale_leaf_learning_rates(self, factors: Mapping[str, Any]) -> Self:
        """Return a context with one more factor for each leaf. `factors` has an entry for each of `paths`."""
        scale = self.learning_rate_scale
        leaf_factors = {path: factor * scale.leaf_factors.get(path, 1) for path, factor in factors.items()}
        return self.replace(learning_rate_scale=scale._replace(leaf_factors=leaf_factors))

    def with_gradients(self, gradients: Updates, buffers: Mapping[str, Any]) -> Self:
        """Return a context whose input is `gradients`, which are upcasts of the arrays in `buffers`."""
        entries = {path: (g, buffers[path] if is_array(buffers[path]) else g) for path, g in gradients.items()}
        return self.replace(gradients=entries)

    def filter_updates(self, updates: Updates) -> Updates:
        return {path: updates[path] for path in self.paths if path in updates}

    def get_leaf(self, path: str) -> Leaf:
        return self.model.leaves[path]

    def get_param(self, path: str, required_by: object) -> Array:
        """Return a parameter in at least float32, with its remainder. Without `params`, raise naming `required_by`."""
        return get_exact_value(None if self.params is None else self.params[path], required_by)

    def resolve_hyperparameter(self, name: str, hyperparameter: Hyper) -> tuple[list[Any], dict[str, int]]:
        """Return the values of `hyperparameter` at this step, and for each path the index of its value."""
        options, index_by_path = resolve_per_leaf(hyperparameter, self.model, self.paths)
        return [evaluate_hyperparameter(name, option, self.step) for option in options], index_by_path

    def resolve_leaf_values(self, name: str, hyperparameter: Any) -> dict[str, Any]:
        """Return the value of `hyperparameter` at this step, by path."""
        values, index_by_path = self.resolve_hyperparameter(name, hyperparameter)
        return {path: values[index] for path, index in index_by_path.items()}
