"""The base class of transformations that are written for one array."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from jax import Array

from jaxopt_lite.base.frozen import get_fields, is_builtin
from jaxopt_lite.engine import Trait
from jaxopt_lite.engine.compiled import CompiledTransformation
from jaxopt_lite.engine.hyperparameters.types import with_mask_annotations
from jaxopt_lite.engine.rule.leaf_step import LeafStep
from jaxopt_lite.engine.rule.moments import Moment, Moments
from jaxopt_lite.engine.rule.rule_stage import RuleStage
from jaxopt_lite.model.leaf import Leaf


class Rule(CompiledTransformation):
    """Subclass this to define a transformation for one array, which is then applied to every leaf of the tree.

    Annotated fields are the arguments. Inside the methods, each holds its value for this step and leaf:
    schedules and `per_leaf` are resolved, and a `Mask`, or any name that ends in `mask`, is a boolean.
    A `Callable` is unchanged. A field called `learning_rate` is multiplied by `lr_scale` and layer-wise decay.

    >>> class scale_by_sign(jo.Rule):
    ...     b1: jo.Hyper = 0.9
    ...
    ...     def moments(self, leaf):
    ...         return {"mu": jo.Moment()}
    ...
    ...     def step(self, g, m, leaf):
    ...         m["mu"] = self.b1 * m["mu"] + (1 - self.b1) * g
    ...         return jnp.sign(m["mu"])
    >>> tx = scale_by_sign()
    >>> tx.update(jnp.array([2.0, -3.0]), tx.init(jnp.zeros(2)))[0]
    Array([ 1., -1.], dtype=float32)
    """

    tallies: ClassVar[Mapping[str, float]] = {}
    """The names and initial values of scalars that are stored for each leaf. `prepare` assigns their new values."""
    _state_key: ClassVar[str]
    """The key of the state entry. The default is the class name without `scale_by_`, and it is not inherited."""
    _batches_leaves: ClassVar[bool] = False
    """Whether `step` has so many operations that an accelerator should run it on batches of similar leaves."""
    _stage_class: ClassVar[type[RuleStage]] = RuleStage

    def moments(self, leaf: Leaf) -> Mapping[str, Moment]:
        """Return the arrays to store for `leaf`, by name."""
        return {}

    def prepare(self, t: Array, tallies: dict[str, Array]) -> Any:
        """Compute scalars from a leaf's step number `t` and its `tallies`. `step` reads them as `leaf.shared`."""

    def step(self, g: Array, m: Moments, leaf: LeafStep) -> Array:
        """Assign the new moments to `m`, and return the update for the gradient `g`."""
        raise NotImplementedError

    @property
    def passes_through(self) -> bool:
        """Whether these arguments leave the update unchanged, so that `step` need not be called."""
        return False

    def rereads(self, leaf: Leaf) -> bool:
        """Whether `step` reads `g` more than once, such as for a norm and then to scale it. It affects only memory."""
        return False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._state_key = vars(cls).get("_state_key", cls.__name__.removeprefix("scale_by_"))
        cls.__hints__ = with_mask_annotations(cls.__hints__)
        if reserved := [name for name in cls.__hints__ if hasattr(Rule, name) and not hasattr(tuple, name)]:
            raise TypeError(f"{cls.__name__} has a field called {reserved[0]!r}, which is a method of Rule. Rename it.")

    @property
    def _unused_moments(self) -> tuple[str, ...]:
        """The moments that `step` does not read with these arguments, which `restore` may therefore discard."""
        return ()

    @property
    def _traits(self) -> Trait:
        return Trait.NONE if type(self).moments is Rule.moments else Trait.NORMALIZES

    @cached_property
    def _stage(self) -> RuleStage:  # type: ignore[override]
        traits = self._traits
        if "learning_rate" in get_fields(self):
            traits |= Trait.HAS_LEARNING_RATE
        elif not is_builtin(self):
            # A user's rule may have a learning rate under another name.
            traits |= Trait.UNKNOWN_OUTPUT_KIND
        has_prepare = type(self).prepare is not Rule.prepare
        return self._stage_class(self, self._state_key, traits, has_prepare)
