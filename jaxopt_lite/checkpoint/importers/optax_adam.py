"""Convert an Optax record with the fields `count`, `mu` and `nu`, which several optimizers share."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_lite.base.tree import Tree, format_list
from jaxopt_lite.checkpoint.bound_rules import BoundRule
from jaxopt_lite.checkpoint.importers.loading import RulesByLeaf, select_adam_key
from jaxopt_lite.checkpoint.importers.optax_records import UNTYPED_MOMENTS, get_type_name
from jaxopt_lite.checkpoint.paths import join_path
from jaxopt_lite.optimizers.adam import NO_MOMENTUM_WARMUP

_ROUNDING_MARGIN = 1.1
"""The factor by which 16-bit moments may exceed a bound that holds in exact arithmetic."""


def convert_adam_state(record: Any, rules_by_leaf: RulesByLeaf, source: str | None) -> dict[str, Any]:
    """Return the arrays of Adam's record, Adamax's or an untyped one, by state path."""
    mu = Tree(record.mu).non_null_leaves
    nu = Tree(record.nu).non_null_leaves
    step_count = int(record.count)
    is_untyped = get_type_name(record) == UNTYPED_MOMENTS and source is None
    state_keys = {path: _select_state_key(rules_by_leaf.get(path, {}), is_untyped) for path in mu}
    target_rules = {
        path: rules_by_leaf[path][key] for path, key in state_keys.items() if key in rules_by_leaf.get(path, ())
    }
    betas = _evaluate_betas(target_rules, step_count)
    if step_count:
        adam_keys = {path: state_keys[path] for path in target_rules if state_keys[path] != "rmsprop"}
        if source is None and any(
            _is_impossible_for_adamax(mu[path], nu[path], step_count, *betas[path]) for path in adam_keys
        ):
            source = "adam"
        _check_source(source, adam_keys)
    if step_count and is_untyped:
        for path in target_rules:
            if _exceeds_second_moment(mu[path], nu[path], step_count, *betas[path]):
                raise ValueError(
                    f"The saved mu of {path!r} is too large for its nu to be {state_keys[path]}'s with decays "
                    f"{betas[path]}. optax_state has no types, and optimizers such as AdaBelief have the same fields. "
                    "Read it with the init of the Optax optimizer that wrote it as the template."
                )
    arrays = {join_path(key, "mu", path): mu[path] for path, key in state_keys.items()}
    arrays |= {join_path(key, "nu", path): nu[path] for path, key in state_keys.items()}
    for path, target in target_rules.items():
        if state_keys[path] == "nadam":
            arrays[join_path("nadam/mu_product", path)] = _compute_mu_product(target, betas[path][0], step_count)
    return arrays


def _select_state_key(rules_by_key: dict[str, BoundRule], is_untyped: bool) -> str:
    if is_untyped and "rmsprop" in rules_by_key:
        arguments = rules_by_key["rmsprop"].stage.arguments
        if arguments["centered"] and arguments["bias_correction"]:
            return "rmsprop"
    return "adamax" if "adamax" in rules_by_key else select_adam_key(rules_by_key)


def _evaluate_betas(target_rules: dict[str, BoundRule], step_count: int) -> dict[str, list[float]]:
    """Return the decays of the first and the second moment of each leaf."""
    betas: dict[str, list[float]] = {path: [] for path in target_rules}
    for target in {id(target): target for target in target_rules.values()}.values():
        ctx = target.context.replace(step=step_count)
        names = ("decay", "decay") if target.stage.base_key == "rmsprop" else ("b1", "b2")
        for name in names:
            for path, value in ctx.resolve_leaf_values(name, target.stage.arguments[name]).items():
                if path in betas:
                    betas[path].append(float(value))
    return betas


def _compute_mu_product(nadam: BoundRule, b1: float, step_count: int) -> np.float32:
    if step_count and nadam.stage.arguments["momentum_decay"] != NO_MOMENTUM_WARMUP:
        raise ValueError(
            f"Optax's Nesterov momentum is constant, but {nadam.stage!r} warms it up. "
            f"Give tx momentum_decay={NO_MOMENTUM_WARMUP}."
        )
    return np.float32(b1**step_count)


def _check_source(source: str | None, state_keys: dict[str, str]) -> None:
    """Raise unless `source` is the kind of rule, Adam or Adamax, that each leaf of `state_keys` has in `tx`."""
    if source is None and state_keys:
        raise ValueError(
            "Optax's Adam and Adamax save the same type of state in other units, and the saved moments are valid for "
            'both. Pass source="adam" or source="adamax".'
        )
    source = source or "adam"
    if mismatched_paths := [path for path, key in state_keys.items() if (key == "adamax") != (source == "adamax")]:
        raise ValueError(
            f"The moments of {format_list(mismatched_paths, 3)} are {source}'s, whose second moment is in other units "
            f"than {state_keys[mismatched_paths[0]]}'s. Continue with jo.{source}, "
            "or reinitialize with tx.init(params)."
        )


def _sum_powers(ratio: float, count: int) -> float:
    """Return `1 + ratio + ... + ratio**(count - 1)`, or inf if that overflows."""
    with np.errstate(over="ignore"):
        return count if ratio == 1 else float((1 - np.float64(ratio) ** count) / (1 - ratio))


def _is_impossible_for_adamax(mu: Any, nu: Any, step_count: int, b1: float, b2: float) -> bool:
    """Adamax's `mu` averages gradients of which the k-th last is at most `nu / b2**k`, and its `nu` is never 0."""
    mu = jnp.asarray(mu, float)
    nu = jnp.asarray(nu, float)
    bound = (1 - b1) * _sum_powers(b1 / b2, step_count) if b1 < b2 else np.inf
    return bool(((abs(mu) > _ROUNDING_MARGIN * bound * nu) | (nu == 0)).any())


def _exceeds_second_moment(mu: Any, nu: Any, step_count: int, b1: float, b2: float) -> bool:
    """If `mu` averages gradients and `nu` their squares, the Cauchy-Schwarz inequality bounds `mu**2 / nu`."""
    if not 0 < b2 < 1:
        return False
    bound = (1 - b1) ** 2 / (1 - b2) * _sum_powers(b1**2 / b2, step_count)
    underflow_error = step_count * float(jnp.finfo(jnp.result_type(nu)).tiny)
    limit = _ROUNDING_MARGIN * min(bound, 1e30) * (jnp.asarray(nu, float) + underflow_error)
    return bool((jnp.square(jnp.asarray(mu, float)) > limit).any())
