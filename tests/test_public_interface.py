"""Public attributes, repr, equality, pickling and Hydra instantiation of transformations."""

import inspect
import pickle

import jax.numpy as jnp
import optax
import pytest
from hydra.utils import instantiate

import jaxopt_lite as jo
from jaxopt_lite.engine import Stage, make_constructor
from tests.helpers import assert_equal, build_optimizer, every_optimizer, make_gradients, make_random_tree, run_steps

TRANSFORMATIONS = [
    jo.chain(jo.clip_by_global_norm(1.0), jo.adamw(0.1)),
    jo.clip_by_global_norm(1.0),
    jo.accumulate(jo.sgd(0.1), 2),
    jo.groups(default=jo.sgd(0.1)),
    jo.low_memory(jo.sgd(0.1, momentum=0.9), moments={"trace": "bfloat16"}),
    jo.named("first", jo.sgd(0.1)),
]


def get_public_attributes(tx):
    return {name for name in dir(tx) if not name.startswith("_")}


@every_optimizer
def test_optimizer_exposes_only_init_and_update(name):
    assert get_public_attributes(build_optimizer(name)) == {"init", "update"}


@pytest.mark.parametrize("tx", TRANSFORMATIONS, ids=repr)
def test_transformation_exposes_only_init_and_update_and_round_trips_through_repr_and_pickle(tx):
    assert get_public_attributes(tx) == {"init", "update"}
    assert eval(repr(tx), vars(jo)) == tx
    assert tx == pickle.loads(pickle.dumps(tx))


def test_rule_exposes_fields_and_documented_methods():
    rule_attributes = get_public_attributes(jo.Rule) - {"count", "index"}
    assert get_public_attributes(jo.scale_by_lion()) == {"b1", "b2", "init", "update"} | rule_attributes
    assert not hasattr(jo.sgd(0.1), "replace")
    assert not hasattr(jo.scale(0.1), "replace")


def test_gradient_transformation_from_functions_has_repr_and_can_be_chained():
    tx = jo.GradientTransformation(*jo.scale(2.0))
    assert repr(tx).startswith("GradientTransformation(<bound method")
    assert run_steps(jo.chain(tx, jo.sgd(1.0)), 0.0, [1.0])[0] == -2


def test_schedules_from_bound_method_are_equal_only_for_same_instance():
    class Trainer:
        def get_learning_rate(self, step):
            return 0.1

    trainer = Trainer()
    first = jo.schedules.warmup(trainer.get_learning_rate, 5)
    second = jo.schedules.warmup(trainer.get_learning_rate, 5)
    assert first == second
    assert hash(first) == hash(second)
    assert second != jo.schedules.warmup(Trainer().get_learning_rate, 5)


@every_optimizer
def test_explicit_default_weight_decay_equals_omitted_argument(name):
    default = inspect.signature(getattr(jo, name)).parameters["weight_decay"].default
    implicit_tx = build_optimizer(name)
    explicit_tx = build_optimizer(name, weight_decay=float(default))
    params = {"bias": jnp.ones(2)}
    assert implicit_tx == explicit_tx
    assert_equal(implicit_tx.init(params), explicit_tx.init(params))


def make_hydra_config(name, *args, **kwargs):
    return {"_target_": name if name.startswith("optax") else f"jaxopt_lite.{name}", "_args_": list(args), **kwargs}


def call_constructor(name, *args, **kwargs):
    return eval(name if name.startswith("optax") else f"jo.{name}")(*args, **kwargs)


# In each case, `build` is either `make_hydra_config` or `call_constructor`.
HYDRA_CASES = {
    "chain": lambda build: build("chain", build("clip_by_global_norm", 1.0), build("adamw", learning_rate=0.1)),
    "transforms": lambda build: build("chain", build("scale_by_adam"), build("chain", build("scale", -0.1))),
    "schedule": lambda build: build("adamw", build("schedules.join", [build("schedules.linear", 0, 0.1, 2), 0.1], [2])),
    "piecewise": lambda build: build("sgd", learning_rate=build("schedules.piecewise", {0: 0.1, 1: 0.2})),
    "wrappers": lambda build: build(
        "low_memory", build("accumulate", tx=build("adam", 0.1), steps=2), moments={"mu": "bfloat16"}
    ),
    "groups": lambda build: build(
        "groups", head=[build("select", role=["bias", "norm"]), build("sgd", 0.1)], default=build("lion", 0.1)
    ),
    "per_leaf": lambda build: build(
        "adamw", build("per_leaf", {"head": build("schedules.constant", 0.2)}, default=0.1)
    ),
    "mask": lambda build: build(
        "adamw", 0.1, mask={"hidden": {"kernel": True, "bias": False}, "norm": False, "head": True}
    ),
    "lists": lambda build: build("annotate", build("muon", 0.1, ns_coeffs=[[3, -4, 2]]), "hidden/kernel", in_axes=[1]),
    "optax": lambda build: build("chain", build("optax.clip", 0.5), build("adam", 0.1)),
}


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("convert", ["none", "all"])
@pytest.mark.parametrize("case", HYDRA_CASES)
def test_hydra_instantiation_matches_direct_call(case, convert):
    actual = instantiate(HYDRA_CASES[case](make_hydra_config), _convert_=convert)
    expected = HYDRA_CASES[case](call_constructor)
    assert repr(actual) == repr(expected)
    params = make_random_tree()
    grads = make_gradients(params, 2)
    assert_equal(run_steps(actual, params, grads), run_steps(expected, params, grads))
    assert actual == expected or case == "optax"


def test_hydra_accepts_objects_as_overrides():
    schedule = jo.schedules.cosine(0.1, 10)
    assert instantiate(make_hydra_config("adamw"), learning_rate=schedule) == jo.adamw(schedule)
    accumulating_tx = instantiate(make_hydra_config("accumulate", steps=2), tx=jo.adam(schedule))
    assert accumulating_tx == jo.accumulate(jo.adam(schedule), 2)
    skipping_tx = instantiate(make_hydra_config("skip_nonfinite"), tx=optax.identity())
    assert repr(skipping_tx) == "skip_nonfinite(optax.identity(...))"


def test_stage_metric_names_are_reported_and_dropped_by_restore():
    class LeafCounter(Stage):
        name = "count_leaves"
        metric_names = ("leaf_count",)

        def init_state(self, ctx):
            return {"leaf_count": jnp.int32(len(ctx.paths))}

    params = make_random_tree()
    state = jo.chain(make_constructor(LeafCounter)(), jo.sgd(0.1)).init(params)
    assert jo.metrics(state)["leaf_count"] == 4
    assert "leaf_count" not in jo.restore(jo.sgd(0.1), params, state)
