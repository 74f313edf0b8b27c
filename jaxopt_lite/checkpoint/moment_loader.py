"""Load the moments and per-leaf scalars of a state entry. Those of one leaf are restored or reinitialized together."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lite.checkpoint.array_reader import ArrayReader, copy_like, copy_through_host
from jaxopt_lite.checkpoint.paths import SuffixIndex, get_last_segment, get_parent_path, join_path, remove_path_suffix
from jaxopt_lite.checkpoint.saved_state import check_integers
from jaxopt_lite.engine import State, compensated_update
from jaxopt_lite.engine.state_spec import LEAF_STEPS, PerLeafScalarSpec, PerParamSpec
from jaxopt_lite.precision import formats
from jaxopt_lite.precision.bits import create_seed

type SpecsBySuffix = dict[str, PerParamSpec]
"""The specs that hold one moment in its storage format."""


class MomentLoader:
    def __init__(self, reader: ArrayReader, state_spec: State, params_by_path: Mapping[str, Any]) -> None:
        self._reader = reader
        self._saved = reader.saved
        self._report = reader.report
        self._params_by_path = params_by_path
        self._target_paths = set(_list_moment_paths(state_spec, ""))
        self._scalar_index = SuffixIndex(reader.saved.leaf_scalars)

    def load_moments(self, entry_spec: State, entry_path: str) -> State:
        """Return the `PerParamSpec` and `PerLeafScalarSpec` items of `entry_spec`, with the saved values."""
        moment_specs = {
            key: dataclasses.replace(spec, values=dict(spec.values))
            for key, spec in entry_spec.items()
            if isinstance(spec, PerParamSpec)
        }
        scalar_specs = {key: spec for key, spec in entry_spec.items() if isinstance(spec, PerLeafScalarSpec)}
        moments_by_leaf = _group_by_leaf(moment_specs)
        leaf_paths = scalar_specs[LEAF_STEPS].paths if scalar_specs else list(moments_by_leaf)
        leaf_scalars = [
            self._load_leaf(entry_path, leaf_path, moments_by_leaf[leaf_path], list(scalar_specs))
            for leaf_path in leaf_paths
        ]
        for name, spec in scalar_specs.items():
            initial_values = jax.device_get(spec.values)
            values = [scalars.get(name, initial) for scalars, initial in zip(leaf_scalars, initial_values, strict=True)]
            is_traced = any(isinstance(value, jax.core.Tracer) for value in values)
            vector = jnp.array(values) if is_traced else np.array(values)
            scalar_specs[name] = PerLeafScalarSpec(leaf_paths, copy_like(vector, spec.values))
        return {**moment_specs, **scalar_specs}

    def _load_leaf(
        self, entry_path: str, leaf_path: str, moments: dict[str, SpecsBySuffix], scalar_names: list[str]
    ) -> dict[str, Any]:
        """Write the leaf's saved moments into `moments` and return its scalars, or do neither if any is unusable."""
        saved_moments = {}
        source_entry = None
        is_complete = True
        for name, specs in moments.items():
            expected_shape = _get_template(specs, leaf_path).shape
            moment_source = self._find_moment_source(entry_path, name, leaf_path)
            if moment_source is None:
                self._report.record_missing_moment(entry_path, name, leaf_path, expected_shape)
                is_complete &= all(spec.optional for spec in specs.values())
                continue
            source_entry = moment_source
            target_path = join_path(entry_path, name, leaf_path)
            saved_moments[name] = self._read_moment(source_entry, name, leaf_path, target_path)
            saved_shape = np.shape(formats.get_main_array(saved_moments[name]))
            if saved_shape != expected_shape:
                self._report.record_shape_mismatch(target_path, saved_shape, expected_shape)
                is_complete = False

        scalars = self._read_scalars(source_entry, entry_path, scalar_names, leaf_path) if is_complete else None
        if scalars is None or (source_entry and self._has_unused_basis(source_entry, leaf_path)):
            if scalar_names:
                self._report.was_restored.setdefault(leaf_path, False)
            return {}
        if scalar_names and saved_moments:
            self._report.was_restored[leaf_path] = True
        for name, saved_moment in saved_moments.items():
            self._write_moment(moments[name], name, leaf_path, saved_moment)
        return scalars

    def _find_moment_source(self, entry_path: str, name: str, leaf_path: str) -> str | None:
        source_entry = self._reader.find_source_entry(
            entry_path, join_path(name, leaf_path), join_path(name + formats.QUANTIZED_SUFFIX, leaf_path)
        )
        if source_entry is None or source_entry == entry_path:
            return source_entry
        # A saved moment whose own path exists in the new state is not also loaded into another scope.
        return None if join_path(source_entry, name, leaf_path) in self._target_paths else source_entry

    def _read_moment(self, source_entry: str, name: str, leaf_path: str, target_path: str) -> formats.EncodedMoment:
        paths = find_moment_paths(self._saved.arrays, source_entry, name, leaf_path)
        self._report.used_paths.update(paths.values())
        moment = {suffix: self._saved.arrays[path] for suffix, path in paths.items()}
        if name not in compensated_update.REMAINDER_KEYS:
            formats.check_format(moment, target_path)
        return moment

    def _write_moment(self, specs: SpecsBySuffix, name: str, leaf_path: str, moment: formats.EncodedMoment) -> None:
        """Store `moment` in `specs`, converted to their storage format."""
        dtype = _get_template(specs, leaf_path).dtype
        if getattr(formats.get_main_array(moment), "dtype", dtype) != dtype:
            decoded = formats.decode_moment({suffix: copy_through_host(x) for suffix, x in moment.items()}, float)
            seed = create_seed(name, jax.device_get(self._saved.arrays["step"]))
            moment = formats.get_format(dtype).encode(decoded, seed)
        for suffix, x in moment.items():
            values = specs[suffix].values
            values[leaf_path] = copy_like(x, values[leaf_path])

    def _has_unused_basis(self, source_entry: str, leaf_path: str) -> bool:
        """Return whether the leaf's moments were saved in a basis, a stack of square matrices, that is not loaded."""
        for path in self._reader.index.find_paths(leaf_path):
            shape = np.shape(self._saved.arrays[path])
            is_basis = len(shape) == 3 and shape[1] == shape[2] and shape != np.shape(self._params_by_path[leaf_path])
            is_in_entry = get_parent_path(remove_path_suffix(path, leaf_path)) == source_entry
            if is_basis and is_in_entry and path not in self._report.used_paths:
                return True
        return False

    def _read_scalars(
        self, source_entry: str | None, entry_path: str, names: list[str], leaf_path: str
    ) -> dict[str, Any] | None:
        """Return the leaf's scalars by name, or `None` if the leaf must be reinitialized."""
        if not names:
            return {}
        if source_entry is None:
            # An entry without moments reinitializes the leaf if the entries with moments did.
            if not self._report.was_restored.get(leaf_path, True):
                return None
            candidates = self._scalar_index.find_entries(get_last_segment(entry_path), join_path(LEAF_STEPS, leaf_path))
            source_entry = candidates[0] if candidates and entry_path not in candidates else entry_path
        scalars = {}
        for name in names:
            path = join_path(source_entry, name, leaf_path)
            if path in self._saved.leaf_scalars:
                value = self._saved.leaf_scalars[path]
            elif path in self._saved.arrays:
                self._report.used_paths.add(path)
                value = jax.device_get(self._saved.arrays[path]).reshape(())
            elif name == LEAF_STEPS:
                value = jax.device_get(self._saved.arrays[self._saved.find_step_path(source_entry)])
            else:
                self._report.missing_paths.append(join_path(entry_path, name, leaf_path))
                return None
            if name == LEAF_STEPS:
                check_integers(f"The saved {path!r}", value)
            elif not isinstance(value, jax.core.Tracer) and np.isnan(value):
                raise ValueError(f"The saved {path!r} is nan, expected a number.")
            scalars[name] = value
        return scalars


def find_moment_paths(arrays: Mapping[str, Any], entry_path: str, name: str, leaf_path: str) -> dict[str, str]:
    """Return the paths of the arrays that encode one moment of one leaf, by storage format suffix."""
    paths = {suffix: join_path(entry_path, name + suffix, leaf_path) for suffix in formats.SUFFIXES}
    return {suffix: path for suffix, path in paths.items() if path in arrays}


def _group_by_leaf(moment_specs: dict[str, PerParamSpec]) -> defaultdict[str, dict[str, SpecsBySuffix]]:
    """Return `moment_specs` by leaf path, and then by moment name."""
    moments_by_leaf = defaultdict[str, dict[str, SpecsBySuffix]](lambda: defaultdict(dict))
    for key, spec in moment_specs.items():
        suffix = max(filter(key.endswith, formats.SUFFIXES), key=len)
        for leaf_path in spec.values:
            moments_by_leaf[leaf_path][key.removesuffix(suffix)][suffix] = spec
    return moments_by_leaf


def _get_template(specs: SpecsBySuffix, leaf_path: str) -> Array:
    return formats.get_main_array({suffix: spec.values[leaf_path] for suffix, spec in specs.items()})


def _list_moment_paths(state_spec: State, prefix: str) -> Iterator[str]:
    for key, spec in state_spec.items():
        if isinstance(spec, dict):
            yield from _list_moment_paths(spec, join_path(prefix, key))
        elif isinstance(spec, PerParamSpec):
            name = key.removesuffix(formats.QUANTIZED_SUFFIX)
            yield from (join_path(prefix, name, leaf_path) for leaf_path in spec.values)
