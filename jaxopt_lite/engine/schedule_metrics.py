"""Store the current value of each scheduled hyperparameter as a metric, for the root stage and for each group."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jaxopt_lite.base.frozen import are_equal, get_hash_key, is_array, list_field_values, map_fields
from jaxopt_lite.base.tree import format_list
from jaxopt_lite.engine.context import Context, StepPredicate
from jaxopt_lite.engine.hyperparameters.per_leaf import resolve_per_leaf
from jaxopt_lite.engine.hyperparameters.types import evaluate_hyperparameter, is_schedule, takes_schedules
from jaxopt_lite.engine.stage import Stage, State, Trait
from jaxopt_lite.engine.state_spec import MetricsSpec

STATE_KEY = "last_scheduled"


def init_metrics(stage: Stage, ctx: Context) -> State:
    values = _evaluate_schedules(stage, ctx)
    return {STATE_KEY: MetricsSpec(values)} if values else {}


def update_metrics(stage: Stage, state: State, ctx: Context, predicate: StepPredicate) -> State:
    """Update only the metrics that `state` has. It may date from when a scheduled hyperparameter was a constant."""
    if STATE_KEY not in state:
        return {}
    values = _evaluate_schedules(stage, ctx)
    if stale_names := [name for name in state[STATE_KEY] if name not in values]:
        raise ValueError(
            f"The state reports a schedule for {format_list(stale_names)}, but there is none. Use jo.restore."
        )
    return {STATE_KEY: {name: predicate.select_metric(values[name], old) for name, old in state[STATE_KEY].items()}}


def _evaluate_schedules(stage: Stage, ctx: Context) -> dict[str, Any]:
    """Return the values by metric name. Different schedules for `b1` are named `b1`, `b1_2`, `b1_3` and so on."""
    schedules: dict[str, Any] = {}
    for name, schedule in _find_schedules(stage, ctx, {}):
        is_comparable = not any(map(is_array, list_field_values(schedule)))
        metric_name = name
        suffix = 1
        while metric_name in schedules and not (is_comparable and are_equal(schedules[metric_name], schedule)):
            suffix += 1
            metric_name = f"{name}_{suffix}"
        schedules[metric_name] = schedule
    return {
        name: jnp.array(evaluate_hyperparameter(name, schedule, ctx.step), jnp.float32)
        for name, schedule in schedules.items()
    }


def _find_schedules(stage: Stage, ctx: Context, call_arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each schedule with its name in the user's call, such as `momentum` for the `decay` of `trace`."""
    for field, hyperparameter in stage.arguments.items():
        if not takes_schedules(stage.argument_annotations[field]):
            continue
        options = resolve_per_leaf(hyperparameter, ctx.model, ctx.paths)[0][::-1]
        if field == "learning_rate":
            options = options[1:]  # `LAST_LEARNING_RATE` reports the default option.
        for schedule in filter(is_schedule, options):
            name = _find_argument_name(schedule, field, call_arguments)
            if name != "learning_rate":
                yield name, schedule
    if Trait.PER_GROUP_STEP_COUNT not in stage.traits:
        for child in stage.bind_children(ctx):
            yield from _find_schedules(child.stage, child.context, call_arguments | stage.call_arguments)


def _find_argument_name(schedule: Any, field: str, call_arguments: dict[str, Any]) -> str:
    """Return the name under which `call_arguments` has `schedule`. Prefer `field`, which is also the default."""
    key = _get_static_key(schedule)
    names = [
        name for name, value in call_arguments.items() if name != "learning_rate" and _get_static_key(value) == key
    ]
    return field if field in names or not names else names[0]


def _get_static_key(hyperparameter: Any) -> Any:
    """Return a key that ignores arrays, because `update` has a different tracer for each use of one array."""
    return get_hash_key(map_fields(hyperparameter, lambda value: None if is_array(value) else value))
