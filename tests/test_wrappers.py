"""The wrappers, individually and nested in any order."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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

WRAPPERS = {
    "accumulate": lambda tx: jo.accumulate(tx, 2),
    "skip_nonfinite": jo.skip_nonfinite,
    "average_params": lambda tx: jo.average_params(tx, 0.5, debias=False),
    "reduce_on_plateau": jo.reduce_on_plateau,
    "low_memory": lambda tx: jo.low_memory(tx, moments="float32"),
    "split_complex": jo.split_complex,
    "layer_decay": lambda tx: jo.layer_decay(tx, 1.0),
    "freeze": lambda tx: jo.freeze(tx, "norm"),
    "groups": lambda tx: jo.groups(a=("head", tx), default=tx),
    "named": lambda tx: jo.named("inner", tx),
    "monitor": jo.monitor,
    "chain": lambda tx: jo.chain(jo.scale(1), tx),
}


def is_nested_inside(order, child, ancestor):
    return child in order and ancestor in order and order.index(child) < order.index(ancestor)


def average_trees(left, right):
    return jax.tree.map(lambda x, y: (x + y) / 2, left, right)


def compute_effective_gradients(grads, order):
    """Return the gradients that reach the optimizer through the wrappers in `order`. Only `grads[2]` may be NaN."""
    if is_nested_inside(order, "accumulate", "skip_nonfinite"):
        grads = grads[:2] + grads[3:]
    if "accumulate" in order:
        grads = [average_trees(first, second) for first, second in zip(grads[::2], grads[1::2], strict=False)]
    return [step_grads for step_grads in grads if np.isfinite(step_grads["head"]["kernel"]).all()]


def assert_nesting_matches_unwrapped(tx, order):
    """Check that the wrappers in `order`, innermost first, match `tx` on the effective gradients.

    An unsupported order must raise an error that names the supported one.
    """
    if is_nested_inside(order, "reduce_on_plateau", "accumulate"):
        with pytest.raises(ValueError, match=r"reduce_on_plateau\(accumulate"):
            jo.accumulate(jo.reduce_on_plateau(tx), 2)
        return

    params = make_random_tree()
    grads = make_gradients(params, 6)
    if "skip_nonfinite" in order:
        grads[2] = jax.tree.map(lambda x: x * np.nan, grads[2])
    wrapped_tx = tx
    for wrapper_name in order:
        wrapped_tx = WRAPPERS[wrapper_name](wrapped_tx)

    effective_grads = compute_effective_gradients(grads, order)
    reference_tx = jo.freeze(tx, "norm") if "freeze" in order else tx
    reference_state = reference_tx.init(params)
    expected = average = params
    for step_grads in effective_grads:
        expected, reference_state = run_steps(reference_tx, expected, [step_grads], reference_state)
        average = average_trees(average, expected)

    actual, wrapped_state = scan_steps(wrapped_tx, params, grads)
    assert_close(actual, expected)
    assert jo.metrics(wrapped_state)["step"] == len(effective_grads)
    expected_eval = average if "average_params" in order else jo.eval_params(reference_tx, reference_state, expected)
    assert_close(jo.eval_params(wrapped_tx, wrapped_state, actual), expected_eval)


@pytest.mark.slow
@settings(max_examples=30)
@given(order=st.lists(st.sampled_from(list(WRAPPERS)), min_size=2, unique=True), use_optax=st.booleans())
def test_wrappers_nest_in_any_order(order, use_optax):
    tx = optax.adam(0.1) if use_optax and "low_memory" not in order else jo.adamw(jo.schedules.cosine(0.1, 9))
    assert_nesting_matches_unwrapped(tx, order)


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
def test_optimizer_inside_all_wrappers_matches_unwrapped(name):
    order = list(WRAPPERS)
    if name == "schedule_free_adamw":
        order.remove("average_params")
    options = {"max_precondition_size": 4} if name == "soap" else {}
    assert_nesting_matches_unwrapped(build_optimizer(name, **options), order)


@pytest.mark.parametrize(
    ("build_tx", "message"),
    [
        (lambda: jo.chain(jo.scale_by_adam(), jo.skip_nonfinite(jo.sgd(1))), r"skip_nonfinite\(chain"),
        (lambda: jo.chain(jo.trace(0.9), jo.accumulate(jo.sgd(1), 2)), r"accumulate\(chain"),
        (lambda: jo.chain(jo.average_params(jo.sgd(1), 0.9), jo.scale(2)), r"average_params\(chain"),
        (lambda: jo.average_params(jo.schedule_free_adamw(1), 0.9), "already averages"),
        (lambda: jo.accumulate(jo.accumulate(jo.sgd(1), 2), 2), "product"),
        (lambda: jo.accumulate(jo.sgd(1), 0), "steps must be in"),
        (lambda: jo.low_memory(optax.adam(1)), "cannot change how"),
        (lambda: jo.low_memory(jo.adam(1), moments="int4"), "'int8'"),
        (lambda: jo.low_memory(jo.adam(1), moments={"v": "int8"}), "'mu', 'nu'"),
    ],
)
def test_invalid_wrapper_configuration_raises(build_tx, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_tx().init(make_random_tree())


@pytest.mark.parametrize("wrap", [lambda tx: jo.accumulate(tx, 2), jo.skip_nonfinite])
def test_skipped_step_also_skips_later_stages_of_chain(wrap):
    params = make_random_tree()
    grads = [*make_gradients(params, 4), jax.tree.map(lambda x: x * np.nan, params)]
    clip = jo.clip_by_global_norm(1.0)
    adamw = jo.adamw(0.1)
    actual, _ = run_steps(jo.chain(wrap(clip), adamw), params, grads)
    expected, _ = run_steps(wrap(jo.chain(clip, adamw)), params, grads)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("micro_batches", "expected"),
    [([(1.0, 1), (0.0, 9)], -0.1), ([(np.nan, 0), (2.0, 3)], -2), ([(1.0, 0), (1.0, 0)], 0)],
)
def test_accumulate_computes_weighted_mean_of_micro_batches(micro_batches, expected):
    tx = jo.accumulate(jo.sgd(1), 2)
    param = jnp.zeros(())
    state = tx.init(param)
    for grad, weight in micro_batches:
        param, state = run_steps(tx, param, [grad], state, weight=weight)
    assert param == pytest.approx(expected)


def test_accumulate_handles_gradient_missing_from_some_micro_batches():
    params = make_random_tree()
    adamw = jo.adamw(0.1)
    (grads,) = make_gradients(params, 1)
    without_head = grads | {"head": None}
    halved_head = grads | {"head": {"kernel": grads["head"]["kernel"] / 2}}
    micro_batch_grads = [grads, without_head, without_head, without_head, without_head, grads]
    actual, state = run_steps(jo.accumulate(adamw, 2), params, micro_batch_grads)
    expected, expected_state = run_steps(adamw, params, [halved_head, without_head, halved_head])
    assert_close((actual, state["adam"]), (expected, expected_state["adam"]))


def test_accumulate_runs_wrapped_optimizer_once_per_window():
    calls = []

    def record_call(updates, _):
        jax.debug.callback(lambda: calls.append(1))
        return updates

    run_steps(jo.accumulate(optax.stateless(record_call), 3), jnp.ones(2), [jnp.ones(2)] * 7)
    jax.effects_barrier()
    assert len(calls) == 2


def test_nan_gradient_skips_only_its_accumulation_window():
    tx = jo.accumulate(jo.skip_nonfinite(jo.sgd(0.1)), 2)
    assert scan_steps(tx, jnp.ones(()), jnp.ones(100).at[0].set(jnp.nan))[0] == pytest.approx(-3.9, rel=1e-5)


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
def test_skipped_steps_change_only_the_skip_counters(name):
    params = make_random_tree(dtype=jnp.bfloat16)
    tx = jo.skip_nonfinite(jo.low_memory(build_optimizer(name, clip_norm=1.0)))
    finite_grads = make_gradients(params, 1)
    nonfinite_grads = [
        finite_grads[0] | {"norm": {"scale": jnp.full(16, value, jnp.bfloat16)}}
        for value in (jnp.nan, jnp.inf, -jnp.inf)
    ]
    params, state_before = run_steps(tx, params, finite_grads)
    actual, state_after = run_steps(tx, params, nonfinite_grads * 10, state_before)
    assert_equal((actual, state_after), (params, state_before | {"skipped_steps": 30, "consecutive_skips": 30}))
    metrics = jo.metrics(run_steps(tx, params, finite_grads, state_after)[1])
    assert (metrics["step"], metrics["skipped_steps"], metrics["consecutive_skips"]) == (2, 30, 0)


def test_skip_nonfinite_applies_large_finite_gradient():
    assert run_steps(jo.skip_nonfinite(jo.sgd(1e-30)), jnp.zeros(()), [jnp.float32(1e30)])[0] == pytest.approx(-1)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("wrapper_name", [key for key in WRAPPERS if key not in ("chain", "split_complex")])
def test_split_complex_commutes_with_wrapper(wrapper_name):
    params = jax.tree.map(jax.lax.complex, make_random_tree(0), make_random_tree(1))
    wrap = WRAPPERS[wrapper_name]

    def compute_eval_params(tx):
        trained_params, state = run_steps(tx, params, [params] * 2)
        return jo.eval_params(tx, state, trained_params)

    assert_close(
        compute_eval_params(wrap(jo.split_complex(jo.adam(0.1)))),
        compute_eval_params(jo.split_complex(wrap(jo.adam(0.1)))),
    )


@pytest.mark.optimizer_product
@every_optimizer
def test_split_complex_reduces_loss_of_complex_params(name):
    target = jnp.asarray(make_random_tree(0, (4, 4)) + 1j * make_random_tree(1, (4, 4)))
    learning_rate = {"adadelta": 5.0, "lars": 1.0}.get(name, 0.05)
    tx = jo.split_complex(build_optimizer(name, learning_rate))

    def compute_loss(params):
        return jnp.square(jnp.abs(params["kernel"] - target)).sum()

    def run_step(carry, _):
        params, state = carry
        return run_steps(tx, params, [jax.grad(compute_loss)(params)], state), None

    initial_params = {"kernel": jnp.full((4, 4), 1 + 1j)}
    params, state = jax.lax.scan(run_step, (initial_params, tx.init(initial_params)), length=150)[0]
    assert compute_loss(jo.eval_params(tx, state, params)) < 0.5 * compute_loss(initial_params)
    assert flatten_by_path(params)["kernel"].dtype == jnp.complex64


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("value", [7.0, -7.0, 0.0])
def test_reduce_on_plateau_detects_constant_value_of_any_sign(mode, value):
    tx = jo.reduce_on_plateau(jo.sgd(1.0), mode=mode, factor=0.5, patience=3)
    _, state = run_steps(tx, jnp.ones(()), [1.0] * 13, value=value)
    assert jo.metrics(state)["learning_rate"] == 0.125


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
def test_gradient_that_would_overflow_a_moment_is_skipped_or_clipped(name):
    params = make_random_tree()
    large_grads = params | {"head": {"kernel": jnp.full((16, 4), 1e21)}}
    for clip_norm in (None, 1.0, np.inf):
        _, state = run_steps(jo.skip_nonfinite(build_optimizer(name, clip_norm=clip_norm)), params, [large_grads])
        chex.assert_tree_all_finite(state)
        should_skip = clip_norm != 1 and name not in ("sgd", "lion", "lars")
        assert jo.metrics(state)["skipped_steps"] == should_skip


@pytest.mark.parametrize(("debias", "expected"), [(True, 1.0), (False, 1 - 0.9999**1000)])
def test_debias_removes_initial_params_from_average(debias, expected):
    tx = jo.average_params(jo.sgd(1.0), 0.9999, debias=debias)
    params, state = scan_steps(tx, jnp.zeros(()), jnp.zeros(1000).at[0].set(-1))
    assert_close(jo.eval_params(tx, state, params), expected, 1e-4)


def test_debiased_average_weights_each_step_by_scheduled_decays():
    tx = jo.average_params(jo.sgd(1.0), jo.schedules.linear(0.5, 0.9, 2))
    params, state = run_steps(tx, jnp.zeros(()), [-1.0] * 3)
    assert_close(jo.eval_params(tx, state, params), np.average([1, 2, 3], weights=[0.5 * 0.7 * 0.9, 0.3 * 0.9, 0.1]))


@pytest.mark.parametrize("flag_type", [bool, jnp.bool_])
@pytest.mark.parametrize(
    ("wrap", "last_grad"), [(jo.chain, 1.0), (jo.skip_nonfinite, 1.0), (jo.skip_nonfinite, np.nan)]
)
def test_flush_applies_partial_accumulation_window(flag_type, wrap, last_grad):
    tx = wrap(jo.accumulate(jo.sgd(1), 4))
    param, state = run_steps(tx, jnp.zeros(()), [1.0] * 6, flush=flag_type(False))
    param, state = run_steps(tx, param, [last_grad], state, flush=flag_type(True))
    assert param == pytest.approx(-2)
    assert jo.metrics(state)["step"] == 2
    assert run_steps(tx, param, [3.0] * 4, state)[0] == pytest.approx(-5)


def test_accumulate_resets_window_when_division_is_inexact(monkeypatch):
    def divide_inexactly(numerator, denominator):
        return numerator / denominator * (1 - 2.0**-23)

    monkeypatch.setattr("jaxopt_lite.wrappers.accumulate.safe_divide", divide_inexactly)
    tx = jo.accumulate(jo.skip_nonfinite(jo.sgd(0.375)), 2)
    assert run_steps(tx, jnp.zeros(()), [np.nan, 1.0, 1.0, 1.0], weight=41)[0] == pytest.approx(-0.375)
