"""Parameter groups: a separate gradient transformation for each subset of the leaves."""

from collections.abc import MutableSequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.frozen import to_builtin
from jaxopt_lite.base.tree import format_list
from jaxopt_lite.engine import (
    Context,
    GradientTransformation,
    Stage,
    StageResult,
    State,
    StepPredicate,
    Trait,
    Transformation,
    Updates,
    as_stage,
    get_entry,
    merge_states,
    schedule_metrics,
)
from jaxopt_lite.engine.compiled import StageTransformation
from jaxopt_lite.engine.entry_points import check_scalar_entries
from jaxopt_lite.engine.stage import ChildStage, increment_step
from jaxopt_lite.engine.state_keys import check_state_key
from jaxopt_lite.model.selectors import EVERY_LEAF, Mask, Selector, as_selector, match_mask


class Groups(Stage):
    names: tuple[str, ...]
    selectors: tuple[Selector, ...]
    stages: tuple[Stage, ...]

    name = "groups"
    traits = Trait.PER_GROUP_STEP_COUNT

    def bind_children(self, ctx: Context) -> list[ChildStage]:
        assigned_paths = set[str]()
        children = []
        for name, selector, stage in zip(self.names, self.selectors, self.stages, strict=True):
            paths = match_mask(selector, ctx.model)
            if paths and paths <= assigned_paths and name != "default":
                raise ValueError(
                    f"Every leaf of the group {name!r} is matched by an earlier group, and the first match applies. "
                    "Reorder the groups or change their selectors."
                )
            children.append(ChildStage(stage, ctx.restrict_to_paths(paths - assigned_paths), (name,)))
            assigned_paths |= paths
        if unassigned_paths := set(ctx.paths) - assigned_paths:
            raise ValueError(f"No group covers {format_list(sorted(unassigned_paths))}. Add one, or pass `default=`.")
        return children

    def init_state(self, ctx: Context) -> State:
        entries = {}
        for stage, child_context, (name,) in self.bind_children(ctx):
            scalars = {"step": jnp.zeros_like(ctx.step)} | schedule_metrics.init_metrics(stage, child_context)
            entries[name] = merge_states(scalars, stage.init_state(child_context))
        return entries

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        new_updates: Updates = {}
        entries: State = {}
        step_flags = []
        is_leaf_active: dict[str, Array] = {}
        hook_results: list[Any] = []
        for stage, child_context, (name,) in self.bind_children(ctx):
            group_state = get_entry(state, name)
            step = get_entry(group_state, "step")
            check_scalar_entries(group_state)
            group_context = child_context.replace(step=step)
            result = stage.transform_and_scale(group_context.filter_updates(updates), group_state, group_context)
            is_step = result.predicate.is_step
            new_step = ctx.predicate.select_state(increment_step(step, is_step), step)
            predicate = ctx.predicate & result.predicate
            metrics = schedule_metrics.update_metrics(stage, group_state, group_context, predicate)
            entries[name] = {**group_state, **result.entries, "step": new_step, **metrics}
            new_updates |= result.updates
            hook_results += result.hook_results
            step_flags.append(is_step)
            # One group can skip a step that another takes, so its predicate is passed on per leaf.
            group_flags = {} if is_step is None else dict.fromkeys(group_context.paths, is_step)
            is_leaf_active |= (result.predicate & StepPredicate(is_leaf_active=group_flags)).is_leaf_active
        is_any_step = None if any(flag is None for flag in step_flags) else jnp.array(step_flags).any()
        return StageResult(new_updates, entries, StepPredicate(is_any_step, is_leaf_active), tuple(hook_results))

    def __repr__(self) -> str:
        arguments = (
            f"{name}={tx!r}" if name == "default" else f"{name}=({selector!r}, {tx!r})"
            for name, selector, tx in zip(self.names, self.selectors, self.stages, strict=True)
        )
        return f"groups({', '.join(arguments)})"


def groups(*, default: Transformation | None = None, **named: tuple[Mask, Transformation]) -> GradientTransformation:
    """Apply a separate transformation to each group, `name=(selector, tx)`. A leaf is in the first group that matches.

    Args:
        default: The transformation for leaves that no group covers. Without it, such a leaf is an error.
        named: The groups, each as `name=(selector, tx)`.

    >>> tx = jo.groups(biases=(jo.select("bias"), jo.sgd(0.5)), default=jo.adamw(0.25))
    >>> sorted(jo.metrics(tx.init({"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)})))
    ['learning_rate/biases', 'learning_rate/default', 'step']
    """
    group_specs = []
    for name, group in named.items():
        if name != "remainder":  # "remainder" is reserved only in earlier state formats.
            check_state_key(name, "The group name")
        if not (type(group) is tuple or isinstance(group, MutableSequence)) or len(group) != 2:
            raise TypeError(f"The group {name!r} must be a pair (selector, tx), got {group!r}.")
        group_specs.append((name, as_selector(to_builtin(group[0])), as_stage(group[1])))
    if default is not None:
        group_specs.append(("default", EVERY_LEAF, as_stage(default)))
    if not group_specs:
        raise ValueError("groups needs at least one `name=(selector, tx)`.")
    return StageTransformation(Groups(*zip(*group_specs, strict=True)))
