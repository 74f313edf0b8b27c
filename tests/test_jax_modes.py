"""JAX's checking modes, and uncommon parameter containers and memory kinds."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.experimental import checkify

import jaxopt_lite as jo
from tests.helpers import (
    assert_close,
    assert_equal,
    build_optimizer,
    every_optimizer,
    flatten_by_path,
    make_gradients,
    make_random_tree,
    run_steps,
)

# These optimizers have state arrays whose shapes differ from those of the parameters.
every_reshaping_optimizer = pytest.mark.parametrize(
    "tx", [jo.adafactor(0.1), jo.soap(0.1), jo.low_memory(jo.adam(0.1))], ids=repr
)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lamb", "lars", "adafactor", "muon", "schedule_free_adamw"])
def test_checkify_and_debug_nans_report_no_false_positives(name):
    params = {key: {"kernel": -abs(make_random_tree(0, (512, 512), jnp.bfloat16))} for key in "ab"}
    options = {"matrix_mask": None} if name == "muon" else {}
    tx = jo.skip_nonfinite(jo.low_memory(build_optimizer(name, clip_norm=1.0, **options)))
    state = tx.init(params)
    error, (checked_updates, _) = jax.jit(checkify.checkify(tx.update, checkify.all_checks))(params, state, params)
    assert error.get() is None
    with jax.debug_nans(True), jax.disable_jit():
        assert_close(tx.update(params, state, params)[0], checked_updates, 0.02)


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
def test_optimizer_runs_under_strict_dtype_and_rank_promotion(name):
    params = make_random_tree(dtype=jnp.bfloat16)
    schedule = jo.schedules.warmup_cosine(0.1, warmup_steps=1, total_steps=9)
    tx = jo.skip_nonfinite(jo.low_memory(jo.accumulate(build_optimizer(name, schedule, clip_norm=1.0), 2)))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        new_params, state = run_steps(tx, params, [params] * 4, weight=2)
        assert_equal(jo.restore(tx, new_params, state), state)
        assert jo.eval_params(tx, state, new_params)["head"]["kernel"].dtype == jnp.bfloat16
        assert_close(schedule(1), 0.1)
    assert (new_params["head"]["kernel"] != params["head"]["kernel"]).any() or name in ("adadelta", "lars")


def test_apply_gradients_overwrites_fp8_scales_as_flax_does():
    params = {"params": {"kernel": jnp.ones(2)}, "_overwrite_with_gradient": {"scale": jnp.ones(1)}}
    state = TrainState.create(apply_fn=None, params=params, tx=jo.adam(0.1))
    grads = make_gradients(params, 1)[0]
    assert_equal(jo.apply_gradients(state, grads), state.apply_gradients(grads=grads))


@pytest.mark.slow_after_first_case
@every_reshaping_optimizer
def test_hijax_variables_train_like_regular_variables(tx):
    def train_model(hijax):
        with nnx.var_defaults(hijax=hijax):
            model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
            optimizer.update(model, nnx.state(model))
        params = nnx.state(model)
        return model.kernel[...], tx.update(params, jax.jit(tx.init)(params), params)

    assert_close(train_model(hijax=True), train_model(hijax=False))


@pytest.mark.slow_after_first_case
@every_reshaping_optimizer
def test_nnx_variables_in_linen_model_train_with_consistent_sharding_metadata(tx):
    def is_box(node):
        return hasattr(node, "metadata")

    kernel_init = nnx.with_metadata(nnx.initializers.normal(), out_sharding=("in", "out"), eager_sharding=False)
    params = nnx.bridge.to_linen(nnx.Linear, 8, 4, kernel_init=kernel_init).init(jax.random.key(0), jnp.ones(8))
    new_params, state = run_steps(tx, params, [params])
    unboxed_params = flatten_by_path(params)
    assert_close(flatten_by_path(new_params), run_steps(tx, unboxed_params, [unboxed_params])[0])
    for box in filter(is_box, jax.tree.leaves(state, is_box)):
        assert len(box.metadata["out_sharding"]) == box.value.ndim


@every_reshaping_optimizer
def test_init_accepts_params_in_host_memory(tx):
    params = make_random_tree(dtype=jnp.bfloat16)
    tx = jo.accumulate(jo.average_params(tx, 0.9), 2)
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    host_params = jax.device_put(params, jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host"))
    for init in (jax.jit(tx.init), tx.init):
        assert_equal(init(host_params), tx.init(params))


class Block(eqx.Module):
    linear: eqx.nn.Linear
    dropout: eqx.nn.Dropout | float


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
@pytest.mark.parametrize("dropout", [eqx.nn.Dropout(0.1), 0.1], ids=["module", "number"])
def test_unfiltered_equinox_model_trains_like_filtered_model(name, dropout):
    keys = jax.random.split(jax.random.key(0), 3)
    model = eqx.filter_vmap(lambda key: Block(eqx.nn.Linear(4, 5, key=key), dropout))(keys)
    filtered_model = eqx.filter(model, eqx.is_array)
    tx = build_optimizer(name)
    if name != "schedule_free_adamw":
        tx = jo.average_params(tx, 0.9)

    def compute_eval_params(params):
        new_params, state = run_steps(tx, params, make_gradients(filtered_model, 1))
        return jo.eval_params(tx, state, new_params)

    eval_model = compute_eval_params(model)
    assert_equal(eqx.filter(eval_model, eqx.is_array), compute_eval_params(filtered_model))
    assert eval_model.dropout == dropout
