"""Serialization with `to_config` and `from_config`."""

import inspect
import json

import jax.numpy as jnp
import optax
import pytest
import yaml
from omegaconf import OmegaConf

import jaxopt_lite as jo
from docs.generate import PLOTTED_SCHEDULES
from jaxopt_lite import schedules
from jaxopt_lite.config import _get_builders
from jaxopt_lite.optimizers.by_name import OPTIMIZERS
from tests.helpers import assert_equal, make_gradients, make_random_tree, run_steps

ADAM = jo.adam(1e-3)
SGD_CONFIG = {"type": "sgd", "learning_rate": 0.1}
MODEL_ANALYSIS = jo.read_model(
    lambda params, x: x @ params["a"][0] @ params["a"][1], {"a": jnp.ones((2, 3, 3))}, jnp.ones((1, 3))
)
TRANSFORM_NAMES = [name for name in jo.__all__ if name.startswith("scale_by_") or name in ("orthogonalize", "identity")]


def build_transform(name):
    constructor = getattr(jo, name)
    has_learning_rate = "learning_rate" in inspect.signature(constructor).parameters
    return constructor(0.1) if has_learning_rate else constructor()


SERIALIZABLE_OBJECTS = [
    *(constructor(schedules.cosine(1e-3, 9), weight_decay=0.3) for constructor in OPTIMIZERS.values()),
    *(build_transform(name) for name in TRANSFORM_NAMES),
    *PLOTTED_SCHEDULES,
    schedules.constant(1e-5),
    jo.auto(100, pretrained=True, scale=2),
    jo.optimizer("lamb", 1e-3, clip_norm=float("inf"), axis_name=("a", "b"), sharded="kernel"),
    jo.chain(jo.clip_by_value(1), jo.add_decayed_weights(0.1, None), jo.named("slow", jo.trace(0.9)), jo.scale(-1)),
    jo.muon(0.1, ns_coeffs=[(3, -4, 2), (2, -1.5, 0.5)], matrix_mask=jo.hidden_weights & ~jo.select("a"), axis_name=()),
    jo.adamw(
        jo.per_leaf({"z": 0.1, jo.select(role=["bias", "norm"]): schedules.cosine(1, 9)}, default=0.2), mask=["a", "b"]
    ),
    jo.adamw(1e-3, mask={"type": True, "b": [False, True]}),
    jo.groups(type=(jo.decay_mask, ADAM), a=(jo.select(regex="a"), jo.sgd(0.1)), default=ADAM),
    jo.freeze(jo.layer_decay(jo.annotate(ADAM, "a", role="weight", in_axes=(0, 1)), 0.9), "0", until=5),
    jo.annotate(ADAM, MODEL_ANALYSIS),
    jo.low_memory(jo.keep_remainder(jo.split_complex(ADAM)), moments={"mu": jnp.int8}, remainder="bfloat16"),
    jo.monitor(jo.skip_nonfinite(jo.skip_spikes(jo.accumulate(jo.shard_state(ADAM, "data"), 4), window=8))),
    jo.average_params(jo.reduce_on_plateau(jo.search_rate(ADAM, 10), patience=3), 0.99, debias=False),
    jo.select("a") | jo.hidden_weights,
]


@pytest.mark.parametrize("original", SERIALIZABLE_OBJECTS, ids=lambda original: repr(original)[:30])
def test_config_round_trips_through_json_yaml_and_omegaconf(original):
    config = jo.to_config(original)
    json_text = json.dumps(config, allow_nan=False, sort_keys=True)
    # The YAML parser accepts JSON, but loads `1e-05` as a string.
    for loaded_config in (
        json.loads(json_text),
        yaml.safe_load(json_text),
        yaml.safe_load(yaml.safe_dump(config)),
        OmegaConf.create(config),
    ):
        assert jo.from_config(loaded_config) == original


def test_round_trip_cases_cover_every_config_type():
    json_text = json.dumps([jo.to_config(original) for original in SERIALIZABLE_OBJECTS])
    assert [name for name in _get_builders() if f'"type": "{name}"' not in json_text] == ["optimizer"]


def test_numeric_strings_nulls_and_lists_are_converted():
    config = yaml.safe_load(
        """
        type: optimizer
        name: SGD
        clip_norm: 1e0
        learning_rate: {type: warmup, schedule: {type: piecewise, values: {0: 1e-3, 1e3: 1e-4}}, steps: 1e2}
        momentum: null
        weight_decay: {type: per_leaf, values: {head: 1e-2}, default: 1e-1}
        mask: [kernel, scale]
        """
    )
    learning_rate = schedules.warmup(schedules.piecewise({0: 1e-3, 1000: 1e-4}), 100)
    mask = jo.select("kernel") | "scale"
    weight_decay = jo.per_leaf({"head": 0.01}, default=0.1)
    expected = jo.optimizer("sgd", learning_rate, clip_norm=1.0, weight_decay=weight_decay, mask=mask)
    assert jo.from_config(config) == expected
    assert jo.auto("1e4", pretrained=False) == jo.auto(10_000, pretrained=False)
    params = make_random_tree()
    grads = make_gradients(params, 1)
    for name in ("sgd", "lars", "rmsprop", "adafactor"):
        converted_tx = jo.optimizer(name, "1e-3", momentum=None)
        numeric_tx = jo.optimizer(name, 1e-3, momentum=0)
        assert_equal(run_steps(converted_tx, params, grads), run_steps(numeric_tx, params, grads))
    assert {row.optimizer for row in jo.explain(jo.freeze(ADAM, []), params).rows} == {"adam"}


# This rule and this recipe have the names of built-in ones, which `to_config` must not mistake them for.
class scale_by_adam(jo.Rule):
    pass


@jo.recipe
def adam(learning_rate):
    return jo.sgd(learning_rate)


@pytest.mark.parametrize(
    "tx",
    [
        jo.adam(lambda step: 0.1),
        jo.adam(jo.per_leaf(lambda leaf: 0.1)),
        jo.adamw(0.1, mask=lambda params: params),
        jo.layer_decay(ADAM, 0.9, depth=len),
        jo.chain(optax.clip(1), ADAM),
        optax.adam(0.1),
        scale_by_adam(),
        adam(0.1),
    ],
)
def test_to_config_rejects_user_code_and_optax_transformations(tx):
    with pytest.raises(TypeError, match="to_config cannot serialize"):
        jo.to_config(tx)


@pytest.mark.parametrize(
    "name", ["os.system", "eval", "adamm", "restore", "from_config", "Rule", "schedules", "__class__"]
)
def test_from_config_rejects_unknown_type(name):
    with pytest.raises(ValueError, match="unknown type"):
        jo.from_config({"type": "chain", "txs": [{"type": name}]})


def test_from_config_rejects_invalid_arguments_cycles_and_oversized_input():
    with pytest.raises(TypeError, match="Use learning_rate"):
        jo.from_config({"type": "adam", "lr": 0.1})
    with pytest.raises(TypeError, match="learning_rate must be a scalar"):
        jo.from_config({"type": "adam", "learning_rate": "1 / 1000"})
    with pytest.raises(TypeError, match="takes a dict with a 'type'"):
        jo.from_config({"name": "adam"})
    cyclic_config = {"type": "monitor"}
    cyclic_config["tx"] = cyclic_config
    with pytest.raises(ValueError, match="more than 64 levels"):
        jo.from_config(cyclic_config)
    oversized_list = [0]
    for _ in range(30):
        oversized_list = [oversized_list, oversized_list]
    with pytest.raises(ValueError, match="more than 1,000,000 values"):
        jo.from_config({"type": "chain", "txs": oversized_list})


def test_config_type_is_case_insensitive():
    config = {"type": "AdamW", "learning_rate": {"type": "Cosine", "peak": 0.1, "total_steps": 9}}
    assert jo.from_config(config) == jo.optimizer("AdamW", schedules.cosine(0.1, 9))
    assert jo.from_config({"type": "CHAIN", "txs": [config]}) == jo.chain(jo.from_config(config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "chain"}, "needs 'txs'"),
        *(({"type": "chain", "txs": txs}, "needs 'txs'") for txs in (None, [], {}, "", SGD_CONFIG)),
        ({"type": "monitor", "tx": {"type": "chain"}}, "needs 'txs'"),
        ({"type": "chain", "Txs": [SGD_CONFIG]}, "no option 'Txs'"),
        ({"type": "chain", "txs": [None]}, "Expected a transformation"),
        ({"type": "sgd"}, "required 'learning_rate'"),
        ({"type": "accumulate", "steps": 2}, "required 'tx'"),
        ({"type": "optimizer", "name": None, "learning_rate": 0.1}, "Unknown optimizer"),
        ({"type": "optimizer", "name": "sgd"}, "learning_rate must be a scalar"),
        ({"type": "warmup", "schedule": None, "steps": 5}, "number or a schedule"),
        ({"type": "join", "schedules": [0.1, ""], "boundaries": [5]}, "number or a schedule"),
        ({"type": "piecewise", "values": {0: None}}, "number or a schedule"),
        ({"type": "groups"}, "at least one"),
        ({"type": "freeze", "tx": SGD_CONFIG, "selector": ""}, "not empty"),
        ({"type": "select", "regex": ""}, "not empty"),
        ({"type": "select", "glob": "head", "role": []}, "not empty"),
        ({"type": "groups", "named": None, "default": SGD_CONFIG}, "must be a dict or a list of pairs"),
        ({"type": "groups", "named": [["a", ["x", SGD_CONFIG]], ["a", ["y", SGD_CONFIG]]]}, "'a' more than once"),
    ],
)
def test_from_config_rejects_missing_or_empty_entry(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jo.from_config(config)
