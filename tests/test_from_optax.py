"""`from_optax` on in-memory Optax states and on checkpoints that were read without a template."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jaxopt_lite as jo
from tests.helpers import assert_close, make_gradients, make_random_tree, run_steps, scan_steps

SHAPES = {"hidden": {"kernel": (24, 16), "bias": (16,)}, "head": {"kernel": (16, 20)}, "thin": {"kernel": (16, 4)}}
SCHEDULE = optax.linear_schedule(0.01, 0.001, 200)
LABELS = {"hidden": "adam", "head": "sgd", "thin": "frozen"}
OPTAX_ADAFACTOR_OPTIONS = {"eps": 0, "eps_root": 1e-30, "min_dim_size_to_factor": 8, "relative_step": False}
OPTAX_MUON_OPTIONS = {
    "beta": 0.8,
    "weight_decay": 0,
    "consistent_rms": None,
    "adam_nesterov": True,
    "matrix_mask": "kernel",
}
OPTIMIZER_PAIRS = {
    "adamw": (optax.adamw(SCHEDULE), jo.adamw(SCHEDULE, weight_decay=1e-4, mask=None)),
    "rmsprop": (
        optax.rmsprop(SCHEDULE, momentum=0.9),
        jo.chain(jo.rmsprop(SCHEDULE, decay=0.9, eps_in_sqrt=True), jo.trace(0.9)),
    ),
    "mid-accumulation": (optax.MultiSteps(optax.adam(SCHEDULE), 4), jo.accumulate(jo.adam(SCHEDULE), 4)),
    "adafactor": (
        optax.adafactor(SCHEDULE, 8, momentum=0.9),
        jo.adafactor(SCHEDULE, momentum=0.9, **OPTAX_ADAFACTOR_OPTIONS),
    ),
    "muon": (
        optax.contrib.muon(SCHEDULE, beta=0.8, adam_learning_rate=0.02),
        jo.muon(SCHEDULE, adam_learning_rate=0.02, **OPTAX_MUON_OPTIONS),
    ),
    "partition": (
        optax.partition(
            {"adam": optax.adam(SCHEDULE), "sgd": optax.sgd(0.1, 0.9), "frozen": optax.set_to_zero()}, LABELS
        ),
        jo.freeze(jo.groups(a=("hidden", jo.adam(SCHEDULE)), b=("head", jo.sgd(0.1, momentum=0.9))), "thin"),
    ),
    "injected": (optax.inject_hyperparams(optax.adam)(SCHEDULE, b2=0.99), jo.adam(SCHEDULE, b2=0.99)),
    "no first moment": (optax.adam(SCHEDULE, b1=0), jo.adam(SCHEDULE, b1=0)),
    "named": (
        optax.apply_if_finite(optax.named_chain(("clip", optax.clip(1)), ("lion", optax.lion(SCHEDULE))), 3),
        jo.skip_nonfinite(jo.chain(jo.clip_by_value(1), jo.lion(SCHEDULE, weight_decay=1e-3, mask=None))),
    ),
}


def reload_nested_with_orbax(state, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "run", {"state": state})
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "run")["state"]


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("case", OPTIMIZER_PAIRS)
def test_imported_state_continues_the_optax_run(case, tmp_path):
    optax_tx, tx = OPTIMIZER_PAIRS[case]
    params = make_random_tree(0, SHAPES)
    grads = make_gradients(params, 80)
    params, state = scan_steps(optax_tx, params, grads[:70])
    expected = scan_steps(optax_tx, params, grads[70:], state)[0]
    use_grad_mean = True if case == "mid-accumulation" else None
    for saved in (state, reload_nested_with_orbax(state, tmp_path), serialization.to_state_dict(state)):
        imported = jo.from_optax(tx, params, saved, use_grad_mean=use_grad_mean)
        assert_close(scan_steps(tx, params, grads[70:], imported)[0], expected)


def test_nnx_optimizer_state_is_imported(tmp_path):
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    params = nnx.state(model, nnx.Param)
    optimizer.update(model, params)
    for saved in (optimizer.opt_state, reload_nested_with_orbax(nnx.state(optimizer), tmp_path)["opt_state"]):
        state = jo.from_optax(jo.adam(0.1), params, saved, source="adam")
        assert state["step"] == 1
        assert_close(state["adam"]["mu"], optimizer.opt_state[0].mu)


@pytest.mark.parametrize(
    ("optax_tx", "tx", "message"),
    [
        (optax.adafactor(0.1), jo.adafactor(0.1), "min_dim_size_to_factor=128"),
        (optax.contrib.muon(0.1), jo.muon(0.1), "'head/kernel'.* would switch between Muon and AdamW"),
        (optax.contrib.muon(0.1, ns_coeffs=(3.0, -4.0, 2.0)), jo.muon(0.1, **OPTAX_MUON_OPTIONS), "ns_coeffs"),
        (optax.inject_hyperparams(optax.sgd)(0.1, 0.5), jo.sgd(0.1, momentum=0.9), "momentum=0.5"),
        (optax.inject_hyperparams(optax.sgd)(0.01, 0.9), jo.sgd(0.1, momentum=0.9), "learning_rate=0.0"),
    ],
)
def test_settings_that_differ_from_the_saved_run_are_rejected(optax_tx, tx, message):
    params = make_random_tree(0, SHAPES)
    with pytest.raises(ValueError, match=message):
        jo.from_optax(tx, params, optax_tx.init(params), step=0)


def test_tree_that_is_not_an_optax_state_is_rejected():
    params = make_random_tree(0, SHAPES)
    for saved in (params, jo.adam(0.1).init(params), jnp.ones(3), jax.tree.leaves(optax.adam(0.1).init(params))):
        with pytest.raises(TypeError, match="from_optax"):
            jo.from_optax(jo.adam(0.1), params, saved)


def assert_import_matches_optax(optax_tx, tx, call_count=3, shapes=SHAPES, **options):
    """Import the typed and the untyped state after `call_count` calls, and compare five more calls with Optax."""
    params = make_random_tree(0, shapes)
    grads = make_gradients(params, call_count + 5)
    params, state = scan_steps(optax_tx, params, grads[:call_count])
    expected = scan_steps(optax_tx, params, grads[call_count:], state)[0]
    for saved in (state, serialization.to_state_dict(state)):
        imported = jo.from_optax(tx, params, saved, **options)
        assert_close(scan_steps(tx, params, grads[call_count:], imported)[0], expected)


def test_centered_rmsprop_with_bias_correction_is_imported():
    options = {"decay": 0.9, "centered": True, "bias_correction": True, "eps": 0.1, "eps_in_sqrt": True}
    assert_import_matches_optax(optax.rmsprop(0.01, **options), jo.rmsprop(0.01, **options))


@pytest.mark.parametrize("learning_rate_tx", [optax.scale(-0.1), optax.scale_by_schedule(lambda _: -0.1)])
def test_trace_at_the_end_of_a_nested_chain_is_imported(learning_rate_tx):
    optax_tx = optax.chain(optax.chain(optax.clip(1), optax.trace(0.9)), learning_rate_tx)
    assert_import_matches_optax(optax_tx, jo.chain(jo.clip_by_value(1), jo.sgd(0.1, momentum=0.9)))


@pytest.mark.parametrize(
    ("optax_tx", "tx"),
    [(optax.lars(0.1), jo.sgd(0.1, momentum=0.9)), (optax.rmsprop(0.1, momentum=0.9), jo.rmsprop(0.1, momentum=0.9))],
)
def test_nested_momentum_after_the_learning_rate_is_rejected_without_a_flag_suggestion(optax_tx, tx):
    params = make_random_tree(0, SHAPES)
    with pytest.raises(ValueError, match="trace_of_step") as error:
        jo.from_optax(tx, params, optax.chain(optax_tx, optax.clip(1)).init(params))
    assert "allow_" not in str(error.value)


@pytest.mark.parametrize("call_count", [1, 3])
def test_summing_multi_steps_state_is_imported_mid_accumulation(call_count):
    optax_tx = optax.MultiSteps(optax.sgd(1.0), 4, use_grad_mean=False)
    params = jnp.zeros(())
    saved = scan_steps(optax_tx, params, jnp.ones(call_count))[1]
    for options, message in (({}, "Pass use_grad_mean="), ({"use_grad_mean": False}, r"jo\.scale\(4\), tx\), 4\)")):
        with pytest.raises(ValueError, match=message):
            jo.from_optax(jo.accumulate(jo.sgd(1.0), 4), params, saved, allow_unused=True, **options)
    tx = jo.accumulate(jo.chain(jo.scale(4), jo.sgd(1.0)), 4)
    state = jo.from_optax(tx, params, saved, use_grad_mean=False)
    assert_close(scan_steps(tx, params, jnp.ones(4 - call_count), state)[0], -4)


@pytest.mark.parametrize("shapes", [{"value": (8,)}, {"policy": (8,), "value": (8,)}, {"a": {"value": (8,)}}])
def test_parameters_named_value_are_imported(shapes):
    optax_tx = optax.MultiSteps(optax.adam(0.1), 2)
    tx = jo.accumulate(jo.adam(0.1), 2)
    assert_import_matches_optax(optax_tx, tx, shapes=shapes, use_grad_mean=True, source="adam")


def test_suggested_step_keeps_the_bias_correction_of_the_moments():
    params = make_random_tree(0, SHAPES)
    optax_tx = optax.adam(SCHEDULE)
    tx = jo.adam(SCHEDULE)
    grads = make_gradients(params, 4)
    adam_state, schedule_state = scan_steps(optax_tx, params, grads[:2])[1]
    saved = adam_state, schedule_state._replace(count=jnp.int32(100))
    with pytest.raises(ValueError, match="Pass step=100"):
        jo.from_optax(tx, params, saved)
    state = jo.from_optax(tx, params, saved, step=100)
    assert_close(scan_steps(tx, params, grads[2:], state)[0], scan_steps(optax_tx, params, grads[2:], saved)[0])
    with pytest.raises(ValueError, match=r"different steps \(\[0, 100\]\)"):
        jo.from_optax(tx, params, (saved, optax.sgd(SCHEDULE).init(params)), step=100)
    with pytest.raises(ValueError, match="count is -1, expected an integer"):
        jo.from_optax(tx, params, adam_state._replace(count=-1))


def test_allow_unused_overrides_the_learning_rate_but_not_the_bias_correction():
    params = make_random_tree(0, SHAPES)
    optax_tx = optax.inject_hyperparams(optax.adam)(0.1, b2=0.95)
    grads = make_gradients(params, 4)
    saved = scan_steps(optax_tx, params, grads[:2])[1]
    with pytest.raises(ValueError, match=r"b2=0\.95.*b2=0\.999") as error:
        jo.from_optax(jo.adam(0.1), params, saved, allow_unused=True)
    assert "allow_" not in str(error.value)
    tx = jo.adam(0.01, b2=0.95)
    with pytest.raises(ValueError, match="allow_unused=True"):
        jo.from_optax(tx, params, saved)
    state = jo.from_optax(tx, params, saved, allow_unused=True)
    optax_state = optax.tree.set(saved, learning_rate=jnp.float32(0.01))
    expected = scan_steps(optax_tx, params, grads[2:], optax_state)[0]
    assert_close(scan_steps(tx, params, grads[2:], state)[0], expected)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    ("optax_tx", "tx", "message", "corrected_tx"),
    [
        (optax.nadam(0.01), jo.nadam(0.01), "momentum_decay=1000", jo.nadam(0.01, momentum_decay=1000)),
        (
            optax.adafactor(0.01),
            jo.adafactor(0.01),
            "eps=0, eps_root=1e-30, min_dim_size_to_factor=128, relative_step=False",
            jo.adafactor(0.01, **OPTAX_ADAFACTOR_OPTIONS | {"min_dim_size_to_factor": 128}),
        ),
    ],
)
def test_suggested_arguments_continue_the_run(optax_tx, tx, message, corrected_tx):
    with pytest.raises(ValueError, match=message):
        assert_import_matches_optax(optax_tx, tx, allow_missing=True, allow_unused=True)
    assert_import_matches_optax(optax_tx, corrected_tx)


def test_bias_correction_needs_a_step_count():
    params = make_random_tree(0, SHAPES)
    with pytest.raises(ValueError, match=r"bias_correction.*Pass step="):
        jo.from_optax(jo.rmsprop(0.1, bias_correction=True), params, optax.rmsprop(0.1).init(params))


def test_reduce_on_plateau_keeps_its_scale():
    params = jnp.ones(2)
    optax_tx = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau(0.5, 1))
    saved = run_steps(optax_tx, params, [params] * 3, value=1.0)[1]
    tx = jo.reduce_on_plateau(jo.sgd(1.0), factor=0.5)
    for checkpoint in (saved, serialization.to_state_dict(saved)):
        assert_close(tx.update(params, jo.from_optax(tx, params, checkpoint))[0], -0.25 * params)


@pytest.mark.parametrize("step_count", [1, 300])
def test_untyped_moments_outside_the_adam_bound_are_rejected(step_count):
    params = make_random_tree(0, SHAPES)
    grads = [jax.tree.map(lambda x: 0.01 * x, params)] * step_count
    saved = serialization.to_state_dict(scan_steps(optax.adabelief(0.1), params, grads)[1])
    with pytest.raises(ValueError, match="AdaBelief"):
        jo.from_optax(jo.adam(0.1), params, saved, allow_missing=True, allow_unused=True)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("step_count", [1, 300])
def test_untyped_adam_moments_are_within_the_bound(step_count, dtype):
    params = make_random_tree(0, SHAPES, dtype)
    grads = [jax.tree.map(lambda x: 0.1 * x, params)] * step_count
    saved = scan_steps(optax.adam(0.0, eps=1e-3), params, grads)[1]
    assert jo.from_optax(jo.adam(0.1), params, serialization.to_state_dict(saved))["step"] == step_count


def test_suggested_matrix_mask_routes_as_optax():
    params = make_random_tree(0, SHAPES)
    saved = scan_steps(optax.contrib.muon(0.1), params, make_gradients(params, 2))[1]
    with pytest.raises(ValueError, match="matrix_mask=") as error:
        jo.from_optax(jo.muon(0.1), params, saved, source="adam")
    matrix_mask = eval(str(error.value).partition("matrix_mask=")[2].rstrip("."))
    state = jo.from_optax(jo.muon(0.1, matrix_mask=matrix_mask), params, saved, source="adam")
    assert_close(state["muon"]["mu"], saved.inner_states["muon"].inner_state[0].mu)


@pytest.mark.slow
def test_suggested_annotation_factors_stacked_layers_as_optax():
    optax_tx = optax.adafactor(0.01, 8)
    tx = jo.adafactor(0.01, **OPTAX_ADAFACTOR_OPTIONS)
    shapes = {"layers": {"kernel": (12, 10, 8), "bias": (12, 8)}}
    with pytest.raises(ValueError, match=r"stack_axes=\(\)"):
        assert_import_matches_optax(optax_tx, tx, shapes=shapes)
    assert_import_matches_optax(optax_tx, jo.annotate(tx, "layers", stack_axes=()), shapes=shapes)
