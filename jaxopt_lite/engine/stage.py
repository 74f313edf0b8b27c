"""The base class of chains, wrappers, rule stages and Optax adapters. Stages form a tree, and are not public."""

import enum
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, reduce
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.frozen import FrozenRecord, format_call, get_fields
from jaxopt_lite.base.tree import format_list
from jaxopt_lite.engine.context import Context, GradientSizes, StepPredicate, Updates
from jaxopt_lite.engine.state_spec import MetricsSpec

State = dict[str, Any]
"""Top-level scalars (the step count and metrics), and one nested dict for each transform, wrapper or group."""

METRIC_NAMES: set[str] = set()
"""The `metric_names` of all stage classes. A step overwrites or increments them, so a state may gain or lose one."""


class Trait(enum.Flag):
    """The properties of a stage that other stages depend on."""

    NONE = 0
    CLIPS = enum.auto()  # Bounds the magnitude of the gradient.
    NORMALIZES = enum.auto()  # Outputs a direction, whose magnitude does not grow with the gradient.
    DECAYS = enum.auto()  # Adds a multiple of the parameters, which is correct only before a learning rate.
    HAS_LEARNING_RATE = enum.auto()  # Outputs a step, and applies `Context.learning_rate_scale`.
    NEGATES = enum.auto()  # Outputs a step without a learning rate.
    UNKNOWN_OUTPUT_KIND = enum.auto()  # May or may not output a step.
    EXTERNAL = enum.auto()  # Comes from another library.
    MAY_SKIP_STEP = enum.auto()  # Turns some calls of `update` into skipped steps.
    ACCUMULATES = enum.auto()  # Runs its child only on some calls, under `lax.cond`.
    AVERAGES = enum.auto()  # Stores separate weights for evaluation, so it must receive the final step.
    FREEZES = enum.auto()  # Freezes the leaves that `get_frozen_paths` returns.
    PER_GROUP_STEP_COUNT = enum.auto()  # Stores a step count for each child.
    SHARDS_STATE = enum.auto()  # Sets `Context.state_axis`.
    SUPPORTS_COMPLEX = enum.auto()  # Accepts complex leaves without `split_complex`.


class StageResult(NamedTuple):
    updates: Updates
    entries: State
    """The state entries that this stage wrote. All other entries keep their values."""
    predicate: StepPredicate = StepPredicate()
    """Tells later stages whether this stage skipped the step."""
    hook_results: tuple[list[GradientSizes], ...] = ()
    """For each `accumulate` in this stage, the result of each of `Context.norm_hooks`."""


def merge_results(first: StageResult, second: StageResult) -> StageResult:
    """Combine the results of two stages that have disjoint leaves. If both write a metric, `first` takes precedence."""
    return StageResult(
        first.updates | second.updates,
        second.entries | first.entries,
        first.predicate & second.predicate,
        first.hook_results + second.hook_results,
    )


class ChildStage(NamedTuple):
    stage: Stage
    context: Context
    keys: tuple[str, ...] = ()
    """The state keys under which the entries of `stage` are nested."""


class Stage(FrozenRecord):
    """An immutable node of an optimizer. Its annotated fields are its arguments.

    A transform, which is a stage without children, overrides `transform_updates`, and `init_state` if it has state.
    By default, both methods run each child on the leaves of its context and merge the results.
    """

    name: ClassVar[str]
    """The name of the public constructor, which is also the type in a config."""
    traits = Trait.NONE
    metric_names: ClassVar[tuple[str, ...]] = ()
    """The keys of the top-level scalars that this stage stores for `jo.metrics`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        METRIC_NAMES.update(cls.metric_names)

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of the public constructor, by name."""
        return get_fields(self)

    @property
    def argument_annotations(self) -> Mapping[str, Any]:
        return self.__hints__

    @property
    def call_arguments(self) -> dict[str, Any]:
        """The arguments of the call that built the children, if the children use other names for them."""
        return {}

    @property
    def outputs_step(self) -> bool | None:
        """Whether the output is a step to add to the parameters, or `None` if that is unknown."""
        if Trait.UNKNOWN_OUTPUT_KIND in self.traits:
            return None
        return bool(self.traits & (Trait.HAS_LEARNING_RATE | Trait.NEGATES))

    @cached_property
    def children(self) -> tuple[Stage, ...]:
        """The fields that are stages, and the stages in fields that are tuples."""
        items = (item for value in get_fields(self).values() for item in (value if type(value) is tuple else [value]))
        return tuple(item for item in items if isinstance(item, Stage))

    def bind_children(self, ctx: Context) -> list[ChildStage]:
        """Return each child with the context that it runs in."""
        return [ChildStage(child, ctx) for child in self.children]

    def init_state(self, ctx: Context) -> State:
        """Return this stage's entries of the initial state, as arrays or as the specs in `state_spec`."""
        child_states = (child.init_state(child_context) for child, child_context, _ in self.bind_children(ctx))
        return reduce(merge_states, child_states, {})

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        """Return the transformed `updates` and the new values of this stage's entries.

        `state` also has the entries of other stages. Pass each new entry through `ctx.predicate.select_state`, so that
        a skipped step does not change it. Run a child with `transform_and_scale`, not with this method.
        """
        results = (
            child.transform_and_scale(child_context.filter_updates(updates), state, child_context)
            for child, child_context, _ in self.bind_children(ctx)
        )
        return reduce(merge_results, results)

    def transform_and_scale(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        """Call `transform_updates`. If this is a transform without a learning rate, apply `ctx.learning_rate_scale`."""
        result = self.transform_updates(updates, state, ctx)
        global_factor, leaf_factors = ctx.learning_rate_scale
        if self.children or Trait.HAS_LEARNING_RATE in self.traits or (global_factor is None and not leaf_factors):
            return result
        global_factor = 1 if global_factor is None else global_factor
        scaled_updates = {
            path: x * jnp.asarray(global_factor * leaf_factors.get(path, 1), x.dtype)
            for path, x in result.updates.items()
        }
        return result._replace(updates=scaled_updates)

    def get_frozen_paths(self, ctx: Context) -> tuple[set[str], Any]:
        """Return the paths that this stage freezes, and the step at which it unfreezes them or `None` for never."""
        return set(), None

    def uses_extra(self, name: str) -> bool:
        """Return whether this stage reads the keyword argument `name` of `update` on any call."""
        return False

    def get_weight_decays(self, ctx: Context) -> Mapping[str, Any]:
        """Return the weight decay that this stage applies to each leaf, with schedules unevaluated, for `explain`."""
        return {}

    def list_descendants(self) -> list[Stage]:
        """Return this stage and its descendants, in pre-order."""
        return [self, *(node for child in self.children for node in child.list_descendants())]

    def walk_descendants(self, ctx: Context, keys: tuple[str, ...] = ()) -> Iterator[ChildStage]:
        """Yield the stages of `list_descendants`, each with its context and state keys."""
        yield ChildStage(self, ctx, keys)
        for child in self.bind_children(ctx):
            yield from child.stage.walk_descendants(child.context, keys + child.keys)

    def has_trait(self, trait: Trait) -> bool:
        """Return whether this stage or any descendant has `trait`."""
        return any(node.traits & trait for node in self.list_descendants())

    def __repr__(self) -> str:
        return format_call(self.name, self)


def check_single_learning_rate(stages_with_paths: Iterable[tuple[Stage, Iterable[str]]]) -> None:
    """Raise if, for any path, weight decay or a second learning rate follows a learning rate."""
    negated_paths: set[str] = set()
    for stage, paths in stages_with_paths:
        if stage.traits & (Trait.HAS_LEARNING_RATE | Trait.DECAYS) and not negated_paths.isdisjoint(paths):
            raise ValueError(
                f"{stage!r} comes after a learning rate, which has already negated the update, so its effect would "
                "have the wrong sign. An optimizer includes its learning rate. Chain transforms such as scale_by_adam "
                "before a single learning rate, or rescale a step with jo.scale."
            )
        if Trait.HAS_LEARNING_RATE in stage.traits:
            negated_paths.update(paths)


def get_entry(state: Any, *keys: str) -> Any:
    """Return `state[keys[0]][keys[1]]...`, or raise a `ValueError` that names the missing key."""
    for key in keys:
        if not isinstance(state, Mapping) or key not in state:
            contents = format_list(state) if isinstance(state, Mapping) else f"the type {type(state).__name__}"
            raise ValueError(
                f"The state has no entry {key!r}; it has {contents}. Call update(grads, state, params) with the "
                "state from this transformation's init, or convert another state with jo.restore."
            )
        state = state[key]
    return state


def is_nested_entry(entry: Any) -> bool:
    """Return whether `entry` is a nested dict, which belongs to one stage. Several stages may write the same scalar."""
    return isinstance(entry, Mapping | MetricsSpec)


def merge_states(first: State, second: State) -> State:
    """Merge the initial entries of two stages. If both have a metric, `first` takes precedence."""
    for key in first.keys() & second.keys():
        if is_nested_entry(first[key]) or is_nested_entry(second[key]):
            raise ValueError(
                f"Two state entries have the key {key!r}. If one is a group or a jo.named, rename it. "
                f"Otherwise wrap one: jo.named('second_{key}', ...)."
            )
    return second | first


def increment_step(step: Array, is_step: Array | None = None) -> Array:
    """Add 1 unless `is_step` is False. The count saturates, because an int32 overflow would restart the schedules."""
    return jnp.minimum(step, 2**31 - 2) + (1 if is_step is None else is_step.astype(step.dtype))
