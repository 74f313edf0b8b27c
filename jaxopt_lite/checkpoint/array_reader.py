"""Locate saved arrays, and copy them with the dtype and sharding of the new state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lite.checkpoint.load_report import LoadReport
from jaxopt_lite.checkpoint.paths import SuffixIndex, get_last_segment, join_path
from jaxopt_lite.checkpoint.saved_state import SavedState, are_all_equal, check_integers


class ArrayReader:
    """Reads from `saved`, and records each outcome in `report`."""

    def __init__(self, saved: SavedState, report: LoadReport) -> None:
        self.saved = saved
        self.report = report
        self.index = SuffixIndex(saved.arrays)
        self.source_entries: list[str] = []
        """The saved entries that `find_source_entry` has matched for the scopes that are still being loaded."""

    def find_source_entry(self, entry_path: str, *relative_paths: str) -> str | None:
        """Return the saved entry that has one of `relative_paths`: `entry_path`, or else its key in another scope."""
        arrays = self.saved.arrays
        if any(join_path(entry_path, path) in arrays for path in relative_paths):
            self.source_entries.append(entry_path)
            return entry_path
        if not entry_path:
            return None
        arrays_by_entry = {
            candidate: arrays[join_path(candidate, path)]
            for path in relative_paths
            for candidate in self.index.find_entries(get_last_segment(entry_path), path)
        }
        # Several saved groups can merge into one if they hold the same value, such as a count.
        if not arrays_by_entry or not are_all_equal(list(arrays_by_entry.values())):
            return None
        source_entry, *duplicates = arrays_by_entry
        self.report.used_paths.update(join_path(duplicate, relative_paths[0]) for duplicate in duplicates)
        self.source_entries += arrays_by_entry
        return source_entry

    def read_array(
        self, source: str | None, target: str, relative_path: str, template: Array, allow_negative: bool = False
    ) -> Array:
        """Return the array at `relative_path` in the saved scope or entry `source`, for the one at `target`.

        Return `template` itself if `source` is `None` or the shapes differ.
        """
        target_path = join_path(target, relative_path)
        if source is None:
            self.report.missing_paths.append(target_path)
            return template
        source_path = join_path(source, relative_path)
        self.report.used_paths.add(source_path)
        x = self.saved.arrays[source_path]
        if _is_prng_key(template) and not _is_prng_key(x):
            x = jax.random.wrap_key_data(jnp.asarray(x), impl=jax.random.key_impl(template))
        if np.shape(x) != template.shape:
            self.report.record_shape_mismatch(target_path, np.shape(x), template.shape)
            return template
        is_valid_by_dtype = allow_negative and getattr(x, "dtype", None) == template.dtype
        if jnp.issubdtype(template.dtype, jnp.integer) and not is_valid_by_dtype:
            check_integers(f"The saved {source_path!r}", x, template.dtype, nonnegative=not allow_negative)
        return copy_like(x, template)


def copy_like(x: Any, template: Array) -> Array:
    """Return `x` with the dtype and sharding of `template`. It is a copy, so donating the state leaves `x` valid."""
    x = jnp.array(x, template.dtype) if isinstance(x, jax.Array) else np.array(x, template.dtype)
    if isinstance(x, jax.core.Tracer) or isinstance(template, jax.core.Tracer):
        return jnp.asarray(x)
    return jax.device_put(x, template.sharding) if template.committed else copy_through_host(x)


def copy_through_host(x: Any) -> Array:
    """Return `x` as an uncommitted array. A saved array may be on a mesh other than the current one."""
    return jnp.asarray(jax.device_get(x))


def _is_prng_key(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)
