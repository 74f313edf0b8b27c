"""Find the optimizer state in a saved tree that may contain more, such as an `nnx.Optimizer` or a `TrainState`."""

import re
from collections.abc import Container
from typing import Any

import numpy as np

from jaxopt_lite.base.tree import PyTree, Tree, format_list
from jaxopt_lite.checkpoint.box_keys import remove_box_keys
from jaxopt_lite.checkpoint.paths import get_first_segment, get_subtree
from jaxopt_lite.engine import State, compensated_update, schedule_metrics
from jaxopt_lite.engine.stage import METRIC_NAMES
from jaxopt_lite.engine.state_spec import build_state

_STEP_PATH = re.compile(r"(?:(?P<scope>.+)/)?step(?P<box>(?:/value)*)")


def extract_state_arrays(saved: Any, state_spec: State, params: PyTree) -> dict[str, Any]:
    """Return the arrays of the optimizer state in `saved` by path, relative to that state's root."""
    values = _remove_containers(Tree(saved).values, state_spec)
    all_boxed = any(match["box"] for match in _match_step_paths(values))
    expected_paths = Tree(build_state(state_spec)).non_null_leaves
    arrays = remove_box_keys(values, expected_paths, Tree(params).non_null_leaves, all_boxed=all_boxed)
    if "step" not in arrays:
        raise ValueError(
            f"saved is not a jaxopt_lite state: it has no 'step' among {format_list(arrays)}. "
            "Pass the optimizer's part of the checkpoint, or use from_optax or from_torch."
        )
    if shape := np.shape(arrays["step"]):
        raise ValueError(
            f"The saved 'step' has shape {shape}, expected a scalar. Index a state that was replicated for pmap with "
            "jax.tree.map(lambda x: x[0], saved), or call restore under jax.vmap for a batch of states."
        )
    return arrays


def _match_step_paths(values: dict[str, Any]) -> list[re.Match[str]]:
    matches = (_STEP_PATH.fullmatch(path) for path, value in values.items() if value is not None)
    return [match for match in matches if match]


def _remove_containers(values: dict[str, Any], expected_keys: Container[str]) -> dict[str, Any]:
    """A container's `step` counts calls, so the `step` of the nested state replaces it."""
    if "opt_state" not in expected_keys and (opt_state := get_subtree(values, "opt_state")):
        return _remove_containers(opt_state, expected_keys)
    scopes = {match["scope"] for match in _match_step_paths(values) if not np.shape(values[match.string])}
    has_root_step = None in scopes
    child_scopes = [
        scope for scope in scopes if scope and "/" not in scope and scope not in compensated_update.REMAINDER_KEYS
    ]
    if not has_root_step or len(child_scopes) != 1 or child_scopes[0] in expected_keys:
        return values
    # A single group has the same layout as a container, and moving its entries to the root preserves their meaning.
    [child_scope] = child_scopes
    child_values = _remove_containers(get_subtree(values, child_scope), expected_keys)
    root_values = {path: value for path, value in values.items() if get_first_segment(path) != child_scope}
    shared_keys = set(map(get_first_segment, child_values)) & set(map(get_first_segment, root_values))
    if not shared_keys <= {"step", schedule_metrics.STATE_KEY, *METRIC_NAMES}:
        return values
    return {path: x for path, x in root_values.items() if get_first_segment(path) not in shared_keys} | child_values
