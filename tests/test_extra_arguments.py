"""Extra arguments of `update` that are NaN, infinite, negative or not numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jo
from tests.helpers import assert_equal, run_steps

PARAM = jnp.zeros(())
SGD = jo.sgd(1.0)
VALID_EXTRAS = {"weight": 1.0, "lr_scale": 1.0, "flush": 0.0, "value": 1.0}
INVALID_NUMBERS = [np.nan, np.inf, -np.inf, -1.0]
every_skip_wrapper = pytest.mark.parametrize("skip_wrapper", [jo.skip_nonfinite, jo.skip_spikes])
every_invalid_number = pytest.mark.parametrize("number", INVALID_NUMBERS)


def run_calls(tx, calls):
    """Run `tx` on `(gradient, extras)` pairs, with every extra as an array."""
    param = PARAM
    state = tx.init(PARAM)
    for gradient, extras in calls:
        arrays = {name: jnp.float32(value) for name, value in (VALID_EXTRAS | extras).items()}
        param, state = run_steps(tx, param, [jnp.float32(gradient)], state, **arrays)
    return param, state


@every_skip_wrapper
@pytest.mark.parametrize(
    ("name", "number"),
    [(name, number) for name in VALID_EXTRAS for number in INVALID_NUMBERS if (name, number) != ("value", -1)],
)
def test_invalid_extra_is_skipped_and_counted(skip_wrapper, name, number):
    tx = skip_wrapper(jo.reduce_on_plateau(jo.accumulate(jo.sgd(1.0, momentum=0.5), 2)))
    param, state = run_calls(tx, [(1, {}), (2, {name: number}), (3, {})])
    assert (param, state["skipped_steps"]) == (-2, 1)
    assert_equal(state | {"skipped_steps": 0}, run_calls(tx, [(1, {}), (3, {})])[1])


@every_invalid_number
@pytest.mark.parametrize(("name", "expected"), [("weight", -2), ("flush", -3), ("lr_scale", 0)])
def test_invalid_extra_counts_as_zero_without_skip_wrapper(name, expected, number):
    last_call_extras = {"lr_scale": number} if name == "lr_scale" else {}
    calls = [(1, {}), (5, {name: number}), (3, last_call_extras)]
    param, state = run_calls(jo.accumulate(SGD, 3), calls)
    assert param == pytest.approx(expected)
    assert state["step"] == 1


@every_skip_wrapper
@every_invalid_number
def test_invalid_weight_skips_window_if_accumulate_wraps_skip_wrapper(skip_wrapper, number):
    param, state = run_calls(jo.accumulate(skip_wrapper(SGD), 2), [(1, {"weight": number}), (1, {}), (2, {}), (4, {})])
    assert (param, state["skipped_steps"], state["step"]) == (-3, 1, 1)


@pytest.mark.parametrize(("name", "expected"), [("weight", -1), ("lr_scale", 0)])
def test_flush_closes_window_with_invalid_weight_but_not_invalid_lr_scale(name, expected):
    tx = jo.skip_nonfinite(jo.accumulate(SGD, 4))
    param, state = run_calls(tx, [(1, {}), (5, {name: np.nan, "flush": 1})])
    assert (param, state["skipped_steps"], state["step"]) == (expected, 1, -expected)


def test_nested_skip_wrappers_count_flushed_call_once():
    tx = jo.skip_nonfinite(jo.skip_spikes(jo.accumulate(SGD, 4)))
    param, state = run_calls(tx, [(1, {}), (np.nan, {"flush": 1})])
    assert (param, state["skipped_steps"]) == (-1, 1)


@pytest.mark.parametrize("number", INVALID_NUMBERS[:3])
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_plateau_counts_nonfinite_value_as_no_improvement(mode, sign, number):
    tx = jo.reduce_on_plateau(SGD, mode=mode, patience=1, factor=0.5)
    for values in ([3, number, 2, 1, -1], [number, 3, 2, 1, -1]):
        _, state = run_calls(tx, [(1, {"value": sign * value}) for value in values])
        plateau_state = state["reduce_on_plateau"]
        assert (plateau_state["best"], plateau_state["scale"]) == (-sign, 1)
    assert jax.jit(lambda: run_steps(tx, PARAM, [1.0] * 2, value=number)[0])() == -1.5


def test_nonfinite_value_is_skipped_only_if_a_stage_may_read_it():
    for tx, expected_skip_count in ((SGD, 0), (optax.chain(optax.polyak_sgd()), 1)):
        param, state = run_steps(jo.skip_nonfinite(tx), PARAM, [1.0], value=np.nan)
        assert (param, state["skipped_steps"]) == (expected_skip_count - 1, expected_skip_count)


def test_invalid_weight_on_one_device_skips_step_on_all_devices():
    tx = jo.skip_nonfinite(jo.accumulate(SGD, 2), axis_name="data")

    def count_skips(weight):
        return run_steps(tx, PARAM, [1.0], weight=weight)[1]["skipped_steps"]

    assert_equal(jax.vmap(count_skips, axis_name="data")(jnp.array([1, np.nan])), np.ones(2))


def test_python_extras_are_parsed_or_rejected():
    tx = jo.reduce_on_plateau(jo.accumulate(SGD, 2))
    assert run_steps(tx, PARAM, [1.0], flush="True", lr_scale="5e-1")[0] == -0.5
    assert run_steps(tx, PARAM, [1.0], flush="False")[0] == 0
    assert run_steps(tx, PARAM, [1.0], flush=True, lr_scale=False)[0] == 0
    for name in VALID_EXTRAS:
        invalid_numbers = [] if name == "value" else INVALID_NUMBERS
        for value in ("text", [1.0], *invalid_numbers):
            with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
                run_steps(tx, PARAM, [1.0], **{name: value})
