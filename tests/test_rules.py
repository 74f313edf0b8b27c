"""User-defined rules and recipes: fields, annotations, moments and leaf metadata."""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Annotated, Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxopt_lite as jo
from jaxopt_lite.base.frozen import get_fields
from jaxopt_lite.engine import Stage
from jaxopt_lite.engine.rule.rule_stage import RuleStage
from tests.helpers import assert_close, assert_equal, make_random_tree, run_steps, scan_steps

ONE = jnp.ones(())
ONES = {"a": jnp.ones(2), "b": jnp.ones(2)}


def compute_first_update(tx, params=ONE):
    return tx.update(params, tx.init(params), params)[0]


class descend_gradient(jo.Rule):
    lr: float

    def step(self, g, m, leaf):
        return -self.lr * g


class negate_adam(jo.scale_by_adam):
    def step(self, g, m, leaf):
        return -1e-3 * super().step(g, m, leaf)


@pytest.mark.parametrize(
    "tx",
    [descend_gradient(1e-3), negate_adam(), jo.chain(jo.clip_by_value(9), descend_gradient(2e-3), jo.scale(0.5))],
    ids=repr,
)
def test_final_user_rule_requires_keep_remainder_for_16_bit_param(tx):
    weight = ONE.astype(jnp.bfloat16)
    with pytest.raises(ValueError, match="keep_remainder"):
        tx.init(weight)
    assert scan_steps(jo.keep_remainder(tx), weight, jnp.ones(500))[0] == 0.5


def test_final_user_rule_applies_lr_scale():
    assert run_steps(descend_gradient(0.5), ONE, [ONE], lr_scale=0.5)[0] == 0.75


def test_user_rule_does_not_change_state_keys_of_later_transforms():
    assert "trace" in jo.chain(descend_gradient(0.5), jo.trace(0.9)).init(ONE)


def test_rule_can_read_leaf_position():
    class multiply_by_position(jo.Rule):
        def moments(self, leaf):
            return {"sum": jo.Moment()} if leaf.path.startswith("Dense_1") else {}

        def step(self, g, m, leaf):
            if "sum" in m:
                m["sum"] += g
            try:
                return g * ({"Dense_0": 1, "Dense_1": 2, "head": 3}[leaf.parent] + 10 * leaf.depth + 100 * leaf.head)
            except Exception:
                return 0 * g

    params = {name: {"kernel": jnp.ones((2, 2))} for name in ("Dense_0", "Dense_1", "head")}
    updates, state = multiply_by_position().update(params, multiply_by_position().init(params))
    assert [x[0, 0] for x in jax.tree.leaves(updates)] == [1, 12, 123]
    assert_equal(state["multiply_by_position"]["sum"], {"Dense_1": params["Dense_1"]})


def test_rule_step_is_traced_once_for_equivalent_leaves():
    traced_shapes = []

    class record_traces(jo.Rule):
        def moments(self, leaf):
            return {"mu": jo.Moment(len(leaf.path))}

        def step(self, g, m, leaf):
            traced_shapes.append(leaf.shape)
            return m["mu"]

    assert_equal(compute_first_update(record_traces(), {"a": ONE, "bb": ONE, "ccc": ONE}), {"a": 1, "bb": 2, "ccc": 3})
    assert traced_shapes == [()]


ENGINE_NAMES = sorted({*vars(Stage), *vars(RuleStage), *RuleStage.__hints__} - set(dir(jo.Rule)))


@pytest.mark.parametrize(
    "name",
    ["beta", "b1", "eps", "steps", "decay", "selector", "sharded", "count", "index", "fields", "replace", "_key"]
    + [name for name in ENGINE_NAMES if not name.startswith("__")],
)
def test_rule_field_can_share_name_with_builtin_argument_or_engine_attribute(name):
    namespace = {"__annotations__": {name: float}, name: -5.5, "step": lambda self, g, m, leaf: getattr(self, name) * g}
    rule_class = type("user_rule", (jo.Rule,), namespace)
    assert compute_first_update(jo.chain(rule_class(), jo.sgd(1.0))) == 5.5
    assert compute_first_update(rule_class(**{name: 7.5})) == 7.5


@pytest.mark.parametrize("name", ["init", "update", "step", "moments", "prepare", "passes_through", "_stage"])
def test_rule_field_that_shadows_method_is_rejected(name):
    with pytest.raises(TypeError, match=f"field called '{name}'"):
        type("user_rule", (jo.Rule,), {"__annotations__": {name: float}})


@pytest.mark.parametrize(
    "annotation", [Callable, Callable[[Any], Any] | None, "Callable[[Unimported], Unimported]", "Callable[..., Any]"]
)
def test_callable_field_is_not_evaluated_as_schedule(annotation):
    namespace = {
        "__annotations__": {"fn": annotation},
        "step": lambda self, g, m, leaf: self.fn(g),
        "__module__": __name__,
    }
    rule_class = type("user_rule", (jo.Rule,), namespace)
    assert_equal(compute_first_update(rule_class(lambda x: 3 * x)), 3)
    per_leaf_rule = rule_class(jo.per_leaf({"a": jnp.negative}, default=jnp.sign))
    assert_equal(compute_first_update(per_leaf_rule, ONES), ONES | {"a": -ONES["a"]})


@pytest.mark.parametrize("annotation", [float, jo.Hyper, Any, optax.ScalarOrSchedule, "jo.Hyper", "Unimported"])
def test_numeric_field_accepts_schedule(annotation):
    namespace = {
        "__annotations__": {"gain": annotation},
        "step": lambda self, g, m, leaf: self.gain * g,
        "__module__": __name__,
    }
    rule_class = type("user_rule", (jo.Rule,), namespace)
    assert compute_first_update(rule_class(lambda step: step + 4.0)) == 4


class apply_gain(jo.Rule):
    gain: Annotated[jo.Hyper | None, jo.Range("(0, 2]")] = None
    where: jo.Mask = None
    _: dataclasses.KW_ONLY
    sign_mask: bool = False
    dtype: Any = jnp.float32
    offsets: tuple[int, ...] = dataclasses.field(default_factory=tuple)

    def __post_init__(self):
        if len(self.offsets) > 2:
            raise ValueError("Too many offsets.")

    def step(self, g, m, leaf):
        scaled = g * self.gain if self.where and self.gain else g
        return (-scaled if self.sign_mask else scaled).astype(self.dtype) + sum(self.offsets)


def test_rule_fields_are_converted_and_validated_by_annotation():
    tx = apply_gain(2, "a", sign_mask={"a": False, "b": True}, offsets=[10])
    assert_equal(compute_first_update(tx, ONES), {"a": np.full(2, 12), "b": np.full(2, 9)})
    assert compute_first_update(apply_gain()) == 1
    expected = apply_gain(2, "a", sign_mask={"a": False, "b": True}, offsets=(10,))
    assert get_fields(pickle.loads(pickle.dumps(tx))) == get_fields(expected)
    for gain in (0, jo.schedules.linear(1, 3, 5), jo.per_leaf({"a": 3})):
        with pytest.raises(ValueError, match=r"gain must be in \(0, 2\]"):
            apply_gain(gain)
    with pytest.raises(ValueError, match="Too many"):
        apply_gain(offsets=(1, 2, 3))
    with pytest.raises(dataclasses.FrozenInstanceError):
        tx.gain = 1


def test_recipe_validates_arguments_by_annotation_not_by_name():
    @jo.recipe
    def build_scaled_sgd(learning_rate, *, beta=5.0, gain: Annotated[jo.Hyper, jo.Range("[0, 1]")] = 1):
        return jo.chain(jo.scale(beta), jo.scale(gain), optax.sgd(learning_rate))

    assert repr(build_scaled_sgd(0.5, beta=6.0)) == "build_scaled_sgd(0.5, beta=6.0)"
    assert compute_first_update(build_scaled_sgd(0.5, beta=6.0)) == -3
    with pytest.raises(ValueError, match="gain must be in"):
        build_scaled_sgd(0.5, gain=2)


class multiply_by_gram(jo.Rule):
    def moments(self, leaf):
        layer_count, input_width, _ = leaf.matrix_shape
        return {
            "gram": jo.Moment(jnp.eye(input_width), shape=(layer_count, input_width, input_width), split=1),
            "mean_abs": jo.Moment(lambda param: jnp.abs(param).mean(), shape=()),
            "offset": jo.Moment(jnp.arange(leaf.shape[-1])),
        }

    def step(self, g, m, leaf):
        x = leaf.as_matrices(g)
        m["gram"] += x @ x.mT
        return leaf.from_matrices(m["gram"] @ x, like=g) * m["mean_abs"] + m["offset"]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_moment_has_custom_initial_value_and_sharding(axis_type):
    kernel = np.asarray(make_random_tree(0, (2, 2, 4, 8)))
    matrix = kernel.reshape(16, 8)
    expected_gram = np.eye(16) + matrix @ matrix.T
    expected = (expected_gram @ matrix).reshape(kernel.shape) * abs(kernel).mean() + np.arange(8)
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(axis_type, axis_type), devices=jax.devices("cpu"))
    params = {"kernel": jax.device_put(kernel, jax.NamedSharding(mesh, jax.P(None, None, None, "y")))}
    for init in (multiply_by_gram().init, jax.jit(multiply_by_gram().init)):
        updates, new_state = multiply_by_gram().update(params, init(params), params)
        assert_close(updates["kernel"], expected, 1e-4)
        for state in (init(params), new_state):
            gram = state["multiply_by_gram"]["gram"]["kernel"]
            chex.assert_shape(gram.addressable_shards[0].data, (1, 2, 16))


type Fraction = Annotated[jo.Hyper, jo.Range("[0, 1]")]


def test_annotations_accept_type_aliases_and_unresolved_names():
    class user_rule(jo.Rule):
        fraction: Fraction
        gain: Unimported | None  # noqa: F821
        fn: Callable[[Unimported], Unimported]  # noqa: F821

        def step(self, g, m, leaf):
            return self.fn(g) * self.fraction * self.gain

    def update(updates: Unimported, state, params=None):  # noqa: F821
        return updates, state

    @jo.recipe
    def build_recipe(fraction: Fraction, gain: Unimported):  # noqa: F821
        return jo.chain(user_rule(fraction, gain, jnp.negative), optax.GradientTransformation(lambda _: (), update))

    assert compute_first_update(build_recipe(0.5, lambda step: step + 4.0)) == -2
    with pytest.raises(ValueError, match="fraction must be in"):
        user_rule(2, 1, abs)
