"""Find the hyperparameters of torch's parameter groups that differ from those of `tx`, leaf by leaf."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lite.checkpoint.bound_rules import BoundRule, list_bound_rules
from jaxopt_lite.checkpoint.importers.hyperparameters import Mismatch, are_close, changes_bias_correction
from jaxopt_lite.checkpoint.importers.torch_state_dict import TorchParam
from jaxopt_lite.engine import Context, Stage, Trait
from jaxopt_lite.engine.hyperparameters.types import evaluate_hyperparameter
from jaxopt_lite.engine.rule.rule_stage import RuleStage
from jaxopt_lite.model.selectors import DECAY_MASK

_ADAM_KEYS = {"b1": "beta1", "b2": "beta2", "eps": "eps"}
_TORCH_KEYS = {
    "adam": _ADAM_KEYS | {"amsgrad": "amsgrad"},
    "nadam": _ADAM_KEYS | {"momentum_decay": "momentum_decay"},
    "radam": _ADAM_KEYS,
    "adamax": _ADAM_KEYS,
    "adagrad": {"lr_decay": "lr_decay", "eps": "eps"},
    "adadelta": {"rho": "rho", "eps": "eps"},
    "rmsprop": {"decay": "alpha", "eps": "eps", "centered": "centered"},
    "trace": {"decay": "momentum", "dampening": "dampening", "nesterov": "nesterov"},
    "muon": {"beta": "momentum", "nesterov": "nesterov"},
}
"""The parameter group's key for each argument of a rule, by the rule's base key."""


def find_mismatches(
    stage: Stage, ctx: Context, torch_params: Mapping[str, TorchParam], step: int
) -> Iterator[Mismatch]:
    """`torch_params` is keyed by leaf path."""
    bound_rules = list_bound_rules(stage, ctx)
    # A group holds the values of the next step if the scheduler has run since the last one, so both are accepted.
    steps = [jnp.int32(step), jnp.int32(max(step - 1, 0))]
    for bound_rule in bound_rules:
        torch_keys = _TORCH_KEYS.get(bound_rule.stage.base_key, {}) | {"learning_rate": "lr"}
        for name, torch_key in torch_keys.items():
            if name in bound_rule.stage.arguments:
                yield from _compare_argument(bound_rule, name, torch_key, torch_params, steps)
    yield from _compare_signs(stage, ctx, torch_params)
    if not stage.has_trait(Trait.EXTERNAL):
        trained_params = {path: torch_params[path] for path in _select_paths(ctx, torch_params)}
        mismatches_by_step = [list(_compare_weight_decay(bound_rules, trained_params, step)) for step in steps]
        yield from min(mismatches_by_step, key=len)


def _compare_argument(
    bound_rule: BoundRule, name: str, torch_key: str, torch_params: Mapping[str, TorchParam], steps: list[Array]
) -> Iterator[Mismatch]:
    ctx = bound_rule.context
    argument = bound_rule.stage.arguments[name]
    values_by_step = [ctx.replace(step=step).resolve_leaf_values(name, argument) for step in steps]
    for path in _select_paths(ctx, torch_params):
        param = torch_params[path]
        saved = _get_scalar_setting(param.group, torch_key)
        if saved is None:
            continue
        candidates = [np.asarray(values[path]) for values in values_by_step]
        tolerance = 0.0
        if name == "learning_rate":
            candidates = [value * ctx.learning_rate_scale.leaf_factors.get(path, 1) for value in candidates]
            # Near 0, a float32 schedule is accurate only relative to its peak.
            tolerance = 1e-6 * float(param.group.get("initial_lr", 0))
        if not any(are_close(name, saved, value, tolerance) for value in candidates):
            step_count = int(param.state.get("step", 0))
            is_fatal = changes_bias_correction(bound_rule.stage, name, saved, candidates[0], step_count)
            yield Mismatch(torch_key if torch_key == "momentum" else name, saved, candidates[0], is_fatal, path)


def _get_scalar_setting(group: Mapping[str, Any], torch_key: str) -> float | None:
    """Return the group's value for `torch_key`, or `None` if it is absent or not a scalar."""
    betas = dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    value: Any = betas.get(torch_key, group.get(torch_key))
    if isinstance(value, int | float):
        return value
    return float(value) if getattr(value, "shape", None) == () else None


def _select_paths(ctx: Context, paths: Container[str]) -> list[str]:
    return [path for path in ctx.paths if path in paths]


def _compare_signs(stage: Stage, ctx: Context, torch_params: Mapping[str, TorchParam]) -> Iterator[Mismatch]:
    """Under `maximize`, torch negates the gradient before it updates the moments, so `tx` must do the same."""
    is_negated = dict.fromkeys(torch_params, False)
    pending_paths = set(torch_params)
    for node, child_context, _ in stage.walk_descendants(ctx):
        paths = _select_paths(child_context, pending_paths)
        if Trait.UNKNOWN_OUTPUT_KIND in node.traits:
            pending_paths.difference_update(paths)
        elif Trait.NEGATES in node.traits:
            is_negated |= {path: not is_negated[path] for path in paths}
        elif Trait.HAS_LEARNING_RATE in node.traits or (isinstance(node, RuleStage) and node.base_key in _TORCH_KEYS):
            pending_paths.difference_update(paths)
            for path in paths:
                saved = bool(torch_params[path].group.get("maximize"))
                if saved != is_negated[path]:
                    advice = "maximize=True is jo.chain(jo.scale(-1), tx)."
                    yield Mismatch("maximize", saved, is_negated[path], is_fatal=True, leaf_path=path, advice=advice)


def _compare_weight_decay(
    bound_rules: list[BoundRule], torch_params: Mapping[str, TorchParam], step: Array
) -> Iterator[Mismatch]:
    total_decays: dict[str, Any] = {}
    unmasked_decays: dict[str, Any] = {}
    is_decoupled: dict[str, bool] = {}
    for bound_rule in bound_rules:
        arguments = bound_rule.stage.arguments
        if "weight_decay" not in arguments:
            continue
        ctx = bound_rule.context.replace(step=step)
        for path, hyperparameter in bound_rule.stage.get_weight_decays(ctx).items():
            decay = evaluate_hyperparameter("weight_decay", hyperparameter, step)
            if np.any(decay):
                total_decays[path] = total_decays.get(path, 0) + decay
                is_decoupled[path] = ctx.update_kind != "gradient"
        # The default mask exempts biases and norms, which torch decays unless they are in a separate group.
        if arguments.get("mask") == DECAY_MASK:
            unmasked_decays |= ctx.resolve_leaf_values("weight_decay", arguments["weight_decay"])
    for path, param in torch_params.items():
        actual = total_decays.get(path, 0)
        saved = float(param.group.get("weight_decay", actual))
        if not any(are_close("weight_decay", saved, value) for value in (actual, unmasked_decays.get(path, actual))):
            yield Mismatch("weight_decay", saved, actual, leaf_path=path)
        was_decoupled = param.group.get("decoupled_weight_decay")
        if saved and path in is_decoupled and was_decoupled not in (None, is_decoupled[path]):
            advice = "jo.adamw decouples the decay, and jo.adam adds it to the gradient."
            yield Mismatch("decoupled_weight_decay", was_decoupled, is_decoupled[path], leaf_path=path, advice=advice)
