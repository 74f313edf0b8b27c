"""Version 0.1 classified some heads and depthwise filters as hidden weights, and some LoRA factors as biases."""

from typing import Any

from jaxopt_lite.checkpoint.array_reader import copy_through_host
from jaxopt_lite.checkpoint.bound_rules import list_bound_rules
from jaxopt_lite.checkpoint.migrations.v2_routing import move_leaf_moments
from jaxopt_lite.checkpoint.paths import join_path
from jaxopt_lite.engine import Context, Stage
from jaxopt_lite.model.selectors import HIDDEN_WEIGHTS, MATRICES
from jaxopt_lite.optimizers.route import Route


def migrate_v1_routing(arrays: dict[str, Any], stage: Stage, ctx: Context) -> None:
    """Move each leaf's moments to the branch of a `Route` that now updates the leaf."""
    for route, route_context, scope_keys in stage.walk_descendants(ctx):
        if not isinstance(route, Route) or route.selector not in (HIDDEN_WEIGHTS, MATRICES):
            continue
        branches = [list_bound_rules(child.stage, child.context)[0] for child in route.bind_children(route_context)]
        step = copy_through_host(arrays.get(join_path(*scope_keys, "step"), arrays["step"]))
        for target, source in zip(branches, reversed(branches), strict=True):
            source_entry = join_path(*scope_keys, source.state_key)
            target_entry = join_path(*scope_keys, target.state_key)
            for leaf_path in target.context.paths:
                move_leaf_moments(arrays, source_entry, target_entry, target, leaf_path, step)
