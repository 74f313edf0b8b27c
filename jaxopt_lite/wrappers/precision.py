"""Wrappers that set the storage precision of the state."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any

import jax
from jax.typing import DTypeLike

from jaxopt_lite.base.annotations import Check, StaticFlag
from jaxopt_lite.base.frozen import format_call, replace_fields
from jaxopt_lite.base.tree import format_list
from jaxopt_lite.base.validation import check_choice
from jaxopt_lite.engine import Context, Stage, State, Trait, Wrapper, make_constructor
from jaxopt_lite.engine.manual_axes import NoCollectiveAxis
from jaxopt_lite.engine.rule.rule_stage import RuleStage
from jaxopt_lite.engine.state_spec import build_state


class _FormatCheck(Check):
    """Converts a format name or dtype to a name, and a dict of them by moment to sorted pairs."""

    def __call__(self, name: str, value: Any) -> Any:
        if name == "moments" and isinstance(value, Mapping | tuple):
            return tuple(sorted((moment, self(moment, dtype)) for moment, dtype in dict(value).items()))
        value = value if isinstance(value, str) else getattr(value, "__name__", str(value))
        check_choice(f"format for {name}", value, ("float32", "bfloat16", "int8"))
        return value


def _has_non_scalar_state(stage: Stage, ctx: Context) -> bool:
    abstract_state = jax.eval_shape(lambda: build_state(stage.init_state(ctx)))
    return any(leaf.ndim for leaf in jax.tree.leaves(abstract_state))


class LowMemory(Wrapper):
    """Store the moments of `tx`, and the remainder of 16-bit parameters, in fewer bits.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        moments: The storage format, `"float32"`, `"bfloat16"` or `"int8"`, or a dict of formats by moment name.
        remainder: `"int8"` for 1 byte. `"bfloat16"` or `"float32"` for 2 bytes, which extend a parameter to float32.
        axis_name: Inside `shard_map`, pass `()` if each device has its own unsharded parameters.

    >>> tx = jo.low_memory(jo.adamw(1e-3), moments={"mu": "int8", "nu": "bfloat16"})
    >>> tx.init(jnp.ones((64, 64)))["adam"]["mu_codes"].dtype
    dtype('int8')
    """

    _: KW_ONLY
    moments: Annotated[DTypeLike | Mapping[str, DTypeLike], _FormatCheck()] = "int8"
    remainder: Annotated[DTypeLike, _FormatCheck()] = "int8"
    axis_name: NoCollectiveAxis = None

    name = "low_memory"

    @property
    def _formats_by_moment(self) -> dict[str, str]:
        return dict(self.moments) if isinstance(self.moments, tuple) else {}

    def create_child_context(self, ctx: Context) -> Context:
        if isinstance(self.moments, str):
            formats = {"": self.moments}  # The key "" applies to every moment.
        else:
            formats = {**ctx.precision.moments, **self._formats_by_moment}
        precision = ctx.precision._replace(moments=formats, remainder=str(self.remainder), axis_name=self.axis_name)
        return ctx.replace(precision=precision)

    def init_state(self, ctx: Context) -> State:
        moment_names = set[str]()
        for stage, child_context, _ in self.wrapped.walk_descendants(ctx):
            if isinstance(stage, RuleStage):
                moment_names.update(*stage.get_moment_specs(child_context).values())
            elif Trait.EXTERNAL in stage.traits and _has_non_scalar_state(stage, child_context):
                raise TypeError(
                    f"low_memory cannot change how {stage!r} stores its moments. Use a jaxopt_lite optimizer instead."
                )
        if unknown_names := self._formats_by_moment.keys() - moment_names:
            raise ValueError(
                f"There is no moment called {format_list(unknown_names)}. "
                f"The moments are {format_list(sorted(moment_names))}."
            )
        return super().init_state(ctx)

    def __repr__(self) -> str:
        return format_call(self.name, replace_fields(self, moments=self._formats_by_moment or self.moments))


low_memory = make_constructor(LowMemory)


class KeepRemainder(Wrapper):
    """Declare that `tx` outputs the final parameter update, so that 16-bit parameters keep their rounding remainder.

    The optimizers of jaxopt_lite do this by default.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        enabled: Whether to store the remainder.
    """

    enabled: StaticFlag = True

    name = "keep_remainder"

    def create_child_context(self, ctx: Context) -> Context:
        if ctx.precision.keeps_remainder is not None:
            return ctx
        return ctx.replace(precision=ctx.precision._replace(keeps_remainder=self.enabled))


keep_remainder = make_constructor(KeepRemainder)
