"""Convert a state in format 1, which version 0.1 saved."""

from typing import Any

import jax
import numpy as np

from jaxopt_lite.base.tree import find_param_path
from jaxopt_lite.checkpoint.bound_rules import BoundRule, list_bound_rules
from jaxopt_lite.checkpoint.migrations.v1_routing import migrate_v1_routing
from jaxopt_lite.checkpoint.migrations.v1_soap import migrate_soap_bases
from jaxopt_lite.checkpoint.paths import SuffixIndex, get_last_segment, get_parent_path, join_path, list_ancestors
from jaxopt_lite.checkpoint.saved_state import SavedState
from jaxopt_lite.engine import Context, Stage, Trait
from jaxopt_lite.engine.compose import Chain
from jaxopt_lite.engine.state_spec import LAST_LEARNING_RATE, LEAF_STEPS
from jaxopt_lite.precision import formats


def is_v1_state(arrays: dict[str, Any]) -> bool:
    return not any(get_last_segment(path) in (LEAF_STEPS, LAST_LEARNING_RATE) for path in arrays)


def migrate_v1_state(arrays: dict[str, Any], stage: Stage, ctx: Context) -> SavedState:
    """The result has no per-leaf step counts, so each leaf continues from its group's step, as in version 0.1."""
    bound_rules = [bound_rule for bound_rule in list_bound_rules(stage, ctx) if bound_rule.context.paths]
    arrays = {_add_update_kind(_rename_v1_key(path, arrays), bound_rules): x for path, x in arrays.items()}
    arrays = _drop_frozen_leaves(arrays, stage, ctx)
    migrate_v1_routing(arrays, stage, ctx)
    migrate_soap_bases(arrays, bound_rules)
    leaf_scalars = _create_average_weights(arrays) | _pop_leaf_scalars(arrays, bound_rules)
    return SavedState(arrays, leaf_scalars)


def _rename_v1_key(path: str, arrays: dict[str, Any]) -> str:
    """Return the current path of a scope's `learning_rate`, or of an 8-bit moment, whose key had no suffix."""
    scope_path = get_parent_path(path)
    if get_last_segment(path) == "learning_rate" and join_path(scope_path, "step") in arrays:
        return join_path(scope_path, LAST_LEARNING_RATE)
    for moment_path in (path, *list_ancestors(path)):
        leaf_suffix = path.removeprefix(moment_path)
        if moment_path + formats.ROW_SCALE_SUFFIX + leaf_suffix in arrays:
            return moment_path + formats.QUANTIZED_SUFFIX + leaf_suffix
    return path


def _add_update_kind(path: str, bound_rules: list[BoundRule]) -> str:
    """A format 1 key has no update kind, such as `_of_step`, so use that of the current rule with the same base key."""
    for bound_rule in bound_rules:
        base_key = bound_rule.stage.base_key
        prefix, separator, relative_path = f"/{path}".partition(f"/{base_key}/")
        if not separator:
            continue
        scope_path = prefix.removeprefix("/")
        state_keys = {other.state_key for other in bound_rules if other.stage.base_key == base_key}
        if scope_path == bound_rule.scope_path or len(state_keys) == 1:
            return join_path(scope_path, bound_rule.state_key, relative_path)
    return path


def _drop_frozen_leaves(arrays: dict[str, Any], stage: Stage, ctx: Context) -> dict[str, Any]:
    """The stages in a chain with a `freeze` had state for the frozen leaves, although those were never updated."""
    if not any(isinstance(node, Chain) and node.has_trait(Trait.FREEZES) for node in stage.list_descendants()):
        return arrays
    leaf_paths = set(ctx.model.leaves)
    frozen_paths = leaf_paths - set(ctx.paths)
    return {
        path: x
        for path, x in arrays.items()
        if "/" not in path or find_param_path(path, leaf_paths) not in frozen_paths
    }


def _create_average_weights(arrays: dict[str, Any]) -> dict[str, float]:
    """A format 1 average started from the initial parameters with a total weight of 1, and continues that way."""
    weights = {}
    for path in arrays:
        prefix, separator, suffix = f"/{path}/".partition("/average_params/average/")
        if separator:
            weights[join_path(prefix.removeprefix("/"), "average_params/total_weight", suffix.removesuffix("/"))] = 1.0
    return weights


def _pop_leaf_scalars(arrays: dict[str, Any], bound_rules: list[BoundRule]) -> dict[str, Any]:
    """Remove the rules' scalars from `arrays` and return them by leaf. Format 1 has one for each `per_leaf` setting."""
    index = SuffixIndex(arrays)
    leaf_scalars: dict[str, Any] = {}
    unpacked_paths = set()
    for bound_rule in bound_rules:
        leaves_by_setting = [leaf_paths for _, leaf_paths in bound_rule.stage.resolve_rules(bound_rule.context)]
        for name in bound_rule.stage.rule.tallies:
            for path in index.find_paths(join_path(bound_rule.state_key, name)):
                values = jax.device_get(arrays[path])
                if np.size(values) not in (1, len(leaves_by_setting)):
                    continue
                unpacked_paths.add(path)
                for setting_index, leaf_paths in enumerate(leaves_by_setting):
                    value = values[setting_index % len(values)]
                    leaf_scalars |= {join_path(path, leaf_path): value for leaf_path in leaf_paths}
    for path in unpacked_paths:
        del arrays[path]
    return leaf_scalars
