"""Behavior specific to Shampoo: inverse roots, diagonal blocks, memory and sharding."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxopt_lite as jo
from jaxopt_lite.optimizers.newton_schulz import compute_inverse_root
from tests import formulas
from tests.helpers import (
    assert_close,
    assert_equal,
    compile_step,
    flatten_by_path,
    make_gradients,
    make_random_tree,
    run_steps,
    scan_steps,
)
from tests.test_sharding import MESH_KINDS, make_mesh

SHAMPOO_TRANSFORM = jo.scale_by_shampoo(consistent_rms=1)


def compute_directions(tx, path, grads):
    """Return the updates of a single leaf at `path`. `grads` and the result have a leading step axis."""
    module, leaf_name = path.split("/")

    def make_tree(x):
        return {module: {leaf_name: x}}

    def run_step(state, gradient):
        updates, state = tx.update(make_tree(gradient), state)
        return state, flatten_by_path(updates)[path]

    return np.asarray(jax.lax.scan(run_step, tx.init(make_tree(grads[0])), jnp.asarray(grads))[1])


def test_inverse_root_matches_eigendecomposition():
    eigenvectors = np.linalg.qr(np.float64(make_random_tree(0, (64, 64))))[0]
    eigenvalues = np.geomspace(1, 2e-4, 64)
    gram = jnp.float32(eigenvectors * eigenvalues @ eigenvectors.T)
    (inverse_root,), converged = compute_inverse_root(gram[None])
    assert converged.all()
    square_root = eigenvectors * eigenvalues**0.5 @ eigenvectors.T
    assert np.linalg.norm(inverse_root @ square_root - np.eye(64), 2) < 0.06


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize(
    ("path", "shape", "block_sizes"),
    [
        ("fc/kernel", (12, 10), (4, 5)),
        ("fc/kernel", (1, 4), (1, 4)),
        ("tokens/embedding", (12, 4), (1, 4)),
        ("embed_tokens/weight", (12, 4), (1, 4)),
    ],
)
def test_block_diagonal_and_diagonal_preconditioners_match_formula(path, shape, block_sizes):
    with jax.enable_x64():
        grads = np.random.default_rng(0).normal(size=(16, *shape)) * np.arange(1, shape[1] + 1)
        reference_state = {}
        expected = [
            formulas.compute_shampoo_direction(gradient, reference_state, step, block_sizes=block_sizes)
            for step, gradient in enumerate(grads, 1)
        ]
        actual = compute_directions(jo.scale_by_shampoo(block_size=5, consistent_rms=1), path, grads)
        assert_close(actual, np.stack(expected), 1e-9)


def test_shampoo_pads_axis_of_prime_length():
    with jax.enable_x64():
        grads = np.random.default_rng(0).normal(size=(4, 11, 7))
        tx = jo.scale_by_shampoo(block_size=4)
        padded_grads = np.pad(grads, [(0, 0), (0, 1), (0, 1)])
        expected = compute_directions(tx, "fc/kernel", padded_grads)[:, :11, :7] * (7 / 8) ** 0.5
        assert_close(compute_directions(tx, "fc/kernel", grads), expected, 1e-9)


def test_shampoo_whitens_correlated_gradients():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(size, size)))[0] * np.geomspace(1, 0.03, size) for size in (16, 24))
    grads = np.float32(left @ rng.normal(size=(400, 16, 24)) @ right.T)
    directions = compute_directions(SHAMPOO_TRANSFORM, "fc/kernel", grads)[50:]
    for x in (directions, directions.swapaxes(1, 2)):
        covariance = (x @ x.swapaxes(1, 2)).mean(0)
        assert np.linalg.cond(covariance) < 3


@pytest.mark.parametrize("kind", ["rank 1", "constant", "one element", "spike"])
def test_shampoo_returns_bounded_descent_direction_for_degenerate_gradients(kind):
    rng = np.random.default_rng(0)
    gradient = np.ones((300, 256)) if kind == "constant" else np.outer(rng.normal(size=300), rng.normal(size=256))
    if kind == "one element":
        gradient *= (np.arange(gradient.size) == 7).reshape(gradient.shape)
    grads = np.float32([gradient] * 16)
    if kind == "spike":
        grads[:12] = rng.normal(size=grads[:12].shape) * 1e-9
    for direction in compute_directions(SHAMPOO_TRANSFORM, "fc/kernel", grads)[12:]:
        assert np.mean(direction**2) < 1.001
        assert (direction * gradient).sum() > 0.1 * np.linalg.norm(direction) * np.linalg.norm(gradient)


@pytest.mark.parametrize("negative_eigenvalue", [-1e-3, -1])
def test_layer_with_indefinite_gram_matrix_keeps_previous_inverse_root(negative_eigenvalue):
    params = make_random_tree(0, {"layers": {"fc": {"kernel": (2, 8, 8)}}})
    tx = jo.annotate(SHAMPOO_TRANSFORM, "kernel", stack_axes=0)
    state = run_steps(tx, params, make_gradients(params, 2))[1]
    indefinite_gram = 1e6 * jnp.diag(jnp.ones(8).at[0].set(negative_eigenvalue))
    grams = state["shampoo"]["in_gram"]["layers"]["fc"]
    grams["kernel"] = grams["kernel"].at[0].set(indefinite_gram)
    updates, next_state = tx.update(params, state)
    roots = state["shampoo"]["in_root"]["layers"]["fc"]["kernel"]
    next_roots = next_state["shampoo"]["in_root"]["layers"]["fc"]["kernel"]
    assert (next_roots == roots).all((1, 2)).tolist() == [True, False]
    chex.assert_tree_all_finite(updates)


def test_shampoo_update_vanishes_with_gradient():
    grads = np.float32(np.random.default_rng(0).normal(size=(9, 8, 8)))
    grads[6] *= 1e-4
    grads[7] = 0
    max_updates = np.abs(compute_directions(SHAMPOO_TRANSFORM, "fc/kernel", grads)).max((1, 2))
    assert max_updates[5] > 1
    assert 0 < max_updates[6] < 0.01
    assert max_updates[7] == 0
    assert max_updates[8] > 1


def test_embedding_row_update_does_not_grow_with_vocabulary_size():
    grads = np.zeros((3, 256_000, 4), np.float32)
    grads[:, :40] = np.random.default_rng(0).normal(size=(3, 40, 4))
    directions = compute_directions(SHAMPOO_TRANSFORM, "tokens/embedding", grads)
    assert not directions[:, 40:].any()
    assert 0.5 < np.sqrt(np.mean(directions[:, :40] ** 2)) <= 1


@pytest.mark.parametrize(
    ("shape", "bytes_per_param"), [((768, 3072), 8), ((768, 256_000), 4.1), ((2048, 16), 40), ((3, 3, 512, 512), 9)]
)
def test_shampoo_state_bytes_per_parameter_are_bounded(shape, bytes_per_param):
    params = {"kernel": jax.ShapeDtypeStruct(shape, jnp.float32)}
    assert jo.explain(SHAMPOO_TRANSFORM, params).state_bytes < 1.1 * bytes_per_param * np.prod(shape)


def test_shampoo_reuses_temporary_memory_across_leaves():
    def measure_temporary_bytes(leaf_count):
        kernel = jax.ShapeDtypeStruct((512, 512), jnp.float32)
        params = {f"fc{index}": {"kernel": kernel} for index in range(leaf_count)}
        return compile_step(jo.shampoo(0.1), params).memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(6) < 2.5 * measure_temporary_bytes(1)


def test_low_memory_stores_shampoo_momentum_in_bfloat16():
    params = make_random_tree()
    tx = jo.shampoo(0.01)
    grads = make_gradients(params, 3)
    actual = run_steps(jo.low_memory(tx), params, grads)[1]["shampoo"]["mu"]
    expected = run_steps(jo.low_memory(tx, moments="bfloat16"), params, grads)[1]["shampoo"]["mu"]
    assert_equal(actual, expected)
    assert actual["head"]["kernel"].dtype == jnp.bfloat16


@MESH_KINDS
def test_gram_matrices_and_inverse_roots_are_sharded_over_mesh(kind):
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        kernel = jax.device_put(jax.device_get(make_random_tree(0, (32, 16))), jax.NamedSharding(mesh, P("x")))
        params = {"kernel": kernel}
        initial_state = SHAMPOO_TRANSFORM.init(params)
        final_state = scan_steps(SHAMPOO_TRANSFORM, params, {"kernel": jnp.stack([kernel] * 2)})[1]
        for state in (initial_state, final_state):
            matrices = [x for x in flatten_by_path(state).values() if x.ndim == 3]
            shard_counts = [x.size // x.addressable_shards[0].data.size for x in matrices]
            assert shard_counts == [8] * 4
