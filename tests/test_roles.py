"""Roles, weight decay masks and axes inferred from parameter names and shapes."""

import gzip
import json
import math
from pathlib import Path

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import jaxopt_lite as jo
from jaxopt_lite.model.model import Model
from tests.helpers import flatten_by_path, get_decayed_paths

DATA_DIRECTORY = Path(__file__).parent / "data"
KEY = jax.random.key(0)


def make_shape_tree(shapes):
    return {path: jax.ShapeDtypeStruct(tuple(shape), jnp.float32) for path, shape in shapes.items()}


def find_decay_mismatches(rows):
    """Each row is `(name, shape, expected)`. A row whose `expected` is None is not scored."""
    params = make_shape_tree({name: shape for name, shape, _ in rows})
    mask = flatten_by_path(jo.decay_mask(params))
    return [
        (name, shape)
        for name, shape, expected in rows
        if expected is not None and mask[name.replace(".", "/")] != expected
    ]


def count_scored_rows(rows):
    return sum(expected is not None for *_, expected in rows)


def stack_layers(rows):
    """Replace each list of layers with a stack of six copies of its first layer."""
    for name, shape, expected in rows:
        segments = name.split(".")
        index = next((i for i, segment in enumerate(segments) if segment.isdigit()), None)
        if index is None:
            yield name, shape, expected
        elif segments[index] == "0":
            yield ".".join(segments[:index] + segments[index + 1 :]), [6, *shape], expected


def get_expected_decay(role):
    return None if role == "?" else role in ("weight", "embedding")


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    ("apply_layout", "expected_leaf_count"), [(list, 20_146), (stack_layers, 12_080)], ids=["list", "stacked"]
)
def test_decay_mask_matches_labels_of_torch_architectures(apply_layout, expected_leaf_count):
    architectures = json.loads(gzip.decompress((DATA_DIRECTORY / "architectures.json.gz").read_bytes()))
    mismatches = []
    leaf_count = 0
    for leaves in architectures.values():
        rows = list(apply_layout((name, shape, get_expected_decay(role)) for name, shape, role in leaves))
        mismatches += find_decay_mismatches(rows)
        leaf_count += count_scored_rows(rows)
    assert mismatches == []
    assert leaf_count == expected_leaf_count


def test_decay_mask_matches_labels_of_jax_codebases():
    models = json.loads((DATA_DIRECTORY / "jax_models.json").read_text()).values()
    assert [mismatch for rows in models for mismatch in find_decay_mismatches(rows)] == []
    assert sum(count_scored_rows(rows) for rows in models) == 202


class Block(nn.Module):
    bias: bool = True

    @nn.compact
    def __call__(self, x, _=None):
        x = nn.MultiHeadDotProductAttention(4, use_bias=self.bias)(nn.LayerNorm(use_bias=self.bias)(x))
        return nn.Dense(16, self.bias)(nn.Conv(24, (3,), use_bias=self.bias)(nn.RMSNorm(name="rescale")(x))), None


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("axis", "length"), [(None, 0), (0, 2), (0, 3), (0, 4), (0, 16), (1, 3), (1, 4)])
def test_linen_roles_and_axes(axis, length, bias):
    layer = Block
    if axis is not None:
        layer = nn.scan(Block, variable_axes={"params": axis}, split_rngs={"params": True}, length=length)
    params = jax.eval_shape(layer(bias).init, KEY, jnp.ones((1, 5, 16)), None)
    expected_sizes = {
        "query": (16, 16),
        "key": (16, 16),
        "value": (16, 16),
        "out": (16, 16),
        "Conv_0": (48, 24),
        "Dense_0": (24, 16),
    }
    for path, leaf in Model.from_params(params).leaves.items():
        module, name = path.split("/")[-2:]
        assert leaf.role == {"kernel": "weight", "bias": "bias", "scale": "norm"}[name]
        assert leaf.axes.stack == (() if axis is None else (axis,)), path
        if name == "kernel":
            sizes = (leaf.count_elements(leaf.axes.inputs), leaf.count_elements(leaf.axes.outputs))
            assert sizes == expected_sizes[module]
            assert leaf.axes.guessed is False


class NnxLayers(nnx.Module):
    def __init__(self, rngs):
        norm_classes = (nnx.LayerNorm, nnx.RMSNorm, nnx.BatchNorm, nnx.InstanceNorm)
        self.a = nnx.Embed(9, 8, rngs=rngs)
        self.b = nnx.Conv(3, 8, (3, 3), rngs=rngs)
        self.c = nnx.LSTMCell(8, 8, rngs=rngs)
        self.d = nnx.MultiHeadAttention(2, 8, rngs=rngs)
        self.e = nnx.List([norm_class(8, rngs=rngs) for norm_class in norm_classes])
        self.f = nnx.GroupNorm(8, 2, rngs=rngs)
        self.g = nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs)
        self.cls_token = nnx.Param(jnp.ones((1, 1, 8)))
        self.pos_embedding = nnx.Param(jnp.ones((5, 8)))
        self.temperature = nnx.Param(jnp.ones(()))
        self.gamma = nnx.Param(jnp.ones(8))


def make_abstract_params(init_params, is_stacked):
    """Return the shapes of `init_params(key)`, with a leading axis of size 3 if `is_stacked`."""
    return jax.eval_shape(lambda: jax.vmap(init_params)(jax.random.split(KEY, 3)) if is_stacked else init_params(KEY))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_nnx_roles(is_stacked):
    params = make_abstract_params(lambda key: nnx.state(NnxLayers(nnx.Rngs(key)), nnx.Param), is_stacked)
    roles_by_name = {"bias": "bias", "scale": "norm", "embedding": "embedding"}
    roles_by_name |= dict.fromkeys(("kernel", "lora_a", "lora_b"), "weight")
    expected = {path: roles_by_name.get(path.split("/")[-1], "other") for path in flatten_by_path(params)}
    assert flatten_by_path(jo.roles(params)) == expected
    assert Model.from_params(params).leaves == Model.from_params(nnx.to_pure_dict(params)).leaves


@pytest.mark.parametrize("is_stacked", [False, True])
def test_equinox_roles(is_stacked):
    layer_roles = ["embedding", "norm", "weight"]

    def init_params(key):
        layers = {
            "embedding": [eqx.nn.Embedding(9, 8, key=key)],
            "norm": [eqx.nn.LayerNorm((5, 8)), eqx.nn.RMSNorm((5, 8), use_bias=False), eqx.nn.GroupNorm(2, 8)],
            "weight": [
                eqx.nn.Conv2d(8, 8, 3, key=key),
                eqx.nn.GRUCell(8, 8, key=key),
                eqx.nn.MultiheadAttention(2, 8, key=key),
                eqx.nn.MLP(8, 1, 8, 2, key=key),
            ],
        }
        return eqx.filter([layers[role] for role in layer_roles], eqx.is_array)

    roles = flatten_by_path(jo.roles(make_abstract_params(init_params, is_stacked)))
    assert roles == {path: "bias" if "bias" in path else layer_roles[int(path[0])] for path in roles}


@pytest.mark.parametrize("is_stacked", [False, True])
def test_haiku_roles(is_stacked):
    def forward(tokens):
        x = hk.Conv1D(8, 3)(hk.RMSNorm(-1)(hk.Embed(9, 8)(tokens)))
        x = hk.MultiHeadAttention(2, 4, w_init=jnp.ones)(x, x, hk.LayerNorm(-1, True, True)(x))
        return hk.GRU(8)(hk.nets.MLP([8, 8])(hk.GroupNorm(2)(x))[:, 0], jnp.ones((1, 8)))

    params = make_abstract_params(lambda key: hk.transform(forward).init(key, jnp.ones((1, 5), int)), is_stacked)
    roles = flatten_by_path(jo.roles(params))
    roles_by_name = {"b": "bias", "offset": "bias", "scale": "norm", "embeddings": "embedding"}
    assert roles == {path: roles_by_name.get(path.split("/")[-1], "weight") for path in roles}


@pytest.mark.parametrize("module_name", ["LayerNorm_0", "ln_f", "bn1", "input_layernorm", "q_norm"])
@pytest.mark.parametrize("shape", [(8,), (6, 8)])
def test_weight_of_normalization_module_has_norm_role(module_name, shape):
    params = make_shape_tree({f"{module_name}.weight": shape, "fc.weight": (4, 8)})
    assert set(flatten_by_path(jo.roles(params)).values()) == {"norm", "weight"}


def test_roles_match_whole_name_tokens_and_support_lists_and_boxes():
    params = make_shape_tree({"normal_head.weight": (4, 8), "unbiased_proj.weight": (4, 8), "gating_b": (4, 8)})
    assert get_decayed_paths(params) == {"normal_head/weight", "unbiased_proj/weight"}
    assert jo.roles([[jnp.ones((3, 1)), jnp.ones(1)], jnp.ones((2, 2))]) == [["weight", "bias"], "weight"]
    boxed = {name: nn.Partitioned(jnp.ones((3, 2)), (None, "x")) for name in ("kernel", "bias")}
    assert get_decayed_paths(boxed) == {"kernel"}


def test_matrices_named_like_biases_or_norms_are_weights():
    matrices = {"ssm/B": (8, 4), "lru/B_re": (8, 4), "mla/kv_a": (8, 4), "mla/k_b": (4, 2, 8), "pos_proj": (8, 8)}
    assert get_decayed_paths(make_shape_tree(matrices | {"ssm/A_log": (8, 4), "mla/kv_gamma": (4,)})) == matrices.keys()

    class PreNormBlock(eqx.Module):
        w: jax.Array

    assert jo.roles(PreNormBlock(jnp.ones((4, 4)))).w == "weight"


@pytest.mark.parametrize(
    ("shapes", "expected_axes"),
    [
        ({"x/kernel": (6, 8, 9), "x/bias": (6, 9)}, ((0,), (1,), (2,))),
        ({"x/kernel": (8, 6, 9), "x/bias": (6, 9)}, ((), (0,), (1, 2))),
        ({"x/kernel": (6, 8, 9), "x/bias": (9,)}, ((), (0, 1), (2,))),
        ({"query/kernel": (4, 4, 4), "query/bias": (4, 4)}, ((), (0,), (1, 2))),
        ({"layers/mlp/wi/kernel": (8, 3, 9), "layers/norm/scale": (8, 3)}, ((1,), (0,), (2,))),
        ({"Dense_0/kernel": (6, 8, 9)}, ((0,), (1,), (2,))),
        ({"layers/up/kernel": (6, 8, 9), "layers/down/kernel": (6, 9, 8)}, ((0,), (1,), (2,))),
        ({"mlp/experts/down_proj": (6, 8, 9)}, ((0,), (1,), (2,))),
        ({"stem/kernel": (3, 3, 3, 9)}, ((), (0, 1, 2), (3,))),
        ({"stem/weight": (9, 3, 3, 3)}, ((), (1, 2, 3), (0,))),
        ({"attn/q_einsum/w": (4, 32, 8)}, ((), (1,), (0, 2))),
    ],
)
def test_stack_input_and_output_axes_of_first_leaf(shapes, expected_axes):
    leaf = Model.from_params(make_shape_tree(shapes)).leaves[next(iter(shapes))]
    assert leaf.axes == (*expected_axes, False)


def test_annotate_sets_axes_and_roles_that_cannot_be_inferred():
    params = {"mixer": jnp.ones((3, 8, 9)), "table": jnp.ones((4, 4))}
    assert "(3, 8, 9) ?" in repr(jo.explain(jo.lamb(0.1), params))
    for create_optimizer in (jo.muon, jo.soap):
        with pytest.raises(ValueError, match=r"jo.annotate\(tx, jo.select\('mixer'\)"):
            create_optimizer(0.1).init(params)
    tx = jo.annotate(jo.annotate(jo.muon(0.1), "mixer", stack_axes=0), "table", role="other")
    assert [row[2:5] for row in jo.explain(tx, params).rows] == [("weight", "muon", 0.1), ("other", "adamw", 0)]
    with pytest.raises(ValueError, match="each axis of 'mixer'"):
        jo.annotate(jo.muon(0.1), "mixer", in_axes=0, out_axes=(0, 1)).init(params)


def test_explain_collapses_repeated_layers_and_accepts_abstract_params():
    layer_shapes = {"mlp.weight": (8192, 106496), "norm.weight": (8192,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(80) for name, shape in layer_shapes.items()}
    tx = jo.freeze(jo.layer_decay(jo.adamw(0.1), 0.99), jo.select(role="norm"))
    table = jo.explain(tx, make_shape_tree(shapes))
    lines = repr(table).splitlines()
    expected_line = "layers/{0..79}/mlp/weight ×80 (8192, 106496) weight adamw 0.01 0.452..1 558 GB"
    assert lines[1].split() == expected_line.split()
    assert "frozen" in lines[2]
    moment_bytes = 8 * 80 * math.prod((8192, 106496))
    scalar_bytes = 8 + 4 * 80  # The step, the learning rate, and a step count for each trained leaf.
    assert table.state_bytes == moment_bytes + scalar_bytes
    assert table._repr_html_().count("<tr>") == 3
