"""Exclude leaves from training."""

from dataclasses import KW_ONLY
from typing import Any

from jaxopt_lite.base.validation import NonNegativeInt
from jaxopt_lite.engine import Context, Trait, Wrapper, make_constructor
from jaxopt_lite.model.selectors import EVERY_LEAF, Mask, match_mask


class Freeze(Wrapper):
    """Freeze the selected leaves: no update, weight decay or state, and no effect on clipping anywhere in the chain.

    If the gradient and the update share one `jit`, their gradients are never computed.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        selector: The leaves to freeze.
        until: The step at which to unfreeze the leaves, with fresh moments and the current schedule values. If set,
            their state is allocated at `init`.

    >>> lora = jo.freeze(jo.adamw(1e-3), ~jo.select("lora_*"))
    """

    selector: Mask
    _: KW_ONLY
    until: NonNegativeInt | None = None

    name = "freeze"
    traits = Trait.FREEZES

    def __post_init__(self) -> None:
        if self.selector is EVERY_LEAF:
            raise TypeError("freeze needs a selector for the leaves to freeze, got None.")

    def get_frozen_paths(self, ctx: Context) -> tuple[set[str], Any]:
        return match_mask(self.selector, ctx.model) & set(ctx.paths), self.until

    def create_child_context(self, ctx: Context) -> Context:
        if self.until is not None:
            return ctx
        frozen_paths, _ = self.get_frozen_paths(ctx)
        return ctx.restrict_to_paths(set(ctx.paths) - frozen_paths)


freeze = make_constructor(Freeze)
