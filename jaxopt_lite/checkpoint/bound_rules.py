"""List the rule stages of a transformation, each with what locates its entry in the state."""

from typing import Any, NamedTuple

from jaxopt_lite.checkpoint.paths import join_path
from jaxopt_lite.engine import Context, Stage
from jaxopt_lite.engine.rule.rule_stage import RuleStage


class BoundRule(NamedTuple):
    stage: RuleStage
    context: Context
    scope_path: str

    @property
    def state_key(self) -> str:
        return self.stage.get_state_key(self.context)

    def resolve_leaf_rules(self) -> dict[str, Any]:
        """Return the rule with each leaf's own hyperparameter values, by leaf path."""
        return {path: rule for rule, paths in self.stage.resolve_rules(self.context) for path in paths}


def list_bound_rules(stage: Stage, ctx: Context) -> list[BoundRule]:
    return [
        BoundRule(descendant, child_context, join_path(*keys))
        for descendant, child_context, keys in stage.walk_descendants(ctx)
        if isinstance(descendant, RuleStage)
    ]
