"""Selectors, groups, freezing and layer-wise decay."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jo
from jaxopt_lite.model.model import Model
from tests.helpers import assert_close, assert_equal, flatten_by_path, make_gradients, make_random_tree, run_steps
from tests.test_roles import make_shape_tree

MODEL = Model.from_params(
    make_shape_tree({"encoder.0.attention.weight": (2, 2), "encoder.0.attention.bias": (2,), "head/lora_a": (2, 2)})
)
WEIGHT = "encoder/0/attention/weight"
BIAS = "encoder/0/attention/bias"
LORA = "head/lora_a"


@pytest.mark.parametrize(
    ("selector", "expected_paths"),
    [
        (jo.select("bias"), {BIAS}),
        (jo.select("lora_*"), {LORA}),
        (jo.select("encoder/*/attention"), {WEIGHT, BIAS}),
        (jo.select(regex=r"^enc.*t$"), {WEIGHT}),
        (jo.select("encoder", role="weight"), {WEIGHT}),
        (jo.select(role=["weight", "norm"]) & ~jo.select("head") | jo.select("bias"), {WEIGHT, BIAS}),
    ],
)
def test_selector_matches_expected_paths(selector, expected_paths):
    assert selector.match(MODEL) == expected_paths


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (jo.freeze(jo.sgd(1), jo.select("bais")), "Nearest paths: 'hidden/bias'"),
        (jo.freeze(jo.sgd(1), jo.select("bia")), "matches no leaf"),
        (jo.sgd(1, mask=jo.select("head") | jo.select("tail")), "tail"),
        (jo.sgd(1, mask=jo.select("head") & jo.select("bias")), "matches no leaf"),
        (jo.sgd(1, mask={"head": True}), "no entry for 'hidden/bias'"),
        (jo.sgd(jo.per_leaf({"head": 1})), "no value for 'hidden/bias'"),
        (jo.groups(a=("head", jo.sgd(1))), "No group covers 'hidden/bias'"),
        (jo.groups(a=("kernel", jo.sgd(1)), b=("head", jo.sgd(1)), default=jo.sgd(1)), "group 'b'"),
        (jo.groups(a=("bias", jo.adamw(1, weight_decay=0.1)), default=jo.sgd(1)), "applies to no leaf"),
    ],
)
def test_init_raises_on_unmatched_selector_or_uncovered_leaf(tx, message):
    with pytest.raises(ValueError, match=message):
        tx.init(make_random_tree())


def test_per_leaf_hyperparameters_match_equivalent_groups():
    params = make_random_tree()
    schedule = jo.schedules.linear(0.2, 0, 5)
    tx = jo.adamw(
        jo.per_leaf({"head": schedule}, default=0.1),
        weight_decay=jo.per_leaf({"hidden": 0.5, "kernel": 0.25}, default=0),
    )
    grouped = jo.groups(head=("head", jo.adamw(schedule, weight_decay=0.25)), default=jo.adamw(0.1, weight_decay=0.5))
    grads = make_gradients(params, 3)
    actual, _ = run_steps(tx, params, grads)
    expected, grouped_state = run_steps(grouped, params, grads)
    assert_close(actual, expected)
    assert_close(jo.metrics(grouped_state), {"step": 3, "learning_rate/head": 0.12, "learning_rate/default": 0.1})
    assert [(row.decay, *row.lr_factor) for row in jo.explain(tx, params).rows] == [(0.25, 2), (0, 1), (0.5, 1), (0, 1)]


def test_explain_reports_only_known_decay_and_effective_lr_factors():
    params = make_random_tree()
    table = jo.explain(optax.adamw(0.1, weight_decay=0.1), params)
    assert {row.decay for row in table.rows} == {"unknown"}
    assert "decayed" not in repr(table)
    assert {row.decay for row in jo.explain(jo.chain(optax.clip(1), jo.adamw(0.1)), params).rows} == {0, 0.01}
    scale_head = jo.scale(jo.per_leaf({"head": 10}, default=1))
    cases = [
        (jo.chain(jo.adam(0.1), scale_head), 10),
        (jo.chain(scale_head, jo.sgd(0.1)), 10),
        (jo.chain(scale_head, jo.adam(0.1)), 1),
    ]
    for tx, head_factor in cases:
        assert [row.lr_factor for row in jo.explain(tx, params).rows] == [(head_factor,), (1,), (1,), (1,)]


def test_per_leaf_accepts_same_array_for_two_entries():
    params = make_random_tree()
    grads = make_gradients(params, 3)
    learning_rate = jnp.float32(0.1)
    per_leaf_learning_rate = jo.per_leaf({"head": learning_rate}, default=learning_rate)
    actual, _ = run_steps(jo.schedule_free_adamw(per_leaf_learning_rate), params, grads)
    expected, _ = run_steps(jo.schedule_free_adamw(learning_rate), params, grads)
    assert_close(actual, expected)


def test_roles_are_inferred_before_frozen_leaves_are_removed():
    params = {"x": {"weight": jnp.ones((5, 4)), "bias": jnp.ones((5, 4))}}
    new_params, _ = run_steps(jo.freeze(jo.adamw(1), "bias"), params, [jax.tree.map(jnp.zeros_like, params)])
    assert_equal(new_params, params)


def test_frozen_leaves_are_unchanged_stateless_and_excluded_from_clipping():
    params = make_random_tree(dtype=jnp.bfloat16)
    tx = jo.average_params(jo.accumulate(jo.freeze(jo.adamw(0.1), "head"), 1), 0.9)
    new_params, state = run_steps(tx, params, [jax.tree.map(lambda x: jnp.full_like(x, 100), params)])
    assert_equal(new_params["head"], params["head"])
    assert not [path for path in flatten_by_path(state) if "head" in path]
    tx = jo.freeze(jo.chain(jo.clip_by_global_norm(1), jo.sgd(1)), jo.select("b"))
    assert run_steps(tx, {"a": 0.0, "b": 0.0}, [{"a": 0.5, "b": 100.0}])[0] == {"a": -0.5, "b": 0}


def test_gradient_of_frozen_leaf_is_eliminated_from_compiled_step():
    def compute_loss(params):
        # Only the gradient of "a" needs a cosine.
        return jnp.sin(params["a"]).sum() + jnp.square(params["b"]).sum()

    def compile_to_hlo(tx):
        def run_step(params):
            return run_steps(tx, params, [jax.grad(compute_loss)(params)])

        return jax.jit(run_step).lower({"a": jnp.ones(4), "b": jnp.ones(4)}).compile().as_text()

    tx = jo.optimizer("adam", 0.1, clip_norm=1.0)
    assert "cosine(" in compile_to_hlo(tx)
    assert "cosine(" not in compile_to_hlo(jo.chain(jo.clip_by_global_norm(1.0), jo.freeze(jo.adam(0.1), "a")))
    assert "cosine(" not in compile_to_hlo(jo.skip_nonfinite(jo.freeze(tx, "a")))


def measure_distances_to_output(shapes, **options):
    """Return the exponent of `layer_decay`'s factor for each element, by path, as measured from one update."""
    params = make_random_tree(0, shapes)
    tx = jo.layer_decay(jo.sgd(1.0), 0.5, **options)
    updates = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params))[0]
    return {path: -np.log2(-x) for path, x in flatten_by_path(updates).items()}


@pytest.mark.parametrize(
    "paths_in_order",
    [
        ["patch_embed/proj/weight", *(f"blocks/{i}/mlp/fc1/weight" for i in range(12)), "head/weight"],
        ["Embed_0/embedding", *(f"Encoder_0/Block_{i}/Dense_1/kernel" for i in range(3)), "Dense_0/kernel"],
        ["conv1/kernel", "layer1/0/conv/kernel", "layer1/1/conv/kernel", "layer2/0/conv/kernel", "fc/kernel"],
        ["stem/kernel", "stages/0/blocks/0/fc/kernel", "stages/0/blocks/1/fc/kernel", "stages/1/blocks/0/fc/kernel"],
        ["shared/embedding", *(f"{side}/layers_{i}/mlp/kernel" for side in ("encoder", "decoder") for i in (0, 1))],
        ["Embed_0/embedding", *(f"Dense_{i}/kernel" for i in range(11)), "out/kernel"],
    ],
)
def test_layer_decay_infers_depth_from_names(paths_in_order):
    distances = measure_distances_to_output(dict.fromkeys(paths_in_order, (2, 3)))
    expected = {path: np.full((2, 3), distance) for distance, path in enumerate(reversed(paths_in_order))}
    assert_close(distances, expected)


def test_layer_decay_uses_stack_axis_or_depth_function():
    shapes = {"embed/embedding": (9, 4), "layers/fc/kernel": (3, 4, 5), "layers/fc/bias": (3, 5), "norm/scale": (4,)}
    distances = measure_distances_to_output(shapes)
    assert_close(distances["embed/embedding"][0, 0], 4)
    assert_close(distances["layers/fc/kernel"][:, 0, 0], np.array([3, 2, 1]))
    assert_close(distances["norm/scale"][0], 0)
    distances = measure_distances_to_output(shapes, depth=lambda path: [0, 0, 1] if "layers" in path else 2)
    assert_close(distances["layers/fc/bias"][:, 0], np.array([2, 2, 1]))


def test_leaf_depth_offsets_and_head_attributes():
    layers = {"kernel": (3, 4, 4), "bias": (3, 4)}
    params = make_random_tree(0, {"embed": {"embedding": (9, 4)}, "layers": layers, "head": {"kernel": (4, 9)}})
    leaves = Model.from_params(params).leaves
    assert {path: (leaf.depth, leaf.depth_offsets, leaf.head) for path, leaf in leaves.items()} == {
        "embed/embedding": (0, 0, False),
        "layers/kernel": (1, (((0,),), ((1,),), ((2,),)), False),
        "layers/bias": (1, ((0,), (1,), (2,)), False),
        "head/kernel": (4, 0, True),
    }


def test_real_and_imaginary_parts_have_same_depth():
    params = {f"Dense_{i}": {"kernel": jnp.zeros((2, 2), jnp.complex64)} for i in range(2)}
    grads = jax.tree.map(lambda x: x + 1 - 1j, params)
    new_params = run_steps(jo.split_complex(jo.layer_decay(jo.sgd(1.0), 0.5)), params, [grads])[0]
    assert [x[0, 0] for x in jax.tree.leaves(new_params)] == [-0.5 - 0.5j, -1 - 1j]
