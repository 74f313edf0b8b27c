"""The name of a group or of `named` works as a key of the state, or is rejected with the reason."""

import jax.numpy as jnp
import pytest

import jaxopt_lite as jo
from jaxopt_lite.engine import compensated_update
from tests.helpers import assert_equal, run_steps

PARAMS = {"a": jnp.ones(2), "b": jnp.ones(2)}
CHILD_TX = jo.average_params(jo.adam(0.1, b1=jo.schedules.linear(0.5, 0.9, 9)), 0.5)
BUILDERS = {
    "groups": lambda name, tx=CHILD_TX: jo.groups(**{name: ("a", tx)}, default=jo.sgd(0.1)),
    "named": lambda name, tx=CHILD_TX: jo.named(name, tx),
}
every_builder = pytest.mark.parametrize("build_tx", BUILDERS.values(), ids=BUILDERS)


def assert_name_has_no_effect(build_tx, name, params=PARAMS):
    def run_with_name(name):
        tx = build_tx(name)
        new_params, state = run_steps(tx, params, [params])
        assert_equal(jo.restore(tx, new_params, state), state)
        metrics = {key.replace(f"/{name}", "/neutral"): value for key, value in jo.metrics(state).items()}
        return new_params, jo.eval_params(tx, state, new_params), metrics

    assert_equal(run_with_name(name), run_with_name("neutral"))


@pytest.mark.slow_after_first_case
@every_builder
@pytest.mark.parametrize("name", ["adam", "accumulate", "average_params", "param_norm", "learning_rate", "value"])
def test_name_may_equal_a_transform_or_metric_name(build_tx, name):
    assert_name_has_no_effect(build_tx, name)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_group_may_be_named_remainder(dtype):
    params = {path: param.astype(dtype) for path, param in PARAMS.items()}
    assert_name_has_no_effect(BUILDERS["groups"], "remainder", params)


def test_named_without_state_entries_may_have_the_name_of_its_metric():
    assert_name_has_no_effect(lambda name: jo.named(name, jo.clip_by_global_norm(1.0)), "grad_norm")


@every_builder
@pytest.mark.parametrize(
    "name",
    sorted(
        {"step", "leaf_steps", "layer_rms", "last_scheduled", "remainder_codes", *compensated_update.REMAINDER_KEYS}
        - {"remainder"}
    ),
)
def test_reserved_name_is_rejected_at_construction(build_tx, name):
    with pytest.raises(ValueError, match=f"'{name}' is reserved: the state uses that key for"):
        build_tx(name)


@every_builder
@pytest.mark.parametrize("name", ["", "model.layers"])
def test_name_that_is_not_a_valid_path_segment_is_rejected(build_tx, name):
    with pytest.raises(ValueError, match=r"identifier|checkpoint paths"):
        build_tx(name)


@every_builder
@pytest.mark.parametrize(
    ("name", "wrap_tx"),
    [
        ("trace", lambda tx: jo.chain(jo.trace(0.9), tx)),
        ("accumulate", lambda tx: jo.accumulate(tx, 2)),
        ("skipped_steps", jo.skip_nonfinite),
    ],
)
def test_name_of_sibling_entry_is_rejected_at_init(build_tx, name, wrap_tx):
    with pytest.raises(ValueError, match=f"have the key '{name}'. If one is a group or a jo.named, rename it"):
        wrap_tx(build_tx(name)).init(PARAMS)
