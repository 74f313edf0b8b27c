"""Boolean arguments are validated by their annotations."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jo
from jaxopt_lite.base.annotations import list_allowed_types
from tests.helpers import assert_equal, run_steps

PARAMS = {"a": jnp.ones(()), "b": jnp.ones(())}
ARGUMENTS = {"learning_rate": 0.1, "momentum": 0.9, "decay": 0.9, "tx": jo.sgd(0.1), "total_steps": 10}
INVALID_FLAGS = ["no", "", None, 2, 0.5, float("nan"), (), [False], jnp.ones(2, bool), bool]


class negate_updates(jo.Rule):
    enabled: bool = True

    def step(self, g, m, leaf):
        return jnp.where(self.enabled, -g, g)


@jo.recipe
def build_annotated_recipe(enabled: bool = True):
    return negate_updates(enabled)


def list_flags():
    """Return `(constructor, flag name)` for each boolean argument of a public transformation."""
    module_prefixes = tuple(f"jaxopt_lite.{name}." for name in ("optimizers", "transforms", "wrappers", "engine.rule"))
    exports = [getattr(jo, name) for name in jo.__all__]
    constructors = [export for export in exports if getattr(export, "__module__", "").startswith(module_prefixes)]
    return [
        pytest.param(constructor, name, id=f"{constructor.__name__}-{name}")
        for constructor in [*constructors, negate_updates, build_annotated_recipe]
        for name, parameter in inspect.signature(constructor).parameters.items()
        if list_allowed_types(parameter.annotation) == [bool]
    ]


@pytest.mark.parametrize(("constructor", "name"), list_flags())
def test_flag_is_parsed_or_rejected(constructor, name):
    arguments = {key: value for key, value in ARGUMENTS.items() if key in inspect.signature(constructor).parameters}

    def get_repr(flag):
        return repr(constructor(**arguments, **{name: flag}))

    assert get_repr(True) != get_repr(False)
    for flag in ("False", "false", "FALSE", 0, np.False_, jnp.array(False)):
        assert get_repr(flag) == get_repr(False)
    for flag in ("True", "true", 1, np.array(True)):
        assert get_repr(flag) == get_repr(True)
    for flag in INVALID_FLAGS:
        with pytest.raises(TypeError, match=f"{name} must be True or False"):
            get_repr(flag)


def test_from_config_parses_false_strings():
    sgd_config = {"type": "sgd", "learning_rate": 0.1, "momentum": 0.9}
    expected = jo.sgd(0.1, momentum=0.9)
    assert jo.from_config(sgd_config | {"nesterov": "False"}) == expected
    assert jo.from_config({"type": "adam", "learning_rate": 0.1, "amsgrad": "false"}) == jo.adam(0.1)
    averaged = jo.from_config({"type": "average_params", "tx": sgd_config, "decay": 0.9, "debias": "false"})
    assert averaged == jo.average_params(expected, 0.9, debias=False)
    disabled = jo.from_config({"type": "keep_remainder", "tx": sgd_config, "enabled": "false"})
    assert disabled == jo.keep_remainder(expected, enabled=False)


def test_unannotated_recipe_argument_with_bool_default_is_parsed():
    @jo.recipe
    def select_sign(maximize=False):
        return jo.scale(1 if maximize else -1)

    assert [run_steps(select_sign(flag), 0.0, [1.0])[0] for flag in ("False", "auto")] == [-1, 1]


def test_per_leaf_flags_are_validated():
    for flags in (jo.per_leaf({"a": "false"}, default="true"), jo.per_leaf(lambda leaf: str(leaf.path == "b"))):
        assert_equal(run_steps(build_annotated_recipe(flags), PARAMS, [PARAMS])[0], {"a": 2, "b": 0})
    with pytest.raises(TypeError, match="enabled must be True or False"):
        negate_updates(jo.per_leaf({"a": "no"}, default=True))


@pytest.mark.parametrize("flag", [jo.per_leaf({"a": False}, default=False), lambda step: False])
def test_static_flag_rejects_schedule_and_per_leaf(flag):
    for invalid_call in (
        lambda: jo.nadam(0.1, decoupled_weight_decay=flag),
        lambda: jo.radam(0.1, decoupled_weight_decay=flag),
        lambda: jo.muon(0.1, adam_nesterov=flag),
        lambda: jo.auto(10, pretrained=flag),
        lambda: jo.keep_remainder(jo.sgd(0.1), flag),
    ):
        with pytest.raises(TypeError, match="must be True or False"):
            invalid_call()


def test_rule_accepts_traced_and_scheduled_flags():
    batched_params = jax.vmap(lambda flag: run_steps(negate_updates(flag), 0.0, [1.0])[0])(jnp.array([True, False]))
    assert_equal(batched_params, np.array([-1, 1]))
    injected = optax.inject_hyperparams(build_annotated_recipe)(jnp.array(False))
    assert jax.jit(lambda: run_steps(injected, jnp.zeros(()), [jnp.ones(())])[0])() == 1
    assert run_steps(negate_updates(lambda step: step > 0), 0.0, [1.0, 3.0])[0] == -2


def test_state_functions_validate_flags():
    tx = jo.adam(0.1)
    with pytest.raises(ValueError, match="allow_missing"):
        jo.restore(tx, PARAMS, jo.sgd(0.1).init(PARAMS), allow_missing="False")
    for load_state in (jo.restore, jo.from_optax, jo.from_torch):
        with pytest.raises(TypeError, match="allow_unused must be True or False"):
            load_state(tx, PARAMS, {}, allow_unused="no")
    assert isinstance(jo.metrics(tx.init(PARAMS), plain="false")["step"], jax.Array)
