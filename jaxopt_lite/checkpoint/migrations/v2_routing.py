"""Version 0.2 classified some heads and all their adapters as hidden weights, and some hidden weights as heads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lite.checkpoint.array_reader import copy_through_host
from jaxopt_lite.checkpoint.bound_rules import BoundRule, list_bound_rules
from jaxopt_lite.checkpoint.migrations.saved_moments import find_moment_entries, pop_moment
from jaxopt_lite.checkpoint.paths import SuffixIndex, join_path
from jaxopt_lite.checkpoint.saved_state import SavedState
from jaxopt_lite.engine import Context, Stage
from jaxopt_lite.engine.state_spec import LEAF_STEPS
from jaxopt_lite.model.selectors import HIDDEN_WEIGHTS
from jaxopt_lite.optimizers.muon import scale_by_muon

_ADAM_KEYS = ("adam", "nadam")


def migrate_muon_routing(saved: SavedState, stage: Stage, ctx: Context) -> None:
    """Move the momentum of each head from Muon to Adam, and that of each hidden weight from Adam to Muon."""
    bound_rules = list_bound_rules(stage, ctx)
    muon_keys = {bound_rule.state_key for bound_rule in bound_rules if isinstance(bound_rule.stage.rule, scale_by_muon)}
    # A state without a Muon entry comes from another optimizer, and is not converted.
    if not any(muon_keys.intersection(path.split("/")) for path in saved.leaf_scalars):
        return
    index = SuffixIndex(saved.arrays)
    for target in bound_rules:
        is_muon = isinstance(target.stage.rule, scale_by_muon)
        source_keys = _ADAM_KEYS if is_muon else muon_keys
        hidden_paths = HIDDEN_WEIGHTS.match(target.context.model)
        for leaf_path, rule in target.resolve_leaf_rules().items():
            leaf = target.context.get_leaf(leaf_path)
            is_default_route = leaf_path in hidden_paths if is_muon else leaf.head or leaf.depthwise
            if not is_default_route or set(rule.moments(leaf)) not in ({"mu"}, {"mu", "nu"}):
                continue
            if find_moment_entries(index, target.state_key, "mu", leaf_path):
                continue
            source_entries = [path for key in source_keys for path in find_moment_entries(index, key, "mu", leaf_path)]
            if len(source_entries) == 1:
                _move_leaf_state(saved, source_entries[0], target, rule, leaf_path)


def move_leaf_moments(
    arrays: dict[str, Any], source_entry: str, target_entry: str, target: BoundRule, leaf_path: str, step: Array
) -> None:
    """Move the leaf's `mu`, if `source_entry` has one, and create the other moments that `target` declares."""
    mu = pop_moment(arrays, source_entry, "mu", leaf_path)
    if mu is None:
        return
    nu = pop_moment(arrays, source_entry, "nu", leaf_path)
    rule = target.stage.rule
    if nu is None and hasattr(rule, "b2"):
        # Muon has no second moment. An average of noise with a decay of 0.9 has 1/19 of the noise's variance, and
        # overestimating `nu` only shrinks the step.
        b2 = target.context.replace(step=step).resolve_leaf_values("b2", rule.b2)[leaf_path]
        nu = 19 * (1 - b2**step) * jnp.maximum(jnp.square(mu), jnp.square(mu).mean())
    for name, moment in rule.moments(target.context.get_leaf(leaf_path)).items():
        value = {"mu": mu, "nu": nu}[name] if moment.shape is None else np.zeros(moment.shape, mu.dtype)
        arrays[join_path(target_entry, name, leaf_path)] = value


def _move_leaf_state(saved: SavedState, source_entry: str, target: BoundRule, rule: Any, leaf_path: str) -> None:
    """Move the leaf's step count and moments to the entry of `target`, and create the other per-leaf scalars."""
    target_entry = join_path(target.scope_path, target.state_key)
    scope_step = saved.arrays[saved.find_step_path(source_entry)]
    step = saved.leaf_scalars.pop(join_path(source_entry, LEAF_STEPS, leaf_path), scope_step)
    for name, value in (_replay_leaf_scalars(rule, step) | {LEAF_STEPS: step}).items():
        saved.leaf_scalars[join_path(target_entry, name, leaf_path)] = value
    move_leaf_moments(saved.arrays, source_entry, target_entry, target, leaf_path, copy_through_host(step))


def _replay_leaf_scalars(rule: Any, step_count: Any) -> dict[str, Any]:
    """Return the per-leaf scalars that `rule` has after `step_count` steps, such as NAdam's `mu_product`."""

    def advance_scalars(index: Array, scalars: dict[str, Array]) -> dict[str, Array]:
        scalars = dict(scalars)
        rule.prepare(index.astype(float) + 1, scalars)
        return scalars

    if not rule.tallies:
        return {}
    initial_scalars = {name: jnp.asarray(value, float) for name, value in rule.tallies.items()}
    return jax.device_get(jax.lax.fori_loop(0, int(step_count), advance_scalars, initial_scalars))
