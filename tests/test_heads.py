"""Output layers and their adapters, and Linen modules whose numbers do not follow the data flow."""

import jax.numpy as jnp
import pytest
from flax import linen as nn

import jaxopt_lite as jo
from jaxopt_lite.model.model import Model
from tests.models import FEATURES, apply_mlp, make_linen_call, make_shape_structs
from tests.test_read_model import LAYER_DECAY_TX, get_distances_to_output
from tests.test_roles import make_shape_tree

BODY_SHAPES = {"embed_tokens.weight": (50, 8)} | {
    f"layers.{index}.{name}": shape
    for index in range(2)
    for name, shape in {"mlp.up.weight": (32, 8), "mlp.down.weight": (8, 32), "mlp.down.lora_B": (8, 2)}.items()
}


def get_adamw_weight_paths(tx, params):
    return {row.path for row in jo.explain(tx, params).rows if (row.role, row.optimizer) == ("weight", "adamw")}


@pytest.mark.parametrize(
    "heads",
    [
        {"shared_head.head.weight": (50, 8)},
        {"layers.1.shared_head.head.weight": (50, 8), "lm_head.weight": (50, 8)},
        {"lm_head.weight": (50, 8), "lm_head.lora_A": (2, 8), "lm_head.lora_B": (50, 2)},
        {"lm_head.lora_A": (2, 8), "lm_head.lora_B": (50, 2)},
        {"output.lora_a": (8, 2), "output.lora_b": (2, 50)},
        {
            "score.base_layer.weight": (3, 8),
            "score.lora_A.default.weight": (2, 8),
            "score.lora_B.default.weight": (3, 2),
        },
        {"fc.kernel": (8, 3), "fc.lora.lora_a": (8, 2), "fc.lora.lora_b": (2, 3)},
        {"head.kernel.w": (8, 3), "head.kernel.a": (2, 3), "head.kernel.b": (8, 2)},
        {"lm_head.weight": (50, 8), "lora.lm_head.a": (8, 2), "lora.lm_head.b": (2, 50)},
        {"lm_head": (8, 50), "lm_head_lora_a": (8, 2), "lm_head_lora_b": (2, 50)},
    ],
    ids=lambda heads: "+".join(heads),
)
def test_muon_routes_heads_and_their_adapters_to_adamw(heads):
    expected = {path.replace(".", "/") for path in heads}
    assert get_adamw_weight_paths(jo.muon(0.1), make_shape_tree(BODY_SHAPES | heads)) == expected


def test_head_inside_layer_block_gets_full_learning_rate():
    heads = {"layers.0.shared_head.head.weight": (50, 8), "lm_head.weight": (50, 8)}
    distances = get_distances_to_output(LAYER_DECAY_TX, make_shape_tree(BODY_SHAPES | heads))
    assert distances["layers/0/shared_head/head/weight"] == [0]
    assert distances["layers/0/mlp/up/weight"] == [2]


def test_head_in_adapter_only_tree_is_detected_by_module_name():
    modules = ("block/attn/out", "block/fc", "classifier")
    params = make_shape_tree({f"{module}/lora_{factor}": (8, 8) for module in modules for factor in "ab"})
    assert get_adamw_weight_paths(jo.muon(0.1), params) == {"classifier/lora_a", "classifier/lora_b"}


@pytest.mark.parametrize("has_base", [True, False])
def test_read_model_detects_adapter_of_head(has_base):
    def forward(params, x):
        for layer in (params["y"], params["x"]):
            x = jnp.tanh(x @ layer["lora_a"] @ layer["lora_b"] + (x @ layer["kernel"] if has_base else 0))
        return x

    base = make_shape_structs(kernel=(5, 5)) if has_base else {}
    params = {name: make_shape_structs(lora_a=(5, 2), lora_b=(2, 5)) | base for name in "xy"}
    tx = jo.annotate(jo.layer_decay(jo.muon(0.1), 0.5), jo.read_model(forward, params, FEATURES))
    assert get_adamw_weight_paths(tx, params) == {f"x/{name}" for name in params["x"]}
    expected = {f"x/{name}": [0] for name in params["x"]} | {f"y/{name}": [1] for name in params["y"]}
    assert get_distances_to_output(tx, params) == expected


def declare_head_first(_, x):
    head = nn.Dense(2)
    return head(apply_mlp(x, 16, 16, 16))


def declare_head_second(_, x):
    first = nn.Dense(16)
    head = nn.Dense(2)
    return head(nn.Dense(16)(first(x)))


def declare_head_before_embedding(_, x):
    head = nn.Dense(50)
    return head(apply_mlp(nn.Embed(50, 16)(x.astype(int)), 32, 16))


MISNUMBERED_MODELS = {
    "head first": (declare_head_first, "Dense_0"),
    "head second": (declare_head_second, "Dense_1"),
    "head before embedding": (declare_head_before_embedding, "Dense_0"),
    "nested": (lambda _, x: nn.Dense(8)(nn.relu(nn.Dense(32)(x))), "Dense_0"),
    "nested twice": (lambda _, x: nn.Dense(1)(nn.Dense(32)(nn.Dense(32)(x))), "Dense_0"),
    "nested widening": (lambda _, x: nn.Dense(64)(nn.Dense(32)(x)), "Dense_0"),
    "nested convolutions": (lambda _, x: nn.Conv(2, (3,))(nn.Conv(16, (3,))(x[..., None])), "Conv_0"),
    "nested under a named head": (lambda _, x: nn.Dense(2, name="head")(nn.Dense(16)(nn.Dense(32)(x))), "head"),
    "nested cycle": (lambda _, x: nn.Dense(5)(nn.relu(nn.Dense(32)(x))), None),
    "head first in a cycle": (lambda _, x: nn.Dense(5)(apply_mlp(x, 16, 16)), None),
}


@pytest.mark.parametrize("name", MISNUMBERED_MODELS)
def test_misnumbered_layers_raise_unless_annotated_by_read_model(name):
    forward, head = MISNUMBERED_MODELS[name]
    call = make_linen_call(forward, FEATURES)
    params = call[1]["params"]
    with pytest.raises(ValueError, match=r"(?s)depth of '.*jo\.read_model\(apply"):
        jo.explain(LAYER_DECAY_TX, params)
    distances = get_distances_to_output(jo.annotate(LAYER_DECAY_TX, jo.read_model(*call)), params)
    output_kernels = [path for path, distance in distances.items() if distance == [0] and "kernel" in path]
    assert output_kernels == [f"{head or 'Dense_0'}/kernel"]
    if head:
        assert {path for path, leaf in Model.from_params(params).leaves.items() if leaf.head} == {f"{head}/kernel"}


@pytest.mark.parametrize("widths", [(16, 2), (16, 16, 16, 3), (32, 32, 5), (16, 2, 16, 5), (16, 32), (5, 5)])
def test_layers_numbered_in_execution_order_need_no_annotation(widths):
    params = make_linen_call(lambda _, x: apply_mlp(x, *widths), FEATURES)[1]["params"]
    distances = get_distances_to_output(LAYER_DECAY_TX, params)
    indices = range(len(widths))
    assert [distances[f"Dense_{i}/kernel"] for i in indices] == [[i] for i in reversed(indices)]
