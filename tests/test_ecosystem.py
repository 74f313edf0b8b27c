"""Interoperability with Flax, Equinox and Optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.core import freeze
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState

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
    scan_steps,
)

ADAMW = jo.adamw(0.1, weight_decay=0.5)


class Net(nnx.Module):
    def __init__(self, dtype=jnp.float32):
        layer_options = {"rngs": nnx.Rngs(0), "param_dtype": dtype}
        self.hidden = nnx.Linear(8, 16, **layer_options)
        self.norm = nnx.BatchNorm(16, **layer_options)
        self.head = nnx.Linear(16, 4, **layer_options)


def assert_nnx_matches_pure_dict(tx, dtype=jnp.float32):
    model = Net(dtype)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    boxed_params = nnx.state(model, nnx.Param)
    params = nnx.to_pure_dict(boxed_params)
    grads = make_gradients(boxed_params, 2)

    @nnx.jit
    def run_step(model, optimizer, step_grads):
        return optimizer.update(model, step_grads, lr_scale=0.5)

    for step_grads in grads:
        run_step(model, optimizer, step_grads)
    expected, state = run_steps(tx, params, map(nnx.to_pure_dict, grads), lr_scale=0.5)
    actual = nnx.state(model, nnx.Param)
    assert_close(actual, expected)
    assert_close(jo.metrics(optimizer.opt_state), jo.metrics(state))
    assert_close(jo.eval_params(tx, optimizer.opt_state, actual), jo.eval_params(tx, state, expected))


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
def test_nnx_optimizer_matches_pure_dict_training(name):
    assert_nnx_matches_pure_dict(build_optimizer(name, weight_decay=0.1))


@pytest.mark.slow
def test_nnx_optimizer_supports_wrappers_and_nnx_state_mask():
    mask = jax.tree.map(lambda x: x.ndim > 1, nnx.state(Net(), nnx.Param))
    assert_nnx_matches_pure_dict(jo.adamw(0.1, mask=mask))
    grouped_tx = jo.groups(a=("head", optax.adam(0.1)), default=jo.low_memory(ADAMW))
    assert_nnx_matches_pure_dict(jo.average_params(jo.accumulate(jo.freeze(grouped_tx, "norm"), 2), 0.5), jnp.bfloat16)


def test_masks_apply_to_frozen_dict_of_boxed_params():
    params = make_random_tree()
    grads = make_gradients(params, 2)
    expected, _ = run_steps(ADAMW, params, grads)
    for mask in (jo.decay_mask(params), lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree), jo.decay_mask):
        boxed_params = jax.tree.map(lambda x: nn.Partitioned(x, ("model",) * x.ndim), params)
        actual, state = run_steps(jo.adamw(0.1, weight_decay=0.5, mask=mask), freeze(boxed_params), grads)
        assert_equal(actual, expected)
        assert state["adam"]["mu"]["head"]["kernel"].names == ("model", "model")


def test_boxed_state_drops_name_of_reduced_axis():
    kernel = jnp.ones((8, 16))
    linen_box = nn.Partitioned(kernel, ("in", "out"))
    nnx_box = nnx.Param(kernel, out_sharding=("in", "out"), eager_sharding=False)
    cases = ((linen_box, lambda box: box.names), (nnx_box, lambda box: box.get_metadata("out_sharding")))
    for boxed_kernel, get_axis_names in cases:
        state = jo.adafactor(0.1).init({"kernel": boxed_kernel})["adafactor"]
        assert get_axis_names(state["v_row"]["kernel"]) == ("in",)
        assert get_axis_names(state["v_col"]["kernel"]) == ("out",)
        state = jo.low_memory(ADAMW).init({"kernel": boxed_kernel})["adam"]
        assert get_axis_names(state["mu_codes"]["kernel"]) == ("in", "out")
        assert get_axis_names(state["mu_column_scale"]["kernel"]) == ("out",)
        assert get_axis_names(boxed_kernel) == ("in", "out")


class DenseNorm(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.LayerNorm()(nn.Dense(4)(x)), None


@pytest.mark.parametrize("is_scanned", [False, True])
def test_adamw_decays_only_the_kernel_of_dense_and_layer_norm(is_scanned):
    scanned_class = nn.scan(DenseNorm, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    model = scanned_class() if is_scanned else DenseNorm()
    params = jax.tree.map(jnp.ones_like, model.init(jax.random.key(0), jnp.ones(4), None))
    actual, _ = run_steps(jo.adamw(1.0), params, [jax.tree.map(jnp.zeros_like, params)])
    expected = {path: x * (0.99 if path.endswith("kernel") else 1) for path, x in flatten_by_path(params).items()}
    assert len(flatten_by_path(actual)) == 4
    assert_close(actual, expected)


def test_apply_gradients_passes_extra_arguments_through_train_state():
    state = TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=jo.sgd(0.5))
    grads = state.params
    state = state.apply_gradients(grads=grads)
    state = jax.jit(jo.apply_gradients)(state, grads, lr_scale=0.5)
    assert state.step == 2
    assert state.params["w"].tolist() == [0.25, 0.25]


@pytest.mark.parametrize("should_filter", [True, False])
def test_equinox_loop_reduces_loss_and_preserves_non_array_leaves(should_filter):
    model = eqx.nn.Sequential([eqx.nn.MLP(2, 2, 8, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.1, inference=True)])
    tx = jo.adamw(0.02)

    def get_params(model):
        return eqx.filter(model, eqx.is_array) if should_filter else model

    def compute_loss(model):
        return jnp.square(model(jnp.ones(2)) - 1).sum()

    @eqx.filter_jit
    def run_step(model, state):
        updates, state = tx.update(eqx.filter_grad(compute_loss)(model), state, get_params(model))
        return eqx.apply_updates(model, updates), state

    trained_model = model
    state = tx.init(get_params(model))
    for _ in range(30):
        trained_model, state = run_step(trained_model, state)
    assert compute_loss(trained_model) < 0.1 * compute_loss(model)
    assert type(trained_model.layers[1].p) is float


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.identity(), ADAMW),
        optax.MultiSteps(ADAMW, 1),
        optax.apply_if_finite(ADAMW, 3),
        optax.partition({"all": ADAMW}, lambda params: jax.tree.map(lambda _: "all", params)),
        optax.inject_hyperparams(jo.adamw)(0.1, weight_decay=0.5),
        jo.chain(optax.scale_by_adam(), jo.add_decayed_weights(0.5), optax.scale(1), optax.scale(-0.1)),
        jo.chain(optax.clip(99), jo.adamw(optax.constant_schedule(0.1), weight_decay=0.5)),
        jo.chain(jo.GradientTransformation(*ADAMW)),
    ],
)
def test_composition_with_optax_matches_adamw(tx):
    params = make_random_tree()
    grads = make_gradients(params, 3)
    assert_close(scan_steps(tx, params, grads, apply=optax.apply_updates)[0], run_steps(ADAMW, params, grads)[0])


def test_metrics_and_extra_arguments_propagate_through_optax():
    params = make_random_tree()
    grads = [params]
    _, state = run_steps(optax.chain(optax.clip(1), ADAMW), params, grads)
    assert jo.metrics(state)["step"] == 1

    polyak_sgd = optax.polyak_sgd(1.0)
    standalone_params, _ = run_steps(polyak_sgd, params, grads, value=2.0)
    chained_params, _ = run_steps(jo.chain(polyak_sgd), params, grads, value=2.0)
    assert_close(standalone_params, chained_params)

    expected, _ = run_steps(jo.adam(0.5), params, grads)
    for stages in ([optax.clip(9), optax.adam(1.0)], [optax.clip(9), jo.scale_by_adam(), jo.scale(-1.0)]):
        assert_close(run_steps(jo.chain(*stages), params, grads, lr_scale=0.5)[0], expected)


def test_float16_training_converges_with_dynamic_scale():
    model = nn.Dense(1, dtype=jnp.float16, param_dtype=jnp.float16)
    x = make_random_tree(0, (32, 4))
    tx = jo.skip_nonfinite(jo.optimizer("adam", 0.05, clip_norm=1.0))

    def compute_loss(params):
        return jnp.square(model.apply(params, x) - x[:, :1]).mean()

    @jax.jit
    def run_step(params, state, scaler):
        scaler, _, loss, grads = scaler.value_and_grad(compute_loss)(params)
        params, state = run_steps(tx, params, [grads], state)
        return params, state, scaler, loss

    params = model.init(jax.random.key(0), x)
    state = tx.init(params)
    scaler = DynamicScale(scale=2.0**22)
    for _ in range(200):
        params, state, scaler, loss = run_step(params, state, scaler)
    metrics = jo.metrics(state)
    assert loss < 1e-3
    assert metrics["skipped_steps"] == 200 - metrics["step"] > 0
    assert {param.dtype for param in flatten_by_path(params).values()} == {jnp.dtype(jnp.float16)}


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
def test_inject_hyperparams_matches_constant_hyperparameters(name):
    constructor = getattr(jo, name)
    options = {"muon": {"ns_steps": 3}, "schedule_free_adamw": {"warmup_steps": 2}}.get(name, {})
    # Rank-deficient statistics amplify rounding errors, and repeating one gradient does not raise their rank.
    step_count = 1 if name in ("shampoo", "soap") else 3
    for params in (make_random_tree(), {"bias": jnp.ones(3)}):
        injected_tx = optax.inject_hyperparams(constructor)(0.1, **options)
        grads = make_gradients(params, 1) * step_count
        actual, _ = scan_steps(injected_tx, params, grads, jax.jit(injected_tx.init)(params))
        assert_close(actual, run_steps(constructor(0.1, **options), params, grads)[0])


def test_injected_bfloat16_decay_is_rejected_unless_hyperparam_dtype_is_set():
    param = jnp.ones((), jnp.bfloat16)
    grads = jnp.ones(500, jnp.bfloat16)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        scan_steps(optax.inject_hyperparams(jo.adamw)(1e-3, weight_decay=0), param, grads)
    assert scan_steps(optax.inject_hyperparams(jo.adam, hyperparam_dtype=jnp.float32)(1e-3), param, grads)[0] == 0.5


def test_injected_static_size_raises_error_that_suggests_static_args():
    with pytest.raises(TypeError, match="static_args='max_precondition_size'"):
        jax.jit(optax.inject_hyperparams(jo.soap)(0.1, max_precondition_size=8).init)(make_random_tree())
