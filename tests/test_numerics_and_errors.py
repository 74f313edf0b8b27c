"""Mixed precision, clipping, error messages and edge cases that all transformations share."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jo
from tests.helpers import (
    assert_close,
    assert_equal,
    build_optimizer,
    get_exact_weights,
    make_gradients,
    make_random_tree,
    run_steps,
)

BFLOAT16_ONE = jnp.ones((), jnp.bfloat16)


def test_adam_upcasts_float16_gradient_of_float32_param():
    tx = jo.adam(1e-3)
    for params in (jnp.ones(()), None):
        update, _ = tx.update(jnp.float16(1e-3), tx.init(jnp.ones(())), params)
        assert update == pytest.approx(-1e-3, rel=1e-4)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_grad_norm_includes_leaves_of_every_size(dtype):
    grads = make_random_tree(0, {"small": [(3, 5)] * 70, "flat": [(4,)] * 32, "large": [(256, 640)] * 3}, dtype)
    expected = np.sqrt(sum(np.square(np.float64(x)).sum() for x in jax.tree.leaves(grads)))
    for tx in (jo.clip_by_global_norm(1.0), jo.skip_nonfinite(jo.chain(jo.scale(1.0), jo.clip_by_global_norm(1.0)))):
        _, state = tx.update(grads, tx.init(grads))
        assert_close(jo.metrics(state)["grad_norm"], expected, 2e-6)


def test_adam_update_is_zero_if_second_moment_overflows():
    assert run_steps(jo.adam(0.1), jnp.ones(()), [jnp.float32(1e30)])[0] == 1


def test_rule_can_read_16_bit_param_inside_cond():
    class negate_first_step(jo.Rule):
        def step(self, g, m, leaf):
            return jax.lax.cond(leaf.t == 1, lambda: -leaf.param, lambda: leaf.param) * leaf.norm(leaf.param)

    tx = jo.chain(negate_first_step(), jo.sgd(1.0))
    assert run_steps(tx, BFLOAT16_ONE, [BFLOAT16_ONE])[0] == 2


def test_remainder_is_stored_only_if_output_is_a_parameter_update():
    param = BFLOAT16_ONE
    assert "remainder_int16" not in jo.scale_by_adam().init(param)
    with pytest.raises(ValueError, match="keep_remainder"):
        jo.chain(jo.clip_by_global_norm(1.0), optax.adam(0.1)).init(param)
    with pytest.raises(ValueError, match="keep_remainder"):
        jo.scale(lambda step: -0.1).init(param)
    tx = jo.groups(a=("a", jo.keep_remainder(jo.sgd(1), enabled=False)), default=jo.sgd(1))
    assert tx.init({"a": param, "b": param})["remainder_int16"] == {"a": None, "b": 0}
    tx = jo.groups(a=("a", optax.sgd(1)), b=("b", optax.sgd(2)), default=jo.sgd(1))
    assert tx.init(dict.fromkeys("abc", param))["remainder_int16"] == dict.fromkeys("abc", 0)
    with pytest.raises(ValueError, match="another dtype"):
        jo.adam(0.1).update(param, jo.adam(0.1).init(jnp.ones(())), param)


@pytest.mark.parametrize("magnitude", [1e19, 1e30, 8e37])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_gradient_whose_square_overflows_is_clipped(magnitude, dtype):
    def make_one_hot(shape, value):
        return jnp.zeros(shape, dtype).at[(0,) * len(shape)].set(value)

    def compute_updates_under_vmap(tx, grads):
        def run_step(_):
            params = jax.tree.map(jnp.zeros_like, grads)
            return run_steps(jo.keep_remainder(tx, False), params, [grads])[0]

        return jax.vmap(run_step)(jnp.ones(1))

    clip = jo.clip_by_global_norm(1.0)
    tolerance = 1e-6 if dtype == jnp.float32 else 0.01
    for first_shape, second_shape in ([()] * 2, [(130, 130)] * 2, [(130, 130), ()]):
        grads = [make_one_hot(first_shape, 3 * magnitude), make_one_hot(second_shape, 4 * magnitude)]
        for tx in (clip, jo.chain(jo.scale(-1), clip, jo.scale(-1))):
            updates = compute_updates_under_vmap(tx, grads)
            assert_close([x.sum() for x in updates], [0.6, 0.8], tolerance)


@pytest.mark.parametrize(("float64_magnitude", "float32_magnitude"), [(1e200, 0), (0, 1e30)])
def test_clipping_handles_overflow_in_mixed_float32_and_float64_tree(float64_magnitude, float32_magnitude):
    with jax.enable_x64():
        grads = [np.array([3, 4], np.float64) * float64_magnitude, np.array([3, 4], np.float32) * float32_magnitude]
        tx = jo.clip_by_global_norm(1.0)
        updates, _ = tx.update(grads, tx.init(grads))
        assert_close(sum(updates), np.array([0.6, 0.8]))


def test_float16_gradient_is_clipped_by_norm_and_by_value():
    grads = jnp.array([300, 400], jnp.float16)
    for tx, expected in ((jo.clip_by_global_norm(1), [0.6, 0.8]), (jo.clip_by_value(350), [300, 350])):
        assert_equal(tx.update(grads, tx.init(grads))[0], np.float16(expected))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: jo.adam(-1), "learning_rate must be in"),
        (lambda: jo.adam(float("nan")), "learning_rate must be in"),
        (lambda: jo.adam(jnp.array(-1.0)), "learning_rate must be in"),
        (lambda: jo.adam(jo.schedules.linear(1, -1, 5)), "learning_rate must be in"),
        (lambda: jo.adam("1e-3x"), "learning_rate must be a scalar"),
        (lambda: jo.adam(0.1, b2=1), "b2 must be in"),
        (lambda: jo.adam(0.1, eps=None), "eps must be a scalar"),
        (lambda: jo.adam(0.1, 0.9), "positional"),
        (lambda: jo.sgd(0.1, momentum=jo.per_leaf({"a": 2.0})), "momentum must be in"),
        (lambda: jo.sgd(0.1, nesterov=True), "momentum"),
        (lambda: jo.clip_by_global_norm(-1), "max_norm must be in"),
        (lambda: jo.optimizer("adam", 0.1, clip_norm=0), "clip_norm=0.*None"),
        (lambda: jo.clip_by_value(jo.per_leaf({"a": 0.0}, default=1)), "max_delta=0.*None"),
        (lambda: jo.adafactor(0.1, clipping_threshold=0), "clipping_threshold=0.*None"),
        (lambda: jo.chain(jo.adam(0.1), jo.scale_by_learning_rate(0.1)), "wrong sign"),
        (lambda: jo.chain(jo.freeze(jo.adam(0.1), "a"), jo.add_decayed_weights(0.1)), "wrong sign"),
        (lambda: jo.chain(jo.groups(default=jo.adam(0.1)), jo.sgd(0.1)).init(BFLOAT16_ONE), "wrong sign"),
        (lambda: jo.sgd(0.1).init({"w": jnp.ones(2, jnp.float8_e4m3fn)}), "'w' is float8_e4m3fn.*freeze"),
        (lambda: jo.optimizer("adamx", 0.1), "'sgd', 'adam', 'adamw'"),
        (lambda: jo.optimizer("adam", lr=0.1), "Use learning_rate"),
        (lambda: jo.optimizer("adam", 0.1, betas=(0.9, 0.99)), "Use b1 and b2"),
        (lambda: jo.optimizer("adam", 0.1, mu_dtype="bfloat16"), "low_memory"),
        (lambda: jo.optimizer("adam", 0.1, colour=1), "'b1', 'b2', 'eps'"),
        (lambda: jo.chain(jo.adam), "Call it"),
        (lambda: jo.chain(jo.scale_by_adam), "Call it"),
        (lambda: jo.chain(jo.trace(0.9), jo.trace(0.5)).init(BFLOAT16_ONE), "named"),
        (lambda: jo.adamw(0.1, weight_decay=0.1).init({"bias": BFLOAT16_ONE}), "mask=None"),
        (lambda: jo.adam(0.1).init({"z": jnp.ones(2, complex)}), "'z' is complex.*split_complex"),
    ],
)
def test_invalid_construction_or_init_raises(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call()


def test_invalid_update_arguments_raise():
    params = {"w": jnp.ones(3), "kernel": jnp.ones((2, 2))}
    mismatched_grads = params | {"w": jnp.ones((3, 1))}
    tx = jo.adamw(0.1)
    state = tx.init(params)
    for invalid_call, message in [
        (lambda: tx.update(mismatched_grads, state, params), r"'w' has shape \(3, 1\)"),
        (lambda: jo.adam(0.1).update(mismatched_grads, state), r"'w' has shape \(3, 1\)"),
        (lambda: jo.apply_updates(params, mismatched_grads), r"'w' has shape \(3, 1\)"),
        (lambda: tx.update({"w": params["w"]}, state, params), "no gradient for 'kernel'"),
        (lambda: tx.update(params | {"v": 1.0}, state, params), "no parameter at 'v'"),
        (lambda: tx.update(params, state), "needs the parameters"),
        (lambda: tx.update(params, params, state), "no entry 'step'"),
        (lambda: jo.lion(0.1).update(params, state, params), "no entry 'lion'"),
        (lambda: tx.update(params, state, params, lr_scael=1), "lr_scale"),
        (lambda: tx.update(params, state, params, lr=1), "lr_scale"),
        (lambda: jo.chain(optax.identity(), tx).update(params, state, params, learning_rate=1), "lr_scale"),
        (lambda: tx.update(params, state, params, weight_decay=1), "Give it to the optimizer"),
        (lambda: run_steps(jo.reduce_on_plateau(tx), params, [params], loss=1.0), "value="),
        (lambda: tx.update(params, state, params, lr_scale=-1), "lr_scale must be in"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            invalid_call()


def test_metrics_describe_the_last_step():
    tx = jo.chain(jo.clip_by_global_norm(1), jo.sgd(jo.schedules.linear(1, 0, 4)), jo.clip_by_global_norm(9))
    state = run_steps(tx, jnp.zeros(2), [jnp.array([3.0, 4.0])] * 2)[1]
    assert jax.jit(jo.metrics)(state) == {"step": 2, "learning_rate": 0.75, "grad_norm": 5}
    assert sorted(state) == ["grad_norm", "last_learning_rate", "step"]


def test_named_transforms_have_separate_moments():
    params = make_random_tree()
    grads = make_gradients(params, 3)
    tx = jo.chain(jo.trace(0.9), jo.named("second", jo.sgd(0.1, momentum=0.5)))
    optax_tx = optax.chain(optax.trace(0.9), optax.sgd(0.1, 0.5))
    assert_close(run_steps(tx, params, grads)[0], run_steps(optax_tx, params, grads)[0])


def test_update_accepts_python_scalars_empty_leaves_and_empty_trees():
    assert run_steps(jo.sgd(0.5), 1.0, [1.0])[0] == 0.5
    for name in ("lamb", "adafactor"):
        params = {"kernel": jnp.ones((0, 3))}
        new_params, _ = run_steps(jo.low_memory(build_optimizer(name)), params, [params])
        assert new_params["kernel"].shape == (0, 3)
    assert run_steps(jo.optimizer("adamw", 0.1, clip_norm=1), {}, [{}])[1]["step"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_large_bfloat16_leaves_train_under_vmap_grad_and_shard_map(name):
    params = make_random_tree(0, {key: {"kernel": (128, 256)} for key in "ab"}, jnp.bfloat16)

    def train_weights(learning_rate, params=params):
        tx = jo.average_params(jo.skip_nonfinite(build_optimizer(name, learning_rate, clip_norm=1.0)), 0.9)
        new_params, state = run_steps(tx, params, [params] * 2)
        return get_exact_weights(new_params, state)

    def compute_loss(learning_rate, params):
        return sum(jnp.square(x).sum() for x in jax.tree.leaves(train_weights(learning_rate, params)))

    learning_rate = jnp.float32(0.1)
    expected = train_weights(learning_rate)

    batched_weights = jax.vmap(train_weights)(jnp.array([0.5, 0.1]))
    assert_close(jax.tree.map(lambda x: x[1], batched_weights), expected)

    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    train_on_mesh = jax.shard_map(train_weights, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    assert_close(train_on_mesh(learning_rate, params), expected)

    learning_rate_grad, param_grads = jax.grad(compute_loss, (0, 1))(learning_rate, params)
    finite_difference = (compute_loss(0.11, params) - compute_loss(0.09, params)) / 0.02
    assert_close(learning_rate_grad, finite_difference, 0.01)
    chex.assert_tree_all_finite(param_grads)


def test_package_imports_neither_flax_nor_torch_and_works_without_optax():
    script = (
        "import jaxopt_lite as jo; init, update = jo.chain(jo.sgd(0.5)); print(update(2.0, init(1.0))[0]); "
        "print({'flax', 'torch'} & set(sys.modules))"
    )
    for setup in ("pass", "sys.modules['optax'] = None"):
        output = subprocess.check_output([sys.executable, "-c", f"import sys; {setup}; {script}"], text=True)
        assert output.split() == ["-1.0", "set()"]
