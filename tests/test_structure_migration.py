"""States of version 0.2.0 for leaves whose routing or matrix axes have changed."""

import jax
import numpy as np
import pytest
from flax import serialization

import jaxopt_lite as jo
from tests.helpers import assert_close, assert_equal, flatten_by_path
from tests.structure_format_2 import ADAPTER_SHAPES, DATA_PATH, EXPERT_SHAPES, MUON, RUNS, STEP_COUNT, make_arrays

SAVED_RUNS = serialization.msgpack_restore(DATA_PATH.read_bytes())
UNCHANGED_PATHS = {"dense/kernel", "lm_head/kernel"}


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("run_name", RUNS)
def test_restored_run_continues_in_the_same_direction(run_name):
    tx, shapes = RUNS[run_name]
    if "mixer" in shapes:
        tx = jo.annotate(tx, "mixer", in_axes=-2, out_axes=-1)
    params = make_arrays(shapes, 0)
    state = jo.restore(tx, params, SAVED_RUNS[run_name]["state"])
    step_counts = {int(x) for path, steps in flatten_by_path(state).items() if "leaf_steps" in path for x in steps}
    assert step_counts == {STEP_COUNT}
    updates = tx.update(make_arrays(shapes, STEP_COUNT + 1), state, params)[0]
    for path, expected in SAVED_RUNS[run_name]["next"].items():
        if path in UNCHANGED_PATHS:
            assert_close(updates[path], expected, 1e-3)
        else:
            actual_norm = np.linalg.norm(updates[path])
            expected_norm = np.linalg.norm(expected)
            assert np.vdot(updates[path], expected) > 0.6 * actual_norm * expected_norm, path
            assert 1 / 3 < actual_norm / expected_norm < 3, path


@pytest.mark.parametrize("run_name", ["muon_adapters", "muon_nested", "muon_groups", "shampoo", "soap", "auto"])
def test_restored_momentum_is_the_average_of_the_gradients(run_name):
    tx, shapes = RUNS[run_name]
    state = flatten_by_path(jo.restore(tx, make_arrays(shapes, 0), SAVED_RUNS[run_name]["state"]))
    expected = dict.fromkeys(shapes, 0)
    for seed in range(1, STEP_COUNT + 1):
        gradients = make_arrays(shapes, seed)
        scale = 1 / jo.global_norm(gradients) if run_name == "auto" else 1
        expected = {path: 0.9 * expected[path] + 0.1 * scale * x for path, x in gradients.items()}
    for path in shapes.keys() - UNCHANGED_PATHS:
        (momentum,) = (x for key, x in state.items() if key.endswith(f"/mu/{path}"))
        assert_close(momentum, expected[path], 1e-4)


@pytest.mark.parametrize("run_name", ["muon_nested", "soap", "auto"])
def test_migration_leaves_a_current_state_unchanged(run_name):
    tx, shapes = RUNS[run_name]
    params = make_arrays(shapes, 0)
    state = tx.update(params, tx.init(params), params)[1]
    assert_equal(jo.restore(tx, params, jax.device_get(state)), state)


def test_state_of_another_optimizer_or_block_size_is_not_migrated():
    params = make_arrays(ADAPTER_SHAPES, 0)
    with pytest.raises(ValueError, match="muon/mu/dense/kernel"):
        jo.restore(MUON, params, jo.adamw(0.01).init(params))
    params = make_arrays(EXPERT_SHAPES, 0)
    with pytest.raises(ValueError, match="in_gram/moe_block/wo"):
        jo.restore(jo.shampoo(0.01, block_size=2), params, jo.shampoo(0.01).init(params))
