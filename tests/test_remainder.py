"""Compensated updates of 16-bit weights, whose rounding error is stored as a remainder."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jo
from jaxopt_lite.engine import compensated_update
from jaxopt_lite.xla import use_accelerator_code_path
from tests.helpers import assert_equal, get_exact_weights, make_gradients, make_random_tree, run_steps, scan_steps

BFLOAT16_ONE = jnp.ones((), jnp.bfloat16)
every_16_bit_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
every_remainder_format = pytest.mark.parametrize("remainder", ["float32", "bfloat16", "int8"])


def build_sgd(learning_rate, remainder):
    return jo.low_memory(jo.sgd(learning_rate), remainder=remainder)


@pytest.mark.parametrize("apply_updates", [jo.apply_updates, optax.apply_updates, eqx.apply_updates])
@pytest.mark.parametrize(
    ("tx", "grads", "expected"),
    [
        (jo.adam(1e-3), jnp.ones(500), 0.5),
        (jo.adamw(1e-3, weight_decay=0.1, mask=None), jnp.zeros(1000), 0.905),
        (jo.chain(jo.adam(1e-3), jo.scale(0.5)), jnp.ones(500), 0.75),
        (jo.chain(jo.scale_by_adam(), jo.scale(-1e-3)), jnp.ones(500), 0.5),
        (jo.chain(jo.scale_by_adam(), jo.scale(jnp.float32(-1e-3))), jnp.ones(500), 0.5),
        (jo.keep_remainder(jo.scale(1e-3)), -jnp.ones(500), 0.5),
        (jo.keep_remainder(optax.adam(1e-3)), jnp.ones(500), 0.5),
        (jo.keep_remainder(jo.adam(1e-3), enabled=False), jnp.ones(500), 1.0),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_sub_ulp_steps_accumulate_in_bfloat16(tx, grads, expected, apply_updates):
    result = scan_steps(tx, BFLOAT16_ONE, grads, apply=apply_updates)[0]
    assert result.dtype == jnp.bfloat16
    assert result == jnp.bfloat16(expected)


def test_default_remainder_uses_two_bytes_per_parameter():
    params = make_random_tree(0, (64, 64), jnp.bfloat16)
    remainders = compensated_update.get_remainders(jo.sgd(0.1).init(params))
    assert [x.nbytes for x in remainders.values()] == [2 * params.size]


@every_16_bit_dtype
@pytest.mark.parametrize("size", [7, 2**15])
@pytest.mark.parametrize("remainder", ["float32", "bfloat16"])
def test_weight_plus_remainder_equals_float32_master_weight(dtype, size, remainder):
    rng = np.random.default_rng(0)
    tx = build_sgd(1.0, remainder)
    params = jnp.asarray(rng.choice([-1, 1], size) * 10.0 ** rng.uniform(-2, 2, size), dtype)
    grads = np.float32(rng.normal(size=(50, size)) * 10.0 ** rng.uniform(-8, -1.5, (50, size))) * np.float32(params)
    actual = get_exact_weights(*scan_steps(tx, params, grads))[""]
    assert_equal(actual, scan_steps(tx, np.float32(params), grads)[0])


@every_16_bit_dtype
@pytest.mark.parametrize("size", [7, 2**15])
def test_step_larger_than_half_the_new_weight_has_error_of_at_most_its_own_ulp(dtype, size):
    rng = np.random.default_rng(0)
    magnitudes = 10.0 ** rng.uniform(-7, 2, size)
    params = jnp.asarray(magnitudes, dtype)
    grads = np.float32(rng.normal(size=(20, size)) * magnitudes)
    grads[0] = 0.9 * magnitudes
    grads[7] = -grads[6]
    trajectory = np.float64(params) - np.float64(grads).cumsum(0)
    actual = np.float64(get_exact_weights(*scan_steps(jo.sgd(1.0), params, grads))[""])
    is_large = abs(grads) > abs(trajectory) / 2
    float32_errors = 2**-24 * np.maximum(abs(trajectory), 2**-13)
    large_step_errors = float(jnp.finfo(dtype).eps) * abs(grads) * is_large
    assert (abs(actual - trajectory[-1]) <= (float32_errors + large_step_errors).sum(0)).all()


@every_remainder_format
def test_weight_is_exact_value_rounded_to_nearest_and_zero_gradient_changes_neither(remainder):
    initial_params = make_random_tree(0, (64, 64), jnp.bfloat16) + 8
    tx = build_sgd(0.02, remainder)
    params, state = scan_steps(tx, initial_params, make_gradients(initial_params, 50))
    exact_weights = get_exact_weights(params, state)[""]
    assert (abs(exact_weights - np.float32(params)) <= np.float32(jnp.spacing(params)) / 2).all()
    update, next_state = tx.update(jnp.zeros_like(params), state, params)
    assert not update.any()
    assert_equal(get_exact_weights(params, next_state)[""], exact_weights)


@every_16_bit_dtype
@every_remainder_format
def test_zero_gradient_after_large_steps_gives_zero_update(dtype, remainder):
    initial_params = make_random_tree(0, (64, 64), dtype)
    tx = build_sgd(0.7, remainder)
    params, state = run_steps(tx, initial_params, make_gradients(initial_params, 2))
    assert not tx.update(initial_params * 0, state, params)[0].any()


@every_16_bit_dtype
@every_remainder_format
def test_skipped_step_changes_neither_weight_nor_remainder(dtype, remainder):
    initial_params = make_random_tree(0, (64, 64), dtype)
    tx = jo.skip_nonfinite(build_sgd(1.0, remainder))
    params, state = run_steps(tx, initial_params, make_gradients(initial_params, 2))
    update, next_state = tx.update(params * jnp.nan, state, params)
    assert not update.any()
    assert_equal(get_exact_weights(params, next_state), get_exact_weights(params, state))


@every_remainder_format
@pytest.mark.parametrize("sign", [1, -1])
def test_sub_ulp_steps_accumulate_in_float16_across_zero_and_subnormal_boundary(remainder, sign):
    initial_params = jnp.float16([-2e-7, 0, 6e-5, 9e-5]) * sign
    grads = np.full((4000, 4), -1e-9 * sign, np.float32)
    params = scan_steps(build_sgd(1.0, remainder), initial_params, grads)[0]
    np.testing.assert_allclose(np.float64(params), np.float64(initial_params) + 4e-6 * sign, atol=6e-8)


@every_remainder_format
def test_stale_remainder_does_not_change_overwritten_weight(remainder):
    initial_params = make_random_tree(0, (64, 64), jnp.bfloat16)
    tx = build_sgd(0.01, remainder)
    state = run_steps(tx, initial_params, make_gradients(initial_params, 3))[1]
    zeros = initial_params * 0
    for new_params in (zeros, zeros + 1, zeros - 0.5):
        assert_equal(run_steps(tx, new_params, [zeros], state)[0], new_params)


def train_with_projection(tx, initial_params, grads, project_weights):
    """Return the weights after each step. `project_weights` receives and returns the dtype of `initial_params`."""

    def run_step(carry, gradient):
        params, state = carry
        params, state = run_steps(tx, params, [gradient], state)
        params = project_weights(params)
        return (params, state), params

    return np.float64(jax.lax.scan(run_step, (initial_params, tx.init(initial_params)), grads)[1])


@every_remainder_format
def test_remainder_does_not_undo_external_weight_clipping(remainder):
    tx = build_sgd(1.0, remainder)
    params, state = run_steps(tx, BFLOAT16_ONE / 2, [jnp.float32(-0.5625)])
    assert params == 1.0625
    assert run_steps(tx, jnp.minimum(params, 1), [jnp.float32(1e-9)], state)[0] == 1


@every_remainder_format
def test_projected_weight_leaves_constraint_boundary_one_ulp_at_a_time(remainder):
    tx = build_sgd(1.0, remainder)
    grads = np.float32([-4e-3] * 200 + [5e-4] * 400)
    weights = train_with_projection(tx, BFLOAT16_ONE / 2, grads, lambda x: jnp.minimum(x, 1))[199:]
    assert weights[0] == 1
    assert weights[13] < 1
    assert weights[-1] == pytest.approx(0.8, abs=2**-8)
    assert set(np.diff(weights)) == {0, -(2**-8)}


@every_remainder_format
def test_soft_thresholding_of_bfloat16_weights_approximates_float64(remainder):
    rng = np.random.default_rng(0)
    threshold = 2.0**-7
    initial_params = jnp.bfloat16(rng.uniform(-0.5, 0.5, 256))
    grads = rng.normal(np.linspace(-0.01, 0.01, 256), 0.01, (200, 256))

    def apply_soft_threshold(x):
        return x - x.clip(-threshold, threshold)

    tx = build_sgd(1.0, remainder)
    actual = train_with_projection(tx, initial_params, np.float32(grads), apply_soft_threshold)[-1]
    expected = np.float64(initial_params)
    for gradient in grads:
        expected = apply_soft_threshold(expected - gradient)
    assert np.linalg.norm(actual - expected) < 0.005 * np.linalg.norm(expected)


def test_external_decay_of_float16_weights_approximates_float32():
    params = make_random_tree(0, (256,), jnp.float16)
    grads = np.float32(np.random.default_rng(1).normal(size=(500, 256)))

    def apply_decay(x):
        return (jnp.float32(x) * 0.995).astype(x.dtype)

    actual = train_with_projection(jo.adam(1e-3), params, grads, apply_decay)[-1]
    expected = train_with_projection(jo.adam(1e-3), jnp.float32(params), grads, apply_decay)[-1]
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.slow_after_first_case
@every_16_bit_dtype
@every_remainder_format
def test_large_leaf_matches_its_rows_as_separate_leaves(dtype, remainder):
    params = make_random_tree(0, (6, 12_000), dtype)
    tx = build_sgd(2**-6, remainder)
    grads = make_gradients(params, 5)
    rows = scan_steps(tx, list(params), [list(gradient) for gradient in grads])[0]
    assert_equal(scan_steps(tx, params, grads)[0], np.stack(rows))


@every_16_bit_dtype
@every_remainder_format
def test_compensated_update_is_identical_on_accelerator_code_path(dtype, remainder):
    params = make_random_tree(0, (128, 128), dtype)
    tx = build_sgd(2**-4, remainder)
    grads = make_gradients(params, 5)
    expected = scan_steps(tx, params, grads)
    with use_accelerator_code_path():
        assert_equal(run_steps(tx, params, grads), expected)


@pytest.mark.slow_after_first_case
@every_16_bit_dtype
@every_remainder_format
@pytest.mark.parametrize(("use_jit", "tile_count"), [(True, 1), (False, 1), (True, 2**12)])
def test_16_bit_weights_reach_zero_and_propagate_nonfinite_updates(dtype, remainder, use_jit, tile_count):
    params = jnp.array([1, 0, -2, 1, 1, 1, -jnp.inf], dtype)
    grads = np.float32([1, -0.5, -4, np.nan, np.inf, 0, 0])
    grads[5:6].view(np.uint32)[:] = 0x7FFFFFFF  # A GPU's NaN. Rounding its mantissa up could carry into the sign bit.
    params = jnp.tile(params, tile_count)
    grads = np.tile(grads, tile_count)
    with jax.disable_jit(not use_jit):
        result = np.float32(run_steps(build_sgd(1.0, remainder), params, [grads])[0])
    assert result[[0, 1, 2, 6]].tolist() == [0, 0.5, 2, -np.inf]
    assert not np.isfinite(result[3:6]).any()


def test_compensated_update_has_derivative_of_exact_update():
    def compute_final_weight(learning_rate):
        grads = [jnp.float32(2), jnp.float32(1)]
        return run_steps(jo.sgd(learning_rate), BFLOAT16_ONE, grads)[0].astype(jnp.float32)

    assert [jax.grad(compute_final_weight)(learning_rate) for learning_rate in (1e-4, 0.1)] == [-3, -3]
