"""Every matmul has an explicit precision, so that accelerator results match CPU results."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import jaxopt_lite as jo
from jaxopt_lite.optimizers.by_name import OPTIMIZERS
from jaxopt_lite.xla import use_accelerator_code_path
from tests.helpers import build_optimizer

THREE_PASSES = lax.DotAlgorithmPreset.BF16_BF16_F32_X3
HIGHEST = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
OPTIMIZERS_BY_NAME = {name: build_optimizer(name) for name in OPTIMIZERS} | {"auto": jo.auto(100, pretrained=True)}


def collect_precisions(jaxpr):
    precisions = {eqn.params["precision"] for eqn in jaxpr.eqns if eqn.primitive is core.primitives.dot_general_p}
    return precisions.union(*map(collect_precisions, core.subjaxprs(jaxpr)))


@pytest.mark.parametrize("code_path", ["host", "accelerator"])
@pytest.mark.parametrize("name", OPTIMIZERS_BY_NAME)
def test_no_matmul_uses_default_precision(name, code_path):
    shapes = {"fc_0": (256, 512), "fc_1": (512, 16), "fc_2": (16, 16)}
    params = {layer: {"kernel": jax.ShapeDtypeStruct(shape, jnp.float32)} for layer, shape in shapes.items()}
    tx = OPTIMIZERS_BY_NAME[name]
    code_path_context = use_accelerator_code_path() if code_path == "accelerator" else nullcontext()
    with jax.default_matmul_precision(None), code_path_context:
        jaxpr = jax.make_jaxpr(lambda params: tx.update(params, tx.init(params), params))(params).jaxpr
    is_cpu_code_path = code_path == "host" and jax.default_backend() == "cpu"
    shampoo_precision = HIGHEST if is_cpu_code_path else THREE_PASSES
    expected = {"shampoo": {shampoo_precision}, "auto": {shampoo_precision}, "muon": {HIGHEST}, "soap": {HIGHEST}}
    assert collect_precisions(jaxpr) == expected.get(name, set())


def multiply_in_three_passes(a, b):
    """Emulate `THREE_PASSES`: split each factor into two bfloat16 terms, and omit the product of the low terms."""
    a_high, b_high = (lax.reduce_precision(x, 8, 7) for x in (a, b))
    a_low, b_low = (lax.reduce_precision(x, 8, 7) for x in (a - a_high, b - b_high))
    return sum(jnp.matmul(x, y, precision="highest") for x, y in [(a_low, b_high), (a_high, b_low), (a_high, b_high)])


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("rank", [1, 32])
def test_shampoo_in_three_bfloat16_passes_matches_float64(rank, monkeypatch):
    rng = np.random.default_rng(0)
    grads = rng.normal(size=(256, rank)) @ rng.normal(size=(12, rank, rank)) @ rng.normal(size=(rank, 256))

    def compute_directions(grads):
        tx = jo.scale_by_shampoo()

        def run_step(state, gradient):
            updates, state = tx.update({"kernel": gradient}, state)
            return state, updates["kernel"].ravel() / jnp.linalg.norm(updates["kernel"])

        return np.float64(lax.scan(run_step, tx.init({"kernel": grads[0]}), grads)[1])

    with jax.enable_x64():
        expected = compute_directions(grads)
    native = compute_directions(np.float32(grads))
    monkeypatch.setattr(jax.core.Tracer, "__matmul__", multiply_in_three_passes)
    emulated = compute_directions(np.float32(grads))
    assert (emulated != native).any()
    for directions in (native, emulated):
        cosine_similarities = (directions * expected).sum(1)
        assert cosine_similarities.min() > 0.99
