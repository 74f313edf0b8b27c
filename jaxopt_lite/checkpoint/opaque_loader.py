"""Load the state of an Optax stage, array by array."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxopt_lite.base.tree import Tree, find_param_path, format_list
from jaxopt_lite.checkpoint.array_reader import ArrayReader
from jaxopt_lite.checkpoint.load_report import is_metric_path
from jaxopt_lite.checkpoint.paths import get_last_segment, get_parent_path, join_path
from jaxopt_lite.engine.optax_adapter import has_shared_count
from jaxopt_lite.engine.state_spec import LEAF_STEPS, OpaqueStateSpec

_COUNTER_NAMES = ("step", LEAF_STEPS, "count", "mini_step", "gradient_step")
"""The fields of an Optax stage's state that cannot be negative."""


def load_opaque_state(
    reader: ArrayReader, spec: OpaqueStateSpec, entry_path: str, params_by_path: dict[str, Any]
) -> OpaqueStateSpec:
    tree = Tree(spec.state)
    templates = tree.non_null_leaves
    values, moved_count_paths = _read_arrays(reader, templates, entry_path)
    reinitialized_paths = [path for path, x in values.items() if x is templates[path]]
    moment_paths = [path for path in templates if find_param_path(path, params_by_path) is not None]
    new_moment_paths = [path for path in reinitialized_paths if find_param_path(path, params_by_path) is not None]
    is_partly_restored = len(reinitialized_paths) < len(jax.tree.leaves(spec.state))
    if moved_count_paths and new_moment_paths == moment_paths:
        # Every moment of this group is new, so a count in the same record restarts. A schedule's count continues.
        for count_path in moved_count_paths:
            if any(path.startswith(count_path.removesuffix("count")) for path in new_moment_paths):
                values[count_path] = templates[count_path]
    elif new_moment_paths and is_partly_restored and has_shared_count(spec.state, params_by_path):
        raise ValueError(
            f"{format_list(new_moment_paths)} cannot be reinitialized: {spec.stage!r} keeps one step count for all "
            "leaves, so their first steps would be too large. Use the jaxopt_lite optimizer, or give these leaves a "
            "separate optimizer with jo.groups."
        )
    return dataclasses.replace(spec, state=tree.unflatten(templates | values))


def _read_arrays(
    reader: ArrayReader, templates: dict[str, Array], entry_path: str
) -> tuple[dict[str, Array], list[str]]:
    """Return the arrays by path, without unsaved metrics, and the paths of the counts that came from another scope."""
    values = {}
    moved_count_paths = []
    for path, template in templates.items():
        name = get_last_segment(path)
        relative_path = join_path("state", path)
        source_entry = reader.find_source_entry(entry_path, relative_path)
        if source_entry is None and is_metric_path(path):
            continue
        if source_entry is None and name == LEAF_STEPS:
            # A format 1 state inside an Optax wrapper has no per-leaf counts, so each leaf takes its scope's step.
            step_path = join_path(get_parent_path(get_parent_path(relative_path)), "step")
            if step_source := reader.find_source_entry(entry_path, step_path):
                values[path] = template + reader.saved.arrays[join_path(step_source, step_path)]
                continue
        allow_negative = name not in _COUNTER_NAMES
        values[path] = reader.read_array(source_entry, entry_path, relative_path, template, allow_negative)
        if name == "count" and source_entry not in (None, entry_path):
            moved_count_paths.append(path)
    return values, moved_count_paths
