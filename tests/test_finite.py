"""Finite gradients never produce NaN, for any optimizer, storage format or step count."""

from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxopt_lite as jo
from jaxopt_lite.optimizers.by_name import OPTIMIZERS
from tests.helpers import build_optimizer, flatten_by_path, make_random_tree, run_steps

STEP_COUNT = 2500
STEP_INDICES = np.arange(STEP_COUNT)
SHAPES = {"fc": {"kernel": (16, 16), "bias": (16,)}, "tokens": {"embedding": (16, 16)}}

OPTIMIZERS_BY_NAME = {name: build_optimizer(name, 1e-3) for name in OPTIMIZERS} | {
    "auto": jo.auto(STEP_COUNT, pretrained=False),
    "auto_pretrained": jo.auto(STEP_COUNT, pretrained=True),
    "amsgrad": jo.adam(1e-3, amsgrad=True),
    "centered_rmsprop": jo.rmsprop(1e-3, centered=True, momentum=0.9),
    "wrappers": jo.monitor(jo.accumulate(jo.average_params(jo.search_rate(jo.adam(1e-3), 100), 0.9), 2)),
}
STORAGE_FORMATS = {
    "float32": (jnp.float32, lambda tx: tx),
    "bfloat16": (jnp.bfloat16, partial(jo.low_memory, moments="bfloat16", remainder="bfloat16")),
    "int8": (jnp.bfloat16, jo.low_memory),
}


def make_zero_interval(start_step, end_step):
    return np.float64((start_step > STEP_INDICES) | (end_step <= STEP_INDICES))


def make_geometric_decay(ratio):
    return ratio**STEP_INDICES


def make_geometric_growth(ratio):
    return np.exp(np.minimum(np.log(1e-3) + STEP_INDICES * np.log(ratio), np.log(1e15)))


def make_periodic_jumps(period, exponents):
    return 10.0 ** np.array(exponents)[STEP_INDICES // period % len(exponents)]


MAGNITUDES = st.one_of(
    st.builds(make_zero_interval, st.integers(1, 300), st.integers(300, STEP_COUNT)),
    st.builds(make_geometric_decay, st.floats(0.5, 0.99)),
    st.builds(make_geometric_growth, st.floats(1.02, 2)),
    st.builds(
        make_periodic_jumps, st.integers(1, 400), st.lists(st.sampled_from([-15, 0, 15]), min_size=2, max_size=5)
    ),
)
DIRECTIONS = st.sampled_from(["full rank", "rank 1", "alternating rank 1", "constant"])


@cache
def make_directions(kind):
    rng = np.random.default_rng(0)
    if kind == "full rank":
        return rng.normal(size=(STEP_COUNT, 16, 16))
    matrix = np.ones((16, 16)) if kind == "constant" else np.outer(*rng.normal(size=(2, 16)))
    sign = -1 if kind == "alternating rank 1" else 1
    return matrix * sign ** STEP_INDICES[:, None, None]


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@pytest.mark.parametrize("storage", STORAGE_FORMATS)
@pytest.mark.parametrize("name", OPTIMIZERS_BY_NAME)
def test_finite_gradients_give_finite_weights_and_no_nan_state(name, storage):
    dtype, wrap_optimizer = STORAGE_FORMATS[storage]
    tx = wrap_optimizer(OPTIMIZERS_BY_NAME[name])
    params = make_random_tree(0, SHAPES, dtype)

    def run_step(carry, gradient):
        params, state = carry
        grads = {"fc": {"kernel": gradient, "bias": gradient[0]}, "tokens": {"embedding": gradient}}
        return run_steps(tx, params, [grads], state), None

    # At optimization level 0, which `--quick` sets, executing the loop would dominate the test's duration.
    @jax.jit(compiler_options={"xla_backend_optimization_level": 1})
    def run_training(params, grads):
        return jax.lax.scan(run_step, (params, tx.init(params)), grads)[0]

    @settings(max_examples=6)
    @given(direction=DIRECTIONS, magnitudes=MAGNITUDES)
    @example("rank 1", make_zero_interval(1, 2000))
    @example("rank 1", make_geometric_decay(0.97))
    @example("full rank", make_geometric_growth(1.03))
    @example("alternating rank 1", make_periodic_jumps(200, [0, 15, -15]))
    @example("full rank", make_periodic_jumps(100, [0, 30, 0, 19]))  # The squares overflow.
    def check_run(direction, magnitudes):
        grads = np.float32(make_directions(direction) * magnitudes[:, None, None])
        final_params, state = jax.device_get(run_training(params, grads))
        chex.assert_tree_all_finite(final_params)
        assert [path for path, x in flatten_by_path(state).items() if np.isnan(x).any()] == []

    check_run()


@pytest.mark.parametrize("name", ["adadelta", "adafactor", "rmsprop", "shampoo", "soap"])
def test_overflow_clipping_propagates_infinite_gradient_as_nan(name):
    params = {"kernel": jnp.ones((4, 4))}
    grads = {"kernel": jnp.full((4, 4), jnp.inf)}
    assert np.isnan(run_steps(OPTIMIZERS_BY_NAME[name], params, [grads])[0]["kernel"]).all()


def compute_head_output(params, x, head):
    return jnp.tanh(x @ params["body"]["kernel"] + params["body"]["bias"]) @ params[head]["kernel"]


@pytest.fixture
def two_head_params():
    shapes = {"body": {"kernel": (8, 32), "bias": (32,)}, "head_a": {"kernel": (32, 4)}, "head_b": {"kernel": (32, 4)}}
    return jax.tree.map(lambda x: 0.2 * x, make_random_tree(0, shapes))


def train_on_loss(tx, params, compute_loss, step_count):
    """Return the final parameters and state, and the auxiliary output of `compute_loss(params, step)` at each step."""

    def run_step(carry, step):
        params, state = carry
        grads, output = jax.grad(compute_loss, has_aux=True)(params, step)
        return run_steps(tx, params, [grads], state), output

    return jax.lax.scan(run_step, (params, tx.init(params)), jnp.arange(step_count))


def test_auto_resumes_training_head_after_interval_of_zero_gradients(two_head_params):
    x = make_random_tree(1, (64, 8))

    def compute_loss(params, step):
        loss_a = jnp.mean((compute_head_output(params, x, "head_a") - x[:, :4]) ** 2)
        loss_b = jnp.mean((compute_head_output(params, x, "head_b") - x[:, 4:]) ** 2)
        is_b_enabled = (step < 100) | (step >= 1200)
        return loss_a + is_b_enabled * loss_b, jnp.stack([loss_a, loss_b])

    _, losses = train_on_loss(jo.auto(1500, pretrained=False), two_head_params, compute_loss, 1500)
    assert np.isfinite(losses).all()
    assert losses[-1, 1] < losses[1199, 1] / 10
    assert losses[-1, 0] < losses[0, 0] / 100


def test_auto_skips_no_step_after_hinge_loss_reaches_zero(two_head_params):
    x = make_random_tree(1, (16, 8))

    def compute_loss(params, step):
        loss = jax.nn.relu(1 - jnp.sign(x[:, :4]) * compute_head_output(params, x, "head_a")).mean()
        return loss, loss

    tx = jo.skip_nonfinite(jo.auto(1500, pretrained=True))
    (_, state), losses = train_on_loss(tx, two_head_params, compute_loss, 1500)
    assert not losses[500:].any()
    assert jo.metrics(state)["skipped_steps"] == 0
