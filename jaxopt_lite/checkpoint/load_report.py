"""Record which saved arrays were loaded, and raise for those that are missing, unexpected or of the wrong shape."""

import itertools
import re
from collections import defaultdict
from collections.abc import Container

import numpy as np

from jaxopt_lite.base.tree import format_list
from jaxopt_lite.checkpoint.paths import get_last_segment, join_path
from jaxopt_lite.checkpoint.saved_state import SavedState, are_all_equal
from jaxopt_lite.engine import compensated_update, schedule_metrics
from jaxopt_lite.engine.stage import METRIC_NAMES
from jaxopt_lite.engine.state_spec import LAYER_RMS
from jaxopt_lite.precision import formats

type Shape = tuple[int, ...]


class LoadReport:
    def __init__(self, saved: SavedState, param_paths: Container[str]) -> None:
        self._saved = saved
        self._param_paths = param_paths
        self.used_paths: set[str] = set()
        self.missing_paths: list[str] = []
        self.shape_mismatches: list[str] = []
        self.was_restored: dict[str, bool] = {}
        """For each leaf with moments, whether those of at least one rule were restored."""
        self._missing_moments = defaultdict[tuple[str, str, Shape], dict[str, str]](dict)
        """The state paths of the missing moments, by rule name, moment name and shape, and then by leaf path."""

    def record_shape_mismatch(self, path: str, saved_shape: Shape, expected_shape: Shape) -> None:
        self.shape_mismatches.append(f"{path}: {saved_shape}, expected {expected_shape}")

    def record_missing_moment(self, entry_path: str, name: str, leaf_path: str, shape: Shape) -> None:
        path = join_path(entry_path, name, leaf_path)
        if name not in compensated_update.REMAINDER_KEYS:
            self.missing_paths.append(path)
        self._missing_moments[_get_rule_name(entry_path), name, shape][leaf_path] = path

    def check_mismatches(self, allow_missing: bool, allow_unused: bool) -> None:
        """Raise with every kind of mismatch that the flags do not allow."""
        unexpected_paths = list(filter(self._is_unexpected, self._saved.arrays))
        sections = []
        if not allow_missing:
            advice = "Pass allow_missing=True to reinitialize these."
            sections += [("Missing", self.missing_paths, advice), ("Wrong shape", self.shape_mismatches, advice)]
        if not allow_unused:
            sections.append(("Unexpected", unexpected_paths, "Pass allow_unused=True to drop these."))
        problems = [(f"{title}: {format_list(items, 20)}.", advice) for title, items, advice in sections if items]
        if not problems:
            return
        if moved_moment := self._find_moved_moment(unexpected_paths):
            # Together the flags would reinitialize a moment that was saved under another path, so suggest neither.
            missing_path, saved_path = moved_moment
            lines = [description for description, _ in problems]
            lines.append(
                f"The missing {missing_path!r} has the shape of the saved {saved_path!r}. If they are the same "
                "moment, give params the leaf paths of the saved run, and tx its groups and order of stages. If they "
                "are unrelated, the docstring has the arguments that reinitialize one and drop the other."
            )
        else:
            lines = [f"{description} {advice}" for description, advice in problems]
        raise ValueError("\n".join(["The saved state does not match tx and params.", *lines]))

    def _is_unexpected(self, path: str) -> bool:
        if path in self.used_paths or is_metric_path(path):
            return False
        arrays = self._saved.arrays
        is_redundant_step = get_last_segment(path) == "step" and are_all_equal([arrays["step"], arrays[path]])
        return not is_redundant_step

    def _find_moved_moment(self, unexpected_paths: list[str]) -> tuple[str, str] | None:
        """Return the paths of a missing and a saved moment that differ only in leaf path, scope or update kind."""
        for path in unexpected_paths:
            segments = path.split("/")
            shape = np.shape(self._saved.arrays[path])
            for index, (entry_key, moment_key) in enumerate(itertools.pairwise(segments)):
                moment_name = moment_key.removesuffix(formats.QUANTIZED_SUFFIX)
                missing_by_leaf = self._missing_moments.get((_get_rule_name(entry_key), moment_name, shape), {})
                leaf_path = "/".join(segments[index + 2 :])
                if leaf_path in missing_by_leaf:
                    return missing_by_leaf[leaf_path], path
                if missing_by_leaf and leaf_path not in self._param_paths:
                    return next(iter(missing_by_leaf.values())), path
        return None


def is_metric_path(path: str) -> bool:
    """No step reads a metric, so it may be missing or unexpected."""
    *parent_keys, name = path.split("/")
    return name in METRIC_NAMES or schedule_metrics.STATE_KEY in parent_keys or LAYER_RMS in parent_keys


def _get_rule_name(entry_path: str) -> str:
    """Return `trace` for `head/trace_of_step`."""
    return re.sub(r"_of_(direction|step)$", "", get_last_segment(entry_path))
