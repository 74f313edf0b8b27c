"""Weight decay."""

from typing import Any

from jax import Array

from jaxopt_lite.base.frozen import is_array
from jaxopt_lite.base.tree import format_list
from jaxopt_lite.engine import Context, State, Trait
from jaxopt_lite.engine.hyperparameters.per_leaf import resolve_per_leaf
from jaxopt_lite.engine.hyperparameters.types import DefaultFloat, NonNegative, is_zero
from jaxopt_lite.engine.rule import LeafStep, Moments, Rule
from jaxopt_lite.engine.rule.rule_stage import RuleStage
from jaxopt_lite.model.selectors import DECAY_MASK, Mask, match_mask


class WeightDecayStage(RuleStage):
    """The rule stage of a rule that has the fields `weight_decay` and `mask`."""

    def get_weight_decays(self, ctx: Context) -> dict[str, Any]:
        values, value_indices = resolve_per_leaf(self.rule.weight_decay, ctx.model, ctx.paths)
        selected_paths = match_mask(self.rule.mask, ctx.model)
        return {path: values[index] for path, index in value_indices.items() if path in selected_paths}

    def init_state(self, ctx: Context) -> State:
        weight_decay = self.rule.weight_decay
        # An array may be a default that `optax.inject_hyperparams` has converted.
        is_explicit = not (isinstance(weight_decay, DefaultFloat) or is_array(weight_decay) or is_zero(weight_decay))
        if is_explicit and self.rule.mask == DECAY_MASK and ctx.paths and not self.get_weight_decays(ctx):
            raise ValueError(
                f"weight_decay={weight_decay!r} applies to no leaf: the default mask selects no weight or embedding "
                f"among {format_list(ctx.paths)}. Pass mask=None to decay every leaf."
            )
        return super().init_state(ctx)


class add_decayed_weights(Rule):
    """Add `weight_decay·p` on the leaves that `mask` selects: by default, weights and embeddings.

    Args:
        weight_decay: The weight decay coefficient.
        mask: The leaves to apply weight decay to. `None` selects all leaves.
    """

    weight_decay: NonNegative = 0
    mask: Mask = DECAY_MASK

    _stage_class = WeightDecayStage

    @property
    def passes_through(self) -> bool:
        return not self.mask or is_zero(self.weight_decay)

    @property
    def _traits(self) -> Trait:
        return Trait.NONE if is_zero(self.weight_decay) else Trait.DECAYS

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        return g + self.weight_decay * leaf.param
