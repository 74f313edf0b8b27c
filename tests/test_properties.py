"""Properties that hold for every optimizer, whatever its formula."""

import copy
import inspect
import pickle
from contextlib import nullcontext
from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_lite as jo
from jaxopt_lite import xla
from jaxopt_lite.optimizers.by_name import OPTIMIZERS
from tests.helpers import (
    assert_close,
    assert_equal,
    build_optimizer,
    every_optimizer,
    flatten_by_path,
    make_gradients,
    make_random_tree,
    run_steps,
    scan_steps,
)
from tests.strategies import (
    SHAPES,
    JittedOptimizer,
    add_remainders,
    build_with_kernel_routing,
    draw_example,
    get_jitted_optimizer,
    make_example,
)

pytestmark = pytest.mark.optimizer_product

every_dtype = pytest.mark.parametrize(
    "dtype", [jnp.float32, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (jnp.bfloat16, jnp.float16))]
)


def truncate_steps(name, grads, step_count):
    """SOAP's basis is ill-conditioned while its Gram matrices are rank-deficient, so programs that round differently
    agree only in the first step."""
    return grads[: 1 if name == "soap" else step_count]


def stack_trees(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


def assert_runs_close(actual, expected, dtype):
    assert_close(add_remainders(*actual), add_remainders(*expected))
    chex.assert_type(jax.tree.leaves((actual[0], expected[0])), dtype)


@cache
def get_scan_function(name):
    optimizer = get_jitted_optimizer(name)

    @jax.jit
    def scan_steps(hyperparameters, params, stacked_grads):
        def apply_step(carry, grads):
            return optimizer.apply_step(hyperparameters, *carry, grads), None

        return jax.lax.scan(apply_step, (params, optimizer.init_state(hyperparameters, params)), stacked_grads)[0]

    return scan_steps


@cache
def get_batched_scan_function(name):
    return jax.jit(jax.vmap(get_scan_function(name), in_axes=(None, 0, 0)))


@pytest.mark.slow_after_first_case
@every_optimizer
@every_dtype
@settings(max_examples=50)
@given(data=st.data())
def test_scan_and_vmap_match_jitted_steps(name, dtype, data):
    hyperparameters, params, grads = data.draw(draw_example(name, dtype))
    grads = truncate_steps(name, grads, 3)
    expected = get_jitted_optimizer(name).run_steps(hyperparameters, params, grads)
    stacked_grads = stack_trees(grads)
    assert_runs_close(get_scan_function(name)(hyperparameters, params, stacked_grads), expected, dtype)

    # The batch's other element has different values, so a reduction over the batch axis changes the result.
    other = make_example(hyperparameters, dtype, gradient_scales=[2] * len(grads))
    batched_params = stack_trees([other.params, params])
    batched_grads = stack_trees([stack_trees(other.grads), stacked_grads])
    batched_result = get_batched_scan_function(name)(hyperparameters, batched_params, batched_grads)
    assert_runs_close(jax.tree.map(lambda x: x[1], jax.device_get(batched_result)), expected, dtype)


@pytest.mark.slow
@every_optimizer
@every_dtype
def test_unjitted_steps_match_jitted_steps(name, dtype):
    params, tx = make_random_tree(0, SHAPES, dtype), build_with_kernel_routing(name)
    grads = truncate_steps(name, make_gradients(params, 3), 3)
    with jax.disable_jit():
        unjitted_result = run_steps(tx, params, grads)
    assert_runs_close(unjitted_result, run_steps(tx, params, grads), dtype)


def list_transforms(name, learning_rate, weight_decay):
    """Return the transforms whose chain is the optimizer `name`, for a tree of matrices."""
    decay = jo.add_decayed_weights(weight_decay)
    scale = jo.scale_by_learning_rate(learning_rate)
    match name:
        case "sgd":
            return [decay, jo.trace(0.9), scale]
        case "adamw":
            return [jo.scale_by_adam(), decay, scale]
        case "lamb":
            return [jo.scale_by_adam(eps=1e-6), decay, jo.scale_by_trust_ratio(), scale]
        case "lars":
            return [decay, jo.scale_by_trust_ratio(trust_coefficient=0.001), scale, jo.trace(0.9)]
        case "adafactor":
            return [jo.scale_by_adafactor(), jo.scale_by_relative_step(learning_rate, weight_decay=weight_decay)]
        case "muon":
            return [jo.scale_by_muon(), jo.orthogonalize(), decay, scale]
        case "schedule_free_adamw":
            return [jo.scale_by_rmsprop(0.999, bias_correction=True), decay, jo.scale_by_schedule_free(learning_rate)]
        case "lion" | "shampoo" | "soap":
            return [getattr(jo, f"scale_by_{name}")(), decay, scale]
        case _:
            return [decay, getattr(jo, f"scale_by_{name}")(), scale]


def build_nested_chain(name, split_index, learning_rate, weight_decay):
    transforms = list_transforms(name, learning_rate, weight_decay)
    return jo.chain(jo.chain(*transforms[:split_index]), jo.chain(*transforms[split_index:]))


@cache
def get_chain_and_optimizer(name):
    return JittedOptimizer(partial(build_nested_chain, name, 1)), JittedOptimizer(partial(build_optimizer, name))


@every_optimizer
def test_nested_chain_equals_flat_chain(name):
    for split_index in range(4):
        assert build_nested_chain(name, split_index, 0.01, 0.1) == jo.chain(*list_transforms(name, 0.01, 0.1))


@pytest.mark.slow
@every_optimizer
@settings(max_examples=50)
@given(data=st.data())
def test_optimizer_is_bitwise_equal_to_chain_of_transforms(name, data):
    example = data.draw(draw_example(name))
    hyperparameters = {key: example.hyperparameters[key] for key in ("learning_rate", "weight_decay")}
    params, *grads = ({"kernel": tree["dense"]["kernel"]} for tree in (example.params, *example.grads[:3]))
    chain, optimizer = get_chain_and_optimizer(name)
    assert_equal(chain.run_steps(hyperparameters, params, grads), optimizer.run_steps(hyperparameters, params, grads))


@settings(max_examples=50)
@given(example=draw_example("adamw"))
def test_adamw_without_weight_decay_is_bitwise_equal_to_adam(example):
    hyperparameters, params, grads = example
    hyperparameters = {key: value for key, value in hyperparameters.items() if key != "weight_decay"}
    actual = get_jitted_optimizer("adamw", weight_decay=0).run_steps(hyperparameters, params, grads)
    assert_equal(actual, get_jitted_optimizer("adam", mask=None).run_steps(hyperparameters, params, grads))


@cache
def get_masked_optimizer(name, decayed_key):
    mask = {key: key == decayed_key for key in SHAPES}
    return JittedOptimizer(partial(build_with_kernel_routing, name, mask=mask))


@cache
def get_state_structure_without_decay(name):
    """Momentum and `b1` are nonzero, because a literal 0 stores no first moment and a traced 0 does."""
    options = {"momentum": 0.9} if name == "rmsprop" else {}
    tx = build_with_kernel_routing(name, weight_decay=0, mask=None, **options)
    return jax.tree.structure(jax.eval_shape(tx.init, make_random_tree(0, SHAPES)))


@every_optimizer
@pytest.mark.parametrize("decayed_key", SHAPES)
@settings(max_examples=50)
@given(data=st.data())
def test_weight_decay_applies_only_to_leaves_selected_by_mask(name, decayed_key, data):
    hyperparameters, params, grads = data.draw(draw_example(name))
    grads = truncate_steps(name, grads, 2)
    unmasked = get_jitted_optimizer(name, mask=None)
    decayed, _ = unmasked.run_steps(hyperparameters, params, grads)
    undecayed, _ = unmasked.run_steps(hyperparameters | {"weight_decay": np.float32(0)}, params, grads)
    actual, state = get_masked_optimizer(name, decayed_key).run_steps(hyperparameters, params, grads)
    assert_close(actual, undecayed | {decayed_key: decayed[decayed_key]}, 1e-6)
    assert jax.tree.structure(state) == get_state_structure_without_decay(name)


@pytest.mark.slow
@every_optimizer
@settings(max_examples=50)
@given(data=st.data(), lr_scale=st.sampled_from([0.125, 1.0, 2.0, 2.0**-8]))
def test_lr_scale_multiplies_learning_rate(name, data, lr_scale):
    """`lr_scale` is a power of 2, so the product with the learning rate is exact."""
    hyperparameters, params, grads = data.draw(draw_example(name))
    grads = truncate_steps(name, grads, 3)
    optimizer = get_jitted_optimizer(name)
    unscaled = hyperparameters | {"learning_rate": hyperparameters["learning_rate"] / lr_scale}
    actual = optimizer.run_steps(unscaled, params, grads, lr_scale=lr_scale)
    assert_close(actual, optimizer.run_steps(hyperparameters, params, grads))


@every_optimizer
@settings(max_examples=50)
@given(data=st.data())
def test_zero_gradients_leave_params_unchanged(name, data):
    hyperparameters, params, _ = data.draw(draw_example(name))
    hyperparameters = hyperparameters | {"weight_decay": np.float32(0)}
    zeros = jax.tree.map(np.zeros_like, params)
    optimizer = get_jitted_optimizer(name)
    assert_equal(optimizer.run_steps(hyperparameters, params, [zeros] * 2)[0], params)
    assert_equal(optimizer.run_steps(hyperparameters, zeros, [zeros])[0], zeros)


@pytest.mark.slow
@every_optimizer
@every_dtype
def test_clipped_zero_gradients_leave_params_unchanged(name, dtype):
    params = make_random_tree(0, SHAPES, dtype)
    tx = build_with_kernel_routing(name, weight_decay=0, clip_norm=1.0)
    zeros = jax.tree.map(jnp.zeros_like, params)
    assert_equal(run_steps(tx, params, [zeros] * 2)[0], params)
    assert_equal(run_steps(tx, zeros, [zeros])[0], zeros)


@pytest.mark.slow
@every_optimizer
def test_derivatives_are_finite_at_zero_gradient_elements(name):
    params = make_random_tree(0, {"kernel": (3, 4), "bias": (4,)})
    grads = {"kernel": jnp.eye(3, 4), "bias": jnp.zeros(4)}

    def compute_loss(learning_rate, params, grads):
        params, _ = run_steps(build_optimizer(name, learning_rate, clip_norm=1.0), params, [grads] * 2)
        return sum(x.sum() for x in params.values())

    loss, derivatives = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)))(0.1, params, grads)
    chex.assert_tree_all_finite(derivatives)
    assert derivatives[0] != 0
    assert_close(loss, compute_loss(0.1, params, grads), 1e-4 if name == "soap" else 1e-5)


@pytest.mark.slow
@every_optimizer
def test_derivative_through_scan_matches_finite_difference(name):
    with jax.enable_x64():
        params = make_random_tree(0, {"kernel": (4, 4), "bias": (4,)}, jnp.float64)
        direction, *grads = make_gradients(params, 5)

        @jax.jit
        @jax.value_and_grad
        def compute_loss_and_derivative(offset):
            shifted_grads = jax.tree.map(lambda x, tangent: x + offset * tangent, stack_trees(grads), direction)
            final_params, _ = scan_steps(build_optimizer(name, 0.1), params, shifted_grads)
            return jnp.sin(final_params["kernel"]).sum()

        _, derivative = compute_loss_and_derivative(0.0)
        upper_loss, _ = compute_loss_and_derivative(1e-6)
        lower_loss, _ = compute_loss_and_derivative(-1e-6)
        assert_close(derivative, (upper_loss - lower_loss) / 2e-6)


@pytest.mark.slow
@every_optimizer
def test_non_float_leaves_and_none_gradients_are_not_updated(name):
    tx = build_optimizer(name, weight_decay=0.1)
    float_params = make_random_tree()
    params = float_params | {"count": jnp.array(7), "flag": jnp.array(True), "key": jax.random.key(0), "name": "mlp"}
    non_float_grads = {"count": np.zeros((), jax.dtypes.float0), "flag": jnp.array(1.0), "key": None, "name": None}
    first_grads, second_grads = (grads | non_float_grads for grads in make_gradients(float_params, 2))
    params, state = run_steps(tx, params, [first_grads])
    updates, next_state = tx.update(second_grads | {"hidden": None}, state, params)

    assert (params["count"], params["name"]) == (7, "mlp")
    assert (updates["key"], updates["name"]) == (None, None)
    assert (updates["count"].dtype, updates["flag"].dtype) == (jnp.int32, bool)
    assert not any(x.any() for x in jax.tree.leaves([updates[key] for key in ("hidden", "count", "flag")]))
    assert updates["head"]["kernel"].any()

    def select_hidden_entries(state):
        return {path: x for path, x in flatten_by_path(state).items() if "hidden" in path}

    assert_equal(select_hidden_entries(next_state), select_hidden_entries(state))


@every_optimizer
def test_state_is_nested_dicts_with_fixed_types_and_distinct_buffers(name):
    params = make_random_tree(dtype=jnp.bfloat16)
    state = build_optimizer(name).init(params)
    scheduled_tx = build_optimizer(name, jo.schedules.cosine(0.01, 10))
    _, next_state = run_steps(scheduled_tx, params, make_gradients(make_random_tree(), 1), state)
    assert jax.tree.map(jax.typeof, next_state) == jax.tree.map(jax.typeof, state)
    assert all(isinstance(key, jax.tree_util.DictKey) for path, _ in jax.tree.leaves_with_path(state) for key in path)
    # A buffer that occurs twice cannot be donated.
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state))]
    assert len(set(buffers)) == len(buffers)


@every_optimizer
def test_equality_holds_across_rebuild_pickle_deepcopy_and_repr(name):
    def build_scheduled(peak):
        return build_optimizer(name, jo.schedules.cosine(peak, 10), mask=jo.select("kernel") | jo.select(role="norm"))

    tx = build_scheduled(0.1)
    assert build_scheduled(0.1) == tx
    assert hash(build_scheduled(0.1)) == hash(tx)
    assert build_scheduled(0.2) != tx
    assert pickle.loads(pickle.dumps(tx)) == tx
    assert copy.deepcopy(build_scheduled(0.1)) == tx
    assert eval(repr(tx), vars(jo) | vars(jo.schedules)) == tx


def make_per_leaf(value):
    return jo.per_leaf({"head": value}, default=jnp.float32(value))


@pytest.mark.slow
@every_optimizer
@pytest.mark.parametrize(
    "convert", [jnp.float32, jo.schedules.constant, make_per_leaf], ids=["array", "schedule", "per_leaf"]
)
def test_hyperparameter_types_match_python_numbers(name, convert):
    defaults = {key: argument.default for key, argument in inspect.signature(OPTIMIZERS[name]).parameters.items()}
    numbers = {key: float(value) for key, value in defaults.items() if isinstance(value, float)}
    numbers["learning_rate"] = 0.01
    converted = {key: convert(value) for key, value in numbers.items()}
    if name == "schedule_free_adamw":
        converted["b1"] = numbers["b1"]  # This `b1` cannot be a schedule.
    params = make_random_tree()
    grads = truncate_steps(name, make_gradients(params, 7), 7)
    assert_close(
        run_steps(build_optimizer(name, **converted), params, grads)[0],
        run_steps(build_optimizer(name, **numbers), params, grads)[0],
    )


@every_optimizer
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_update_exports_for_platform(name, platform):
    params = make_random_tree(0, {"kernel": (256, 512), "bias": (512,)}, jnp.bfloat16)
    tx = jo.low_memory(jo.skip_nonfinite(jo.accumulate(build_optimizer(name, clip_norm=1.0), 2)))
    with nullcontext() if platform == "cpu" else xla.use_accelerator_code_path():
        state = jax.eval_shape(tx.init, params)
        exported = jax.export.export(jax.jit(tx.update), platforms=[platform])(params, state, params)
    assert exported.platforms == (platform,)
    assert exported.out_avals[0].dtype == jnp.bfloat16
