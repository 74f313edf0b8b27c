"""Load saved arrays into a state spec, scope by scope. A scope is the root of the state, a group or a `named`."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxopt_lite.base.frozen import use_standard_promotion
from jaxopt_lite.base.tree import PyTree, Tree
from jaxopt_lite.checkpoint.array_reader import ArrayReader, copy_like
from jaxopt_lite.checkpoint.bound_rules import list_bound_rules
from jaxopt_lite.checkpoint.load_report import LoadReport
from jaxopt_lite.checkpoint.moment_loader import MomentLoader
from jaxopt_lite.checkpoint.opaque_loader import load_opaque_state
from jaxopt_lite.checkpoint.paths import get_parent_path, join_path
from jaxopt_lite.checkpoint.saved_state import SavedState, are_all_equal
from jaxopt_lite.engine import Stage, State, entry_points
from jaxopt_lite.engine.state_spec import MetricsSpec, OpaqueStateSpec, PerLeafScalarSpec, PerParamSpec, build_state
from jaxopt_lite.precision import formats


def load_state(stage: Stage, params: PyTree, state_spec: State, saved: SavedState) -> tuple[State, LoadReport]:
    """Return the state with every saved array that matches `state_spec`, and a report that the caller must check."""
    params_by_path = Tree(params).values
    report = LoadReport(saved, params_by_path)
    reader = ArrayReader(saved, report)
    for suffix in _list_unused_moments(stage, params):
        report.used_paths.update(reader.index.find_paths(suffix))
    with use_standard_promotion():
        loaded_spec = _StateLoader(reader, state_spec, params_by_path).load_scope(state_spec, "")
    return build_state(loaded_spec), report


class _StateLoader:
    def __init__(self, reader: ArrayReader, state_spec: State, params_by_path: dict[str, Any]) -> None:
        self._reader = reader
        self._arrays = reader.saved.arrays
        self._params_by_path = params_by_path
        self._moment_loader = MomentLoader(reader, state_spec, params_by_path)

    def load_scope(self, scope_spec: State, scope_path: str) -> State:
        source_entries = self._reader.source_entries
        first_source_index = len(source_entries)
        moment_specs = {key: spec for key, spec in scope_spec.items() if isinstance(spec, PerParamSpec)}
        loaded = scope_spec | self._moment_loader.load_moments(moment_specs, scope_path)
        # Entries without moments come last, because they read `LoadReport.was_restored`, which the others write.
        for key, spec in sorted(scope_spec.items(), key=lambda item: not _has_moments(item[1])):
            path = join_path(scope_path, key)
            if isinstance(spec, MetricsSpec):
                loaded[key] = self._load_metrics(spec, path)
            elif isinstance(spec, dict):
                loaded[key] = self.load_scope(spec, path) if _is_scope(spec) else self._load_entry(spec, path)
            elif key not in moment_specs and key != "step" and path in self._arrays:
                loaded[key] = self._reader.read_array(scope_path, scope_path, key, spec)
        if "step" in scope_spec:
            loaded["step"] = self._load_step(scope_path, scope_spec["step"], source_entries[first_source_index:])
            del source_entries[first_source_index:]
        return loaded

    def _load_entry(self, entry_spec: State, entry_path: str) -> State:
        loaded = dict(entry_spec)
        for key, spec in entry_spec.items():
            if isinstance(spec, OpaqueStateSpec):
                loaded[key] = load_opaque_state(self._reader, spec, entry_path, self._params_by_path)
            elif not isinstance(spec, PerParamSpec | PerLeafScalarSpec):
                source_entry = self._reader.find_source_entry(entry_path, key)
                loaded[key] = self._reader.read_array(source_entry, entry_path, key, spec)
        return loaded | self._moment_loader.load_moments(entry_spec, entry_path)

    def _load_step(self, scope_path: str, template: Array, source_entries: list[str]) -> Array:
        """A scope continues from the step of the saved scopes that contain `source_entries`, if those are equal."""
        target_path = join_path(scope_path, "step")
        step_paths = sorted({self._reader.saved.find_step_path(path) for path in set(source_entries) if path})
        if not step_paths or not are_all_equal([self._arrays[path] for path in step_paths]):
            step_paths = [target_path if target_path in self._arrays else "step"]
        self._reader.report.used_paths.update(step_paths, [target_path])
        source_path = step_paths[0]
        if shape := np.shape(self._arrays[source_path]):
            raise ValueError(f"The saved {source_path!r} has shape {shape}, expected a scalar.")
        return self._reader.read_array(get_parent_path(source_path), scope_path, "step", template)

    def _load_metrics(self, spec: MetricsSpec, prefix: str) -> MetricsSpec:
        values = dict(spec.values)
        for name, template in spec.values.items():
            x = self._arrays.get(join_path(prefix, name))
            if x is not None and np.shape(x) == template.shape:
                values[name] = copy_like(x, template)
        return MetricsSpec(values)


def _list_unused_moments(stage: Stage, params: PyTree) -> Iterator[str]:
    """Yield the path suffixes of the moments that a rule's hyperparameters make unnecessary. They may be dropped."""
    for bound_rule in list_bound_rules(stage, entry_points.create_context(stage, params)):
        for leaf_path, rule in bound_rule.resolve_leaf_rules().items():
            for name, suffix in itertools.product(rule._unused_moments, formats.SUFFIXES):
                yield join_path(bound_rule.state_key, name + suffix, leaf_path)


def _has_moments(spec: Any) -> bool:
    return any(isinstance(leaf, PerParamSpec) for leaf in jax.tree.leaves(spec))


def _is_scope(spec: State) -> bool:
    return "step" in spec or all(isinstance(child, dict | MetricsSpec) for child in spec.values())
