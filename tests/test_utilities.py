"""Tree utilities, `per_leaf` functions, `cool_down`, and options of Muon and the Adam family."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jo
from tests.helpers import assert_close, assert_equal, make_gradients, make_random_tree, run_steps


def test_global_norm_matches_optax_and_handles_edge_cases():
    params = make_random_tree()
    assert_close(jo.global_norm(params), optax.tree.norm(params))
    assert jo.global_norm({"a": jnp.full(2**16, 3, jnp.bfloat16), "n": jnp.arange(3), "f": len, "x": None}) == 768
    assert jo.global_norm([jnp.array([3e19]), jnp.array(4e19j)]) == pytest.approx(5e19)
    assert jo.global_norm({}) == 0
    assert jax.grad(jo.global_norm)(jnp.zeros(2)).tolist() == [0, 0]


def test_incremental_update_matches_optax_and_validates_trees():
    new_params, old_params = make_random_tree(1), make_random_tree(2)
    expected = optax.incremental_update(new_params, old_params, 0.01)
    assert_close(jax.jit(jo.incremental_update)(new_params, old_params, 0.01), expected, 1e-6)
    bfloat16_params = make_random_tree(1, dtype=jnp.bfloat16)
    assert jo.incremental_update(bfloat16_params, old_params, 0.01)["head"]["kernel"].dtype == jnp.float32
    assert_equal(jo.incremental_update(bfloat16_params, make_random_tree(2, dtype=jnp.bfloat16), 1), bfloat16_params)
    with pytest.raises(TypeError, match="Keep that tree in float32"):
        jo.incremental_update(bfloat16_params, bfloat16_params, 0.005)
    with pytest.raises(ValueError, match="differ at 'head/kernel'"):
        jo.incremental_update(new_params | {"head": {}}, old_params, 0.5)


def test_identity_returns_updates_unchanged():
    grads = {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.array(1j)}
    assert_equal(jo.identity().update(grads, jo.identity().init(grads))[0], grads)


def test_per_leaf_function_is_evaluated_and_validated_for_each_leaf():
    params = make_random_tree()
    grads = make_gradients(params, 2)
    values_by_path = {"hidden/kernel": 1 / 8, "head/kernel": 1 / 16}
    from_function = jo.per_leaf(lambda leaf: 1 / leaf.matrix_shape[1] if leaf.role == "weight" else None, default=0.5)
    from_dict = jo.per_leaf(values_by_path, default=0.5)
    assert_equal(run_steps(jo.adamw(from_function), params, grads), run_steps(jo.adamw(from_dict), params, grads))
    tx_without_default = jo.sgd(jo.per_leaf(lambda leaf: jo.schedules.constant(values_by_path.get(leaf.path, 0.5))))
    assert jo.metrics(run_steps(tx_without_default, params, grads)[1])["learning_rate"] == 0.5
    assert [row.lr_factor for row in jo.explain(tx_without_default, params).rows] == [(1 / 8,), (1,), (1 / 4,), (1,)]
    with pytest.raises(ValueError, match=r"b1 of 'head/kernel' must be in \[0, 1\)"):
        jo.adam(0.1, b1=jo.per_leaf(lambda leaf: 1.0)).init(params)
    with pytest.raises(ValueError, match="has no value for 'head/kernel'"):
        jo.sgd(jo.per_leaf(lambda leaf: None)).init(params)


@pytest.mark.parametrize("learning_rate", [0.1, jo.per_leaf({"norm": 0.0}, default=0.1)])
def test_muon_uses_separate_learning_rate_and_weight_decay_for_adamw(learning_rate):
    params = make_random_tree()
    grads = make_gradients(params, 3)
    tx = jo.muon(learning_rate, adam_learning_rate=0.01, adam_weight_decay=0.5)
    grouped_tx = jo.groups(hidden=(jo.hidden_weights, jo.muon(0.1)), default=jo.adamw(0.01, weight_decay=0.5))
    new_params, state = run_steps(tx, params, grads)
    assert_close(new_params, run_steps(grouped_tx, params, grads)[0], 1e-6)
    assert jo.metrics(state)["learning_rate"] == pytest.approx(0.1)
    assert jo.hidden_weights(params) == jax.tree.map(lambda x: x.shape == (8, 16), params)


def test_cool_down_decays_linearly_from_value_at_start_step():
    schedule = jo.schedules.cool_down(optax.linear_schedule(0, 10, 10), jnp.int32(4), 2, end=1)
    assert schedule(np.arange(8)).tolist() == pytest.approx([0, 1, 2, 3, 4, 2.5, 1, 1])


@pytest.mark.parametrize("name", ["adam", "adamw", "lamb", "nadam", "radam", "adamax"])
def test_zero_b1_omits_first_moment_and_restore_drops_saved_moment(name):
    params = make_random_tree()
    grads = make_gradients(params, 8)
    tx_without_mu = jo.optimizer(name, 0.1, b1=0)
    tx_with_mu = jo.optimizer(name, 0.1, b1=jnp.float32(0))
    saved_params, saved_state = run_steps(tx_with_mu, params, grads[:4])
    restored_state = jo.restore(tx_without_mu, saved_params, saved_state)
    assert len(jax.tree.leaves(saved_state)) - len(jax.tree.leaves(restored_state)) == len(jax.tree.leaves(params))
    resumed_params, _ = run_steps(tx_without_mu, saved_params, grads[4:], restored_state)
    assert_close(resumed_params, run_steps(tx_with_mu, params, grads)[0], 1e-6)
