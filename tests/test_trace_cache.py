"""Reuse and invalidation of the cached traces of `update`."""

import copy
import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState

import jaxopt_lite as jo
from jaxopt_lite.engine import entry_points
from tests.helpers import assert_close, run_steps

PARAMS = {"a": jnp.ones(()), "b": jnp.ones(())}
# Mutable state that the user functions below read at trace time.
SETTINGS = {}


def get_learning_rate(step):
    return SETTINGS["learning_rate"]


def get_mask(params):
    return {"a": SETTINGS["learning_rate"] > 0.01, "b": True}


class descend_by_setting(jo.Rule):
    def step(self, g, m, leaf):
        return -SETTINGS["learning_rate"] * g


OPTAX_SGD = optax.sgd(get_learning_rate)
# Each case has a builder, and the expected updates of leaf "a" at learning rates 0.1 and 0.001.
USER_FUNCTION_CASES = {
    "schedule": (lambda: jo.sgd(get_learning_rate), [-0.1, -0.001]),
    "nested": (
        lambda: jo.freeze(jo.sgd(jo.per_leaf({"a": jo.schedules.warmup(get_learning_rate, 0)})), "b"),
        [-0.1, -0.001],
    ),
    "mask": (lambda: jo.sgd(1.0, weight_decay=1.0, mask=get_mask), [-2, -1]),
    "depth": (lambda: jo.layer_decay(jo.sgd(1.0), 0.5, depth=lambda path: int(get_mask(0)[path])), [-1, -0.5]),
    "rule": (descend_by_setting, [-0.1, -0.001]),
    "optax": (lambda: jo.chain(OPTAX_SGD), [-0.1, -0.001]),
}


@jax.jit
def run_train_step(state):
    return state.apply_gradients(grads=PARAMS)


STEP_FUNCTIONS = {
    "eager": lambda tx: run_steps(tx, PARAMS, [PARAMS])[0],
    "new_jit": lambda tx: jax.jit(lambda: run_steps(tx, PARAMS, [PARAMS])[0])(),
    "shared_jit": lambda tx: run_train_step(TrainState.create(apply_fn=None, params=PARAMS, tx=tx)).params,
}


@pytest.mark.parametrize("mode", STEP_FUNCTIONS)
@pytest.mark.parametrize("case", USER_FUNCTION_CASES)
def test_rebuilt_optimizer_retraces_user_functions(case, mode):
    build_tx, expected_updates = USER_FUNCTION_CASES[case]
    for learning_rate, expected_update in zip((0.1, 0.001), expected_updates, strict=True):
        SETTINGS["learning_rate"] = learning_rate
        new_params = STEP_FUNCTIONS[mode](build_tx())
        assert_close(new_params["a"] - 1, expected_update, 1e-6)


def test_new_jit_retraces_user_function_of_same_optimizer():
    tx = jo.sgd(get_learning_rate)
    for learning_rate in (0.1, 0.001):
        SETTINGS["learning_rate"] = learning_rate
        new_params = STEP_FUNCTIONS["new_jit"](tx)
        assert_close(new_params["a"] - 1, -learning_rate, 1e-6)


@pytest.mark.parametrize("case", USER_FUNCTION_CASES)
def test_equality_with_user_function_is_identity_before_and_after_update(case):
    build_tx, _ = USER_FUNCTION_CASES[case]
    first, second = build_tx(), build_tx()
    table = {first: 1}
    SETTINGS["learning_rate"] = 0.1
    for _ in range(2):
        assert second not in table
        assert first != second
        assert first in table
        assert copy.copy(first) in table
        assert copy.deepcopy(first) in table
        run_steps(first, PARAMS, [PARAMS])


def test_equality_from_data_is_unchanged_by_update():
    @jo.recipe
    def build_clipped_sgd(learning_rate):
        return jo.chain(jo.clip_by_value(1), jo.freeze(jo.sgd(learning_rate), jo.select("a")))

    first, second = (build_clipped_sgd(jo.schedules.cosine(0.1, 9)) for _ in range(2))
    table = {first: 1}
    assert second in table
    run_steps(first, PARAMS, [PARAMS])
    assert second in table
    assert first in table


def run_line_search_step(tx, params, value_fn, state=None):
    value, grad = jax.value_and_grad(value_fn)(params)
    return run_steps(tx, params, [grad], state, value=value, grad=grad, value_fn=value_fn)


@pytest.mark.slow
def test_reused_value_fn_reads_current_batch():
    def compute_loss(x):
        return (SETTINGS["batch"] * (x - SETTINGS["batch"]) ** 2).sum()

    def train_params(tx):
        params = jnp.zeros(2)
        state = None
        for batch in jnp.array([[1.0, 2.0], [30.0, 5.0], [2.0, 9.0]]):
            SETTINGS["batch"] = batch
            params, state = run_line_search_step(tx, params, compute_loss, state)
        return params

    assert_close(train_params(jo.chain(optax.lbfgs())), train_params(optax.lbfgs()), 1e-4)


def test_closures_do_not_leak_tracers():
    @partial(jax.jit, static_argnums=0)
    def run_step(tx, params, batch):
        params = run_steps(jo.sgd(lambda _: batch[0]), params, [params])[0]
        return run_line_search_step(tx, params, lambda x: jnp.square(x - batch).sum())[0]

    with jax.checking_leaks():
        actual = run_step(jo.chain(optax.lbfgs()), jnp.zeros(2), jnp.ones(2))
        expected = run_step(optax.lbfgs(), jnp.zeros(2), jnp.ones(2))
        assert_close(actual, expected)


def test_optimizers_that_differ_only_in_arrays_are_traced_once(monkeypatch):
    trace_count = 0
    run_update = entry_points.run_update

    def count_and_run_update(*args):
        nonlocal trace_count
        trace_count += 1
        return run_update(*args)

    monkeypatch.setattr(entry_points, "run_update", count_and_run_update)
    for value in (0.5, 0.75, 0.25):
        tx = jo.adamw(jo.schedules.cosine(0.123, 7), b1=jnp.float32(value), mask=jo.select("a"))
        run_steps(jo.accumulate(tx, 2), PARAMS, [PARAMS], lr_scale=value, flush=value > 0.4, value_fn=lambda: 0)
    assert trace_count == 1
    array = jnp.array(0.1)
    assert jo.adam(array) == jo.adam(array) != jo.adam(jnp.array(0.1))


@pytest.mark.slow
def test_executables_and_user_functions_are_released():
    def count_executables_after_steps(learning_rates):
        for learning_rate in learning_rates:
            run_steps(jo.sgd(learning_rate), PARAMS, [PARAMS])
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    assert count_executables_after_steps(range(100, 140)) >= count_executables_after_steps(range(200, 240))

    def get_constant_learning_rate(step):
        return 0.1

    run_steps(jo.sgd(get_constant_learning_rate), PARAMS, [PARAMS])
    function_reference = weakref.ref(get_constant_learning_rate)
    del get_constant_learning_rate
    gc.collect()
    assert function_reference() is None
