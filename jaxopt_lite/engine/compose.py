"""Stages that have children: chains, wrappers, and optimizers that record their constructor call."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from jaxopt_lite.base.annotations import Convert, convert_argument, get_signature, infer_annotation, resolve_annotation
from jaxopt_lite.base.frozen import are_equal, format_value, to_builtin
from jaxopt_lite.engine.compiled import StageTransformation, as_stage, make_constructor
from jaxopt_lite.engine.context import Context, LearningRateScale, Updates
from jaxopt_lite.engine.hyperparameters.argument_aliases import check_options
from jaxopt_lite.engine.hyperparameters.types import with_mask_annotations
from jaxopt_lite.engine.stage import (
    ChildStage,
    Stage,
    StageResult,
    State,
    Trait,
    check_single_learning_rate,
    is_nested_entry,
    merge_results,
    merge_states,
)
from jaxopt_lite.engine.transformation import GradientTransformation, Transformation


class Chain(Stage):
    stages: tuple[Stage, ...]

    name = "chain"

    def __post_init__(self) -> None:
        for stage in self.stages[:-1]:
            for node in stage.list_descendants():
                if Trait.AVERAGES in node.traits:
                    advice = f"Write {node.name}(chain(...), ...)." if node.children else "Put it last in the chain."
                    raise ValueError(f"{node.name} must receive the final step. {advice}")
        # The leaves of each group are known only at `init`, which repeats this check with the real paths.
        ungrouped_stages = (stage for stage in self.stages if not _has_groups(stage))
        check_single_learning_rate((node, [""]) for stage in ungrouped_stages for node in stage.list_descendants())

    def bind_children(self, ctx: Context) -> list[ChildStage]:
        learning_rate_indices = [
            index for index, stage in enumerate(self.stages) if stage.has_trait(Trait.HAS_LEARNING_RATE)
        ]
        # `learning_rate_scale` must apply once: to the last stage with a learning rate, or else to the last stage.
        scaled_index = max(learning_rate_indices, default=len(self.stages) - 1)
        children = []
        update_kind = ctx.update_kind
        for index, stage in enumerate(self.stages):
            scale = ctx.learning_rate_scale if index == scaled_index else LearningRateScale()
            children.append(ChildStage(stage, ctx.replace(update_kind=update_kind, learning_rate_scale=scale)))
            # In a chain with a learning rate, a negative `scale` maximizes the objective and does not output the step.
            if index in learning_rate_indices or (not learning_rate_indices and stage.has_trait(Trait.NEGATES)):
                update_kind = "step"
            elif stage.has_trait(Trait.NORMALIZES):
                update_kind = "direction"
        return children

    def init_state(self, ctx: Context) -> State:
        entries: State = {}
        unguarded_keys: list[str] = []
        for stage, child_context, _ in self.bind_children(ctx):
            skipping_names = [node.name for node in stage.list_descendants() if Trait.MAY_SKIP_STEP in node.traits]
            if skipping_names and unguarded_keys:
                raise ValueError(
                    f"{unguarded_keys[0]!r} has state and comes before {skipping_names[0]}, so that state would also "
                    f"change on skipped steps. Write {skipping_names[0]}(chain(...))."
                )
            child_entries = stage.init_state(child_context)
            if not skipping_names:
                unguarded_keys += [key for key, entry in child_entries.items() if is_nested_entry(entry)]
            entries = merge_states(entries, child_entries)
        return entries

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        result = StageResult(updates, {})
        for stage, child_context, _ in self.bind_children(ctx):
            child_context = child_context.with_predicate(result.predicate)
            child_result = stage.transform_and_scale(result.updates, state, child_context)
            updates = result.predicate.zero_if_skipped(child_result.updates)
            result = merge_results(result, child_result)._replace(updates=updates)
        return result

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.stages))})"


def _has_groups(stage: Stage) -> bool:
    return any(len(node.children) > 1 and not isinstance(node, Chain) for node in stage.list_descendants())


def chain(*txs: Transformation) -> GradientTransformation:
    """Apply transformations in sequence.

    Args:
        txs: Transformations from jaxopt_lite or Optax. The first receives the gradient.

    >>> jo.chain(jo.clip_by_global_norm(1.0), jo.adamw(1e-3, weight_decay=0.1))
    chain(clip_by_global_norm(1.0), adamw(0.001, weight_decay=0.1))
    """
    stages: list[Stage] = []
    for stage in map(as_stage, txs):
        stages += stage.stages if isinstance(stage, Chain) else [stage]
    return StageTransformation(Chain(tuple(stages)))


class Identity(Stage):
    """Return the updates unchanged, as in `jo.clip_by_global_norm(1.0) if clips else jo.identity()`."""

    name = "identity"
    traits = Trait.SUPPORTS_COMPLEX

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        return StageResult(updates, {})


identity = make_constructor(Identity)


class Wrapper(Stage):
    """A stage with one child, `wrapped`. A subclass sets `name`, and is exported with `make_constructor`.

    A wrapper that only configures its child overrides `create_child_context`. One with state overrides two methods,
    as `wrappers/plateau.py` does:

    - `init_state` returns `merge_states({key: wrapper_state}, super().init_state(ctx))`.
    - `transform_updates` reads `get_entry(state, key)`, calls `self.wrapped.transform_and_scale`, and adds the new
      state to the result's `entries`. To leave it unchanged on a skipped step, use `StepPredicate.select_state`.

    For per-parameter state, run the stage of a private `Rule` after the child, as `wrappers/average.py` does.
    """

    tx: Annotated[Transformation, Convert(as_stage)]

    @property
    def wrapped(self) -> Stage:
        return self.children[0]

    def create_child_context(self, ctx: Context) -> Context:
        return ctx

    def bind_children(self, ctx: Context) -> list[ChildStage]:
        return [ChildStage(self.wrapped, self.create_child_context(ctx))]


class Recipe(Wrapper):
    """Records the call of a `@recipe` function, for `repr` and `to_config`."""

    function_name: str
    """The name of the function."""
    explicit_arguments: tuple[tuple[str, Any], ...]
    """The arguments that differ from their defaults."""
    is_builtin: bool

    name = "recipe"

    @property
    def call_arguments(self) -> dict[str, Any]:
        return dict(self.explicit_arguments)

    def __repr__(self) -> str:
        formatted_arguments = [
            format_value(value) if name == "learning_rate" else f"{name}={format_value(value)}"
            for name, value in self.explicit_arguments
        ]
        return f"{self.function_name}({', '.join(formatted_arguments)})"


def recipe[**Arguments](build: Callable[Arguments, Transformation]) -> Callable[Arguments, GradientTransformation]:
    """Decorate an optimizer, so that its annotations validate its arguments and its result prints as the call.

    Args:
        build: A function that chains transforms.
    """
    signature = get_signature(build)
    inferred = with_mask_annotations({name: infer_annotation(value) for name, value in signature.parameters.items()})
    annotations = {name: resolve_annotation(annotation, build.__module__) for name, annotation in inferred.items()}
    is_builtin = build.__module__.startswith("jaxopt_lite.")

    @functools.wraps(build)
    def build_recipe(*args: Arguments.args, **kwargs: Arguments.kwargs) -> GradientTransformation:
        check_options(build.__name__, kwargs, signature.parameters)
        bound = signature.bind(*args, **kwargs)
        explicit_arguments = []
        for name, argument in bound.arguments.items():
            value = convert_argument(annotations[name], name, to_builtin(argument))
            default = signature.parameters[name].default
            if isinstance(value, int | float):
                bound.arguments[name] = value  # `argument` may be a string, or `None` for a momentum.
            if not are_equal(value, to_builtin(default)):
                explicit_arguments.append((name, value))
            elif isinstance(default, float):
                bound.arguments[name] = default  # Equal calls must behave alike, and `default` may be a `DefaultFloat`.
        tx = build(*bound.args, **bound.kwargs)
        return StageTransformation(Recipe(tx, build.__name__, tuple(explicit_arguments), is_builtin))

    return build_recipe
