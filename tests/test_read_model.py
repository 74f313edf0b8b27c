"""Depth, heads and axes from the forward pass."""

import fnmatch
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxopt_lite as jo
from jaxopt_lite.model.model import Model
from tests.helpers import make_random_tree
from tests.models import FEATURES, MODELS, call_module, make_layer_loop_call, make_shape_structs, scan_layers

LAYER_DECAY_TX = jo.layer_decay(jo.sgd(1.0), 0.5)


def get_trainable_params(params):
    if isinstance(params, nnx.Module):
        return nnx.state(params, nnx.Param)
    return params["params"] if isinstance(params, dict) and "params" in params else params


def get_distances_to_output(tx, params):
    """Return the exponents of each leaf's learning rate factors. `tx` must have a layer decay of 0.5."""
    return {row.path: [-math.log2(factor) for factor in row.lr_factor] for row in jo.explain(tx, params).rows}


def find_first_match(path, values_by_glob):
    return next((value for glob, value in values_by_glob.items() if fnmatch.fnmatchcase(path, glob)), None)


@pytest.mark.parametrize("name", MODELS)
def test_read_model_infers_depths_heads_and_axes(name):
    case = MODELS[name]()
    analysis = jo.read_model(*case.call)
    params = get_trainable_params(case.params)
    distances = get_distances_to_output(jo.annotate(LAYER_DECAY_TX, analysis), params)
    assert distances == {path: np.ravel(find_first_match(path, case.distances)).tolist() for path in distances}
    leaves = analysis.annotate_model(Model.from_params(params)).leaves
    assert {path for path, leaf in leaves.items() if leaf.head} == set(case.heads.split())
    for glob, expected in case.matrix_shapes.items():
        assert {leaves[path].matrix_shape for path in fnmatch.filter(leaves, glob)} == {expected}, glob


def test_muon_routing_follows_read_model():
    case = MODELS["separable_convolutions"]()
    tx = jo.annotate(jo.muon(0.1), jo.read_model(*case.call))
    rows = jo.explain(tx, case.params).rows
    assert [row.optimizer for row in rows if row.role == "weight"] == ["muon", "adamw", "muon", "adamw"]
    assert not any(row.guessed_optimizer for row in rows)


def test_muon_orthogonalizes_each_expert_separately():
    case = MODELS["einsum_experts"]()
    params = make_random_tree(0, {path: x.shape for path, x in case.params.items()})
    tx = jo.annotate(jo.muon(1.0, weight_decay=0, consistent_rms=None), jo.read_model(*case.call))
    updates, _ = tx.update(params, tx.init(params), params)
    singular_values = np.linalg.svd(updates["shrink"].transpose(2, 0, 1), compute_uv=False)
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.25


def test_annotated_transformation_is_equal_hashable_and_picklable_after_update():
    call = make_layer_loop_call(scan_layers)
    tx, other_tx = (jo.annotate(jo.layer_decay(jo.adam(0.1), 0.5), jo.read_model(*call)) for _ in range(2))
    params = make_random_tree(0, jax.tree.map(lambda x: x.shape, call[1]))
    updates, _ = tx.update(params, tx.init(params), params)
    assert np.allclose(abs(updates["deep"]["m"]).mean((1, 2)), 0.1 / 2 ** np.array([4, 3, 2, 1]), rtol=1e-3)
    assert tx == other_tx == pickle.loads(pickle.dumps(tx))
    assert hash(tx) == hash(other_tx)


def test_read_model_allocates_no_arrays():
    params = make_shape_structs(z=(10**6, 10**6), a=(10**6, 3))
    inputs = jax.ShapeDtypeStruct((8, 10**6), jnp.float32)
    initial_array_count = len(jax.live_arrays())
    analysis = jo.read_model(lambda params, x: x @ params["z"] @ params["a"], params, inputs)
    assert len(jax.live_arrays()) <= initial_array_count
    assert get_distances_to_output(jo.annotate(LAYER_DECAY_TX, analysis), params) == {"z": [1], "a": [0]}


def test_read_model_does_not_mutate_nnx_model():
    net = nnx.Sequential(nnx.BatchNorm(5, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    jo.read_model(call_module, net, FEATURES)
    assert not net.layers[0].mean[...].any()
    assert net.layers[1].rngs.count[...] == 0


def test_untraceable_leaves_fall_back_to_name_based_analysis():
    params = {f"fc{i}": make_shape_structs(weight=shape) for i, shape in enumerate([(7, 5), (6, 7), (2, 6)])}

    def forward(params, x, *, train):
        assert train is False
        hidden = jax.pure_callback(np.dot, jax.ShapeDtypeStruct((2, 6), jnp.float32), x, params["fc1"]["weight"])
        return hidden @ params["fc2"]["weight"].T

    analysis = jo.read_model(forward, params, FEATURES, train=False)
    distances = get_distances_to_output(jo.annotate(LAYER_DECAY_TX, analysis), params)
    assert distances == {"fc0/weight": [2], "fc1/weight": [1], "fc2/weight": [0]}
    assert analysis.annotate_model(Model.from_params(params)).leaves["fc1/weight"].matrix_shape == (1, 7, 6)


def test_leaf_with_unknown_depth_raises_unless_frozen():
    params = make_shape_structs(p=(5, 5), q=(5, 5), spare=(5, 5))
    analysis = jo.read_model(lambda params, x: x @ params["q"] @ params["p"], params, FEATURES)
    tx = jo.annotate(LAYER_DECAY_TX, analysis)
    with pytest.raises(ValueError, match="'spare', and read_model could not infer"):
        jo.explain(tx, params)
    rows = jo.explain(jo.freeze(tx, "spare"), params).rows
    assert [row.lr_factor for row in rows] == [(1,), (0.5,), (0,)]


def test_nested_annotate_preserves_depths():
    case = MODELS["einsum_experts"]()
    tx = jo.annotate(jo.layer_decay(jo.muon(1.0), 0.5), "pick", role="other")
    rows = {row.path: row for row in jo.explain(jo.annotate(tx, jo.read_model(*case.call)), case.params).rows}
    assert rows["pick"].optimizer == "adamw"
    assert rows["grow"].lr_factor == (0.25,)


def test_read_model_and_annotate_reject_invalid_arguments():
    forward, params, x = make_layer_loop_call(scan_layers)
    analysis = jo.read_model(forward, params, x)
    with pytest.raises(ValueError, match="no leaf with the path and shape of 'z'"):
        jo.explain(jo.annotate(jo.adam(0.1), analysis), params | make_shape_structs(z=(8, 3)))
    with pytest.raises(ValueError, match="no role or axes"):
        jo.annotate(jo.adam(0.1), analysis, role="other")
    with pytest.raises(TypeError, match="forward pass first"):
        jo.read_model(params, forward, x)
    with pytest.raises(ValueError, match="must use its first argument"):
        jo.read_model(lambda _, x: x + 1, params, x)
