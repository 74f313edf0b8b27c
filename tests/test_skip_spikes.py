"""`skip_spikes`, which skips steps whose gradient norm is an outlier."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jo
from tests.helpers import (
    assert_equal,
    build_optimizer,
    every_optimizer,
    make_gradients,
    make_random_tree,
    run_steps,
    scan_steps,
)


def find_skipped_indices(norms, tx=None):
    """Pass each of `norms` to `tx` as a scalar gradient, and return the indices of the skipped steps."""
    tx = tx or jo.skip_spikes(jo.sgd(1.0))

    def run_step(state, gradient):
        state = tx.update(gradient, state)[1]
        return state, state["skipped_steps"]

    skip_counts = jax.lax.scan(run_step, tx.init(jnp.zeros(())), jnp.asarray(norms, jnp.float32))[1]
    return np.flatnonzero(np.diff(skip_counts, prepend=0)).tolist()


def sample_lognormal(count, sigma):
    return np.exp(sigma * np.random.default_rng(0).normal(size=count))


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
def test_skipped_spike_does_not_affect_params(name):
    params = make_random_tree()
    tx = jo.skip_spikes(build_optimizer(name, clip_norm=1.0))
    grads = make_gradients(params, 12)
    spike = jax.tree.map(lambda x: 20 * x, grads[0])
    expected = scan_steps(tx, params, grads)[0]
    actual, state = scan_steps(tx, params, [*grads[:10], spike, *grads[10:]])
    assert_equal(actual, expected)
    assert (state["step"], state["skipped_steps"], state["consecutive_skips"]) == (12, 1, 0)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_skip_spikes_skips_exactly_the_outliers_at_any_gradient_scale(scale):
    norms = sample_lognormal(1000, 0.15) * scale
    norms[[20, 21, 300, 700]] *= [10, 1e4, 5, np.nan]
    assert find_skipped_indices(norms) == [20, 21, 300, 700]


def test_skip_spikes_accepts_noisy_drifting_and_intermittent_gradients():
    assert len(find_skipped_indices(sample_lognormal(2000, 1.0))) < 5
    assert find_skipped_indices(sample_lognormal(500, 0.1) * 1.05 ** np.arange(500)) == []
    assert find_skipped_indices([0] * 40 + [1] * 40 + [0] * 40 + [1] * 9) == []


@pytest.mark.parametrize("factor", [10, 1e6])
def test_skip_spikes_adapts_to_persistent_norm_increase_and_detects_later_spike(factor):
    norms = sample_lognormal(200, 0.1) * np.where(np.arange(200) < 100, 1, factor)
    norms[150] *= 10
    *transition_indices, spike_index = find_skipped_indices(norms)
    assert transition_indices == list(range(100, 100 + len(transition_indices)))
    assert 0 < len(transition_indices) <= 16
    assert spike_index == 150


def test_skip_spikes_shares_counters_with_skip_nonfinite():
    norms = [1] * 10 + [100, np.nan, 100, 1]
    sgd = jo.sgd(1.0)
    for tx in (jo.skip_nonfinite(jo.skip_spikes(sgd)), jo.skip_spikes(jo.skip_nonfinite(sgd))):
        assert find_skipped_indices(norms, tx) == [10, 11, 12]
        assert run_steps(tx, jnp.zeros(()), jnp.array(norms[:-1]))[1]["consecutive_skips"] == 3


def test_flush_applies_accumulated_gradients_when_its_own_gradient_is_a_spike():
    tx = jo.skip_spikes(jo.accumulate(jo.sgd(1.0), 100))
    params, state = run_steps(tx, jnp.zeros(()), jnp.ones(10))
    assert run_steps(tx, params, [jnp.float32(100)], state, flush=True)[0] == -1


def test_skip_spikes_shares_global_norm_with_nested_clipping():
    params = {"kernel": jnp.ones((200, 200))}

    def count_reductions(tx):
        module_text = jax.jit(tx.update).lower(params, tx.init(params), params).as_text()
        return module_text.count("call @_upcast_and_reduce")

    clipped_sgd = jo.optimizer("sgd", 0.1, clip_norm=1.0)
    assert count_reductions(jo.skip_spikes(clipped_sgd)) == count_reductions(clipped_sgd) > 0
