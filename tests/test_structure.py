"""Depth, heads and Muon's routing from names and shapes alone."""

import gzip
import itertools
import json

import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_lite as jo
from jaxopt_lite.model.model import Model
from tests.helpers import get_decayed_paths
from tests.test_read_model import LAYER_DECAY_TX, get_distances_to_output
from tests.test_roles import DATA_DIRECTORY, make_shape_tree

PUBLIC_MODELS = json.loads(gzip.decompress((DATA_DIRECTORY / "model_structure.json.gz").read_bytes()))
ARCHITECTURES = json.loads(gzip.decompress((DATA_DIRECTORY / "architectures.json.gz").read_bytes()))
AMBIGUOUS_MODELS = {"flax_sst2_bilstm", "jax_models_convnext", "flax_ogbg_graphnet"}
"""Models whose parameter trees do not determine the layer order."""


def make_public_model_params(name):
    return make_shape_tree({label["path"]: label["shape"] for label in PUBLIC_MODELS[name]["leaves"]})


@pytest.mark.parametrize("name", sorted(PUBLIC_MODELS.keys() - AMBIGUOUS_MODELS))
def test_inferred_depths_match_labeled_order_of_public_models(name):
    labels = PUBLIC_MODELS[name]["leaves"]
    distances = get_distances_to_output(LAYER_DECAY_TX, make_public_model_params(name))
    # `order` has one entry for each forward path, which is None for a leaf outside that path.
    for path_index in range(len(labels[0]["order"])):
        ordered_labels = [label for label in labels if label["order"][path_index] is not None]
        for earlier, later in itertools.product(ordered_labels, repeat=2):
            if earlier["order"][path_index] < later["order"][path_index]:
                # A norm may have the same depth as the adjacent layer; two matrices may not.
                min_difference = 1 if earlier["matrices"] and later["matrices"] else 0
                difference = min(distances[earlier["path"]]) - max(distances[later["path"]])
                assert difference >= min_difference, (earlier["path"], later["path"])
    for label in labels:
        leaf_distances = distances[label["path"]]
        if label["head"]:
            assert leaf_distances == [0], label["path"]
        if label["stack"] == "layers":
            assert len(leaf_distances) > 1, label["path"]
            assert np.all(np.diff(leaf_distances) == -1), label["path"]


@pytest.mark.parametrize("name", sorted(AMBIGUOUS_MODELS))
def test_ambiguous_layer_order_raises_and_suggests_read_model(name):
    with pytest.raises(ValueError, match=r"tx = jo.annotate\(tx, jo.read_model\(apply, params, \*inputs\)\)"):
        jo.explain(LAYER_DECAY_TX, make_public_model_params(name))


def test_muon_routing_and_weight_decay_match_labels_of_public_models():
    misrouted_paths = []
    for name, model in PUBLIC_MODELS.items():
        params = make_public_model_params(name)
        rows = {row.path: row for row in jo.explain(jo.muon(0.1), params).rows}
        leaves = Model.from_params(params).leaves
        for label in model["leaves"]:
            row = rows[label["path"]]
            leaf = leaves[label["path"]]
            assert label["decays"] in (None, bool(row.decay)), row
            if label["muon"] not in (None, row.optimizer.replace("muon", "matrix")):
                misrouted_paths.append(f"{name}: {row.path}")
            elif row.optimizer == "muon":
                matrix_count, *dimensions = leaf.matrix_shape
                assert not label["matrices"] or [matrix_count, *sorted(dimensions)] in label["matrices"], row
    assert misrouted_paths == []


def make_block_shapes(prefix, block_count, width=8):
    shapes = {"attn/qkv/kernel": (width, 3 * width), "attn/out/kernel": (width, width), "norm/scale": (width,)}
    return {f"{prefix}_{i}/{name}": shape for i in range(block_count) for name, shape in shapes.items()}


def make_tower_shapes(name, block_count, width=8):
    shapes = {
        f"{name}/embed/embedding": (50, width),
        f"{name}/norm/scale": (width,),
        f"{name}/head/kernel": (width, 50),
    }
    return shapes | make_block_shapes(f"{name}/block", block_count, width)


def make_dense_shapes(prefix, *widths, stack=()):
    kernels = {f"{prefix}_{i}/kernel": (*stack, *shape) for i, shape in enumerate(itertools.pairwise(widths))}
    biases = {f"{prefix}_{i}/bias": (*stack, width) for i, width in enumerate(widths[1:])}
    return kernels | biases


VIT_SHAPES = {"embedding/kernel": (4, 4, 3, 8), "pos_embedding": (1, 4, 8)}
VIT_SHAPES |= make_block_shapes("Transformer/encoderblock", 3)
SMALL_TREES = {
    "haiku": ({"linear/w": (5, 9), "linear_1/w": (9, 7), "linear_2/w": (7, 2)}, {"linear/w": 2, "linear_1/w": 1}),
    "weight and bias tuples": (
        {"0/0": (9, 5), "0/1": (9,), "1/0": (2, 9), "1/1": (2,)},
        {"0/0": 1, "0/1": 1, "1/0": 0, "1/1": 0},
    ),
    "flat names": ({"W1": (5, 9), "b1": (9,), "W2": (9, 2), "b2": (2,)}, {"W1": 1, "b1": 1, "W2": 0, "b2": 0}),
    "registers": (
        VIT_SHAPES | {"registers": (1, 4, 8), "head/kernel": (8, 5)},
        {"registers": 4, "embedding/kernel": 4},
    ),
    "pooling head": (
        VIT_SHAPES
        | make_dense_shapes("MAPHead_0/MlpBlock_0/Dense", 8, 32, 8)
        | {"MAPHead_0/probe": (1, 1, 8), "head/kernel": (8, 5)},
        {"MAPHead_0/MlpBlock_0/Dense_0/kernel": 0, "MAPHead_0/probe": 0, "Transformer/encoderblock_2/norm/scale": 1},
    ),
    "pooler": (
        make_block_shapes("bert/encoder/layer", 2) | {"bert/pooler/dense/kernel": (8, 8), "classifier/kernel": (8, 2)},
        {"bert/pooler/dense/kernel": 0, "classifier/kernel": 0, "bert/encoder/layer_1/norm/scale": 1},
    ),
    "u-net": (
        {
            f"{prefix}/conv{i}/kernel": (3, 3, 8, 8)
            for i in (1, 2)
            for prefix in ("down_0", "down_1", "mid_block", "up_0", "up_1")
        }
        | {"conv_in/kernel": (3, 3, 3, 8), "conv_out/kernel": (3, 3, 8, 3)},
        {"conv_out/kernel": 0, "up_0/conv1/kernel": 2, "mid_block/conv1/kernel": 4, "down_1/conv2/kernel": 5},
    ),
    "autoencoder": (
        make_dense_shapes("decoder/Dense", 2, 8, 12) | make_dense_shapes("encoder/Dense", 12, 8, 2),
        {"encoder/Dense_0/kernel": 3, "encoder/Dense_1/kernel": 2}
        | {"decoder/Dense_0/kernel": 1, "decoder/Dense_1/kernel": 0},
    ),
    "vmapped critics": (
        make_dense_shapes("q/Dense", 5, 8, 8, 1, stack=(2,)),
        {"q/Dense_0/kernel": 2, "q/Dense_2/bias": 0},
    ),
    "numbered critics": (
        make_dense_shapes("Critic_0/Dense", 5, 8, 1) | make_dense_shapes("Critic_1/Dense", 5, 8, 1),
        {"Critic_0/Dense_0/kernel": 1, "Critic_0/Dense_1/kernel": 0, "Critic_1/Dense_0/kernel": 1},
    ),
    "student and teacher": (
        make_tower_shapes("student", 2) | make_tower_shapes("teacher", 6),
        {"student/block_1/norm/scale": 1, "teacher/block_5/norm/scale": 1, "student/embed/embedding": 3},
    ),
    "towers without embeddings or heads": (
        make_block_shapes("image/block", 2) | make_block_shapes("text/block", 4),
        {"image/block_1/norm/scale": 0, "text/block_3/norm/scale": 0, "text/block_0/norm/scale": 3},
    ),
    "named branches": (
        {
            f"{branch}_{layer}/kernel": shape
            for branch in ("actor", "critic")
            for layer, shape in {"fc1": (5, 8), "fc2": (8, 8), "out": (8, 1)}.items()
        },
        {"actor_fc1/kernel": 2, "critic_fc2/kernel": 1, "actor_out/kernel": 0},
    ),
    "lists of layers and norms": (
        {f"layers/{i}/kernel": (8, 8) for i in range(3)} | {f"norms/{i}/scale": (8,) for i in range(3)},
        {"layers/0/kernel": 2, "norms/0/scale": 2, "norms/2/scale": 0},
    ),
}


@pytest.mark.parametrize("name", SMALL_TREES)
def test_inferred_depths_of_small_trees(name):
    shapes, expected = SMALL_TREES[name]
    distances = get_distances_to_output(LAYER_DECAY_TX, make_shape_tree(shapes))
    assert {path: distances[path] for path in expected} == {path: [distance] for path, distance in expected.items()}


@pytest.mark.parametrize(
    "shapes",
    [
        {"left/kernel": (8, 8), "right/kernel": (8, 8)},
        make_dense_shapes("features/Dense", 5, 8, 6) | make_dense_shapes("critic/Dense", 9, 12, 1),
        make_block_shapes("Block", 2) | make_dense_shapes("Dense", 5, 8, 8, 2),
        make_dense_shapes("x/Dense", 8, 4, 8, stack=(3,)),
        make_dense_shapes("x/Dense", 8, 8, stack=(3,)) | {"stem/kernel": (5, 8)},
    ],
    ids=[
        "either order",
        "possible concatenation",
        "before or after the blocks",
        "layers or ensemble members",
        "nested stack",
    ],
)
def test_layer_decay_raises_on_ambiguous_tree_unless_depth_is_specified(shapes):
    with pytest.raises(ValueError, match="do not determine"):
        jo.explain(LAYER_DECAY_TX, make_shape_tree(shapes))
    assert jo.explain(jo.layer_decay(jo.sgd(1.0), 0.5, depth=len), make_shape_tree(shapes)).rows


COMMON_ARCHITECTURES = [
    *(
        f"transformers/{name}"
        for name in ("distilbert", "gptj", "llama", "qwen3_moe", "t5", "deit", "swin", "bit", "blip")
    ),
    *(f"timm/{name}" for name in ("resnetv2_18", "skresnet18", "res2net50_14w_8s", "efficientnet_b0", "regnetv_040")),
]


@pytest.mark.parametrize("name", COMMON_ARCHITECTURES)
def test_depths_of_common_architectures_need_no_annotation(name):
    leaves = ARCHITECTURES[name]
    paths = [path.replace(".", "/") for path, *_ in leaves]
    distances = get_distances_to_output(LAYER_DECAY_TX, make_shape_tree({path: shape for path, shape, _ in leaves}))
    # `paths` is in the order of the forward pass, tower by tower, so the distance increases only between towers.
    increases = [path for previous, path in itertools.pairwise(paths) if distances[previous] < distances[path]]
    max_increase_count = 2 if name == "transformers/blip" else 0
    assert len(increases) <= max_increase_count, increases
    assert distances[paths[-1]] == [0]
    assert max(distances.values()) >= [2]


def test_muon_routes_heads_and_depthwise_filters_to_adamw_and_explain_marks_the_guess():
    muon_shapes = {"stem/kernel": (3, 3, 1, 8), "block_0/pw/kernel": (1, 1, 8, 16)}
    adamw_shapes = {"block_0/dw/kernel": (3, 3, 1, 8), "boxes/conv/kernel": (1, 1, 16, 4), "mask/kernel": (3, 3, 16, 1)}
    params = make_shape_tree(muon_shapes | adamw_shapes)
    table = jo.explain(jo.muon(0.1), params)
    assert {row.path for row in table.rows if row.optimizer == "muon"} == muon_shapes.keys()
    assert {line.split()[0] for line in repr(table).splitlines() if "adamw ?" in line} == adamw_shapes.keys()
    assert "?" not in repr(jo.explain(jo.adamw(0.1), params))


MODULE_NAMES = [
    "0", "1", "layers", "block_0", "block_1", "Dense_0", "Dense_1", "conv", "head", "embed", "encoder", "decoder",
    "norm", "bn1", "attn", "q", "scan", "vmap", "~", "pooler",
]  # fmt: skip
PATHS = st.tuples(
    st.lists(st.sampled_from(MODULE_NAMES), max_size=3),
    st.sampled_from(["kernel", "weight", "bias", "scale", "embedding", "w", "a", "b", "w1", "lora_a", "0", ""]),
).map(lambda names: "/".join([*names[0], names[1]]))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.dictionaries(PATHS, st.lists(st.sampled_from([0, 1, 2, 2, 8, 8]), max_size=4), max_size=10))
def test_depth_is_assigned_to_all_leaves_or_none(shapes):
    leaves = Model.from_params(make_shape_tree(shapes)).leaves.values()
    assert len({leaf.depth is None for leaf in leaves}) <= 1
    assert all(leaf.role == "weight" for leaf in leaves if leaf.head)


def test_leaf_named_b_is_decayed_only_as_lora_factor():
    assert get_decayed_paths(make_shape_tree({"w": (8, 6), "a": (2, 6), "b": (8, 2)})) == {"w", "a", "b"}
    assert get_decayed_paths(make_shape_tree({"w": (8, 6), "a": (6,), "b": (6,)})) == {"w"}


@pytest.mark.parametrize(
    "nnx_filter",
    [
        nnx.LoRAParam,
        nnx.PathContains("lora"),
        nnx.All(nnx.Param, nnx.PathContains("lora")),
        (nnx.LoRAParam,),
        lambda path, _: "lora" in path,
    ],
)
def test_nnx_filter_error_suggests_equivalent_mask(nnx_filter):
    model = nnx.eval_shape(lambda: nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="NNX filter") as error:
        jo.freeze(jo.adam(0.1), nnx_filter)
    suggested_expression = str(error.value).splitlines()[-1].strip()
    mask = eval(suggested_expression, {"nnx": nnx, "model": model, "filter": nnx_filter})
    rows = jo.explain(jo.freeze(jo.adam(0.1), mask), nnx.state(model, nnx.Param)).rows
    assert {row.path for row in rows if row.optimizer == "frozen"} == {"lora/lora_a", "lora/lora_b"}


def test_roles_in_container_whose_only_body_module_resembles_a_pooler():
    shapes = {
        "out/layers/fc/kernel": (4, 8, 8), "out/layers/fc/bias": (4, 8), "out/embed/embedding": (50, 8),
        "out/proj/bias": (8,), "pos": (5,),
    }  # fmt: skip
    expected_roles = ["weight", "bias", "embedding", "bias", "other"]
    assert jo.roles(make_shape_tree(shapes)) == dict(zip(shapes, expected_roles, strict=True))
