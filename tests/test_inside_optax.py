"""jaxopt_lite's transformations are instances of Optax's type, and work in Optax's wrappers and state utilities."""

import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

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
)

WRAPPERS = {
    "chain": lambda tx: optax.chain(jo.clip_by_global_norm(1e3), optax.identity(), tx),
    "named_chain": lambda tx: optax.named_chain(("optimizer", tx)),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 1),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "masked": lambda tx: optax.masked(tx, lambda params: jax.tree.map(lambda _: True, params)),
    "partition": lambda tx: optax.partition({"a": tx, "b": tx}, {"hidden": "a", "norm": "b", "head": "b"}),
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(lambda factor: jo.chain(jo.scale(factor), tx))(1.0),
    "nested_chains": lambda tx: jo.chain(optax.chain(tx)),
}
every_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@pytest.mark.parametrize("tx", [jo.adam(0.1), jo.scale_by_adam(), jo.GradientTransformation(max, min)], ids=repr)
def test_transformation_behaves_as_optax_named_tuple(tx):
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert tx
    assert len(tx) == 2
    assert (tx[0], tx[1]) == tuple(tx) == (tx.init, tx.update)
    assert tuple(tx._replace(update=abs)) == (tx.init, abs)
    assert pickle.loads(pickle.dumps(tx)) == tx
    assert tx != jo.sgd(0.1)
    assert jax.jit(lambda tx: tx)(tx) == tx


def test_rule_field_can_shadow_tuple_method():
    class scale_and_shift(jo.Rule):
        count: int
        index: int

        def step(self, g, m, leaf):
            return self.count * g + self.index

    assert run_steps(scale_and_shift(2, 3), 0.0, [1.0])[0] == 5


@every_wrapper
def test_extra_arguments_are_applied_once_inside_optax_wrapper(wrap):
    params = make_random_tree()
    tx = wrap(jo.reduce_on_plateau(jo.sgd(1.0), factor=0.5, patience=0))
    actual, _ = run_steps(tx, params, [params] * 2, lr_scale=0.5, value=1.0)
    assert_close(actual, jax.tree.map(lambda x: x * (1 - 0.5 - 0.25), params))


@pytest.mark.slow_after_first_case
@every_wrapper
@pytest.mark.parametrize("tx", [jo.average_params(jo.adam(0.1), 0.9), jo.schedule_free_adamw(0.1)], ids=repr)
def test_eval_params_returns_average_from_inside_optax_wrapper(wrap, tx):
    params = make_random_tree()
    grads = make_gradients(params, 3)
    wrapped_tx = wrap(tx)
    wrapped_params, wrapped_state = run_steps(wrapped_tx, params, grads)
    unwrapped_params, unwrapped_state = run_steps(tx, params, grads)
    average = jo.eval_params(wrapped_tx, wrapped_state, wrapped_params)
    assert_close(average, jo.eval_params(tx, unwrapped_state, unwrapped_params))
    assert (average["head"]["kernel"] != wrapped_params["head"]["kernel"]).all()


def test_eval_params_rejects_unsupported_or_mismatched_state():
    params = make_random_tree()
    for tx, message in (
        (optax.contrib.schedule_free_adamw(0.1), "schedule_free_eval_params"),
        (optax.flatten(jo.average_params(jo.sgd(0.1), 0.9)), "average for ''"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            jo.eval_params(tx, tx.init(params), params)
    with pytest.raises(ValueError, match="no average"):
        jo.eval_params(jo.schedule_free_adamw(0.1), jo.adam(0.1).init(params), params)


@pytest.mark.optimizer_product
@every_optimizer
def test_map_params_maps_only_per_parameter_state(name):
    params = make_random_tree(dtype=jnp.bfloat16)
    param_paths = tuple(flatten_by_path(params))
    grouped_tx = jo.groups(a=("norm", optax.adam(0.1)), default=jo.low_memory(build_optimizer(name)))
    for tx in (build_optimizer(name), optax.chain(optax.identity(), jo.accumulate(grouped_tx, 2))):
        state = tx.init(params)
        flags = flatten_by_path(optax.tree.map_params(tx, lambda _: True, state, transform_non_params=lambda _: False))
        for path in flatten_by_path(state):
            is_moment = path.endswith(param_paths) and "_scale/" not in path
            is_mapped = next(flag for prefix, flag in flags.items() if path.startswith(prefix))
            assert is_mapped is is_moment, path


def test_map_params_accepts_tree_of_specs():
    params = make_random_tree()
    tx = jo.optimizer("adamw", 0.1, clip_norm=1.0)
    param_specs = jax.tree.map(lambda x: str(x.shape), params)
    state = jax.eval_shape(tx.init, params)
    specs = optax.tree.map_params(tx, lambda _, spec: spec, state, param_specs, transform_non_params=lambda _: None)
    assert specs["adam"] == {"mu": param_specs, "nu": param_specs, "leaf_steps": None}
    with pytest.raises(ValueError, match="eval_shape"):
        optax.tree.map_params(jo.adamw(0.1234), abs, state)


def test_setting_learning_rate_in_state_is_rejected_unless_injected():
    params = make_random_tree()
    tx = jo.groups(default=jo.adam(0.1))
    state = tx.init(params)
    with pytest.raises(KeyError, match="learning_rate"):
        optax.tree.set(state, learning_rate=0)
    for edited_state in (state | {"learning_rate": 0}, state | {"default": state["default"] | {"learning_rate": 0}}):
        with pytest.raises(ValueError, match="lr_scale"):
            tx.update(params, edited_state, params)
    injected_tx = optax.inject_hyperparams(jo.adam)(0.1)
    state = optax.tree.set(injected_tx.init(params), learning_rate=jnp.zeros(()))
    assert_equal(run_steps(injected_tx, params, [params], state)[0], params)
