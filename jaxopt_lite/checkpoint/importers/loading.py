"""The steps that `from_optax` and `from_torch` share."""

from collections.abc import Container

import jax
import numpy as np

from jaxopt_lite.base.tree import PyTree, format_list
from jaxopt_lite.checkpoint.bound_rules import BoundRule, list_bound_rules
from jaxopt_lite.checkpoint.paths import get_first_segment
from jaxopt_lite.checkpoint.saved_state import SavedState, check_integers
from jaxopt_lite.checkpoint.state_loader import load_state
from jaxopt_lite.engine import Context, Stage, Trait, entry_points
from jaxopt_lite.engine.hyperparameters.per_leaf import per_leaf
from jaxopt_lite.engine.hyperparameters.types import is_zero
from jaxopt_lite.engine.transformation import OptState

type RulesByLeaf = dict[str, dict[str, BoundRule]]
"""The rules that update each leaf, by leaf path and then by state key."""

_WRAPPER_KEYS = ("accumulate", "reduce_on_plateau")


def group_rules_by_leaf(stage: Stage, ctx: Context) -> RulesByLeaf:
    rules_by_leaf: RulesByLeaf = {path: {} for path in ctx.model.tree.values}
    for bound_rule in list_bound_rules(stage, ctx):
        for path in bound_rule.context.paths:
            rules_by_leaf[path][bound_rule.state_key] = bound_rule
    return rules_by_leaf


def select_adam_key(state_keys: Container[str]) -> str:
    """RAdam, NAdam and Adam have the same two moments."""
    return next((key for key in ("radam", "nadam") if key in state_keys), "adam")


def has_schedule(stage: Stage) -> bool:
    """Return whether `stage` or a descendant has a scheduled hyperparameter. Optax stages count their own steps."""
    values = [
        argument.known_values if isinstance(argument, per_leaf) else argument
        for node in stage.list_descendants()
        if Trait.EXTERNAL not in node.traits
        for argument in node.arguments.values()
    ]
    return any(map(callable, jax.tree.leaves(values)))


def resolve_step(stage: Stage, step: int | None, has_moments: bool) -> int:
    """Return the step to continue from. `step` is `None` if neither the caller nor the saved state has one."""
    if step is not None:
        check_integers("step", step)
        return int(step)
    if has_schedule(stage):
        raise ValueError("The saved state has no step count, which the schedule needs. Pass step=.")
    if not has_moments:
        return 0
    for node in stage.list_descendants():
        if node.arguments.get("bias_correction") or not is_zero(node.arguments.get("lr_decay", 0)):
            raise ValueError("The saved state has no step count, which bias_correction and lr_decay need. Pass step=.")
    # No stage depends on the count, except that momentum must be past its first step.
    return 1


def load_imported_state(
    stage: Stage, params: PyTree, saved: SavedState, step: int, allow_missing: bool, allow_unused: bool
) -> OptState:
    """Load `saved` at `step`. Unlike `restore`, raise regardless of the flags if no saved moment is usable."""
    moment_paths = [path for path in saved.arrays if "/" in path and get_first_segment(path) not in _WRAPPER_KEYS]
    saved.arrays["step"] = np.int32(step)
    state, report = load_state(stage, params, entry_points.create_state_spec(stage, params), saved)
    # A rule that reads one moment of a leaf and lacks another reinitializes both, so a used path is no proof by itself.
    is_any_restored = any(report.was_restored.values()) or any(
        path.startswith("optax") or not report.was_restored for path in report.used_paths.intersection(moment_paths)
    )
    if moment_paths and report.missing_paths and not is_any_restored and not report.shape_mismatches:
        raise ValueError(
            "No saved moment can be restored: tx needs other moments, or params has other leaf paths. "
            f"Missing: {format_list(report.missing_paths, 4)}. Unexpected: {format_list(moment_paths)}. "
            "Call tx.init(params) to reinitialize."
        )
    report.check_mismatches(allow_missing, allow_unused)
    return state
