"""Properties of the compiled step: temporary memory, buffer donation and platform-specific compiler hints."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxopt_lite as jo
from jaxopt_lite.xla import use_accelerator_code_path
from jaxopt_lite.xla.ordering import MIN_LEAF_SIZE
from tests.helpers import (
    assert_close,
    assert_equal,
    build_optimizer,
    compile_step,
    make_gradients,
    make_random_tree,
    run_steps,
    scan_steps,
)


@pytest.mark.slow
def test_ordering_token_does_not_propagate_nan_between_leaves():
    params = make_random_tree(0, {name: {"kernel": (512, 512)} for name in "ab"}, jnp.bfloat16)
    assert params["a"]["kernel"].size >= MIN_LEAF_SIZE, "A leaf below MIN_LEAF_SIZE produces no ordering token."
    grads = params | {"a": {"kernel": jnp.full((512, 512), jnp.nan)}}
    for tx in (jo.lamb(0.1), jo.low_memory(jo.adam(0.1)), jo.adafactor(0.1), jo.muon(0.1, matrix_mask=None)):
        result = run_steps(tx, params, [grads])[0]
        assert jnp.isnan(result["a"]["kernel"]).all()
        assert_equal(result["b"], run_steps(tx, params, [params])[0]["b"])


ADAMW = jo.optimizer("adamw", jo.schedules.cosine(1e-3, 100), clip_norm=1.0)


@pytest.mark.slow_after_first_case
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The memory limits apply to the CPU backend.")
@pytest.mark.parametrize(
    ("tx", "dtype", "max_copies"),
    [
        *((tx, jnp.float32, 0.05) for tx in (ADAMW, jo.accumulate(ADAMW, 4), jo.skip_nonfinite(ADAMW))),
        *((tx, jnp.float32, 0.05) for tx in (jo.lion(0.1), jo.adadelta(0.1), jo.average_params(ADAMW, 0.9))),
        (jo.low_memory(ADAMW, moments="bfloat16"), jnp.float32, 0.05),
        *((build_optimizer(name), jnp.float32, 2.1) for name in ("lamb", "adafactor", "schedule_free_adamw")),
        *((build_optimizer("lars", weight_decay=0.1), dtype, 2.1) for dtype in (jnp.float32, jnp.bfloat16)),
        *((tx, jnp.bfloat16, 1.1) for tx in (ADAMW, jo.sgd(0.1), jo.skip_nonfinite(ADAMW))),
        (jo.accumulate(ADAMW, 4), jnp.bfloat16, 1.1),
        *((build_optimizer(name), jnp.bfloat16, 2.1) for name in ("lamb", "lars", "adafactor")),
        *((tx, jnp.bfloat16, 3.1) for tx in (jo.low_memory(build_optimizer("lamb")), jo.average_params(ADAMW, 0.9))),
        *((jo.monitor(ADAMW), dtype, 2.1) for dtype in (jnp.float32, jnp.bfloat16)),
        (jo.chain(jo.clip_by_global_norm(1), jo.monitor(jo.adam(0.1))), jnp.float32, 3.1),
        *((jo.monitor(jo.accumulate(tx, 2)), jnp.float32, 2.1) for tx in (ADAMW, jo.adam(0.1))),
        (jo.skip_spikes(ADAMW), jnp.float32, 0.05),
        (jo.low_memory(ADAMW), jnp.bfloat16, 1.3),
        (ADAMW, jnp.float16, 1.1),
        (build_optimizer("lamb"), jnp.float16, 2.1),
        (build_optimizer("adafactor"), jnp.float16, 3.1),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_temporary_memory_is_bounded_by_multiple_of_leaf_size(tx, dtype, max_copies):
    params = {f"layer_{index}": {"kernel": jax.ShapeDtypeStruct((512, 1024), dtype)} for index in range(12)}
    float32_leaf_bytes = 512 * 1024 * 4
    assert compile_step(tx, params).memory_analysis().temp_size_in_bytes < max_copies * float32_leaf_bytes


def test_monitor_does_not_materialize_squares_of_stacked_leaves():
    params = {"layers": {name: {"kernel": jax.ShapeDtypeStruct((4, 512, 256), jnp.float32)} for name in "abcdef"}}
    leaf_bytes = 4 * 512 * 256 * 4
    assert compile_step(jo.monitor(ADAMW), params).memory_analysis().temp_size_in_bytes < 2.1 * leaf_bytes


@pytest.mark.parametrize(
    "tx", [ADAMW, jo.reduce_on_plateau(jo.skip_nonfinite(jo.groups(default=ADAMW)))], ids=["unwrapped", "wrapped"]
)
def test_every_donated_buffer_is_reused(tx):
    params = make_random_tree()
    module_header = compile_step(tx, params).as_text().partition("\n")[0]
    assert module_header.count("-alias)") == len(jax.tree.leaves((params, tx.init(params))))


def count_hint_operations(module_text, function_name="main"):
    """Count the divisions, barriers and float64 values that CPU hints use. A callee counts once per call site."""
    body = re.search(rf"func\.func \w+ @{re.escape(function_name)}\(.*?\n  }}", module_text, re.DOTALL).group()
    count = len(re.findall(r"stablehlo\.(divide|optimization_barrier)|f64", body))
    # `DynamicIndex` uses barriers on int32 scalars on accelerators too.
    count -= len(re.findall(r"optimization_barrier .*tensor<i32>\n", body))
    callees = re.findall(r"call @([^(]+)\(", body)
    return count + sum(count_hint_operations(module_text, callee) for callee in callees)


@pytest.mark.parametrize(
    "tx",
    [
        jo.low_memory(jo.skip_nonfinite(ADAMW)),
        jo.average_params(jo.accumulate(build_optimizer("lamb"), 2), 0.9),
        *map(build_optimizer, ("adafactor", "lars", "schedule_free_adamw")),
        build_optimizer("muon", matrix_mask=None),
    ],
    ids=lambda value: repr(value)[:24],
)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_cpu_fusion_hints_are_absent_from_accelerator_lowering(tx, platform):
    params = {name: {"kernel": jax.ShapeDtypeStruct((1024, 256), jnp.bfloat16)} for name in "ab"}
    arguments = params, jax.eval_shape(tx.init, params), params
    jitted_update = jax.jit(tx.update)
    host_trace = jitted_update.trace(*arguments)
    with use_accelerator_code_path():
        accelerator_trace = jitted_update.trace(*arguments)

    def count_lowered_hints(trace, platform):
        return count_hint_operations(trace.lower(lowering_platforms=(platform,)).as_text())

    assert "platform_index" not in str(accelerator_trace.jaxpr)
    if jax.default_backend() == "cpu":
        accelerator_count = count_lowered_hints(accelerator_trace, platform)
        assert count_lowered_hints(host_trace, platform) == accelerator_count
        assert count_lowered_hints(host_trace, "cpu") > accelerator_count


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The baseline is the CPU code path.")
def test_accelerator_code_path_batches_shampoo_leaves_of_equal_shape():
    params = make_random_tree(0, {f"layer_{index}": {"kernel": (8, 12), "bias": (12,)} for index in range(5)})
    grads = make_gradients(params, 14)

    def train_and_count_branches():
        tx = jo.skip_nonfinite(jo.freeze(jo.shampoo(0.01), "layer_1", until=3))
        return scan_steps(tx, params, grads)[0], compile_step(tx, params).as_text().count(" conditional(")

    expected, unbatched_count = train_and_count_branches()
    with use_accelerator_code_path():
        actual, batched_count = train_and_count_branches()
    assert_close(actual, expected, 1e-4)
    assert 0 < batched_count < unbatched_count
