"""Muon, SOAP, and other rules that compute per-layer statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jo
from tests import formulas
from tests.helpers import (
    assert_close,
    assert_equal,
    flatten_by_path,
    make_gradients,
    make_random_tree,
    run_steps,
    scan_steps,
)
from tests.test_roles import KEY, Block, make_shape_tree


def get_muon_paths(params, **options):
    return {row.path for row in jo.explain(jo.muon(0.1, **options), params).rows if row.optimizer == "muon"}


@pytest.mark.parametrize(
    ("extra_shapes", "extra_hidden_paths"),
    [
        ({"Embed_0/embedding": (50, 16), "Dense_0/kernel": (16, 50)}, set()),
        ({"Embed_0/embedding": (50, 16), "lm_head/weight": (50, 16), "project/kernel": (16, 16)}, {"project/kernel"}),
        (
            {"Embed_0/embedding": (50, 16), "Dense_0/kernel": (16, 64), "Dense_1/kernel": (64, 16)},
            {"Dense_0/kernel", "Dense_1/kernel"},
        ),
        (
            {"Conv_0/kernel": (3, 3, 1, 8), "Dense_0/kernel": (72, 32), "Dense_1/kernel": (32, 10)},
            {"Conv_0/kernel", "Dense_0/kernel"},
        ),
    ],
)
def test_muon_orthogonalizes_only_hidden_weights(extra_shapes, extra_hidden_paths):
    block = {"block": jax.eval_shape(Block().init, KEY, jnp.ones((1, 5, 16)))["params"]}
    block_kernel_paths = {path for path in flatten_by_path(block) if path.endswith("kernel")}
    assert get_muon_paths(block | make_shape_tree(extra_shapes)) == extra_hidden_paths | block_kernel_paths


def test_matrix_mask_overrides_muon_routing():
    assert get_muon_paths(make_random_tree(), matrix_mask=jo.select("head")) == {"head/kernel"}


def test_muon_decays_kernel_but_not_bias():
    params = make_random_tree()
    result = run_steps(jo.muon(0.1, weight_decay=0.5), params, [jax.tree.map(jnp.zeros_like, params)])[0]
    assert_equal(result["hidden"]["bias"], params["hidden"]["bias"])
    assert_close(result["hidden"]["kernel"], params["hidden"]["kernel"] * 0.95)


def orthogonalize_gradient(path, gradient, **options):
    tx = jo.orthogonalize(consistent_rms=1, **options)
    grads = {path: gradient}
    return np.float64(tx.update(grads, tx.init(grads))[0][path])


def measure_spectral_norm(gradient, **options):
    """Return the spectral norm of the orthogonalized `gradient`, without the factor that `consistent_rms` applies."""
    update = orthogonalize_gradient("kernel", np.float32(gradient), **options)
    return np.linalg.norm(update / max(gradient.shape) ** 0.5, 2)


@pytest.mark.parametrize(
    ("path", "shape", "row_count"),
    [("attn/query/kernel", (16, 2, 4), 16), ("attn/out/kernel", (2, 4, 16), 8), ("conv/kernel", (3, 3, 2, 5), 18)],
)
def test_orthogonalize_reshapes_kernel_of_any_rank_to_matrix(path, shape, row_count):
    gradient = make_random_tree(0, shape)
    matrix = np.float64(gradient).reshape(row_count, -1)
    expected = formulas.apply_newton_schulz(matrix) * max(matrix.shape) ** 0.5
    assert_close(orthogonalize_gradient(path, gradient), expected.reshape(shape), 1e-4)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("shape", [(24, 96), (256, 256), (256, 1024), (768, 256)])
@pytest.mark.parametrize("kind", ["zero", "rank 1", "constant", "ill-conditioned", "huge", "tiny"])
def test_orthogonalize_bounds_spectral_norm_of_degenerate_gradient(shape, kind):
    left, _, right = np.linalg.svd(make_random_tree(0, shape), full_matrices=False)
    spectra = {
        "zero": 0,
        "rank 1": np.arange(min(shape)) == 0,
        "ill-conditioned": np.logspace(0, -9, min(shape)),
        "huge": 1e36,
        "tiny": 1e-30,
    }
    gradient = np.ones(shape) if kind == "constant" else left * spectra[kind] @ right
    spectral_norm = measure_spectral_norm(gradient)
    if kind == "zero":
        assert spectral_norm < 1e-6
    else:
        assert 0.5 < spectral_norm < 1.5


# From arXiv 2505.16932, with the paper's safety factor of 1.01.
POLAR_EXPRESS_COEFFICIENTS = np.array(
    [[8.28721, -23.59589, 17.30039], [4.10706, -2.94785, 0.54484], [3.94869, -2.9089, 0.55182],
     [3.31842, -2.48849, 0.51005], [2.30065, -1.6689, 0.41881], [1.8913, -1.268, 0.3768]]
) / 1.01 ** np.array([1, 3, 5])  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"ns_steps": 5}, {"ns_steps": 8}, {"ns_steps": 13}, {"ns_steps": 8, "ns_coeffs": POLAR_EXPRESS_COEFFICIENTS}],
)
@pytest.mark.parametrize("shape", [(256, 1024), (96, 24)])
def test_orthogonalize_bounds_spectral_norm_for_any_ns_steps(shape, options):
    left, _, right = np.linalg.svd(make_random_tree(0, shape), full_matrices=False)
    indices = np.arange(min(shape))
    spectra = [np.logspace(0, -decade_count, len(indices)) for decade_count in (1, 3, 9)]
    spectra += [1 / (1 + indices), indices < 1, indices < 16]
    gradients = [left * spectrum @ right for spectrum in spectra]
    gradients.append(np.outer(left[:, 0] ** 5, right[0]))
    for gradient in gradients:
        assert 0.6 < measure_spectral_norm(gradient, **options) < 1.26


@pytest.mark.parametrize("scale", [1e-10, 1e-30, 1e21, 1e37])
@pytest.mark.parametrize("tx", [jo.muon(0.1, matrix_mask=None), jo.lars(100.0)], ids=repr)
def test_muon_and_lars_are_invariant_to_gradient_scale(tx, scale):
    params = {"kernel": make_random_tree(0, (8, 16))}
    gradient = make_random_tree(1, (8, 16))
    expected = run_steps(tx, params, [{"kernel": gradient}])[0]
    assert_close(run_steps(tx, params, [{"kernel": gradient * scale}])[0], expected)


def test_orthogonalize_accepts_traced_ns_steps_and_ns_coeffs():
    grads = {"kernel": make_random_tree(0, (8, 16))}

    @jax.jit
    def compute_update(ns_coeffs, ns_steps):
        tx = jo.orthogonalize(ns_coeffs, ns_steps, consistent_rms=0.25)
        return tx.update(grads, tx.init(grads))[0]["kernel"]

    coefficients = (3.4445, -4.775, 2.0315)
    expected = formulas.apply_newton_schulz(np.float64(grads["kernel"]), 3)
    for ns_coeffs in (coefficients, np.array([coefficients] * 2)):
        assert_close(compute_update(ns_coeffs, 3), expected, 1e-4)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", ["muon", "shampoo", "soap", "lamb", "lars", "adafactor"])
@pytest.mark.parametrize("axis", [0, 1])
def test_stacked_layers_match_separate_layers(name, axis):
    def stack_trees(trees):
        return jax.tree.map(lambda *xs: jnp.stack(xs, axis), *trees)

    with jax.enable_x64():
        layers = [make_random_tree(seed, {"fc": {"kernel": (5, 7), "bias": (7,)}}, jnp.float64) for seed in range(3)]
        tx = jo.optimizer(name, 0.1)
        grads_by_layer = [make_gradients(layers[0], 12, seed) for seed in range(3)]
        trained_layers = [run_steps(tx, layer, grads)[0] for layer, grads in zip(layers, grads_by_layer, strict=True)]
        stacked_grads = map(stack_trees, zip(*grads_by_layer, strict=True))
        actual = run_steps(tx, stack_trees(layers), stacked_grads)[0]
        assert_close(actual, stack_trees(trained_layers), 1e-8)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("path", ["kernel", "weight"])
@pytest.mark.parametrize("shape", [(256, 256), (256, 512), (512, 256), (300, 256)])
@pytest.mark.parametrize("axis", [0, 1])
def test_orthogonalize_matches_formula_on_stack_large_enough_for_bfloat16_matmuls(path, shape, axis):
    layers = [make_random_tree(seed, shape) for seed in range(2)]
    tx = jo.annotate(jo.orthogonalize(consistent_rms=1), path, stack_axes=axis)
    grads = {path: jnp.stack(layers, axis)}
    actual = tx.update(grads, tx.init(grads))[0][path]
    expected = np.stack([formulas.apply_newton_schulz(np.float64(x)) * max(shape) ** 0.5 for x in layers], axis)
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_soap_diagonalizes_only_factors_within_max_precondition_size():
    params = make_random_tree(0, {"kernel": (4, 40)})
    tx = jo.soap(0.1, max_precondition_size=8, precondition_frequency=1)
    mixing_matrix = np.float32(make_random_tree(1, (4, 4))) * np.float32([8, 4, 2, 1])
    state = run_steps(tx, params, [{"kernel": mixing_matrix @ params["kernel"]}] * 60)[1]["soap"]
    assert sorted(state) == ["in_basis", "in_gram", "leaf_steps", "mu", "nu"]
    basis, gram = (np.float64(state[key]["kernel"][0]) for key in ("in_basis", "in_gram"))
    eigenvalues = np.linalg.eigvalsh(gram)[::-1]
    assert_close(basis.T @ gram @ basis / np.trace(gram), np.diag(eigenvalues) / np.trace(gram))


def test_eval_params_returns_schedule_free_average():
    params = make_random_tree(0, (5,))
    tx = jo.schedule_free_adamw(0.1)
    grads = make_gradients(params, 9)
    reference_params = np.float64(params)
    reference_state = {}
    for step, gradient in enumerate(grads, 1):
        reference_params = formulas.schedule_free_adamw(
            reference_params, np.float64(gradient), reference_state, step, 0.1, 0, False
        )
    params, state = run_steps(tx, params, grads)
    assert_close(jo.eval_params(tx, state, params), reference_state["x"])


def test_soap_rotates_long_axis_of_tall_matrix_in_diagonal_blocks():
    with jax.enable_x64():
        params = make_random_tree(0, {"kernel": (320, 2)}, jnp.float64)
        grads = make_gradients(params, 40)
        state = scan_steps(jo.soap(0.1), params, grads)[1]["soap"]
    blocks = np.reshape([step_grads["kernel"] for step_grads in grads], (40, 5, 64, 2))
    ages = np.arange(40)[::-1]
    expected_gram = np.einsum("t,tkio,tkjo->kij", 0.01 * 0.99**ages, blocks, blocks)
    assert_close(state["in_gram"]["kernel"], expected_gram, 1e-9)
    in_basis, out_basis, mu = (np.asarray(state[key]["kernel"]) for key in ("in_basis", "out_basis", "mu"))
    expected_momentum = np.tensordot(0.1 * 0.9**ages, blocks, 1)
    assert_close(in_basis @ mu.reshape(5, 64, 2) @ out_basis[0].T, expected_momentum)


@pytest.mark.parametrize("shape", [(320, 2), (2, 320)])
def test_restore_splits_full_soap_basis_of_format_1_into_diagonal_blocks(shape):
    params = make_random_tree(0, {"kernel": shape})
    reference_state = {}
    for step, grads in enumerate(make_gradients(params, 3), 1):
        formulas.soap(0, np.float64(grads["kernel"]), reference_state, step, 0.1, 0, True, 0.9, 0.99, 10)
    mu, nu, grams, bases = (reference_state[key] for key in ("m", "v", "grams", "bases"))

    factors = ("in", "out")
    arrays = {"mu": mu, "nu": nu}
    for factor, gram, basis in zip(factors, grams, bases, strict=True):
        arrays |= {f"{factor}_gram": gram[None], f"{factor}_basis": basis[None]}
    saved_state = {"step": np.int32(3), "soap": {key: {"kernel": np.float32(x)} for key, x in arrays.items()}}
    restored_state = jo.restore(jo.soap(0.1), params, saved_state)["soap"]

    restored = {key: restored_state[key]["kernel"] for key in arrays}
    in_basis, out_basis = (jax.scipy.linalg.block_diag(*restored[f"{factor}_basis"]) for factor in factors)
    assert_close(in_basis @ restored["mu"] @ out_basis.T, bases[0] @ mu @ bases[1].T)
    assert_close(restored["nu"].sum(), nu.sum())
    long_axis = shape.index(320)
    assert_close(restored[f"{factors[long_axis]}_gram"][1], grams[long_axis][64:128, 64:128])
