"""Resuming from msgpack and Orbax checkpoints, with the same optimizer or a modified one."""

import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization

import jaxopt_lite as jo
from tests import format_1
from tests.helpers import (
    assert_close,
    assert_equal,
    build_optimizer,
    every_optimizer,
    flatten_by_path,
    get_exact_weights,
    make_gradients,
    make_random_tree,
    run_steps,
)
from tests.test_ecosystem import Net

GROUPED_TX = jo.groups(head=("head", jo.adafactor(0.01)), norm=("norm", optax.adam(0.01)), default=jo.nadam(0.01))
WRAPPED_TX = jo.reduce_on_plateau(
    jo.skip_nonfinite(
        jo.low_memory(
            jo.accumulate(jo.average_params(jo.optimizer("adamw", jo.schedules.cosine(0.1, 9), clip_norm=1.0), 0.9), 2)
        )
    )
)


def reload_with_msgpack(tree):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


def reload_with_orbax(tree, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory)


def resume_saved_runs(directory):
    """Resume from both checkpoints in `directory`, and write the results there. Runs in a subprocess."""
    msgpack_checkpoint = serialization.msgpack_restore((directory / "msgpack").read_bytes())
    orbax_checkpoint = ocp.StandardCheckpointer().restore(directory / "orbax")
    results = []
    for checkpoint in (jax.tree.map(jnp.asarray, msgpack_checkpoint), orbax_checkpoint):
        params = checkpoint["params"]
        state = jo.restore(WRAPPED_TX, params, checkpoint["state"])
        results.append(run_steps(WRAPPED_TX, params, make_gradients(params, 7)[3:], state))
    (directory / "results").write_bytes(serialization.to_bytes(results))


@pytest.mark.slow
def test_run_resumes_mid_accumulation_in_a_new_process_bit_for_bit(tmp_path):
    params = make_random_tree(dtype=jnp.bfloat16)
    grads = make_gradients(params, 7)
    saved_params, saved_state = run_steps(WRAPPED_TX, params, grads[:3])
    checkpoint = {"params": saved_params, "state": saved_state}
    (tmp_path / "msgpack").write_bytes(serialization.to_bytes(checkpoint))
    reload_with_orbax(checkpoint, tmp_path / "orbax")
    code = f"from tests.test_checkpoints import *; resume_saved_runs(Path({str(tmp_path)!r}))"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
    results = serialization.msgpack_restore((tmp_path / "results").read_bytes())
    assert_equal(results, [run_steps(WRAPPED_TX, params, grads)] * 2)


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
def test_low_memory_optimizer_resumes_with_boxed_params(name):
    tx = jo.low_memory(build_optimizer(name))
    params = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), make_random_tree(dtype=jnp.bfloat16))
    grads = make_gradients(params, 4)
    saved_params, state = run_steps(tx, params, grads[:2])
    restored = jo.restore(tx, saved_params, reload_with_msgpack(state))
    chex.assert_trees_all_equal_structs(restored, state)
    assert_equal(run_steps(tx, saved_params, grads[2:], restored), run_steps(tx, params, grads))


def test_groups_with_an_optax_stage_restore_onto_nnx_params(tmp_path):
    params = nnx.state(Net(), nnx.Param)
    state = run_steps(GROUPED_TX, params, make_gradients(params, 2))[1]
    assert_equal(jo.restore(GROUPED_TX, params, reload_with_orbax(state, tmp_path / "state")), state)


@pytest.mark.parametrize(
    "tx",
    [
        jo.optimizer("adam", jo.schedules.constant(0.1), clip_norm=1e9, mask="head"),
        jo.groups(head=("head", jo.adam(0.1)), default=jo.adam(0.1)),
        jo.skip_nonfinite(jo.named("main", jo.adam(0.1))),
    ],
)
def test_restore_converts_to_an_equivalent_chain_and_back(tx):
    params = make_random_tree()
    adam = jo.adam(0.1)
    grads = make_gradients(params, 6)
    state = None
    expected = run_steps(adam, params, grads)[0]
    for index, current_tx in enumerate((adam, tx, adam)):
        if state is not None:
            state = jo.restore(current_tx, params, reload_with_msgpack(state))
        params, state = run_steps(current_tx, params, grads[2 * index : 2 * index + 2], state)
    assert_close(params, expected)


@pytest.mark.parametrize("moments", ["bfloat16", "int8"])
def test_restore_converts_to_a_low_memory_format_and_back(moments):
    tx = jo.adam(0.1)
    params = make_random_tree(dtype=jnp.bfloat16)
    params, state = run_steps(tx, params, make_gradients(params, 3))
    low_memory_state = jo.restore(jo.low_memory(tx, moments=moments), params, state)
    assert low_memory_state["remainder_int8"]["head"]["kernel"].dtype == jnp.int8
    restored = jo.restore(tx, params, reload_with_msgpack(low_memory_state))
    chex.assert_trees_all_close(flatten_by_path(restored["adam"]), flatten_by_path(state["adam"]), rtol=0.125)
    # An int8 remainder saturates at half a ULP, so it can lose the rounding error of the last step, of size 0.1.
    chex.assert_trees_all_close(
        get_exact_weights(params, restored), get_exact_weights(params, state), rtol=2**-12, atol=2**-12
    )


def test_restore_needs_flags_to_drop_or_reinitialize_entries():
    params = make_random_tree()
    tx = jo.adam(0.1)
    saved = run_steps(tx, params, [params])[1]
    new_params = {"hidden": params["hidden"], "head": {"kernel": jnp.ones((16, 5))}, "new": jnp.ones(2)}
    with pytest.raises(
        ValueError, match=r"Missing.*adam/mu/new.*\n.*head/kernel: \(16, 4\).*\nUnexpected.*adam/nu/norm/scale"
    ):
        jo.restore(tx, new_params, saved)
    state = jo.restore(tx, new_params, saved, allow_missing=True, allow_unused=True)
    assert_equal(state["adam"]["mu"]["hidden"], saved["adam"]["mu"]["hidden"])
    assert not state["adam"]["mu"]["head"]["kernel"].any()
    with pytest.raises(ValueError, match="from_optax"):
        jo.restore(tx, params, optax.adam(0.1).init(params))


def test_restore_migrates_format_1_state():
    saved = serialization.msgpack_restore((Path(__file__).parent / "data/state_format_1.msgpack").read_bytes())
    params = jax.tree.map(jnp.asarray, saved["params"])
    for run_name, tx in (("long_run", WRAPPED_TX), ("grouped", GROUPED_TX)):
        saved_state = saved[run_name]["state"]
        state = jo.restore(tx, params, saved_state)
        restored_buffers = {np.asarray(x).tobytes() for x in flatten_by_path(state).values()}
        changed_paths = [
            path for path, x in flatten_by_path(saved_state).items() if x.tobytes() not in restored_buffers
        ]
        expected_paths = ["default/nadam/mu_product"] if run_name == "grouped" else []
        assert [path for path in changed_paths if not path.startswith("remainder/")] == expected_paths
        format_1.assert_remainders_preserved(params, saved_state, state)
        assert_close(run_steps(tx, params, make_gradients(params, 1), state)[0], saved[run_name]["next"], 1e-2)
    # The quantized moments decode to the values that the saving version decoded.
    decoded = jo.restore(jo.adam(0.1), params, saved["long_run"]["state"], allow_unused=True)["adam"]
    assert_equal(decoded | {"leaf_steps": None}, saved["decoded"])
