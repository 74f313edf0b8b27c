"""Loading and migrating states that version 0.2.0 saved."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxopt_lite as jo
from tests import format_2
from tests.helpers import assert_close, assert_equal, flatten_by_path, get_exact_weights

SAVED_RUNS = serialization.msgpack_restore(format_2.DATA_PATH.read_bytes())


@pytest.mark.optimizer_product
@pytest.mark.parametrize("name", [name for name in format_2.FLOAT32_RUNS if name != "auto"])
def test_float32_state_loads_with_init_as_template(name):
    tx = format_2.FLOAT32_RUNS[name]
    saved = SAVED_RUNS[name]
    template = tx.init(saved["params"])
    state = serialization.from_state_dict(template, saved["state"])
    assert flatten_by_path(template).keys() == flatten_by_path(saved["state"]).keys()
    chex.assert_trees_all_equal_shapes_and_dtypes(state, template)
    assert_equal(jo.restore(tx, saved["params"], saved["state"]), state)
    assert_close(format_2.continue_run(tx, saved["params"], state), saved["next"])


def test_restore_drops_only_the_unused_weight_decay_metric_of_auto():
    tx = format_2.FLOAT32_RUNS["auto"]
    saved = SAVED_RUNS["auto"]
    state = jo.restore(tx, saved["params"], saved["state"])
    expected = flatten_by_path(saved["state"])
    del expected["last_scheduled/weight_decay_2"]
    assert_equal(state, expected)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(saved["params"]))
    assert_close(format_2.continue_run(tx, saved["params"], state), saved["next"])


@pytest.mark.parametrize("remainder", ["bfloat16", "int8"])
@pytest.mark.parametrize("name", format_2.REMAINDER_RUNS)
def test_restore_migrates_remainder(name, remainder):
    saved = SAVED_RUNS[name]
    tx = jo.low_memory(jo.adamw(2e-5), moments="float32", remainder=remainder)
    params = jax.tree.map(jnp.asarray, saved["params"])
    state = jo.restore(tx, params, saved["state"])
    assert_equal(state["adam"], saved["state"]["adam"])
    weight = np.float64(params["kernel"])
    dtype_info = jnp.finfo(params["kernel"].dtype)
    expected = np.float64(saved["exact"]["kernel"]) - weight
    actual = np.float64(get_exact_weights(params, state)["kernel"]) - weight
    ulp = 2 ** np.floor(np.log2(np.maximum(abs(weight + expected), float(dtype_info.tiny)))) * float(dtype_info.eps)
    assert np.count_nonzero(expected) > 100
    # Format 2 could exceed half a ULP after a step larger than the weight. That remainder saturates.
    is_in_range = abs(expected) < 0.49 * ulp
    tolerance = ulp * (2**-9 if remainder == "int8" else 0)
    assert (abs(actual - expected) <= tolerance)[is_in_range].all()
    assert (actual * np.sign(expected) > 0.24 * ulp)[~is_in_range].all()


@pytest.mark.parametrize("name", format_2.REMAINDER_RUNS)
def test_update_rejects_unmigrated_remainder(name):
    saved = SAVED_RUNS[name]
    tx = format_2.REMAINDER_RUNS[name][1]
    with pytest.raises(ValueError, match=r"version 0\.2.*jo\.restore"):
        tx.update(saved["params"], saved["state"], saved["params"])


@pytest.mark.parametrize("key", ["remainder", "remainder_int16"])
def test_restore_rejects_remainder_cast_to_float32(key):
    saved = SAVED_RUNS["bfloat16-float32"]
    tx = jo.adamw(2e-5)
    state = dict(saved["state"])
    state[key] = jax.tree.map(np.float32, state.pop("remainder"))
    with pytest.raises(ValueError, match="has been cast to float32"):
        jo.restore(tx, saved["params"], state)
