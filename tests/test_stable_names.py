"""Strings that users store or import. A rename in the source must not change any of them."""

import jax
import jax.numpy as jnp
import pytest

import jaxopt_lite as jo
from jaxopt_lite.config import _get_builders
from jaxopt_lite.precision.bits import create_seed

PARAMS = {"hidden": {"kernel": jnp.ones((8, 8))}, "head": {"kernel": jnp.ones((8, 4))}}
SGD = jo.sgd(0.1)

STATE_KEYS = [
    (jo.scale_by_adam(amsgrad=True), "adam", "leaf_steps mu nu nu_max"),
    (jo.scale_by_nadam(), "nadam", "leaf_steps mu mu_product nu"),
    (jo.scale_by_radam(), "radam", "leaf_steps mu nu"),
    (jo.scale_by_adamax(), "adamax", "leaf_steps mu nu"),
    (jo.scale_by_adagrad(), "adagrad", "leaf_steps sum_of_squares"),
    (jo.scale_by_adadelta(), "adadelta", "e_g e_x leaf_steps"),
    (jo.scale_by_rmsprop(centered=True), "rmsprop", "leaf_steps mu nu"),
    (jo.scale_by_adafactor(), "adafactor", "leaf_steps v_col v_row"),
    (jo.scale_by_adafactor(factored=False), "adafactor", "leaf_steps v"),
    (jo.scale_by_relative_step(0.1, momentum=0.9), "relative_step", "leaf_steps mu"),
    (jo.scale_by_lion(), "lion", "leaf_steps mu"),
    (jo.scale_by_muon(), "muon", "leaf_steps mu"),
    (jo.scale_by_layer_size(), "layer_size", "first_rms leaf_steps"),
    (jo.scale_by_schedule_free(0.1), "schedule_free", "leaf_steps max_lr to_average weight_sum"),
    (jo.scale_by_shampoo(), "shampoo", "in_gram in_root leaf_steps mu out_gram out_root"),
    (jo.scale_by_soap(), "soap", "in_basis in_gram leaf_steps mu nu out_basis out_gram"),
    (jo.trace(0.9), "trace", "leaf_steps trace"),
    (jo.rmsprop(0.1, momentum=0.9), "trace_of_direction", "leaf_steps trace"),
    (jo.lars(0.1), "trace_of_step", "leaf_steps trace"),
    (jo.low_memory(jo.scale_by_lion()), "lion", "leaf_steps mu_codes mu_column_scale mu_row_scale"),
    (jo.accumulate(SGD, 2), "accumulate", "count mean weight"),
    (jo.average_params(SGD, 0.9), "average_params", "average leaf_steps total_weight"),
    (jo.reduce_on_plateau(SGD), "reduce_on_plateau", "bad_values best cooldown scale"),
    (jo.search_rate(SGD, 10), "search_rate", "found scale"),
    (jo.search_rate(SGD, 10), "last_step", "leaf_steps update"),
    (jo.skip_spikes(SGD), "skip_spikes", "norms"),
]

CONFIG_TYPES = """
accumulate adadelta adafactor adagrad adam adamax adamw add_decayed_weights all_but annotate auto average_params both
chain clip_by_global_norm clip_by_value constant cool_down cosine cosine_restarts cyclic decay_mask either exponential
freeze groups hidden_weights identity inverse_sqrt join keep_remainder lamb lars layer_decay linear lion low_memory
monitor muon nadam named one_cycle optimizer orthogonalize per_leaf piecewise polynomial radam read_model
reduce_on_plateau rmsprop scale scale_by_adadelta scale_by_adafactor scale_by_adagrad scale_by_adam scale_by_adamax
scale_by_layer_size scale_by_learning_rate scale_by_lion scale_by_muon scale_by_nadam scale_by_radam
scale_by_relative_step scale_by_rmsprop scale_by_schedule_free scale_by_shampoo scale_by_soap scale_by_trust_ratio
schedule_free_adamw search_rate select sgd shampoo shard_state skip_nonfinite skip_spikes soap split_complex step_decay
trace warmup warmup_cosine warmup_stable_decay
"""


@pytest.mark.parametrize(("tx", "key", "expected"), STATE_KEYS, ids=[key for _, key, _ in STATE_KEYS])
def test_state_keys_of_each_transform(tx, key, expected):
    assert sorted(jax.eval_shape(tx.init, PARAMS)[key]) == expected.split()


def test_top_level_state_keys():
    tx = jo.monitor(jo.skip_nonfinite(jo.sgd(0.1, weight_decay=jo.schedules.constant(0.1))))
    state = jax.eval_shape(tx.init, jnp.ones((2, 2), jnp.bfloat16))
    assert set(state) == {
        "consecutive_skips", "grad_norm", "last_learning_rate", "last_scheduled", "layer_rms", "param_norm",
        "remainder_int16", "skipped_steps", "step", "update_norm",
    }  # fmt: skip


def test_subclass_of_builtin_rule_gets_its_own_state_key():
    class scale_by_variant(jo.scale_by_lion):
        pass

    assert set(jax.eval_shape(scale_by_variant().init, PARAMS)) == {"step", "variant"}


def test_public_functions_and_classes_have_their_exported_names():
    exported = {name: getattr(jo, name) for name in jo.__all__ if name.islower() and name != "hidden_weights"}
    assert {name: value.__name__.rpartition(".")[2] for name, value in exported.items()} == {x: x for x in exported}


def test_config_types():
    assert sorted(_get_builders()) == CONFIG_TYPES.split()


def test_config_types_of_selector_operators():
    config = jo.to_config(~jo.select("a") & jo.select("b") | jo.select("c"))
    assert (config["type"], config["left"]["type"], config["left"]["left"]["type"]) == ("either", "both", "all_but")


def test_config_keys_of_read_model():
    finding = {
        "path": "kernel", "shape": [2, 3, 4], "stack": [0], "inputs": [1], "outputs": [2], "below": 1, "head": True,
        "depthwise": True, "is_ambiguous": True,
    }  # fmt: skip
    config = {"type": "read_model", "findings": [finding]}
    assert jo.to_config(jo.from_config(config)) == config


@pytest.mark.parametrize(("name", "expected"), [("mu", 2357981137), ("remainder", 163661605)])
def test_rounding_seeds(name, expected):
    assert create_seed(name, 3).item() == expected


def test_stochastic_rounding_uses_the_released_seeds():
    """A resumed run rounds as the uninterrupted run does only if the seeds of moments and remainders are unchanged."""
    tx, params = jo.low_memory(jo.sgd(2.0**-17, momentum=0.9), moments="bfloat16"), jnp.ones(6, jnp.bfloat16)
    state = tx.init(params)
    for _ in range(4):
        _, state = tx.update(jnp.arange(1, 7, dtype=jnp.bfloat16), state, params)
    assert state["trace"]["trace"].tolist() == [3.4375, 6.875, 10.3125, 13.75, 17.125, 20.625]
    assert state["remainder_int8"].tolist() == [-5, -10, -15, -18, -23, -27]
