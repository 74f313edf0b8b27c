"""Validate the extras, which are the keyword arguments of `update`."""

import difflib
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.flags import parse_static_flag
from jaxopt_lite.base.frozen import is_array
from jaxopt_lite.base.validation import check_interval, check_scalar, parse_number
from jaxopt_lite.engine.context import Context, LearningRateScale
from jaxopt_lite.engine.stage import Stage, Trait

_BUILTIN_EXTRAS = ("lr_scale", "weight", "value", "flush")


def parse_extras(stage: Stage, extra: dict[str, Any]) -> dict[str, Any]:
    """Validate the extras that are Python scalars, and convert them to numbers that `jit` can trace."""
    parsed = dict(extra)
    for name in _BUILTIN_EXTRAS:
        value = extra.get(name)
        if value is None or is_array(value) or not (isinstance(value, int | float) or _is_used(name, stage)):
            continue
        if name == "flush":
            parsed[name] = int(parse_static_flag(name, value))
            continue
        value = parse_number(value)
        check_scalar(name, value)
        if name != "value":
            check_interval(name, value, "[0, inf)")
        parsed[name] = int(value) if isinstance(value, int) else float(value)
    return parsed


def _is_used(name: str, stage: Stage) -> bool:
    """Return whether a built-in stage reads the extra `name`. An Optax stage may give it another meaning."""
    return name == "lr_scale" or any(node.uses_extra(name) for node in stage.list_descendants() if node.children)


def may_read_extra(name: str, stage: Stage) -> bool:
    """Like `_is_used`, but also True if `stage` has an Optax stage, whose signature may not list its extras."""
    return _is_used(name, stage) or stage.has_trait(Trait.EXTERNAL)


def is_valid_extra(name: str, value: Any) -> Array:
    """Return whether an extra, which may be traced, is finite and, unless it is `value=`, non-negative."""
    return jnp.isfinite(value) if name == "value" else jnp.isfinite(value) & (jnp.asarray(value) >= 0)


def zero_if_invalid(name: str, value: Any) -> Array:
    """Return `value`, or 0 if it is invalid. A traced extra cannot raise."""
    return jnp.where(is_valid_extra(name, value), value, jnp.zeros_like(value))


def with_extras(stage: Stage, ctx: Context, extra: dict[str, Any]) -> Context:
    """Return `ctx` with the extras, and with `lr_scale` as its `learning_rate_scale`."""
    nodes = stage.list_descendants()
    # An unknown extra may be meant for another stage of an Optax chain, so only a likely mistake raises.
    for name in extra.keys() - _BUILTIN_EXTRAS:
        advice = _suggest_argument(name, stage, extra)
        if advice and not any(node.uses_extra(name) for node in nodes):
            raise TypeError(f"update got an unknown argument {name!r}. {advice}")
    scale = extra.get("lr_scale")
    # An Optax chain passes `lr_scale` to every stage, and only the stage that outputs the step must apply it.
    if scale is None or all(node.outputs_step is False for node in nodes):
        return ctx.replace(extra={name: value for name, value in extra.items() if name != "lr_scale"})
    check_scalar("lr_scale", scale)
    scale = jnp.asarray(scale, jnp.result_type(scale, jnp.float32))
    return ctx.replace(extra=extra, learning_rate_scale=LearningRateScale(zero_if_invalid("lr_scale", scale)))


def _suggest_argument(name: str, stage: Stage, extra: dict[str, Any]) -> str:
    """Return the fix if the unknown extra `name` is a likely mistake, and otherwise an empty string."""
    if name in ("lr", "learning_rate"):
        return "Pass lr_scale=, which multiplies the optimizer's learning rate."
    is_value_missing = "value" not in extra and _is_used("value", stage)
    if is_value_missing and ("loss" in name or "metric" in name):
        return "reduce_on_plateau reads value=."
    if stage.has_trait(Trait.EXTERNAL):
        return ""
    is_hyperparameter = any(name in node.arguments for node in stage.list_descendants() if not node.children)
    if is_hyperparameter and not name.endswith("mask"):
        return "Give it to the optimizer's constructor, as a schedule if it changes. Only lr_scale= applies per call."
    matches = difflib.get_close_matches(name, _BUILTIN_EXTRAS, n=1, cutoff=0.8)
    return f"Did you mean {matches[0]!r}?" if matches else ""
