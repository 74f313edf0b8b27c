"""`low_memory`: moments and remainders stored in bfloat16 or int8."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jo
from jaxopt_lite.precision import formats
from tests.helpers import build_optimizer, every_optimizer, make_gradients, make_random_tree, run_steps, scan_steps

every_moment_format = pytest.mark.parametrize("moments", ["bfloat16", "int8"])


def decode_second_moment(state):
    entry = state["adam"]
    encoded = {suffix: entry[f"nu{suffix}"] for suffix in formats.SUFFIXES if f"nu{suffix}" in entry}
    return formats.decode_moment(encoded, jnp.float32)


def test_low_memory_adamw_bytes_per_parameter_are_bounded():
    shapes = {"kernel": (128, 512), "bias": (512,), "query": {"kernel": (128, 4, 32)}}
    params = make_random_tree(0, shapes, jnp.bfloat16)
    grads = params
    state = jo.low_memory(jo.adamw(0.1)).init(params)
    total_bytes = sum(x.nbytes for x in jax.tree.leaves((params, grads, state)))
    assert total_bytes <= 7.2 * sum(x.size for x in jax.tree.leaves(params))


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
@every_moment_format
def test_low_memory_approximates_float32_moments(name, moments):
    params = make_random_tree(0, {"kernel": (32, 48), "bias": (48,)})
    options = {"max_precondition_size": 0} if name == "soap" else {}
    tx = build_optimizer(name, **options)
    grads = make_gradients(params, 30)
    expected = scan_steps(tx, params, grads)[0]["kernel"]
    actual = scan_steps(jo.low_memory(tx, moments=moments), params, grads)[0]["kernel"]
    tolerance = {"bfloat16": 0.05, "int8": 0.2}[moments]
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected - params["kernel"])


@pytest.mark.parametrize("remainder", ["bfloat16", "int8"])
def test_low_precision_remainder_accumulates_sub_ulp_steps(remainder):
    tx = jo.low_memory(jo.sgd(1e-5), remainder=remainder)
    params = jnp.ones((16, 16), jnp.bfloat16)
    result = scan_steps(tx, params, -np.ones((10_000, 16, 16), np.float32))[0]
    assert np.float32(result).mean() == pytest.approx(1.1, abs=0.004)


@every_moment_format
def test_second_moment_keeps_decaying_despite_rounding(moments):
    params = jnp.zeros((16, 16))
    tx = jo.adam(0.0)
    grads = np.ones((6000, 16, 16), np.float32)
    grads[3000:, ::2, ::2] = 0
    expected = decode_second_moment(scan_steps(tx, params, grads)[1])
    actual = decode_second_moment(scan_steps(jo.low_memory(tx, moments=moments), params, grads)[1])
    # `nu` decays by a factor of 20: 35 quantization levels of int8, with an error of up to 4, or 550 ULPs of bfloat16.
    np.testing.assert_allclose(actual, expected, rtol={"int8": 0.35, "bfloat16": 0.05}[moments])


@every_moment_format
@pytest.mark.parametrize("layout", ["rows", "columns", "both", "scattered"])
def test_update_error_is_bounded_for_gradients_spanning_18_decades(moments, layout):
    rng = np.random.default_rng(0)
    magnitudes = np.logspace(-12, 6, 32)
    scales = {
        "rows": magnitudes[:, None],
        "columns": magnitudes,
        "both": np.sqrt(np.outer(magnitudes, magnitudes)),
        "scattered": 10 ** rng.uniform(-12, 6, (32, 32)),
    }
    grads = np.float32(scales[layout] * rng.normal(1, 0.3, (50, 32, 32)))
    tx = jo.adam(1.0, eps=1e-16)
    params = jnp.zeros((32, 32))
    ratio = scan_steps(jo.low_memory(tx, moments=moments), params, grads)[0] / scan_steps(tx, params, grads)[0]
    min_ratio = 0 if (layout, moments) == ("scattered", "int8") else 0.75
    assert ratio.max() < 1.3
    assert ratio.min() >= min_ratio


def test_low_memory_approximates_float32_on_embedding_rows_with_sparse_gradients():
    grads = np.float32(np.random.default_rng(0).normal(size=(1500, 16, 32)))
    grads[:, 0] *= (np.arange(1500) % 499 == 0)[:, None] * 1e-3
    grads[:, 1] = 0
    tx = jo.adam(1e-3)
    params = jnp.zeros((16, 32))
    expected = scan_steps(tx, params, grads)[0]
    actual = scan_steps(jo.low_memory(tx), params, grads)[0]
    assert np.linalg.norm(actual[0] - expected[0]) < 0.15 * np.linalg.norm(expected[0])
    assert not actual[1].any()


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(("b2", "step_count"), [(0.999, 20_000), (0.99, 2000), (0.95, 400)])
@every_moment_format
def test_second_moment_decays_without_bias_under_zero_gradients(moments, b2, step_count):
    params = jnp.zeros((16, 16))
    tx = jo.low_memory(jo.adam(0.0, b2=b2), moments=moments)
    state = run_steps(tx, params, [make_random_tree(0, (16, 16)) * 1e3])[1]
    final_state = scan_steps(tx, params, np.zeros((step_count, 16, 16), np.float32), state)[1]
    decay = decode_second_moment(final_state) / decode_second_moment(state)
    assert float(decay.mean()) == pytest.approx(b2**step_count, rel=0.1)


@pytest.mark.parametrize(("dtype", "initial_value", "update"), [(jnp.bfloat16, 1.5, -3e-8), (jnp.float16, -1.5, 1e-8)])
def test_int8_remainder_accumulates_two_million_steps_below_float32_ulp(dtype, initial_value, update):
    tx = jo.low_memory(jo.sgd(1.0), remainder="int8")
    result = scan_steps(tx, jnp.array(initial_value, dtype), np.full(2_000_000, -update, np.float32))[0]
    assert float(result) == pytest.approx(initial_value + 2e6 * update, abs=float(jnp.finfo(dtype).eps))


def test_differentiation_is_correct_through_bfloat16_moments_and_raises_through_int8():
    params = make_random_tree(0, (8, 8))

    def compute_derivative(moments):
        tx = jo.skip_nonfinite(jo.low_memory(jo.sgd(0.5, momentum=0.9), moments=moments))
        return jax.grad(lambda gradient: run_steps(tx, params, [gradient, params, params])[0].sum())(params)

    np.testing.assert_allclose(compute_derivative("bfloat16"), -0.5 * (1 + 0.9 + 0.81), rtol=0.01)
    with pytest.raises(TypeError, match="moments='bfloat16'"):
        compute_derivative("int8")


@every_moment_format
def test_overflowed_second_moment_stays_nonfinite(moments):
    params = jnp.zeros((4, 4))
    tx = jo.low_memory(jo.adam(0.1), moments=moments)
    state = run_steps(tx, params, [params + 1e30, params, params])[1]
    assert not jnp.isfinite(decode_second_moment(state)).any()
