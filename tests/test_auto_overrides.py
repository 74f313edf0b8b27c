"""The arguments that override `auto`'s settings, and what `metrics` and `explain` report about it."""

import jax
import jax.numpy as jnp
import pytest

import jaxopt_lite as jo
from tests.helpers import assert_close, flatten_by_path, make_gradients, make_random_tree, run_steps

STEP_COUNT = 10
"""Too few for a warmup, so the first step has the peak learning rate."""
PEAK_LEARNING_RATE = 1.1 / STEP_COUNT**0.5
PARAMS = make_random_tree(0, {"dense": {"kernel": (3, 4), "bias": (4,)}, "norm": {"scale": (4,)}})
ZEROS = jax.tree.map(jnp.zeros_like, PARAMS)


def build_auto(**options):
    return jo.auto(STEP_COUNT, **{"pretrained": False} | options)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    ("options", "expected_decays"),
    [
        ({}, {"dense/kernel": 0.15}),
        ({"weight_decay": 0}, {}),
        ({"weight_decay": 0.5}, {"dense/kernel": 0.5}),
        ({"mask": "bias"}, {"dense/bias": 0.15}),
        ({"weight_decay": 0.5, "mask": None}, dict.fromkeys(flatten_by_path(PARAMS), 0.5)),
        ({"weight_decay": 0.5, "pretrained": True}, {"dense/kernel": 0.5}),
    ],
    ids=repr,
)
def test_applied_weight_decay_matches_arguments_and_explain(options, expected_decays):
    tx = build_auto(**options)
    learning_rate = PEAK_LEARNING_RATE / (100 if options.get("pretrained") else 1)
    expected = {
        path: x * (1 - learning_rate * expected_decays.get(path, 0)) for path, x in flatten_by_path(PARAMS).items()
    }
    assert_close(run_steps(tx, PARAMS, [ZEROS])[0], expected, 1e-6)
    assert {row.path: row.decay for row in jo.explain(tx, PARAMS).rows if row.decay} == expected_decays


def test_explicit_weight_decay_that_selects_no_leaf_raises():
    with pytest.raises(ValueError, match="applies to no leaf"):
        build_auto(weight_decay=0.1).init({"bias": jnp.ones(3)})


@pytest.mark.slow
@pytest.mark.parametrize("clip_norm", [None, 3.0])
def test_clip_norm_replaces_default_clipping(clip_norm):
    """Gradients whose norm is below the limit give the same steps as smaller ones under the default limit of 1."""

    def scale_to_norm(tree, norm):
        return jax.tree.map(lambda x: x * norm / jo.global_norm(tree), tree)

    grads = list(map(scale_to_norm, make_gradients(PARAMS, 3), [0.5, 2.5, 1.5], strict=True))
    expected = run_steps(build_auto(), PARAMS, jax.tree.map(lambda x: x / 4, grads))[0]
    assert_close(run_steps(build_auto(clip_norm=clip_norm), PARAMS, grads)[0], expected, 1e-4)
    with pytest.raises(AssertionError):
        assert_close(run_steps(build_auto(), PARAMS, grads)[0], expected, 1e-4)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("scale", [0.1, jo.schedules.linear(0.1, 1, 5), jnp.float32(0.1)], ids=repr)
def test_learning_rate_metric_includes_scale(scale):
    tx = build_auto(scale=scale)
    params, state = run_steps(tx, PARAMS, [ZEROS])
    metrics = jo.metrics(state, plain=True)
    assert metrics["learning_rate"] == pytest.approx(0.1 * PEAK_LEARNING_RATE)
    expected_kernel = PARAMS["dense"]["kernel"] * (1 - metrics["learning_rate"] * metrics["weight_decay"])
    assert_close(params["dense"]["kernel"], expected_kernel, 1e-6)


def test_per_leaf_scale_is_a_factor_in_explain():
    tx = build_auto(scale=jo.per_leaf({"kernel": 2.0}, default=1.0))
    factors = {row.path: row.lr_factor for row in jo.explain(tx, PARAMS).rows}
    assert factors == {"dense/kernel": (2,), "dense/bias": (0.5,), "norm/scale": (0.15,)}


@pytest.mark.parametrize(("params", "expected"), [(PARAMS, 0.15), (PARAMS["dense"], 0.01)], ids=["norm", "no norm"])
def test_metrics_and_explain_report_only_the_applied_weight_decay(params, expected):
    metrics = jo.metrics(jax.jit(build_auto().init)(params), plain=True)
    assert set(metrics) == {"step", "learning_rate", "grad_norm", "weight_decay"}
    assert metrics["weight_decay"] == pytest.approx(expected)
    assert f"≤{expected}" in repr(jo.explain(build_auto(), params))


def test_explain_reports_weight_decay_from_a_user_function_as_varying():
    rows = jo.explain(jo.adamw(0.1, weight_decay=lambda step: 0.1 / (1 + step)), PARAMS).rows
    assert [row.decay for row in rows] == [0, "varies", 0]


def test_optimizer_builds_auto_by_name():
    options = {"total_steps": STEP_COUNT, "pretrained": False}
    assert jo.optimizer("Auto", **options) == build_auto()
    tx = jo.optimizer("auto", clip_norm=3.0, weight_decay=0.1, **options)
    assert tx == build_auto(clip_norm=3.0, weight_decay=0.1) == jo.from_config(jo.to_config(tx))
    with pytest.raises(TypeError, match="Pass scale="):
        jo.optimizer("auto", 0.1, **options)
