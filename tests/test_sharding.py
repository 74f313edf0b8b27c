"""Optimizers on sharded parameters match a single device and preserve each parameter's sharding."""

import contextlib
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxopt_lite as jo
from tests.helpers import (
    assert_close,
    assert_equal,
    build_optimizer,
    compile_step,
    every_optimizer,
    flatten_by_path,
    make_gradients,
    make_random_tree,
    run_steps,
)

SHAPES = {
    "up": {"kernel": (32, 640), "bias": (640,)},
    "down": {"kernel": (640, 32)},
    "a": (8, 8),
    "b_": {"kernel": (8, 8)},
}
SPECS_BY_LAYOUT = {
    "data": jax.tree.map(lambda _: P(), SHAPES, is_leaf=lambda node: type(node) is tuple),
    "fsdp": jax.tree.map(lambda _: P(("x", "y")), SHAPES, is_leaf=lambda node: type(node) is tuple),
    "tensor": {
        "up": {"kernel": P("x", "y"), "bias": P("y")},
        "down": {"kernel": P("y", "x")},
        "a": P("x"),
        "b_": {"kernel": P(None, "y")},
    },
}
MESH_KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


def make_mesh(kind):
    return jax.make_mesh((2, 4), ("x", "y"), axis_types=(kind, kind), devices=jax.devices("cpu"))


def shard_tree(tree, mesh, layout):
    return jax.tree.map(lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec)), tree, SPECS_BY_LAYOUT[layout])


def assert_sharded_like_params(tree, params):
    """Check each array in `tree` that has a parameter's shape and whose path ends with that parameter's path."""
    for path, x in flatten_by_path(tree).items():
        for param_path, param in flatten_by_path(params).items():
            if f"/{path}".endswith(f"/{param_path}") and x.shape == param.shape:
                assert x.sharding.is_equivalent_to(param.sharding, x.ndim), path


def assert_matches_unsharded(tx, kind, layout, dtype=jnp.float32, gathers=False, tolerance=1e-5):
    """Compare two sharded steps with a single device. Unless `gathers` is set, the step must have no all-gather."""
    params = make_random_tree(0, SHAPES, dtype)
    grads = make_gradients(params, 2)
    expected, _ = run_steps(tx, jax.device_put(params, jax.devices("cpu")[0]), grads)
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        params = shard_tree(jax.device_get(params), mesh, layout)
        eager_state = tx.init(params)
        jitted_state = jax.jit(tx.init)(params)
        sharded_grads = [shard_tree(step_grads, mesh, layout) for step_grads in grads]
        actual, final_state = run_steps(tx, params, sharded_grads, jitted_state)
        if not gathers:
            assert "all-gather" not in compile_step(tx, params, jitted_state).as_text()
    assert_close(actual, expected, tolerance)
    for tree in (eager_state, jitted_state, final_state, actual):
        assert_sharded_like_params(tree, params)


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
@MESH_KINDS
def test_tensor_parallel_optimizer_matches_unsharded(name, kind):
    options = {"max_precondition_size": 32} if name == "soap" else {}
    tolerance = 1e-4 if name == "soap" else 1e-5
    tx = build_optimizer(name, clip_norm=1.0, **options)
    assert_matches_unsharded(tx, kind, "tensor", gathers=name in ("muon", "shampoo", "soap"), tolerance=tolerance)


@pytest.mark.slow
@MESH_KINDS
@pytest.mark.parametrize("layout", SPECS_BY_LAYOUT)
def test_sharded_wrappers_and_int8_moments_match_unsharded(kind, layout):
    lamb = build_optimizer("lamb", clip_norm=1.0)
    assert_matches_unsharded(jo.average_params(jo.skip_nonfinite(jo.accumulate(lamb, 2)), 0.9), kind, layout)
    assert_matches_unsharded(jo.low_memory(jo.adamw(0.01)), kind, layout, jnp.bfloat16)


@pytest.mark.parametrize("tx", [jo.adamw(0.01), jo.schedule_free_adamw(0.01)], ids=repr)
def test_elementwise_optimizer_compiles_without_collectives(tx):
    params = shard_tree(make_random_tree(0, SHAPES, jnp.bfloat16), make_mesh(AxisType.Auto), "fsdp")
    assert "all-" not in compile_step(tx, params, tx.init(params)).as_text()


@pytest.mark.slow_after_first_case
@MESH_KINDS
@pytest.mark.parametrize("use_mesh_context", [True, False])
def test_muon_preserves_different_shardings_of_same_shape_layers(kind, use_mesh_context):
    tx = jo.muon(0.01, matrix_mask=None)
    mesh = make_mesh(kind)
    params = make_random_tree(0, {f"block_{i}": {"mlp": {"kernel": (12, 20)}} for i in range(9)})
    kernel_specs = (P("x"), P(None, "y"), P()) * 3
    specs = {key: {"mlp": {"kernel": spec}} for key, spec in zip(params, kernel_specs, strict=True)}
    sharded_params = jax.device_put(params, jax.tree.map(partial(jax.NamedSharding, mesh), specs))
    with jax.set_mesh(mesh) if use_mesh_context else contextlib.nullcontext():
        actual, state = run_steps(tx, sharded_params, [sharded_params])
        output_shardings = compile_step(tx, sharded_params, state).output_shardings[0]
    assert_close(actual, run_steps(tx, params, [params])[0])
    for path, x in flatten_by_path(actual).items():
        moment = flatten_by_path(state["muon"]["mu"])[path]
        expected_sharding = flatten_by_path(sharded_params)[path].sharding
        for sharding in (x.sharding, moment.sharding, flatten_by_path(output_shardings)[path]):
            assert sharding.is_equivalent_to(expected_sharding, 2), path


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", ["lamb", "lars"])
def test_norms_in_shard_map_count_replicated_leaf_once(name):
    params = make_random_tree()
    mesh = jax.make_mesh((8,), ("x",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu"))
    specs = jax.tree.map(lambda _: P(), params) | {"hidden": {"kernel": P("x"), "bias": P()}}
    grads = make_gradients(params, 5)
    grads[1]["hidden"]["kernel"][0, 0] = np.nan

    def build_wrapped_optimizer(**shard_options):
        accumulating_tx = jo.accumulate(build_optimizer(name, clip_norm=1.0, **shard_options), 2)
        return jo.skip_nonfinite(accumulating_tx, axis_name=shard_options.get("axis_name"))

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=(specs, [specs] * 5), out_specs=(specs, P()))
    def train_shards(params, grads):
        tx = build_wrapped_optimizer(axis_name="x", sharded=jo.select("hidden/kernel"))
        params, state = run_steps(tx, params, grads)
        return params, jo.metrics(state)

    expected, state = run_steps(build_wrapped_optimizer(), params, grads)
    assert_close(train_shards(jax.device_get(params), grads), (expected, jo.metrics(state)))


@pytest.mark.slow
def test_restore_reshards_state_to_match_params():
    tx = jo.low_memory(jo.adam(0.1))
    params = make_random_tree(0, SHAPES)
    fsdp_params = shard_tree(params, make_mesh(AxisType.Auto), "fsdp")
    tensor_params = shard_tree(params, make_mesh(AxisType.Auto), "tensor")
    _, saved_state = run_steps(tx, fsdp_params, [fsdp_params])
    state = jo.restore(tx, tensor_params, saved_state)
    assert_equal(state, saved_state)
    expected_sharding = tensor_params["up"]["kernel"].sharding
    assert state["adam"]["nu_codes"]["up"]["kernel"].sharding.is_equivalent_to(expected_sharding, 2)
    assert run_steps(tx, tensor_params, [tensor_params], state)[1]["step"] == 2


@pytest.mark.slow
def test_two_process_training_matches_single_device():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.distributed_worker", address]
    workers = [
        subprocess.Popen([*command, rank], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)
        for rank in ("0", "1")
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for output in outputs:
        assert "matches single device" in output
