"""Leaves that are frozen, are unfrozen during training, or have no gradient in some steps."""

import jax
import jax.numpy as jnp
import numpy as np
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
    scan_steps,
)

SHAPES = {"early": {"kernel": (3, 3)}, "late": {"kernel": (3, 3), "bias": (3,)}}
# Options that make an optimizer's update depend on the leaf's step count.
STEP_DEPENDENT_OPTIONS = {
    "sgd": {"dampening": 0.5},
    "adagrad": {"lr_decay": 0.1},
    "rmsprop": {"bias_correction": True},
    "adafactor": {"learning_rate": 0.9},
    "muon": {"matrix_mask": "kernel"},
    "soap": {"precondition_frequency": 2},
}
CLIP = jo.clip_by_global_norm(1)
SGD = jo.sgd(1)


def train_and_evaluate(tx, params, grads, state=None):
    params, state = scan_steps(tx, params, grads, state)
    return {"current": params, "average": jo.eval_params(tx, state, params)}


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
def test_unfrozen_leaf_matches_newly_initialized_optimizer(name):
    with jax.enable_x64():
        params = make_random_tree(0, SHAPES, jnp.float64)
        tx = build_optimizer(name, weight_decay=0.1, **STEP_DEPENDENT_OPTIONS.get(name, {}))
        if name != "schedule_free_adamw":
            tx = jo.average_params(tx, 0.5)
        grads = make_gradients(params, 14)
        grads_before, grads_after = grads[:7], grads[7:]
        full_run = train_and_evaluate(tx, params, grads)
        second_half_run = train_and_evaluate(tx, params, grads_after)
        expected = {key: full_run[key] | {"late": second_half_run[key]["late"]} for key in full_run}

        # Unfreeze by restoring the state into an optimizer without `freeze`.
        midpoint_params, saved_state = scan_steps(jo.freeze(tx, "late"), params, grads_before)
        state = jo.restore(tx, midpoint_params, saved_state, allow_missing=True)
        restored_run = train_and_evaluate(tx, midpoint_params, grads_after, state)
        assert_close(restored_run, expected, 1e-9)

        # Unfreeze with `until`. The leaf's gradients are NaN while it is frozen.
        nan_grads = [tree | {"late": jax.tree.map(lambda x: x * np.nan, tree["late"])} for tree in grads_before]
        until_run = train_and_evaluate(jo.freeze(tx, "late", until=7), params, nan_grads + grads_after)
        assert_close(until_run, expected, 1e-9)

        # Pass None as the leaf's gradient instead of freezing it.
        midpoint_params, state = scan_steps(tx, params, [tree | {"late": None} for tree in grads_before])
        assert_close(scan_steps(tx, midpoint_params, grads_after, state)[0], restored_run["current"], 1e-9)


def test_adam_step_size_equals_learning_rate_after_5000_inactive_steps():
    params = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    tx = jo.adam(1e-3)
    grads = {"a": jnp.ones(5000), "b": jnp.ones(5000)}
    _, frozen_state = scan_steps(jo.freeze(tx, "b"), params, grads)
    restored_state = jo.restore(tx, params, frozen_state, allow_missing=True)
    _, missing_gradient_state = scan_steps(tx, params, grads | {"b": None})
    for state in (restored_state, missing_gradient_state):
        for _ in range(20):
            updates, state = tx.update({"a": 1.0, "b": 1.0}, state)
            assert_close(updates["b"] * 1e3, -1, 1e-4)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", ["Adam", "NAdam", "RAdam", "Adamax", "Adafactor"])
def test_intermittent_gradients_match_torch_across_state_import(name):
    torch = pytest.importorskip("torch")
    params = make_random_tree(0, {"a": (3,), "b": (3,)})
    tx = jo.optimizer(name, 0.5)
    state = tx.init(params)
    tensors = {key: torch.tensor(np.array(x), requires_grad=True) for key, x in params.items()}
    torch_optimizer = getattr(torch.optim, name)(tensors.items(), lr=0.5)
    for index, grads in enumerate(make_gradients(params, 20)):
        if index < 5 or index % 3 != 0:
            grads["b"] = None
        for key, grad in grads.items():
            tensors[key].grad = None if grad is None else torch.tensor(grad)
        torch_optimizer.step()
        params, state = run_steps(tx, params, [grads], state)
        if index == 12 and name != "Adafactor":
            state = jo.from_torch(tx, params, torch_optimizer.state_dict())
    assert_close(params, {key: x.detach().numpy() for key, x in tensors.items()})


def test_restore_preserves_leaf_step_counts_in_extended_model_and_groups():
    params = dict.fromkeys("bd", jnp.zeros(2))
    new_params = dict.fromkeys("ac", jnp.ones(2))
    tx = jo.adam(0.1)
    grads = make_gradients(params, 6)
    grads[:3] = [step_grads | {"b": None} for step_grads in grads[:3]]
    trained_params, saved_state = run_steps(tx, params, grads[:5])
    extended_params = trained_params | new_params
    grouped_tx = jo.groups(x=("b", tx), default=tx)
    state = jo.restore(grouped_tx, extended_params, saved_state, allow_missing=True)
    expected = run_steps(tx, params, grads)[0] | run_steps(tx, new_params, [new_params])[0]
    assert_close(run_steps(grouped_tx, extended_params, [grads[5] | new_params], state)[0], expected)


def test_restore_resets_step_count_of_new_moment_and_resized_leaf():
    params = {"kernel": jnp.ones((2, 3))}
    resized_params = {"kernel": jnp.ones((2, 5))}
    adafactor = jo.adafactor(0.9)
    for old_tx, new_tx, new_params in ((jo.sgd(0.1), jo.adam(0.1), params), (adafactor, adafactor, resized_params)):
        _, saved_state = run_steps(old_tx, params, [params] * 9)
        state = jo.restore(new_tx, new_params, saved_state, allow_missing=True)
        grads = make_gradients(new_params, 2)
        actual, _ = run_steps(new_tx, new_params, grads, state)
        expected, _ = run_steps(new_tx, new_params, grads)
        assert_close(actual["kernel"], expected["kernel"], 1e-6)


@pytest.mark.parametrize("until", [None, 5])
@pytest.mark.parametrize(
    "build_tx",
    [
        lambda freeze: jo.chain(CLIP, freeze(SGD)),
        lambda freeze: jo.chain(freeze(jo.scale(1)), jo.add_decayed_weights(9, "b"), CLIP, SGD),
        lambda freeze: jo.chain(optax.clip_by_global_norm(1), jo.groups(a=("a", SGD), default=freeze(SGD))),
        lambda freeze: jo.skip_nonfinite(jo.chain(CLIP, jo.accumulate(freeze(SGD), 1))),
    ],
)
def test_frozen_leaf_affects_no_stage_of_chain(build_tx, until):
    tx = build_tx(lambda tx: jo.freeze(tx, "b", until=until))
    params = {"a": jnp.zeros(()), "b": jnp.ones(())}
    for frozen_grad in (100.0, np.nan):
        actual, state = run_steps(tx, params, [{"a": 0.5, "b": frozen_grad}])
        assert_equal(actual, {"a": -0.5, "b": 1})
    if until is None:
        assert [path for path in flatten_by_path(state) if path.endswith("/b")] == []


def test_freeze_until_counts_accumulation_windows_and_compensates_bfloat16_updates():
    params = dict.fromkeys("ab", jnp.ones((), jnp.bfloat16))
    tx = jo.accumulate(jo.freeze(jo.adam(1e-3), "b", until=250), 2)
    actual, _ = scan_steps(tx, params, dict.fromkeys("ab", jnp.ones(1000)))
    assert_equal(actual, {"a": 0.5, "b": 0.75})


def test_unfreezing_optax_stage_is_rejected_unless_all_its_leaves_start_together():
    params = make_random_tree(0, SHAPES)
    grads = make_gradients(params, 6)
    adam = optax.adam(0.1)
    grouped_tx = jo.groups(late=("late", adam), default=adam)
    actual, _ = run_steps(jo.freeze(grouped_tx, "late", until=3), params, grads)
    assert_close(actual["late"], run_steps(adam, params, grads[3:])[0]["late"])
    with pytest.raises(ValueError, match=r"one step count.*groups"):
        jo.freeze(adam, "late", until=3).init(params)
    with pytest.raises(ValueError, match=r"one step count.*groups"):
        jo.restore(adam, params, run_steps(jo.freeze(adam, "late"), params, grads)[1], allow_missing=True)


def test_stages_outside_groups_skip_leaves_of_accumulating_group():
    params = make_random_tree(0, SHAPES)
    grads = make_gradients(params, 6)

    def compute_late_average(first_stage):
        tx = jo.average_params(jo.chain(first_stage, jo.adamw(0.1)), 0.5)
        trained_params, state = run_steps(tx, params, grads)
        return jo.eval_params(tx, state, trained_params)["late"]

    accumulating_tx = jo.accumulate(jo.scale(1), 2)
    grouped_tx = jo.groups(late=("late", accumulating_tx), default=jo.scale(1))
    assert_close(compute_late_average(grouped_tx), compute_late_average(accumulating_tx))


def test_step_count_saturates_at_int32_max():
    tx = jo.sgd(jo.schedules.linear(1, 0, 10))
    state = tx.init(0.0) | {"step": jnp.int32(2**31 - 2)}
    assert run_steps(tx, 0.0, [1.0] * 3, state)[0] == 0


def test_rule_prepare_receives_leaf_step_count_and_can_return_any_constants():
    class scale_by_ramp(jo.Rule):
        def prepare(self, t, tallies):
            return t, np.array([1.0, 10.0]), "sum"

        def step(self, g, m, leaf):
            t, weights, method_name = leaf.shared
            return g * getattr(weights, method_name)() * t + 100 * leaf.t

    grads = [{"a": 1.0, "b": None}, {"a": 1.0, "b": 1.0}]
    actual, _ = run_steps(scale_by_ramp(), {"a": 0.0, "b": 0.0}, grads)
    assert actual == {"a": 333, "b": 111}


def test_freezing_leaf_of_optax_stage_does_not_freeze_leaf_with_same_path_suffix():
    params = {"w": jnp.zeros(()), "head": {"w": jnp.zeros(())}}
    tx = jo.freeze(optax.sgd(1.0, 0.5), jo.select(regex="^w$"), until=9)
    actual, _ = run_steps(tx, params, [{"w": 1.0, "head": {"w": 1.0}}] * 2)
    assert_equal(actual, {"w": 0, "head": {"w": -2.5}})
