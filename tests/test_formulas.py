"""Every optimizer against its float64 reference implementation in tests/formulas.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxopt_lite.optimizers.by_name import OPTIMIZERS
from tests import formulas
from tests.helpers import assert_close, every_optimizer, flatten_by_path, run_steps
from tests.strategies import (
    HYPERPARAMETERS,
    add_remainders,
    build_with_kernel_routing,
    draw_example,
    get_jitted_optimizer,
    list_formula_options,
    make_example,
)

FLAGS = ("amsgrad", "nesterov")


def list_variants():
    """Yield each optimizer with its default flags, and with each flag that its formula implements."""
    for name in OPTIMIZERS:
        yield pytest.param(name, {}, id=name)
        for flag in FLAGS:
            if flag in list_formula_options(name):
                yield pytest.param(name, {flag: True}, id=f"{name}-{flag}")


every_variant = pytest.mark.parametrize(("name", "flags"), list(list_variants()))


def get_testable_dtype(name, dtype):
    # SOAP's basis is ill-conditioned while the Gram matrices are rank-deficient, which amplifies rounding errors.
    return np.float64 if name == "soap" else dtype


def get_tolerance(name, dtype):
    if dtype != np.float64:
        return 1e-5
    return 1e-7 if name == "soap" else 1e-10


def compute_trajectories(name, flags, example, relative_noise=0.0):
    """Return the formula's initial parameter and its value after each step, stacked, by path.

    Each gradient element is multiplied by `1 ± relative_noise`.
    """
    formula = getattr(formulas, name)
    options = {key: float(value) for key, value in example.hyperparameters.items()} | flags
    learning_rate = options.pop("learning_rate")
    weight_decay = options.pop("weight_decay")
    rng = np.random.default_rng(0)
    params = flatten_by_path(example.params)
    trajectories = {}
    grads_by_leaf = jax.tree.map(lambda *xs: np.array(xs, np.float64), *example.grads)
    for path, grads in flatten_by_path(grads_by_leaf).items():
        is_weight = path.endswith("kernel")
        leaf_decay = weight_decay if is_weight else 0
        values = [params[path].astype(np.float64)]
        state = {}
        for t, grad in enumerate(grads * (1 + relative_noise * rng.choice([-1, 1], grads.shape)), 1):
            values.append(formula(values[-1], grad, state, t, learning_rate, leaf_decay, is_weight, **options))
        trajectories[path] = np.array(values)
    return trajectories


def get_final_params(trajectories):
    return {path: x[-1] for path, x in trajectories.items()}


def assert_traced_run_matches_formula(name, flags, example, dtype):
    tolerance = get_tolerance(name, dtype)
    trajectories = compute_trajectories(name, flags, example)
    expected = get_final_params(trajectories)
    if np.dtype(dtype).itemsize == 2:
        # The update has 16 bits too, so it is exact only up to half the new weight (docs/precision.md).
        assume(all(np.all(abs(np.diff(x, axis=0)) <= abs(x[1:]) / 2) for x in trajectories.values()))

    # Discard an ill-conditioned example, such as one in which `g + weight_decay * p` cancels before a division by its
    # magnitude. Only the formula is evaluated here, so a fault in the optimizer cannot cause a discard.
    rounding_error = 8 * np.finfo(np.float64 if dtype == np.float64 else np.float32).eps
    perturbed = get_final_params(compute_trajectories(name, flags, example, relative_noise=float(rounding_error)))
    assume(all(np.allclose(perturbed[path], x, tolerance, tolerance, equal_nan=True) for path, x in expected.items()))

    with jax.enable_x64(dtype == np.float64):
        params, state = get_jitted_optimizer(name, **flags).run_steps(*example)
        assert_close(add_remainders(params, state), expected, tolerance)


@every_variant
@settings(max_examples=50)
@given(data=st.data())
def test_float32_params_match_formula(name, flags, data):
    dtype = get_testable_dtype(name, np.float32)
    assert_traced_run_matches_formula(name, flags, data.draw(draw_example(name, dtype)), dtype)


@pytest.mark.slow
@pytest.mark.optimizer_product
@every_variant
@settings(max_examples=50)
@given(data=st.data())
def test_float64_params_match_formula(name, flags, data):
    assert_traced_run_matches_formula(name, flags, data.draw(draw_example(name, np.float64)), np.float64)


@pytest.mark.optimizer_product
@every_variant
@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=pytest.mark.slow)])
@settings(max_examples=50)
@given(data=st.data())
def test_16_bit_params_plus_remainders_match_formula(name, flags, dtype, data):
    example = data.draw(draw_example(name, dtype))
    # A magnitude of at least 2 keeps most steps below half the weight.
    example = example._replace(params=jax.tree.map(lambda x: np.asarray(x + np.copysign(2, x), dtype), example.params))
    if name in ("soap", "lamb", "lars", "adafactor"):
        # Only the first step is comparable. After it, SOAP's basis is ill-conditioned in float32, and the parameter
        # norm that the other three use excludes the remainder (docs/precision.md).
        example = example._replace(grads=example.grads[:1])
    assert_traced_run_matches_formula(name, flags, example, dtype)


def assert_python_numbers_match_formula(name, flags, hyperparameters, dtype):
    dtype = get_testable_dtype(name, dtype)
    example = make_example(hyperparameters, dtype)
    with jax.enable_x64(dtype == np.float64):
        params, _ = run_steps(
            build_with_kernel_routing(name, **hyperparameters, **flags), example.params, example.grads
        )
    expected = get_final_params(compute_trajectories(name, flags, example))
    assert_close(params, expected, get_tolerance(name, dtype))


@pytest.mark.optimizer_product
@every_optimizer
@pytest.mark.parametrize(
    ("dtype", "flag_value"), [(np.float32, False), pytest.param(np.float64, True, marks=pytest.mark.slow)]
)
def test_nonzero_python_numbers_match_formula(name, dtype, flag_value):
    """A Python `eps` selects an unguarded division, and a Python `b2 >= 0.5` selects Lion's in-place update."""
    option_names = list_formula_options(name)
    overrides = {"b1": 0.7, "dampening": 0.3, "precondition_frequency": 2}
    # Betas of 0.6 let the second moment decrease, so that AMSGrad differs from Adam. `eps` keeps its default.
    options = {key: overrides.get(key, 0.6) for key in option_names if key in HYPERPARAMETERS and key != "eps"}
    flags = {flag: flag_value for flag in FLAGS if flag in option_names}
    assert_python_numbers_match_formula(name, flags, options | {"learning_rate": 0.1, "weight_decay": 0.3}, dtype)


@pytest.mark.optimizer_product
@every_optimizer
def test_literal_zeros_match_formula(name):
    """A literal 0 removes a moment or a term at trace time, and `eps=0` selects a guarded division."""
    # With `eps=0`, Adadelta never moves. With `b2=0`, SOAP's Gram matrices stay rank-deficient.
    overrides = {"adadelta": {"eps": 1e-6}, "soap": {"b2": 0.6}}.get(name, {}) | {"precondition_frequency": 1}
    options = {key: overrides.get(key, 0.0) for key in list_formula_options(name) if key in HYPERPARAMETERS}
    assert_python_numbers_match_formula(name, {}, options | {"learning_rate": 0.1, "weight_decay": 0.0}, np.float32)
