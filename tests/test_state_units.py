"""Saved moments in other units are rejected, and every state of format 1 is migrated."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxopt_lite as jo
from tests import format_1, rerouted
from tests.helpers import (
    assert_close,
    assert_equal,
    build_optimizer,
    every_optimizer,
    flatten_by_path,
    get_exact_weights,
    make_gradients,
    make_random_tree,
    run_steps,
    scan_steps,
)
from tests.test_checkpoints import GROUPED_TX, WRAPPED_TX, reload_with_orbax

MOMENTUM_OPTIMIZERS = [
    jo.sgd(0.1, momentum=0.9),
    jo.lars(0.1),
    jo.rmsprop(0.1, momentum=0.9),
    jo.chain(optax.scale_by_adam(), jo.sgd(0.1)),
    jo.chain(optax.chain(optax.scale_by_lion(), optax.identity()), jo.sgd(0.1)),
    jo.chain(optax.chain(optax.scale_by_adamax(), optax.identity()), jo.sgd(0.1)),
]


@pytest.mark.parametrize(("source_index", "target_index"), [(0, 1), (1, 0), (0, 2), (2, 1), (5, 4)])
def test_restore_does_not_load_the_momentum_of_another_rule(source_index, target_index):
    params = make_random_tree()
    saved = run_steps(MOMENTUM_OPTIMIZERS[source_index], params, [params])[1]
    tx = MOMENTUM_OPTIMIZERS[target_index]
    with pytest.raises(ValueError, match="Missing"):
        jo.restore(tx, params, saved, allow_unused=True)
    state = jo.restore(tx, params, saved, allow_missing=True, allow_unused=True)
    assert_close(run_steps(tx, params, [params], state)[0], run_steps(tx, params, [params])[0])


def test_restore_distinguishes_momentum_before_and_after_the_learning_rate():
    params = make_random_tree()
    saved = run_steps(jo.rmsprop(0.1, momentum=0.9), params, [params])[1]
    with pytest.raises(ValueError, match=r"Missing: 'trace_of_step(.|\n)*Unexpected: 'trace_of_direction"):
        jo.restore(jo.chain(jo.rmsprop(0.1), jo.trace(0.9)), params, saved)


def test_soap_state_is_reinitialized_when_a_basis_is_dropped():
    params = {"kernel": make_random_tree(0, (3, 6))}
    tx = jo.soap(0.1, max_precondition_size=4)
    saved = run_steps(jo.soap(0.1), params, make_gradients(params, 3))[1]
    state = jo.restore(tx, params, saved, allow_unused=True)
    assert_equal(state["soap"], tx.init(params)["soap"])


@pytest.mark.parametrize("shape", [(), (8, 8)])
def test_quantized_state_is_not_loaded_as_floats(shape, tmp_path):
    params = {"kernel": jnp.full(shape, 0.5, jnp.bfloat16)}
    tx = jo.adamw(1e-4)
    params, saved = run_steps(jo.low_memory(tx), params, [params] * 9)
    reload_with_orbax(saved, tmp_path / "state")
    with pytest.raises(ValueError, match=r"_codes|remainder_int8"):
        ocp.StandardCheckpointer().restore(tmp_path / "state", tx.init(params))
    assert_equal(get_exact_weights(params, jo.restore(tx, params, saved)), get_exact_weights(params, saved))
    assert_close(get_exact_weights(params, saved)["kernel"], np.full(shape, 0.5 - 9e-4), 2e-4)
    cast_state = jax.tree.map(lambda x: x.astype(float) if x.itemsize == 1 else x, saved)
    with pytest.raises(ValueError, match="has been cast to float32"):
        run_steps(jo.low_memory(tx), params, [params], cast_state)
    with pytest.raises(ValueError, match="has been cast to float32"):
        jo.restore(tx, params, cast_state)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("gradient_scale", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize("step_count", [1, 20, 2000])
def test_from_optax_distinguishes_adam_from_adamax(gradient_scale, step_count):
    params = make_random_tree()
    grads = [
        jax.tree.map(lambda x: x * gradient_scale, step_grads) for step_grads in make_gradients(params, step_count + 1)
    ]
    for name, other_name in (("adam", "adamax"), ("adamax", "adam")):
        optax_tx = getattr(optax, name)(0.01)
        tx = jo.optimizer(name, 0.01)
        saved_params, saved = scan_steps(optax_tx, params, grads[1:])
        with pytest.raises(ValueError, match="other units"):
            jo.from_optax(jo.optimizer(other_name, 0.01), saved_params, saved, allow_missing=True, allow_unused=True)
        if name == "adamax":
            with pytest.raises(ValueError, match='source="adamax"'):
                jo.from_optax(tx, saved_params, saved)
        source = None if name == "adam" and gradient_scale < 0.1 else name
        state = jo.from_optax(tx, saved_params, saved, source=source)
        expected = run_steps(optax_tx, saved_params, grads[:1], saved)[0]
        assert_close(run_steps(tx, saved_params, grads[:1], state)[0], expected)


@pytest.mark.parametrize(
    ("optax_tx", "tx"),
    [
        (optax.sgd(0.1, 0.9), jo.lars(0.1)),
        (optax.lars(0.1), jo.sgd(0.1, momentum=0.9)),
        (optax.lion(0.1), jo.adam(0.1)),
        (optax.adam(0.1), jo.lion(0.1)),
        (optax.adam(0.1), jo.rmsprop(0.1)),
        (optax.adabelief(0.1), jo.adam(0.1)),
    ],
)
def test_from_optax_rejects_moments_of_another_rule_despite_flags(optax_tx, tx):
    params = make_random_tree()
    saved = run_steps(optax_tx, params, [params])[1]
    with pytest.raises(ValueError, match="No saved moment can be restored"):
        jo.from_optax(tx, params, saved, allow_missing=True, allow_unused=True)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    ("optax_tx", "tx", "call_count"),
    [
        (optax.MultiSteps(optax.adam(0.1), 3), jo.accumulate(jo.adam(0.1), 3), 6),
        (optax.MultiSteps(optax.adam(0.1), 3), jo.accumulate(jo.adam(0.1), 3), 8),
        (optax.adam(0.1), jo.chain(optax.scale_by_adam(), jo.sgd(0.1)), 3),
        (optax.rmsprop(0.1, momentum=0.5), jo.chain(jo.rmsprop(0.1, decay=0.9, eps_in_sqrt=True), jo.trace(0.5)), 3),
    ],
)
def test_from_optax_continues_wrapped_runs(optax_tx, tx, call_count):
    params = make_random_tree()
    grads = make_gradients(params, 12)
    saved_params, saved = scan_steps(optax_tx, params, grads[:call_count])
    state = jo.from_optax(tx, saved_params, saved, use_grad_mean=True)
    assert_close(run_steps(tx, saved_params, grads[call_count:], state)[0], scan_steps(optax_tx, params, grads)[0])


def make_torch_state(name, shape, **options):
    torch = pytest.importorskip("torch")
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = torch.arange(float(np.prod(shape))).reshape(shape)
    optimizer = getattr(torch.optim, name)([("fc.weight", weight)], lr=0.01, **options)
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("torch_name", "options", "target_name"),
    [("Adam", {}, "adamax"), ("Adamax", {}, "adam"), ("SGD", {"momentum": 0.9}, "lars"), ("Muon", {}, "sgd")],
)
def test_from_torch_rejects_moments_in_other_units(torch_name, options, target_name):
    params = {"fc": {"weight": jnp.ones((2, 2))}}
    saved = make_torch_state(torch_name, (2, 2), **options)
    with pytest.raises(ValueError, match="No saved moment can be restored"):
        jo.from_torch(build_optimizer(target_name), params, saved, allow_missing=True, allow_unused=True)


def test_from_torch_transposes_moments_to_the_haiku_layout():
    def import_momentum(shape, **options):
        params = {"fc": {"w": jnp.ones(shape[::-1])}}
        saved = make_torch_state("SGD", shape, momentum=0.9)
        return jo.from_torch(build_optimizer("sgd"), params, saved, **options)["trace"]["trace"]["fc"]["w"].tolist()

    assert import_momentum((2, 3)) == [[0, 3], [1, 4], [2, 5]]
    assert import_momentum((2, 2), convert=lambda path, x: x.T) == [[0, 2], [1, 3]]
    with pytest.raises(ValueError, match="convert="):
        import_momentum((2, 2))


def test_state_with_a_prng_key_is_restored(tmp_path):
    params = make_random_tree()
    tx = jo.skip_nonfinite(jo.chain(optax.add_noise(0.1, 0.5, 0), jo.adam(0.1)))
    state = run_steps(tx, params, [params] * 2)[1]
    for saved in (state, reload_with_orbax(state, tmp_path / "state"), optax.tree.unwrap_random_key_data(state)):
        restored = jo.restore(tx, params, saved)
        assert_equal(run_steps(tx, params, [params], restored)[0], run_steps(tx, params, [params], state)[0])


@pytest.mark.parametrize(
    ("source_tx", "target_tx"), [(WRAPPED_TX, WRAPPED_TX), (GROUPED_TX, GROUPED_TX), (jo.nadam(0.1), GROUPED_TX)]
)
def test_restore_under_jit_matches_eager_restore(source_tx, target_tx):
    params = make_random_tree(dtype=jnp.bfloat16)
    saved = run_steps(source_tx, params, make_gradients(params, 3))[1]
    allow_unused = source_tx is not target_tx

    def restore_state(params, saved):
        return jo.restore(jo.keep_remainder(target_tx), params, saved, allow_missing=True, allow_unused=allow_unused)

    assert_equal(jax.jit(restore_state)(params, saved), restore_state(params, saved))


@pytest.mark.optimizer_product
@every_optimizer
def test_state_of_a_single_array_is_restored(name):
    params = make_random_tree(0, (4, 4))
    tx = jo.accumulate(build_optimizer(name), 2)
    state = run_steps(tx, params, [params] * 5)[1]
    assert_equal(jo.restore(tx, params, state), state)


@pytest.fixture(scope="module")
def format_1_runs():
    return serialization.msgpack_restore(format_1.DATA_PATH.read_bytes())


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", format_1.RUNS)
def test_format_1_state_is_fully_migrated_and_continues_the_run(name, format_1_runs):
    saved = format_1_runs[name]
    tx = format_1.RUNS[name][1]
    params = jax.tree.map(jnp.asarray, saved["params"])
    state = jo.restore(tx, params, saved["state"])
    restored_buffers = {np.asarray(x).tobytes() for x in flatten_by_path(state).values()}
    for path, x in flatten_by_path(saved["state"]).items():
        is_converted = path.endswith(("mu_product", "max_lr", "weight_sum")) or path.startswith("remainder/")
        is_frozen = name == "frozen_in_a_chain" and "head" in path
        assert x.tobytes() in restored_buffers or is_converted or is_frozen, path
    format_1.assert_remainders_preserved(params, saved["state"], state)
    # A bfloat16 weight may round to the adjacent value.
    tolerance = 2**-7 if params["head"]["kernel"].dtype == jnp.bfloat16 else 1e-5
    assert_close(format_1.continue_run(name, params, state), saved["next"], tolerance)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", rerouted.RUNS)
def test_leaf_rerouted_since_format_1_keeps_its_momentum(name):
    saved = serialization.msgpack_restore(rerouted.DATA_PATH.read_bytes())[name]
    tx = rerouted.RUNS[name]
    params = rerouted.make_arrays(0)
    state = jo.restore(tx, params, saved["state"])
    updates = flatten_by_path(tx.update(rerouted.make_arrays(200), state, params)[0])
    for path, expected in flatten_by_path(saved["next"]).items():
        is_rerouted = path == "Dense_0/b" or (path.endswith("kernel") and name != "soap")
        if is_rerouted:
            # Without the saved momentum, the update would depend only on the last gradient.
            actual_norm = np.linalg.norm(updates[path])
            expected_norm = np.linalg.norm(expected)
            assert np.vdot(updates[path], expected) > 0.7 * actual_norm * expected_norm, path
            assert 0.5 < actual_norm / expected_norm < 2, path
        else:
            assert_close(updates[path], expected, 1e-4)


def test_update_rejects_format_1_state_and_suggests_restore(format_1_runs):
    saved = format_1_runs["adamw-float32"]
    with pytest.raises(ValueError, match=r"jo\.restore"):
        format_1.continue_run("adamw-float32", saved["params"], saved["state"])
