"""`read_model` through primitives that take a whole tree, reorder a stack, or hide the data flow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.flatten_util import ravel_pytree

import jaxopt_lite as jo
from jaxopt_lite.model.model import Model
from tests.models import FEATURES, get_layer, make_layer_loop_call, make_shape_structs, scan_layers
from tests.test_read_model import LAYER_DECAY_TX, get_distances_to_output

MESH = jax.sharding.Mesh(jax.devices()[:1], ("d",))
REPLICATED = jax.NamedSharding(MESH, jax.P())
PERMUTATION = np.array([2, 0, 3, 1])

IDENTITY_FUNCTIONS = {
    "device_put": lambda tree: jax.device_put(tree, jax.devices()[0]),
    "device_put with a sharding": lambda tree: jax.device_put(tree, REPLICATED),
    "optimization_barrier": lax.optimization_barrier,
    "with_sharding_constraint": lambda tree: lax.with_sharding_constraint(tree, REPLICATED),
    "checkpoint_name": lambda tree: checkpoint_name(tree, "params"),
    "stop_gradient": lax.stop_gradient,
    "remat": jax.checkpoint(lax.optimization_barrier),
    "cond": lambda tree: lax.cond(True, lambda x: x, lambda x: x, tree),
    "pmean": jax.shard_map(lambda x: lax.pmean(x, "d"), mesh=MESH, in_specs=jax.P(), out_specs=jax.P()),
    "ref": lambda tree: jax.tree.map(lambda x: jax.new_ref(x)[...], tree),
    "frozen ref": lambda tree: jax.tree.map(lambda x: jax.freeze(jax.new_ref(x)), tree),
}


@pytest.mark.parametrize("name", IDENTITY_FUNCTIONS)
def test_identity_primitive_does_not_change_analysis(name):
    forward, params, x = make_layer_loop_call(scan_layers)
    analysis = jo.read_model(lambda params, x: forward(*IDENTITY_FUNCTIONS[name]((params, x))), params, x)
    assert analysis.findings == jo.read_model(forward, params, x).findings


REORDERINGS = {
    "reversed": lambda w: w[::-1],
    "flipped twice": lambda w: jnp.flip(jnp.flip(w, 0), 0),
    "rolled": lambda w: jnp.roll(w, 1, 0),
    "permuted": lambda w: w[PERMUTATION],
    "taken": lambda w: jnp.take(w, jnp.arange(4)[::-1], 0),
    "interleaved": lambda w: jnp.concatenate([w[1::2], w[::2]]),
    "split": lambda w: jnp.concatenate(jnp.split(w, 2)[::-1]),
    "restacked": lambda w: jnp.stack([w[i] for i in PERMUTATION])[::-1],
    "dynamic slices": lambda w: jnp.concatenate([lax.dynamic_slice_in_dim(w, i, 2) for i in (2, 0)]),
}


def get_stack_distances(loop):
    call = make_layer_loop_call(loop)
    distances = get_distances_to_output(jo.annotate(LAYER_DECAY_TX, jo.read_model(*call)), call[1])
    assert distances["a"] == [5]
    assert distances["z"] == [0]
    assert distances["deep/shift"] == distances["deep/m"]
    return distances["deep/m"]


@pytest.mark.parametrize("name", REORDERINGS)
def test_depths_of_reordered_stack_follow_execution_order(name):
    reorder = REORDERINGS[name]
    distances = get_stack_distances(lambda layer, x, stack: scan_layers(layer, x, jax.tree.map(reorder, stack)))
    assert [distances[index] for index in reorder(jnp.arange(4))] == [4, 3, 2, 1]


def test_depths_follow_scans_over_slices_and_indices():
    def scan_slices(layer, x, stack):
        return scan_layers(layer, scan_layers(layer, x, get_layer(stack, slice(2, 4))), get_layer(stack, slice(2)))

    def scan_indices(layer, x, stack):
        return scan_layers(lambda x, index: layer(x, get_layer(stack, index)), x, jnp.array(PERMUTATION))

    assert get_stack_distances(scan_slices) == [2, 1, 4, 3]
    assert get_stack_distances(scan_indices) == [3, 1, 4, 2]


UNKNOWN_REORDERINGS = {
    "permuted by the input": lambda w, x: w[jnp.argsort(x[0, :4])],
    "permuted at random": lambda w, _: jax.random.permutation(jax.random.key(0), w),
    "rolled by the input": lambda w, x: jnp.roll(w, x[0, 0].astype(int), 0),
    "transposed groups": lambda w, _: w.reshape(2, 2, *w.shape[1:]).swapaxes(0, 1).reshape(w.shape),
    "overwritten": lambda w, _: w.at[0].set(w[3]).at[3].set(w[0]),
    "scattered": lambda w, _: jnp.zeros_like(w).at[PERMUTATION].set(w),
    "sorted": lambda w, _: jnp.sort(w, 0),
    "tiled": lambda w, _: jnp.tile(w, (2,) + (1,) * (w.ndim - 1)),
}


@pytest.mark.parametrize("name", UNKNOWN_REORDERINGS)
def test_unknown_stack_order_raises_even_if_names_imply_an_order(name):
    def forward(params, x):
        stack = jax.tree.map(lambda w: UNKNOWN_REORDERINGS[name](w, x), params["layers"])
        hidden = scan_layers(lambda x, weights: jnp.tanh(x @ weights["kernel"] + weights["bias"]), x, stack)
        return hidden @ params["head"]["kernel"]

    params = {"layers": make_shape_structs(kernel=(4, 5, 5), bias=(4, 5)), "head": make_shape_structs(kernel=(5, 2))}
    analysis = jo.read_model(forward, params, FEATURES)
    tx = jo.annotate(LAYER_DECAY_TX, analysis)
    with pytest.raises(ValueError, match=r"'layers/kernel'.*read_model could not infer"):
        jo.explain(tx, params)
    leaf = analysis.annotate_model(Model.from_params(params)).leaves["layers/kernel"]
    assert (leaf.matrix_shape, leaf.head) == ((4, 5, 5), False)
    assert jo.from_config(jo.to_config(tx)) == tx


def apply_dense_layers(params, x):
    return jnp.tanh(x @ params["fc1"]["kernel"]) @ params["fc2"]["kernel"]


def apply_raveled(params, x):
    vector, unravel = ravel_pytree(params)
    return apply_dense_layers(unravel(vector), x)


def apply_in_callback(params, x):
    return jax.pure_callback(apply_dense_layers, jax.ShapeDtypeStruct((2, 2), jnp.float32), params, x)


@pytest.mark.parametrize("forward", [apply_raveled, apply_in_callback])
@pytest.mark.parametrize("width", [7, 700])
def test_inseparable_weights_raise_in_layer_decay_and_are_not_all_heads(forward, width):
    params = {"fc1": make_shape_structs(kernel=(5, width)), "fc2": make_shape_structs(kernel=(width, 2))}
    analysis = jo.read_model(forward, params, FEATURES)
    assert [row.optimizer for row in jo.explain(jo.annotate(jo.muon(0.1), analysis), params).rows] == ["muon", "adamw"]
    with pytest.raises(ValueError, match="read_model could not infer"):
        jo.explain(jo.annotate(LAYER_DECAY_TX, analysis), params)


def test_callback_with_one_weight_counts_as_layer():
    def forward(params, x):
        return jax.pure_callback(np.dot, jax.ShapeDtypeStruct((2, 5), jnp.float32), x @ params["z"], params["a"])

    params = make_shape_structs(z=(5, 5), a=(5, 5))
    leaves = jo.read_model(forward, params, FEATURES).annotate_model(Model.from_params(params)).leaves
    assert {path: (leaf.depth, leaf.head) for path, leaf in leaves.items()} == {"z": (0, False), "a": (1, True)}


def read_ref_by_index(layer, x, stack):
    refs = jax.tree.map(jax.new_ref, stack)
    return lax.fori_loop(0, 4, lambda index, x: layer(x, get_layer(refs, index)), x)


def write_activation_to_ref(layer, x, stack):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] = scan_layers(layer, x, stack)
    return ref[...]


@pytest.mark.parametrize(
    ("loop", "message"),
    [(read_ref_by_index, "parameter 'deep/m' through an indexed"), (write_activation_to_ref, "write")],
)
def test_read_model_rejects_indexed_or_written_ref(loop, message):
    with pytest.raises(ValueError, match=rf"{message}.* jax\.Ref"):
        jo.read_model(*make_layer_loop_call(loop))
