"""The public `Rule`, which is written for one array, and the rule stage that maps it over a tree."""

from jaxopt_lite.engine.rule.leaf_step import LeafStep
from jaxopt_lite.engine.rule.moments import Moment, Moments
from jaxopt_lite.engine.rule.rule import Rule

__all__ = ["LeafStep", "Moment", "Moments", "Rule"]
