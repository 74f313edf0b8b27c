"""Inside `shard_map`, a transformation that is not elementwise gives the correct result or raises."""

import jax
import jax.numpy as jnp
import pytest
from jax import P

import jaxopt_lite as jo
from tests.helpers import assert_close, make_random_tree, run_steps, scan_steps

MESH = jax.make_mesh((2, 4), ("x", "y"), axis_types=(jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu"))
UNSHARDED_LEAF_BUILDERS = {
    "muon": lambda **options: jo.muon(0.1, matrix_mask=None, **options),
    "shampoo": lambda **options: jo.shampoo(0.1, **options),
    "auto": lambda **options: jo.auto(9, pretrained=True, **options),
    "soap": lambda **options: jo.soap(0.1, max_precondition_size=4, **options),
    "adafactor": lambda **options: jo.adafactor(0.1, **options),
    "int8": lambda **options: jo.low_memory(jo.adam(0.1), **options),
}
ALL_REDUCE_BUILDERS = {
    "clip": lambda **options: jo.optimizer("sgd", 0.1, clip_norm=1.0, **options),
    "lamb": lambda **options: jo.lamb(0.1, **options),
    "lars": lambda **options: jo.lars(10.0, **options),
    "skip": lambda **options: jo.skip_nonfinite(jo.sgd(0.1), **options),
}
BUILDERS = UNSHARDED_LEAF_BUILDERS | ALL_REDUCE_BUILDERS
KERNEL = jax.device_get(make_random_tree(0, (8, 4)))


def train_kernel(tx, kernel):
    grads = {"kernel": jnp.stack([kernel, jnp.sin(kernel)] * 2)}
    params, _ = scan_steps(jo.accumulate(tx, 2), {"kernel": kernel}, grads)
    return params["kernel"]


def train_in_shard_map(tx, spec, **options):
    train_shards = jax.shard_map(lambda x: train_kernel(tx, x), mesh=MESH, in_specs=spec, out_specs=spec, **options)
    return jax.jit(train_shards)(KERNEL)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", BUILDERS)
def test_sharded_leaf_is_rejected_unless_training_is_device_local(name):
    build_tx = BUILDERS[name]
    with pytest.raises(ValueError, match=r"axis_name=\(\)"):
        train_in_shard_map(build_tx(), P("x"))
    expected_device_local = jnp.concatenate([train_kernel(build_tx(), shard) for shard in jnp.split(KERNEL, 2)])
    assert_close(train_in_shard_map(build_tx(axis_name=()), P("x")), expected_device_local, 1e-4)
    assert_close(train_in_shard_map(build_tx(), P()), train_kernel(build_tx(), KERNEL), 1e-4)


@pytest.mark.parametrize("name", UNSHARDED_LEAF_BUILDERS)
def test_transformation_that_needs_unsharded_leaves_rejects_axis_name(name):
    with pytest.raises(ValueError, match="cannot reduce across shards"):
        UNSHARDED_LEAF_BUILDERS[name](axis_name="x")


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", ALL_REDUCE_BUILDERS)
def test_all_reduce_covers_mesh_axes_that_shard_the_leaf(name):
    build_tx = ALL_REDUCE_BUILDERS[name]
    expected = train_kernel(build_tx(), KERNEL)
    for spec in (P(), P("x"), P("x", "y")):
        assert_close(train_in_shard_map(build_tx(axis_name=("x", "y")), spec), expected)
    assert_close(train_in_shard_map(build_tx(axis_name="x"), P("x"), check_vma=False), expected)
    with pytest.raises(ValueError, match=r"axis_name=\('x', 'y'\)"):
        train_in_shard_map(build_tx(axis_name="x"), P("x", "y"))


@pytest.mark.parametrize(("spec", "magnitude"), [(P(), 1.0), (P("x"), 1e25)])
def test_global_norm_is_correct_for_replicated_and_overflowing_gradients(spec, magnitude):
    def compute_grad_norm(grads):
        _, state = run_steps(jo.clip_by_global_norm(1.0, axis_name="x"), grads, [grads])
        return jo.metrics(state)["grad_norm"]

    grads = jnp.array([3.0, 4.0]) * magnitude
    grad_norm = jax.shard_map(compute_grad_norm, mesh=MESH, in_specs=spec, out_specs=P())(grads)
    assert_close(grad_norm / magnitude, 5)
