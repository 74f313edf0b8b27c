"""Matrix optimizers treat each expert as a separate matrix, and raise if the expert axis cannot be inferred."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxopt_lite as jo
from jaxopt_lite.model.model import Model
from tests.test_roles import make_shape_tree

MATRIX_OPTIMIZERS = {
    "muon": jo.muon(1.0, weight_decay=0),
    "shampoo": jo.shampoo(1.0, weight_decay=0),
    "soap": jo.soap(1.0, weight_decay=0),
    "auto": jo.auto(100, pretrained=False),
}


def compute_update_rms_per_expert(tx, path, first_expert_scale):
    gradient = np.random.default_rng(0).normal(size=(4, 24, 16)).astype(np.float32)
    gradient[0] *= first_expert_scale
    params = {path: jnp.zeros((4, 24, 16))}
    updates = tx.update({path: gradient}, tx.init(params), params)[0]
    return np.sqrt(np.square(updates[path]).mean((1, 2)))


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", MATRIX_OPTIMIZERS)
def test_expert_update_rms_is_independent_of_gradient_scale(name):
    tx = MATRIX_OPTIMIZERS[name]
    rms = compute_update_rms_per_expert(tx, "moe_block/wo", 0.01)
    expected = compute_update_rms_per_expert(tx, "moe_block/wo", 1)
    np.testing.assert_allclose(rms, expected, rtol=0.01)
    if name == "muon":
        np.testing.assert_allclose(rms, 0.18, rtol=0.1)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"MoEBlock_0/o": (4, 24, 16)}, (4, 24, 16)),
        ({"moe/wo/kernel": (4, 24, 16)}, (4, 24, 16)),
        ({"moe/v": (4, 16, 24)}, (4, 16, 24)),
        ({"moe/value/kernel": (4, 24, 16), "moe/key/kernel": (4, 16, 24)}, (4, 24, 16)),
        ({"moe/wo": (32, 24, 16), "moe/wi": (32, 16, 24)}, (32, 24, 16)),
        ({"moe/gating": (4, 2, 16, 24)}, (8, 16, 24)),
        ({"attention_block/moe/out": (4, 24, 16)}, (4, 24, 16)),
        ({"attn/expert_v": (4, 16, 8)}, (4, 16, 8)),
        ({"layers/moe/wo": (3, 4, 24, 16), "layers/norm/scale": (3, 16)}, (12, 24, 16)),
        ({"moe_block/w2": (4, 24, 16), "moe_block/wq": (16, 2, 8), "moe_block/wo": (2, 8, 16)}, (4, 24, 16)),
        # The first leaf of each remaining tree has no expert axis.
        ({"moe_block/wo": (2, 8, 16), "moe_block/wq": (16, 2, 8)}, (1, 16, 16)),
        ({"moe_block/attn/out/kernel": (2, 8, 16)}, (1, 16, 16)),
        ({"moe_block/conv/kernel": (3, 8, 16)}, (1, 24, 16)),
        ({"expert_0/stem/kernel": (3, 3, 8, 16)}, (1, 72, 16)),
        ({"attn/proj/kernel": (2, 8, 16), "attn/DenseGeneral_0/kernel": (16, 2, 8)}, (1, 16, 16)),
        ({"attn/DenseGeneral_0/kernel": (16, 2, 8), "attn/proj/kernel": (2, 8, 16)}, (1, 16, 16)),
        ({"convs/0/kernel": (3, 8, 16)}, (1, 24, 16)),
    ],
)
def test_matrix_shape_of_first_leaf_is_inferred_from_names(shapes, expected):
    assert Model.from_params(make_shape_tree(shapes)).leaves[next(iter(shapes))].matrix_shape == expected


@pytest.mark.parametrize(
    "shapes",
    [
        {"mlp/wo": (4, 24, 16)},
        {"ffn/v": (4, 16, 24)},
        {"ffn/w_in": (4, 16, 24)},
        {"ffn/gating": (4, 2, 16, 24)},
        {"moe/wi": (16, 4, 24)},
        {"moe/wi": (16, 32, 24), "moe/wo": (24, 32, 16)},
        {"experts/w": (16, 24, 4)},
        {"moe/w": (4, 24, 16), "moe/b": (16,)},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", MATRIX_OPTIMIZERS)
def test_ambiguous_axes_raise_and_suggest_read_model(name, shapes):
    with pytest.raises(ValueError, match=rf"(?s)axes of '{next(iter(shapes))}'.*jo\.read_model\(apply"):
        jax.eval_shape(MATRIX_OPTIMIZERS[name].init, make_shape_tree(shapes))


@pytest.mark.parametrize("name", ["muon", "auto"])
def test_annotations_suggested_by_error_separate_experts(name):
    params = make_shape_tree({"mlp/wo": (4, 24, 16)})
    with pytest.raises(ValueError, match="Cannot infer") as error:
        jo.explain(MATRIX_OPTIMIZERS[name], params)
    suggestions = re.findall(r"tx = (.*)", str(error.value))
    assert len(suggestions) == 2
    namespace = {"jo": jo, "tx": MATRIX_OPTIMIZERS[name], "params": params, "inputs": [jnp.ones((4, 2, 24))]}
    namespace["apply"] = lambda params, x: jnp.einsum("ebf,efd->ebd", x, params["mlp/wo"])
    for suggestion in suggestions:
        # With `read_model`, the only layer is a head and is routed to AdamW, which is also scale-invariant per expert.
        rms = compute_update_rms_per_expert(eval(suggestion, namespace), "mlp/wo", 0.01)
        expected = compute_update_rms_per_expert(eval(suggestion, namespace), "mlp/wo", 1)
        np.testing.assert_allclose(rms, expected, rtol=0.01)


def test_auto_accepts_attention_without_biases_under_any_name():
    def create_params():
        attention = nnx.MultiHeadAttention(2, 16, use_bias=False, decode=False, rngs=nnx.Rngs(0))
        return nnx.state(nnx.Sequential(attention, nnx.Conv(16, 8, (3, 5), use_bias=False, rngs=nnx.Rngs(0))))

    params = jax.eval_shape(create_params)
    matrix_shapes = [leaf.matrix_shape for leaf in Model.from_params(params).leaves.values()]
    assert matrix_shapes == [(1, 16, 16)] * 4 + [(1, 240, 8)]
    assert not any(row.guessed_axes for row in jo.explain(MATRIX_OPTIMIZERS["auto"], params).rows)
