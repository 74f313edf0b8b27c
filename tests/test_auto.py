"""`auto`, the optimizer without hyperparameters to tune."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trees

import jaxopt_lite as jo
from tests import formulas
from tests.helpers import (
    assert_close,
    assert_equal,
    flatten_by_path,
    get_exact_weights,
    make_gradients,
    make_random_tree,
    run_steps,
    scan_steps,
)
from tests.test_sharding import MESH_KINDS, assert_matches_unsharded

AUTO = jo.auto(20, pretrained=False)
SHAPES = {"tokens": {"embedding": (9, 4)}, "fc": {"kernel": (4, 5), "bias": (5,)}, "head": {"kernel": (5, 3)}}


def stack_trees(items):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *items)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(("pretrained", "has_norm"), [(False, False), (False, True), (True, True)])
def test_auto_matches_reference_formula(pretrained, has_norm):
    norm_shapes = {"norm": {"scale": (5,)}} if has_norm else {}
    with jax.enable_x64():
        params = make_random_tree(0, SHAPES | norm_shapes, jnp.float64)
        params["head"]["kernel"] *= 0
        params["tokens"]["embedding"] *= 0.02
        grads = [
            jax.tree.map(lambda x, step=step: x * 0.05 * (1 + step % 4), step_grads)
            for step, step_grads in enumerate(make_gradients(params, 45))
        ]
        actual = scan_steps(jo.auto(42, pretrained=pretrained, scale=0.7), params, grads)[0]
    flat_params = jax.device_get(flatten_by_path(params))
    flat_grads = list(map(flatten_by_path, grads))
    expected = formulas.auto(flat_params, flat_grads, 42, pretrained, 0.7)
    assert_close(flatten_by_path(actual), expected, 1e-6)  # A schedule divides its step count in float32.


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("total_steps", [1, 2, 19, 20])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_auto_changes_weights_at_every_step_and_returns_zero_after_total_steps(total_steps, dtype):
    initial_params = make_random_tree(0, {"kernel": (4, 5), "bias": (5,)}, dtype)

    @jax.jit
    def record_changes(total_steps):
        tx = jo.auto(total_steps, pretrained=False)

        def run_step(carry, grads):
            params, state = carry
            updates, next_state = tx.update(grads, state, params)
            next_params = jo.apply_updates(params, updates)
            before = get_exact_weights(params, state)
            after = get_exact_weights(next_params, next_state)
            is_changed = jnp.array([(after[path] != before[path]).any() for path in before])
            has_update = jnp.array([updates[path].any() for path in before])
            return (next_params, next_state), (is_changed, has_update)

        stacked_grads = stack_trees(make_gradients(initial_params, 24))
        return jax.lax.scan(run_step, (initial_params, tx.init(initial_params)), stacked_grads)[1]

    is_changed, has_update = jax.device_get(record_changes(total_steps))
    assert is_changed[:total_steps].all()
    assert not has_update[total_steps:].any()


def measure_loss_ratio(tx, compute_loss, initial_params, step_count=100):
    """Train for `step_count` steps, and return the final loss divided by the initial loss."""

    def run_step(carry, _):
        params, state = carry
        return run_steps(tx, params, [jax.grad(compute_loss)(params)], state), None

    params, state = jax.lax.scan(run_step, (initial_params, tx.init(initial_params)), length=step_count)[0]
    return compute_loss(jo.eval_params(tx, state, params)) / compute_loss(initial_params)


def measure_regression_loss_ratio(tx, initial_params, loss_scale=1.0, step_count=100):
    x = make_random_tree(1, (64, 4))

    def compute_loss(params):
        hidden = jnp.tanh(x @ params["fc"]["kernel"] + params["fc"]["bias"])
        return loss_scale * jnp.square(hidden @ params["head"]["kernel"] - jnp.sin(x[:, :2])).mean()

    return measure_loss_ratio(tx, compute_loss, initial_params, step_count)


def make_mlp_params(dtype=jnp.float32):
    hidden = {"kernel": make_random_tree(0, (4, 16), dtype) / 2, "bias": jnp.zeros(16, dtype)}
    return {"fc": hidden, "head": {"kernel": jnp.zeros((16, 2), dtype)}}


@pytest.mark.slow
def test_auto_trains_zero_initialized_head_at_any_loss_scale():
    @jax.vmap
    def sweep_loss_scales(loss_scale):
        return measure_regression_loss_ratio(jo.auto(100, pretrained=False), make_mlp_params(), loss_scale)

    assert (sweep_loss_scales(jnp.array([1e-10, 1, 1e10])) < 0.005).all()


@pytest.mark.parametrize("init_scale", [1e-4, 0.01, 1])
def test_auto_trains_embeddings_from_common_initialization_scales(init_scale):
    ratings = make_random_tree(1, (12, 2)) @ make_random_tree(2, (2, 10))
    shapes = {"user_embedding": (12, 4), "item_embedding": (10, 4)}
    initial_params = jax.tree.map(lambda x: init_scale * x, make_random_tree(0, shapes))

    def compute_loss(params):
        return jnp.square(params["user_embedding"] @ params["item_embedding"].T - ratings).mean()

    assert measure_loss_ratio(jo.auto(100, pretrained=False), compute_loss, initial_params) < 0.001


@pytest.mark.parametrize(
    "adapter_shapes",
    [
        {"q/lora_a": (64, 4), "q/lora_b": (4, 32)},
        {"q/lora_A/default/weight": (4, 64), "q/lora_B/default/weight": (32, 4)},
        {"q_lora/down/kernel": (64, 4), "q_lora/up/kernel": (4, 32)},
        {"q/a": (4, 32), "q/b": (64, 4)},
    ],
)
def test_scale_by_layer_size_scales_both_lora_factors_by_rank(adapter_shapes):
    other_shapes = {"q/w": (64, 32), "LoRALinear_0/kernel": (64, 32)} | {f"ssm/{name}": (64, 4) for name in "ABC"}
    params = {path: jnp.zeros(shape) for path, shape in (adapter_shapes | other_shapes).items()}
    tx = jo.scale_by_layer_size()
    updates = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params), params)[0]
    expected = dict.fromkeys(adapter_shapes, 1 / 2) | dict.fromkeys(other_shapes, 1 / 8)
    assert {path: x[0, 0] for path, x in updates.items()} == expected


WRAPPER_CASES = {
    "accumulate": (lambda tx: jo.skip_nonfinite(jo.accumulate(tx, 2)), 200),
    "low_memory": (lambda tx: jo.low_memory(jo.average_params(tx, 0.5)), 100),
    "freeze": (lambda tx: jo.layer_decay(jo.freeze(tx, "fc", until=5), 0.9), 100),
    "groups": (lambda tx: jo.groups(head=("head", jo.adam(0.02)), rest=(None, tx)), 100),
}


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("wrapper_name", WRAPPER_CASES)
def test_auto_trains_bfloat16_weights_inside_wrappers(wrapper_name):
    wrap_optimizer, call_count = WRAPPER_CASES[wrapper_name]
    tx = wrap_optimizer(jo.auto(100, pretrained=False))
    assert measure_regression_loss_ratio(tx, make_mlp_params(jnp.bfloat16), step_count=call_count) < 0.02


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    "params",
    [
        np.float32(1),
        np.ones(3, np.float32),
        [np.ones((1, 1), np.float32), np.ones((0, 3), np.float32), np.ones((3, 0), np.float32)],
        {"experts_in": np.ones((9, 10, 11), np.float32), "tokens": {"embedding": np.zeros((5, 4), np.float32)}},
        {"kernel": np.ones((3, 4), np.complex64), "phase": np.ones(2, np.complex64)},
    ],
    ids=["scalar", "vector", "empty", "experts and zero embedding", "complex"],
)
def test_auto_takes_bounded_descent_steps_on_any_tree(params):
    final_params = scan_steps(AUTO, params, [jax.tree.map(np.ones_like, params)] * 3)[0]
    for final, initial in zip(jax.tree.leaves(final_params), jax.tree.leaves(params), strict=True):
        assert np.all(initial.real - 1.5 < final.real)
        assert np.all(final.real < initial.real - 0.01)


def test_auto_reads_layer_sizes_from_params_of_update_not_of_init():
    params = make_random_tree(0, SHAPES)
    grads = make_gradients(params, 2)
    state_from_zeros = AUTO.init(jax.tree.map(jnp.zeros_like, params))
    assert_equal(run_steps(AUTO, params, grads, state_from_zeros), run_steps(AUTO, params, grads))


def test_restored_auto_matches_uninterrupted_run():
    params = make_random_tree(0, SHAPES)
    grads = make_gradients(params, 14)
    saved_params, saved_state = run_steps(AUTO, params, grads[:12])
    tx = pickle.loads(pickle.dumps(AUTO))
    restored_state = jo.restore(tx, saved_params, jax.device_get(saved_state))
    assert_equal(run_steps(tx, saved_params, grads[12:], restored_state), run_steps(AUTO, params, grads))


def test_auto_on_stacked_layers_matches_separate_layers():
    with jax.enable_x64():
        shapes = {"fc": {"kernel": (5, 7), "bias": (7,)}}
        layers = [
            jax.tree.map(lambda x, index=index: x * index, make_random_tree(index, shapes, jnp.float64))
            for index in range(3)
        ]
        # The norm must stay below the clipping threshold, because stacked layers share one global norm.
        grads_by_layer = [jax.tree.map(lambda x: x / 100, make_gradients(layers[0], 4, seed)) for seed in range(3)]
        trained_layers = [run_steps(AUTO, layer, grads)[0] for layer, grads in zip(layers, grads_by_layer, strict=True)]
        stacked_grads = map(stack_trees, zip(*grads_by_layer, strict=True))
        actual = run_steps(AUTO, stack_trees(layers), stacked_grads)[0]
        assert_close(actual, stack_trees(trained_layers), 1e-9)


@pytest.mark.slow
@MESH_KINDS
def test_sharded_auto_matches_unsharded(kind):
    assert_matches_unsharded(jo.auto(100, pretrained=True), kind, "tensor", gathers=True)


def test_auto_compares_by_value_and_round_trips_through_repr():
    assert AUTO == jo.auto(20.0, pretrained=False) == eval(repr(AUTO), vars(jo)) != jo.auto(20, pretrained=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"total_steps": 100}, "pretrained"),
        ({"total_steps": 100, "pretrained": "maybe"}, "pretrained"),
        ({"total_steps": 1e-3, "pretrained": False}, "total_steps"),
        ({"total_steps": 100, "pretrained": False, "scale": -1}, "scale"),
    ],
)
def test_auto_rejects_invalid_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jo.auto(**arguments)


def test_explain_lists_optimizer_of_each_leaf_under_auto_and_state_bytes_are_bounded_on_gpt2():
    optimizers = {row.path: row.optimizer for row in jo.explain(AUTO, make_random_tree(0, SHAPES)).rows}
    assert optimizers == {"tokens/embedding": "auto", "fc/kernel": "auto", "head/kernel": "auto", "fc/bias": "nadam"}
    params = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in trees.TREES["gpt2"]().items()}
    param_count = sum(x.size for x in jax.tree.leaves(params))
    assert jo.explain(AUTO, params).state_bytes < 7 * param_count
    assert jo.explain(jo.low_memory(AUTO), params).state_bytes < 5 * param_count
    assert jo.explain(jo.low_memory(jo.auto(20, pretrained=True)), params).state_bytes < 6 * param_count
