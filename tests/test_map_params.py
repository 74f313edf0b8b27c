"""The state layout that `optax.tree.map_params` uses belongs to one optimizer object."""

import copy
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_lite as jo
from jaxopt_lite.optimizers.by_name import OPTIMIZERS
from tests.helpers import every_optimizer, flatten_by_path, make_random_tree

FLOAT32_PARAMS = make_random_tree()
BFLOAT16_PARAMS = make_random_tree(dtype=jnp.bfloat16)


def assert_maps_per_param_entries(tx, state):
    is_per_param = optax.tree.map_params(tx, lambda _: True, state, transform_non_params=lambda _: False)
    param_paths = tuple(flatten_by_path(FLOAT32_PARAMS))
    assert flatten_by_path(is_per_param) == {path: path.endswith(param_paths) for path in flatten_by_path(state)}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build_tx", [lambda: jo.adamw(1e-3), lambda: jo.scale_by_learning_rate(0.1)])
def test_equal_optimizers_keep_separate_layouts(build_tx):
    first, second = build_tx(), build_tx()
    first_state, second_state = first.init(BFLOAT16_PARAMS), second.init(FLOAT32_PARAMS)
    assert first == second
    assert first_state.keys() != second_state.keys()
    assert_maps_per_param_entries(first, first_state)
    assert_maps_per_param_entries(second, second_state)
    with pytest.raises(ValueError, match="eval_shape"):
        optax.tree.map_params(build_tx(), abs, second_state)


@pytest.mark.filterwarnings("error::UserWarning")
def test_layout_is_preserved_by_chaining_copying_and_pickling():
    tx = jo.adamw(1e-3)
    state = tx.init(BFLOAT16_PARAMS)
    jo.chain(tx).init(FLOAT32_PARAMS)
    unpickled = pickle.loads(pickle.dumps(tx))
    for same_optimizer in (tx, copy.copy(tx), copy.deepcopy(tx), unpickled):
        assert_maps_per_param_entries(same_optimizer, state)
    unpickled.init(FLOAT32_PARAMS)
    assert_maps_per_param_entries(tx, state)


def test_several_layouts_warn_and_only_latest_is_mapped():
    tx = jo.adamw(1e-3)
    first_state, second_state = tx.init(BFLOAT16_PARAMS), tx.init(FLOAT32_PARAMS)
    with pytest.warns(UserWarning, match=r"several state layouts.*eval_shape"):
        assert_maps_per_param_entries(tx, second_state)
        with pytest.raises(ValueError, match="remainder"):
            optax.tree.map_params(tx, abs, first_state)
        jax.eval_shape(tx.init, BFLOAT16_PARAMS)
        assert_maps_per_param_entries(tx, first_state)


@pytest.mark.optimizer_product
@every_optimizer
def test_injected_optimizer_is_mapped(name):
    tx = optax.inject_hyperparams(OPTIMIZERS[name])(0.1)
    assert_maps_per_param_entries(tx, jax.eval_shape(tx.init, FLOAT32_PARAMS))


def test_injected_optimizer_with_unknown_layout_raises():
    tx = optax.inject_hyperparams(jo.adamw)(0.1, mask="norm")
    with pytest.raises(ValueError, match="depends on the parameters"):
        optax.tree.map_params(tx, abs, tx.init(FLOAT32_PARAMS))
