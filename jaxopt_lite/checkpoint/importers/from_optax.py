"""Import the state of an Optax optimizer."""

from typing import Any

import jax

from jaxopt_lite.base.annotations import validate_flags
from jaxopt_lite.base.tree import PyTree, Tree, format_list
from jaxopt_lite.base.validation import check_choice
from jaxopt_lite.checkpoint.box_keys import remove_box_keys
from jaxopt_lite.checkpoint.importers.hyperparameters import check_mismatches
from jaxopt_lite.checkpoint.importers.loading import (
    group_rules_by_leaf,
    has_schedule,
    load_imported_state,
    resolve_step,
)
from jaxopt_lite.checkpoint.importers.optax_conversion import (
    convert_multi_steps_state,
    convert_record,
    flatten_with_prefix,
    unbox_fields,
)
from jaxopt_lite.checkpoint.importers.optax_records import (
    SCHEDULE_TYPE,
    STATE_KEYS_BY_TYPE,
    get_type_name,
    is_record,
    restore_record_types,
    walk_records,
)
from jaxopt_lite.checkpoint.importers.optax_settings import find_mismatches
from jaxopt_lite.checkpoint.paths import join_path
from jaxopt_lite.checkpoint.saved_state import SavedState, check_integers
from jaxopt_lite.engine import Stage, Trait, Transformation, as_stage, entry_points
from jaxopt_lite.engine.optax_adapter import list_nested_records
from jaxopt_lite.engine.state_spec import LEAF_STEPS, OpaqueStateSpec
from jaxopt_lite.engine.transformation import OptState

_SCHEDULE_TYPES = (SCHEDULE_TYPE, "WrappedScheduleState")

_WINDOW_COUNT_TYPES = ("ReduceLROnPlateauState", "ApplyEvery")
"""The `count` of these records is an index within a window, not a step count."""


@validate_flags
def from_optax(
    tx: Transformation,
    params: PyTree,
    optax_state: Any,
    *,
    step: int | None = None,
    source: str | None = None,
    use_grad_mean: bool | None = None,
    allow_missing: bool = False,
    allow_unused: bool = False,
) -> OptState:
    """Return the state of `tx` that continues from an Optax state.

    Args:
        tx: The transformation whose state is returned.
        params: The parameters.
        optax_state: The Optax state. Orbax or `flax.serialization` may have read it without a template.
        step: The step count, if `tx` has a schedule and the Optax state has no count, or several.
        source: `"adam"` or `"adamax"`, which share one state type. Not needed if the saved moments are impossible for
            Adamax.
        use_grad_mean: The argument of `optax.MultiSteps`, which its state does not record. Required if the state was
            saved within an accumulation window.
        allow_missing: Reinitialize a leaf whose moments are missing or of the wrong shape, as under a new optimizer.
        allow_unused: Drop saved arrays that the state of `tx` has no key for, and saved hyperparameters that differ
            from those of `tx` and on which the moments do not depend.
    """
    check_choice("source", source or "adam", ("adam", "adamax"))
    if not isinstance(use_grad_mean, bool | None):
        raise TypeError(f"use_grad_mean must be True, False or None, got {use_grad_mean!r}.")
    stage = as_stage(tx)
    ctx = entry_points.create_context(stage, params)
    rules_by_leaf = group_rules_by_leaf(stage, ctx)
    adapter_records = _find_adapter_records(stage, params)
    typed_state = restore_record_types(optax_state, [template for _, template in adapter_records.values()])
    records = list(walk_records(typed_state))
    saved = SavedState({})
    for record, update_kinds in records:
        type_name = get_type_name(record)
        step_count = _get_step_count(record)
        check_mismatches(find_mismatches(record, stage, ctx), allow_unused)
        if type_name in adapter_records:
            prefix, template = adapter_records[type_name]
            arrays = flatten_with_prefix(prefix, remove_box_keys(Tree(record).values, Tree(template).non_null_leaves))
        elif type_name == "MultiStepsState":
            arrays = convert_multi_steps_state(unbox_fields(record, rules_by_leaf), stage, use_grad_mean)
        elif type_name == "EmaState" and any(path.startswith("adafactor/") for path in saved.arrays):
            arrays = flatten_with_prefix("relative_step/mu", unbox_fields(record, rules_by_leaf).ema)
        else:
            arrays = convert_record(unbox_fields(record, rules_by_leaf), update_kinds, rules_by_leaf, source)
            if step_count is not None and type_name in STATE_KEYS_BY_TYPE:
                saved.leaf_scalars |= _create_leaf_steps(arrays, step_count)
        if duplicate_paths := saved.arrays.keys() & arrays.keys():
            raise ValueError(f"optax_state has several records for {format_list(duplicate_paths)}, expected one.")
        saved.arrays |= arrays
    step = _select_step([record for record, _ in records], stage, step)
    step = resolve_step(stage, step, has_moments=bool(saved.arrays))
    return load_imported_state(stage, params, saved, step, allow_missing, allow_unused)


def _find_adapter_records(stage: Stage, params: PyTree) -> dict[str, tuple[str, Any]]:
    """Return the state path and initial value of each innermost record of the Optax stages in `stage`, by type name."""
    if not stage.has_trait(Trait.EXTERNAL):
        return {}
    records = {}
    for spec_keys, spec in jax.tree.leaves_with_path(entry_points.create_state_spec(stage, params)):
        if not isinstance(spec, OpaqueStateSpec):
            continue
        for record_keys, record in jax.tree.leaves_with_path(spec.state, is_record):
            if is_record(record) and len(list_nested_records(record)) == 1:
                record_path = jax.tree_util.keystr(record_keys, simple=True, separator="/")
                records[get_type_name(record)] = join_path(spec_keys[-2].key, "state", record_path), record
    return records


def _get_step_count(record: Any) -> int | None:
    type_name = get_type_name(record)
    field = "gradient_step" if type_name == "MultiStepsState" else "count"
    if field not in record._fields or type_name in _WINDOW_COUNT_TYPES:
        return None
    check_integers(f"The saved {type_name}.{field}", getattr(record, field))
    return int(getattr(record, field))


def _create_leaf_steps(moments: dict[str, Any], step_count: int) -> dict[str, int]:
    """Bias correction continues from the record's own `step_count`, whichever step the schedules use."""
    segments = (path.split("/", 2) for path in moments)
    return {join_path(state_key, LEAF_STEPS, *leaf_path): step_count for state_key, _, *leaf_path in segments}


def _select_step(records: list[Any], stage: Stage, step: int | None) -> int | None:
    """Return `step`, or else the step count that all `records` share."""
    schedule_counts = {int(record.count) for record in records if get_type_name(record) in _SCHEDULE_TYPES}
    if len(schedule_counts) > 1 and has_schedule(stage):
        raise ValueError(
            f"The saved schedules are at different steps ({sorted(schedule_counts)}), and from_optax sets one step "
            "for all groups, so they cannot all continue."
        )
    if step is not None:
        return step
    counts = {count for count in map(_get_step_count, records) if count is not None}
    if len(counts) > 1:
        advice = f"{min(schedule_counts)}, the step of the saved schedule" if len(schedule_counts) == 1 else ""
        raise ValueError(f"The saved step counts differ ({sorted(counts)}), but tx has only one. Pass step={advice}.")
    return max(counts, default=None)
