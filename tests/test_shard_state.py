"""`shard_state` partitions the optimizer state over a mesh axis and preserves the parameters' sharding."""

import contextlib

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxopt_lite as jo
from tests.helpers import (
    assert_close,
    build_optimizer,
    every_optimizer,
    flatten_by_path,
    make_gradients,
    make_random_tree,
    run_steps,
)
from tests.test_sharding import MESH_KINDS, make_mesh

SHAPES = {"up": {"kernel": (32, 64), "bias": (64,)}, "down": {"kernel": (64, 32)}, "odd": {"kernel": (33, 64)}}
REPLICATED = P()


def shard_matrices(mesh, tree, spec):
    """Shard each matrix in `tree` by `spec`, and replicate the vectors and scalars."""
    return jax.tree.map(lambda x: jax.device_put(x, jax.NamedSharding(mesh, spec if x.ndim > 1 else REPLICATED)), tree)


def get_per_device_fraction(state):
    """Return the fraction of the bytes of `state` that one device stores."""
    arrays = jax.tree.leaves(state)
    return sum(x.addressable_shards[0].data.nbytes for x in arrays) / sum(x.nbytes for x in arrays)


def run_steps_checking_shardings(tx, params, state, grads):
    """Run jitted steps, and assert that each array of at least 32 elements ends with its initial sharding."""

    @jax.jit
    def run_step(params, state, step_grads):
        return run_steps(tx, params, [step_grads], state, optax.apply_updates)

    initial_arrays = flatten_by_path((params, state))
    for step_grads in grads:
        params, state = run_step(params, state, step_grads)
    for path, x in flatten_by_path((params, state)).items():
        assert x.size < 32 or x.sharding.is_equivalent_to(initial_arrays[path].sharding, x.ndim), path
    return params, state


def assert_shards_state(
    base_tx, kind, spec=REPLICATED, dtype=jnp.float32, jit_init=False, use_mesh_context=True, max_fraction=0.27
):
    """Check that `shard_state(base_tx)` matches `base_tx`, with less than `max_fraction` of the state per device."""
    params = make_random_tree(0, SHAPES, dtype)
    grads = make_gradients(params, 3)
    expected, _ = run_steps(base_tx, params, grads)
    mesh = make_mesh(kind)
    params, grads = shard_matrices(mesh, (params, grads), spec)
    tx = jo.shard_state(base_tx, "y")
    init = jax.jit(tx.init) if jit_init else tx.init
    with jax.set_mesh(mesh) if use_mesh_context else contextlib.nullcontext():
        params, state = run_steps_checking_shardings(tx, params, init(params), grads)
        assert get_per_device_fraction(state) < max_fraction
        assert get_per_device_fraction(jo.restore(tx, params, jax.device_get(state))) < max_fraction
    float32_tolerance = 2e-3 if "soap" in repr(base_tx) else 1e-4
    assert_close(params, expected, 2e-2 if dtype == jnp.bfloat16 else float32_tolerance)


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@MESH_KINDS
@every_optimizer
def test_shard_state_partitions_state_and_keeps_params_replicated(name, kind):
    # Adafactor and SOAP store arrays that span only the axis of size 33, which the 4 devices do not divide.
    max_fraction = {"adafactor": 0.7, "soap": 0.3}.get(name, 0.27)
    assert_shards_state(build_optimizer(name, clip_norm=1.0), kind, max_fraction=max_fraction)


@pytest.mark.slow_after_first_case
@MESH_KINDS
@pytest.mark.parametrize("jit_init", [False, True])
@pytest.mark.parametrize("use_mesh_context", [False, True])
def test_shard_state_composes_with_tensor_parallelism(kind, jit_init, use_mesh_context):
    assert_shards_state(
        jo.adamw(0.01),
        kind,
        P(None, "x"),
        jit_init=jit_init,
        use_mesh_context=use_mesh_context,
        max_fraction=0.26 if jit_init else 0.14,
    )


@pytest.mark.slow
@MESH_KINDS
@pytest.mark.parametrize(
    "base_tx",
    [
        jo.low_memory(jo.adamw(0.01)),
        jo.monitor(jo.skip_spikes(jo.average_params(jo.accumulate(jo.adamw(0.01), 2), 0.9))),
        jo.keep_remainder(optax.adamw(0.01)),
        jo.groups(a=("up", jo.lion(0.01)), default=jo.auto(10, pretrained=True)),
    ],
    ids=["low_memory", "wrappers", "optax", "groups"],
)
def test_shard_state_partitions_wrapper_state_of_bfloat16_params(base_tx, kind):
    assert_shards_state(base_tx, kind, dtype=jnp.bfloat16, jit_init=True, max_fraction=0.3)


@MESH_KINDS
def test_manually_sharded_state_keeps_params_replicated(kind):
    tx = jo.adamw(0.01)
    params = make_random_tree(0, SHAPES)
    grads = make_gradients(params, 2)
    expected, _ = run_steps(tx, params, grads)
    mesh = make_mesh(kind)
    state = shard_matrices(mesh, tx.init(params), P(None, "y"))
    if kind == AxisType.Auto:
        tx = jo.shard_state(tx, "y")
    with jax.set_mesh(mesh):
        params, grads = shard_matrices(mesh, (params, grads), REPLICATED)
        actual, _ = run_steps_checking_shardings(tx, params, state, grads)
        assert_close(actual, expected)


def test_several_steps_in_one_jit_keep_params_replicated():
    params = shard_matrices(make_mesh(AxisType.Auto), make_random_tree(0, SHAPES), REPLICATED)
    tx = jo.shard_state(jo.lamb(0.01), "y")

    @jax.jit
    def run_two_steps(params, state):
        return run_steps(tx, params, [params, params], state)[0]

    assert all(x.is_fully_replicated for x in jax.tree.leaves(run_two_steps(params, tx.init(params))))


def test_shard_state_rejects_missing_mesh_axis():
    params = make_random_tree(0, SHAPES)
    for tree in (params, shard_matrices(make_mesh(AxisType.Auto), params, REPLICATED)):
        with pytest.raises(ValueError, match="a mesh with the axis 'data'"):
            jo.shard_state(jo.adam(0.1), "data").init(tree)
