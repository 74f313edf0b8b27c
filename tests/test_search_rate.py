"""`search_rate`, the online learning rate search."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jo
from tests.helpers import assert_close, assert_equal, make_gradients, make_random_tree, run_steps, scan_steps


@pytest.mark.parametrize("sgd", [jo.sgd, optax.sgd])
def test_search_rate_scale_is_clamped_during_and_after_search(sgd):
    tx = jo.search_rate(sgd(1.0), 11, max_scale=2.5)
    grads_during_search = [1.0] * 5 + [-1.0, 1.0] * 2 + [1.0] * 2
    grads_after_search = [1.0, 1.0, -1.0, -1.0, -1.0]
    state = None
    scales = []
    for gradient in grads_during_search + grads_after_search:
        update, state = run_steps(tx, jnp.zeros(()), [gradient], state)
        scales.append(abs(update))
    increasing = np.exp([1 / 3, 2 / 3])
    decreasing = 2.5 / increasing
    # The scale is in [1, max_scale] during the search. Afterward, the result of the search is its upper bound.
    expected_during_search = [1, *increasing, 2.5, 2.5, *decreasing, 1, 1, *increasing]
    result = increasing[1]
    expected_after_search = [result, result, increasing[0], result, result]
    assert_close(np.array(scales), np.array(expected_during_search + expected_after_search))


@pytest.mark.parametrize("curvature", [0.03, 0.3])
def test_search_rate_finds_inverse_curvature_of_quadratic(curvature):
    tx = jo.search_rate(jo.sgd(1.0), 25)
    params = jnp.ones(3)
    state = None
    for _ in range(14):
        params, state = run_steps(tx, params, [curvature * params], state)
    assert 0.5 < curvature * jo.metrics(state)["learning_rate"] < 2


def test_longer_search_changes_scale_more_slowly():
    state = run_steps(jo.search_rate(jo.sgd(1.0), 300), jnp.zeros(()), [1.0] * 3)[1]
    assert_close(state["search_rate"]["scale"], np.exp(0.2))


def test_search_rate_ignores_skipped_steps_and_accumulation_calls():
    params = make_random_tree()
    grads = [jax.tree.map(lambda x: x + 0.3, step_grads) for step_grads in make_gradients(params, 6)]
    grads_with_nans = []
    repeated_grads = []
    for step_grads in grads:
        grads_with_nans += [step_grads, jax.tree.map(lambda x: x * np.nan, step_grads)]
        repeated_grads += [step_grads, step_grads]
    sgd = jo.sgd(0.1)
    tx = jo.search_rate(sgd, 9)
    expected = scan_steps(tx, params, grads)[0]
    assert_close(scan_steps(jo.skip_nonfinite(tx), params, grads_with_nans)[0], expected)
    assert_close(scan_steps(jo.search_rate(jo.skip_nonfinite(sgd), 9), params, grads_with_nans)[0], expected)
    assert_close(scan_steps(jo.accumulate(tx, 2), params, repeated_grads)[0], expected)


def test_restored_search_rate_matches_uninterrupted_run():
    params = make_random_tree()
    tx = jo.low_memory(jo.search_rate(jo.adam(0.1), 9))
    grads = make_gradients(params, 1) * 5
    saved_params, saved_state = run_steps(tx, params, grads[:3])
    assert saved_state["search_rate"]["scale"] > 1
    assert saved_state["last_step"]["update_codes"]["head"]["kernel"].dtype == jnp.int8
    restored_state = jo.restore(tx, saved_params, jax.device_get(saved_state))
    assert_equal(run_steps(tx, saved_params, grads[3:], restored_state), run_steps(tx, params, grads))
