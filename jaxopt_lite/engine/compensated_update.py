"""Compensated summation for 16-bit parameters, so that steps smaller than one ULP accumulate.

Stages compute a step in float32. After the last stage, each step is added to its parameter plus the remainder in the
state. `update` returns the 16-bit difference that moves the parameter to the nearest 16-bit value of that sum, and the
rounding error is the next remainder. This module selects the leaves and stores their remainders;
`precision.remainder.split_step` does the arithmetic.
"""

from collections import defaultdict

import jax.numpy as jnp

from jaxopt_lite import xla
from jaxopt_lite.base.mesh import create_filled_like
from jaxopt_lite.base.tree import Tree, format_list
from jaxopt_lite.engine.context import Context, Updates
from jaxopt_lite.engine.optax_chain import has_later_optax_stage
from jaxopt_lite.engine.stage import ChildStage, Stage, State
from jaxopt_lite.engine.state_spec import PerParamSpec
from jaxopt_lite.precision import formats, remainder
from jaxopt_lite.precision.bits import create_seed, is_low_precision

REMAINDER_KEYS = tuple(remainder.STATE_KEYS)


def init_remainders(stage: Stage, ctx: Context) -> State:
    """Return a zero remainder for each leaf that needs one. `stage` is the root stage."""
    key_by_path = _select_remainder_keys(stage, ctx)
    if key_by_path and has_later_optax_stage():
        raise ValueError(
            f"{format_list(key_by_path, 3)} have 16 bits, and another stage follows {stage!r} in optax.chain. That "
            "stage would receive an update that is already rounded, and small steps would be lost. Write "
            f"jo.chain({stage!r}, ...) instead of optax.chain(...), with the same stages; that is exact. If the "
            "optimizer is inside an Optax wrapper such as optax.masked, write jo.keep_remainder(jo.chain(...))."
        )
    zeros_by_key = defaultdict[str, Updates](dict)
    for path, key in key_by_path.items():
        zeros_by_key[key][path] = create_filled_like(ctx.model.tree.values[path], 0, remainder.STATE_KEYS[key])
    return {key: PerParamSpec(ctx.model.tree, zeros) for key, zeros in zeros_by_key.items()}


def apply_compensated_update(steps: Updates, state: State, ctx: Context) -> tuple[Updates, State]:
    """Return the 16-bit updates for the leaves that have a remainder, and the state entries of the new remainders."""
    trees = {key: Tree(state[key]) for key in REMAINDER_KEYS if key in state}
    if not trees or ctx.params is None:
        return {}, {}
    # The top 24 bits of the seed, as a float32 in [0, 1).
    noise = xla.materialize((create_seed("remainder", ctx.step) >> 8).astype(jnp.float32) * 2.0**-24)
    updates = {}
    new_remainders = {}
    token_chain = xla.TokenChain(ctx.step)
    for path, step in steps.items():
        weight, old_remainder = ctx.params[path]
        if old_remainder is not None:
            token = token_chain.get_token(step)
            updates[path], new_remainders[path] = remainder.split_step(step, weight, old_remainder, noise, token)
            token_chain.record_completion(token.advance_past(new_remainders[path]))
    entries = {
        key: tree.unflatten({path: new_remainders.get(path, old) for path, old in tree.non_null_leaves.items()})
        for key, tree in trees.items()
    }
    return updates, entries


def get_remainders(state: State) -> Updates:
    """Return the remainders in `state` by path. Raise if one has been cast to another dtype."""
    remainders = {}
    for key, dtype in remainder.STATE_KEYS.items():
        for path, x in Tree(state.get(key)).non_null_leaves.items():
            if jnp.result_type(x) != dtype:
                formats.raise_cast_error(f"{key}/{path}", jnp.result_type(x))
            remainders[path] = x
    return remainders


def check_remainders(stage: Stage, ctx: Context, state: State) -> None:
    """Raise unless `state` has remainders for exactly the leaves that need one."""
    if ctx.params is None:
        if remainders := get_remainders(state):
            raise ValueError(
                f"params is None, but the state has remainders for the 16-bit parameters {format_list(remainders, 3)}. "
                "Call update(grads, state, params)."
            )
        return
    stored_paths = {path for path, param in ctx.params.items() if param.remainder is not None}
    if mismatched_paths := stored_paths ^ _select_remainder_keys(stage, ctx).keys():
        raise ValueError(
            f"The state was made for another dtype of {format_list(sorted(mismatched_paths))}, or by version 0.2 or "
            "earlier. Cast parameters before init, or convert the state with jo.restore(tx, params, state)."
        )


def _select_remainder_keys(stage: Stage, ctx: Context) -> dict[str, str]:
    """Return the state key for each leaf that needs a remainder: a 16-bit leaf whose update is a step."""
    paths = {path for path in ctx.paths if is_low_precision(ctx.get_leaf(path).dtype)}
    if not paths:
        return {}
    required: list[ChildStage] = []
    undetermined: list[ChildStage] = []
    for node in stage.walk_descendants(ctx):
        if node.stage.children:
            continue
        if node.context.precision.keeps_remainder is False:
            paths -= set(node.context.paths)
        if node.stage.outputs_step or node.context.precision.keeps_remainder:
            required.append(node)
        elif node.stage.outputs_step is None:
            undetermined.append(node)
    # The last format for a path takes precedence.
    key_by_path = {
        path: remainder.KEY_BY_FORMAT[node.context.precision.remainder]
        for node in undetermined + required
        for path in node.context.paths
        if path in paths
    }
    if key_by_path and not required:
        raise ValueError(
            f"{format_list(key_by_path)} have 16 bits, and it is unknown whether {undetermined[0].stage!r} outputs a "
            "step. If it does, wrap the whole optimizer in jo.keep_remainder(tx) so that small steps accumulate. "
            "If not, also pass enabled=False."
        )
    return key_by_path
