"""Box keys, containers, invalid counters, and the flags that `restore` suggests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx, serialization
from flax.training.train_state import TrainState

import jaxopt_lite as jo
from jaxopt_lite.engine.state_spec import sort_leaf_paths
from tests.helpers import assert_close, assert_equal, flatten_by_path, make_gradients, make_random_tree, run_steps
from tests.test_checkpoints import reload_with_msgpack, reload_with_orbax

VALUE_SHAPES = {
    "sibling": {"policy": (2, 2), "value": (2, 2)},
    "only": {"value": (2, 2)},
    "nested": {"value": {"value": (2,)}, "a": {"value": (2,), "w": (2,)}, "weight": {"value": (2,)}},
    "suffix": {"value": (2,), "z": {"value": (3, 2, 2)}},
}


def to_untyped_dict(tree):
    """Return nested dicts with a `value` key for each box, as a checkpoint without a template has."""
    nested = {}
    for keys, array in jax.tree.leaves_with_path(tree):
        *parent_keys, name = jax.tree_util.keystr(keys, simple=True, separator="/").split("/")
        node = nested
        for key in parent_keys:
            node = node.setdefault(key, {})
        node[name] = np.asarray(array)
    return nested


def box_with_linen(tree):
    return jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), tree)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("layout", VALUE_SHAPES)
@pytest.mark.parametrize("box_type", ["none", "linen", "nnx"])
def test_parameters_named_value_are_restored(layout, box_type):
    tx = jo.accumulate(jo.nadam(0.1), 2)
    params = make_random_tree(0, VALUE_SHAPES[layout])
    state = run_steps(tx, params, make_gradients(params, 3))[1]
    state["nadam"]["leaf_steps"] += jnp.arange(len(flatten_by_path(params)))
    saved = state
    if box_type == "linen":
        params = box_with_linen(params)
        saved = jax.tree.unflatten(jax.tree.structure(tx.init(params)), jax.tree.leaves(state))
    elif box_type == "nnx":
        params = jax.tree.map(nnx.Param, params)
        saved = jax.tree.map(nnx.Variable, state)
    for checkpoint in (saved, to_untyped_dict(saved)):
        assert_equal(jo.restore(tx, params, checkpoint), state)
        assert_equal(jo.restore(tx, params, checkpoint, allow_missing=True), state)
        assert_equal(jo.restore(jo.groups(a=("value", tx), default=tx), params, checkpoint)["step"], 1)
    # `params` may be unboxed, or may also have been read without a template.
    for other_params in (make_random_tree(0, VALUE_SHAPES[layout]), to_untyped_dict(params)):
        restored = jo.restore(tx, other_params, to_untyped_dict(saved))
        assert_equal(jax.tree.leaves(restored), jax.tree.leaves(state))


def test_parameter_named_value_does_not_match_its_parent():
    tx = jo.adam(0.1)
    params = make_random_tree(0, {"head": {"value": (2,), "policy": (3,)}})
    with pytest.raises(ValueError, match="Missing: 'adam/nu/head'"):
        jo.restore(tx, {"head": jnp.ones(2)}, run_steps(tx, params, [params])[1])


def test_leaf_path_order_ignores_trailing_value_keys():
    assert sort_leaf_paths(["policy", "value", "a/w", "a/value", "a/b"]) == ["value", "a/value", "a/b", "a/w", "policy"]


def test_restore_reads_the_step_of_opt_state_in_an_nnx_optimizer(tmp_path):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    tx = jo.accumulate(jo.adam(jo.schedules.linear(0.1, 0, 10)), 4)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    params = nnx.state(model, nnx.Param)
    for _ in range(24):
        optimizer.update(model, params)
    untyped_state = reload_with_orbax(nnx.state(optimizer), tmp_path / "state")
    for saved in (optimizer, nnx.state(optimizer), untyped_state, {"step": 24, "optimizer": untyped_state}):
        for flags in ({}, {"allow_unused": True}):
            state = jo.restore(tx, params, saved, **flags)
            assert state["step"] == 6
            assert_equal(state, optimizer.opt_state)


@pytest.mark.parametrize("child_tx", [jo.adam(0.1), jo.sgd(0.1)])
def test_restore_ignores_the_step_of_a_container(child_tx):
    tx = jo.accumulate(child_tx, 4)
    params = make_random_tree(0, {"kernel": (2, 2)}, jnp.bfloat16)
    params, state = run_steps(tx, params, make_gradients(params, 9))
    train_state = TrainState(9, None, params, tx, state)
    for saved in (train_state, serialization.to_state_dict(train_state)):
        assert_equal(jo.restore(tx, params, saved), state)
    checkpoint = {"step": 9, "model": params, "optimizer": state}
    with pytest.raises(ValueError, match=r"Unexpected: 'model/kernel'\. Pass allow_unused=True"):
        jo.restore(tx, params, checkpoint)
    assert_equal(jo.restore(tx, params, checkpoint, allow_unused=True), state)
    two_optimizers = checkpoint | {"critic": {"step": 9}}
    assert jo.restore(tx, params, two_optimizers, allow_unused=True)["step"] == 2


def test_container_of_an_optax_state_is_rejected():
    params = make_random_tree()
    saved = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))
    with pytest.raises(ValueError, match="from_optax"):
        jo.restore(jo.adam(0.1), params, saved, allow_missing=True, allow_unused=True)


def test_renamed_group_keeps_its_step():
    params = make_random_tree(0, {"a": (2,), "b": (2,)})
    accumulated_adam = jo.accumulate(jo.adam(0.1), 4)
    plain_adam = jo.adam(0.1)
    saved = run_steps(jo.groups(old=("a", accumulated_adam), default=plain_adam), params, make_gradients(params, 8))[1]
    state = jo.restore(jo.groups(new=("a", accumulated_adam), default=plain_adam), params, saved)
    assert (state["step"], state["new"]["step"], state["default"]["step"]) == (8, 2, 8)


@pytest.mark.parametrize("value", [2**32 + 1, 2**31, np.nan, np.inf, -1, 1.5])
@pytest.mark.parametrize(
    "path", ["step", "a/step", "a/accumulate/count", "a/adam/leaf_steps", "default/optax_scale_by_adam/state/0/count"]
)
def test_invalid_counter_is_rejected(path, value):
    tx = jo.groups(a=("a", jo.accumulate(jo.adam(0.1), 2)), default=optax.adam(0.1))
    params = make_random_tree(0, {"a": (2,), "b": (2,)})
    saved = reload_with_msgpack(tx.init(params))
    *parent_keys, name = path.split("/")
    node = saved
    for key in parent_keys:
        node = node[key]
    node[name] = np.full(node[name].shape, value)
    with pytest.raises(ValueError, match=f"{path}.* is {value}, expected an integer from 0 to 2147483647"):
        jo.restore(tx, params, saved, allow_missing=True, allow_unused=True)


def test_nan_per_leaf_scalar_and_pmap_replicated_state_are_rejected():
    tx = jo.nadam(0.1)
    params = make_random_tree()
    saved = tx.init(params)
    with pytest.raises(ValueError, match=r"'step' has shape \(2,\).*pmap"):
        jo.restore(tx, params, jax.tree.map(lambda x: np.stack([x, x]), saved), allow_missing=True)
    saved["nadam"]["mu_product"] *= np.nan
    with pytest.raises(ValueError, match=r"mu_product.* is nan"):
        jo.restore(tx, params, saved)


def test_no_flag_is_suggested_for_moments_saved_under_another_path():
    params = make_random_tree()
    rmsprop = jo.rmsprop(0.1, momentum=0.9)
    saved = run_steps(rmsprop, params, [params])[1]
    for tx, new_params in ((rmsprop, {"params": params}), (jo.chain(jo.rmsprop(0.1), jo.trace(0.9)), params)):
        with pytest.raises(ValueError, match="has the shape of the saved") as error:
            jo.restore(tx, new_params, saved)
        assert "allow_" not in str(error.value)


def test_suggested_group_starts_late_leaves_of_an_optax_stage_at_count_0():
    params = make_random_tree(0, {"early": (2,), "late": (2,)})
    adam = optax.adam(0.1)
    grads = make_gradients(params, 6)
    saved = run_steps(jo.freeze(adam, "late"), params, grads[:4])[1]
    with pytest.raises(ValueError, match=r"jo\.groups"):
        jo.restore(adam, params, saved, allow_missing=True)
    tx = jo.groups(late=("late", adam), default=adam)
    actual = run_steps(tx, params, grads[4:], jo.restore(tx, params, saved, allow_missing=True))[0]
    assert_close(actual["late"], run_steps(adam, params, grads[4:])[0]["late"])
    assert_close(actual["early"], run_steps(jo.freeze(adam, "late"), params, grads[4:], saved)[0]["early"])
