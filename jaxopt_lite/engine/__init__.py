"""The gradient transformation, the stages that it runs, and the types that transforms and wrappers use.

Start at `stage.Stage` and `context.Context`. `entry_points.run_update` is one whole step. To add a transform, subclass
`rule.Rule`. To add a wrapper, subclass `compose.Wrapper`.
"""

from jaxopt_lite.engine.compiled import as_stage, make_constructor
from jaxopt_lite.engine.compose import Wrapper, chain, recipe
from jaxopt_lite.engine.context import Context, StepPredicate, Updates
from jaxopt_lite.engine.stage import Stage, StageResult, State, Trait, get_entry, merge_states
from jaxopt_lite.engine.transformation import GradientTransformation, Transformation

__all__ = [
    "Context",
    "GradientTransformation",
    "Stage",
    "StageResult",
    "State",
    "StepPredicate",
    "Trait",
    "Transformation",
    "Updates",
    "Wrapper",
    "as_stage",
    "chain",
    "get_entry",
    "make_constructor",
    "merge_states",
    "recipe",
]
