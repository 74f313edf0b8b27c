"""Remainders of 16-bit weights when the optimizer is one stage of an Optax chain."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jo
from tests.helpers import run_steps

ADAM = jo.adam(1e-3)
LATER_STAGES = {
    "plateau": optax.contrib.reduce_on_plateau(factor=0.05, patience=5, min_scale=0.05),
    "scale": optax.scale(0.05),
    "trace": optax.trace(0.5),
    "ema": optax.ema(0.9),
    "jo.scale": jo.scale(0.05),
}
MASK = {"a": True, "b": False}


def make_params(dtype):
    return {name: jnp.ones((), dtype) for name in "ab"}


def train_weights(tx, dtype, step_count=600):
    def run_step(_, carry):
        params, state = carry
        return run_steps(tx, params, [make_params(dtype)], state, optax.apply_updates, value=1.0)

    params = make_params(dtype)
    final_params, _ = jax.lax.fori_loop(0, step_count, run_step, (params, tx.init(params)))
    return np.float32([*final_params.values()])


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("stage_name", LATER_STAGES)
def test_later_stage_raises_and_suggested_chain_matches_float32(stage_name, dtype):
    later_stage = LATER_STAGES[stage_name]
    with pytest.raises(ValueError, match=re.escape("jo.chain(adam(0.001), ...)")):
        optax.chain(ADAM, later_stage).init(make_params(dtype))
    expected = train_weights(optax.chain(ADAM, later_stage), jnp.float32)
    assert (expected < 0.98).all()
    assert (train_weights(jo.chain(ADAM, later_stage), dtype) == expected.astype(dtype)).all()


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip(1), ADAM, optax.scale(0.5)),
        optax.chain(optax.chain(optax.clip(1), ADAM), optax.scale(0.5)),
        optax.chain(optax.MultiSteps(ADAM, 2).gradient_transformation(), optax.scale(0.5)),
        optax.named_chain(("adam", ADAM), ("scale", optax.scale(0.5))),
        optax.partition({True: optax.chain(ADAM, optax.scale(0.5)), False: ADAM}, MASK),
        optax.inject_hyperparams(lambda learning_rate: optax.chain(jo.sgd(learning_rate), optax.scale(0.5)))(0.1),
        optax.chain(jo.keep_remainder(optax.sgd(0.1)), optax.scale(0.5)),
    ],
)
@pytest.mark.parametrize("wrap_init", [lambda init: init, jax.jit], ids=["eager", "jit"])
def test_later_stage_is_detected_at_any_nesting_depth(tx, wrap_init):
    with pytest.raises(ValueError, match="another stage follows"):
        wrap_init(tx.init)(make_params(jnp.bfloat16))


def test_suggested_chain_for_optax_wrapper_matches_float32():
    stages = optax.masked(ADAM, MASK), optax.scale(0.5), optax.clip(1e-3)
    with pytest.raises(ValueError, match=re.escape("jo.keep_remainder(jo.chain(...))")):
        optax.chain(*stages).init(make_params(jnp.bfloat16))
    expected = train_weights(optax.chain(*stages), jnp.float32)
    actual = train_weights(jo.keep_remainder(jo.chain(*stages)), jnp.bfloat16)
    assert (actual == expected.astype(jnp.bfloat16)).all()


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.chain(optax.clip(1), ADAM), 0.4),
        (optax.chain(jo.clip_by_global_norm(1.0), optax.chain(optax.clip(1), ADAM)), 0.4),
        (optax.named_chain(("clip", optax.clip(1)), ("adam", ADAM)), 0.4),
        (optax.MultiSteps(ADAM, 4), 0.85),
        (optax.partition({True: ADAM, False: optax.chain(optax.clip(1), ADAM)}, MASK), 0.4),
    ],
)
def test_last_stage_of_optax_chain_keeps_remainder(tx, expected):
    assert (train_weights(tx, jnp.bfloat16) == jnp.bfloat16(expected)).all()


def test_later_stage_is_allowed_when_remainder_is_disabled():
    tx = optax.chain(jo.keep_remainder(jo.sgd(0.5), enabled=False), optax.scale(0.5))
    assert (train_weights(tx, jnp.bfloat16, 2) == 0.5).all()
