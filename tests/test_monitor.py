"""`monitor`, and the metrics that every optimizer reports."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax import P

import jaxopt_lite as jo
from tests.helpers import (
    assert_close,
    assert_equal,
    build_optimizer,
    compile_step,
    every_optimizer,
    flatten_by_path,
    make_gradients,
    make_random_tree,
    run_steps,
)
from tests.test_sharding import MESH_KINDS, make_mesh

SHAPES = {"layers": {"kernel": (3, 8, 16), "bias": (3, 16)}, "head": {"kernel": (160, 128)}}
SCHEDULE = jo.schedules.linear(0.9, 0.5, 4)


def compute_expected_metrics(**trees):
    """Compute the global norm and the per-layer RMS of each tree in float64 NumPy."""
    metrics = {}
    for prefix, tree in trees.items():
        arrays = {path: np.asarray(x).astype(np.float64) for path, x in flatten_by_path(tree).items()}
        metrics[f"{prefix}_norm"] = np.sqrt(sum((x**2).sum() for x in arrays.values()))
        for path, x in arrays.items():
            stack_axis_count = 1 if path.startswith("layers") else 0
            reduced_axes = tuple(range(stack_axis_count, x.ndim))
            metrics[f"{prefix}_rms/{path}"] = np.sqrt((x**2).mean(reduced_axes))
    return metrics


def assert_metrics_close(state, expected):
    metrics = jo.metrics(state)
    assert_close({key: metrics[key] for key in expected}, expected)


@pytest.mark.slow_after_first_case
@pytest.mark.optimizer_product
@every_optimizer
def test_monitor_reports_norms_and_layer_rms_without_changing_updates(name):
    params = make_random_tree(0, SHAPES)
    (grads,) = make_gradients(params, 1)
    base_tx = build_optimizer(name, clip_norm=1.0)
    tx = jo.monitor(base_tx)
    updates, state = tx.update(grads, tx.init(params), params)
    assert_close(updates, base_tx.update(grads, base_tx.init(params), params)[0], 1e-6)
    assert_metrics_close(state, compute_expected_metrics(grad=grads, update=updates, param=params))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_monitor_reports_unrounded_updates_of_16_bit_params(dtype):
    params = make_random_tree(0, SHAPES, dtype)
    (grads,) = make_gradients(params, 1)
    exact_updates = jax.tree.map(lambda x: 1e-4 * np.float64(x), grads)
    _, state = run_steps(jo.monitor(jo.sgd(1e-4)), params, [grads])
    assert_metrics_close(state, compute_expected_metrics(grad=grads, update=exact_updates, param=params))


@pytest.mark.parametrize(
    "tx",
    [
        jo.monitor(jo.accumulate(jo.sgd(0.5), 2)),
        jo.accumulate(jo.monitor(jo.sgd(0.5)), 2),
        jo.monitor(jo.skip_nonfinite(jo.chain(jo.accumulate(jo.identity(), 2), jo.sgd(0.5)))),
        jo.monitor(jo.groups(a=("head", jo.accumulate(jo.sgd(0.5), 2)), default=jo.accumulate(jo.sgd(0.5), 2))),
    ],
    ids=["outside_accumulate", "inside_accumulate", "chain", "groups"],
)
def test_monitor_reports_last_complete_accumulation_window(tx):
    params = make_random_tree(0, SHAPES)
    grads = make_gradients(params, 3)
    mean_grads = jax.tree.map(lambda x, y: (x + y) / 2, *grads[:2])
    expected = compute_expected_metrics(grad=mean_grads, update=jax.tree.map(lambda x: x / 2, mean_grads), param=params)
    for call_count in (2, 3):
        _, state = run_steps(tx, params, grads[:call_count])
        assert_metrics_close(state, expected)
        mini_steps = {value for key, value in jo.metrics(state, plain=True).items() if key.startswith("mini_step")}
        assert mini_steps == {call_count - 2}


@pytest.mark.slow_after_first_case
@MESH_KINDS
def test_sharded_monitor_matches_unsharded_without_all_gather(kind):
    tx = jo.monitor(jo.adamw(0.1))
    params = make_random_tree(0, SHAPES)
    grads = make_gradients(params, 1)
    expected = jo.metrics(run_steps(tx, params, grads)[1])
    mesh = make_mesh(kind)
    params, grads = jax.tree.map(lambda x: jax.device_put(x, jax.NamedSharding(mesh, P(None, "y"))), (params, grads))
    with jax.set_mesh(mesh):
        assert_metrics_close(run_steps(tx, params, grads)[1], expected)
        assert "all-gather" not in compile_step(tx, params, tx.init(params)).as_text()


def test_monitor_in_shard_map_requires_axis_name_and_matches_unsharded():
    params = make_random_tree(0, SHAPES)
    mesh = make_mesh(jax.sharding.AxisType.Auto)
    specs = {"layers": P(None, "y"), "head": P()}

    def compute_metrics(params, axis_name=None):
        _, state = run_steps(jo.monitor(jo.sgd(0.1), axis_name=axis_name), params, [params])
        return jo.metrics(state)

    def compute_sharded_metrics(axis_name):
        sharded_fn = jax.shard_map(
            lambda shards: compute_metrics(shards, axis_name), mesh=mesh, in_specs=(specs,), out_specs=P()
        )
        return jax.jit(sharded_fn)(params)

    assert_close(compute_sharded_metrics("y"), compute_metrics(params))
    with pytest.raises(ValueError, match="axis_name"):
        compute_sharded_metrics(None)


def test_monitor_handles_frozen_leaves_and_missing_or_overflowing_gradients():
    params = {"a": jnp.ones(2), "b": jnp.ones(2), "c": jnp.ones(2)}
    grads = {"a": jnp.array([3e19, 4e19]), "b": None, "c": params["c"]}
    _, state = run_steps(jo.monitor(jo.freeze(jo.sgd(0.0), "c")), params, [grads])
    metrics = jo.metrics(state)
    assert metrics["grad_norm"] == pytest.approx(5e19)
    assert metrics["grad_rms/b"] == 0
    assert metrics["param_norm"] == 2
    assert "param_rms/c" not in metrics


def test_restore_preserves_metrics_and_allows_adding_or_removing_monitor():
    params = make_random_tree(0, SHAPES)
    tx = jo.named("n", jo.monitor(jo.adam(0.1, b1=SCHEDULE)))
    _, state = run_steps(tx, params, make_gradients(params, 2))
    saved_state = serialization.msgpack_restore(serialization.to_bytes(state))
    assert_equal(jo.restore(tx, params, saved_state), state)
    assert "grad_rms/head/kernel" in jo.metrics(state)
    unmonitored_state = jo.restore(jo.adam(0.1), params, saved_state)
    assert_equal(jo.restore(tx, params, unmonitored_state)["n"]["adam"], state["n"]["adam"])


def test_plain_metrics_of_nnx_optimizer_are_json_serializable():
    model = nnx.vmap(lambda key: nnx.Linear(4, 8, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    optimizer = nnx.Optimizer(model, jo.monitor(jo.adamw(0.1, b1=SCHEDULE)), wrt=nnx.Param)
    kernel = np.asarray(model.kernel[...])
    optimizer.update(model, nnx.state(model, nnx.Param))
    metrics = json.loads(json.dumps(jo.metrics(optimizer.opt_state, plain=True)))
    assert metrics["param_rms/kernel/2"] == pytest.approx(np.sqrt((kernel[2] ** 2).mean()))
    assert metrics["step"] == 1
    assert metrics["b1"] == pytest.approx(0.9)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    ("tx", "expected_keys"),
    [
        (jo.sgd(0.1, momentum=SCHEDULE), ["momentum"]),
        (jo.adamw(SCHEDULE, weight_decay=SCHEDULE), ["weight_decay"]),
        (jo.shampoo(0.1, b1=SCHEDULE), ["b1"]),
        (jo.muon(0.1, adam_learning_rate=SCHEDULE), ["adam_learning_rate"]),
        (jo.adam(0.1, b2=optax.linear_schedule(0.9, 0.5, 4)), ["b2"]),
        (jo.adam(0.1, b2=jo.schedules.linear(jnp.float32(0.9), 0.5, 4)), ["b2"]),
        (jo.layer_decay(jo.chain(jo.clip_by_global_norm(SCHEDULE), jo.sgd(0.1)), SCHEDULE), ["decay", "max_norm"]),
        (jo.groups(a=("head", jo.lion(0.1, b1=SCHEDULE)), default=jo.sgd(0.1)), ["b1/a"]),
        (jo.adamw(0.1, weight_decay=jo.per_leaf({"head": SCHEDULE}, default=0.1)), ["weight_decay"]),
    ],
    ids=repr,
)
def test_metrics_report_scheduled_hyperparameters_of_last_step(tx, expected_keys):
    params = make_random_tree()
    ignored_prefixes = ("step", "mini", "learning", "grad_norm")
    for tested_tx, call_count in ((tx, 2), (jo.accumulate(tx, 2), 5)):
        _, state = run_steps(tested_tx, params, make_gradients(params, call_count))
        metrics = jo.metrics(state, plain=True)
        scheduled_values = {key: value for key, value in metrics.items() if not key.startswith(ignored_prefixes)}
        assert scheduled_values == pytest.approx(dict.fromkeys(expected_keys, 0.8))


def test_update_rejects_state_with_metric_of_removed_schedule():
    params = make_random_tree()
    with pytest.raises(ValueError, match="'b1', but there is none"):
        jo.adam(0.1).update(params, jo.adam(0.1, b1=SCHEDULE).init(params))
