"""Hypothesis strategies for optimizer inputs, and jitted functions that all drawn examples share.

Shapes are fixed and hyperparameters are traced, so only a dtype or a static option causes a new compilation.
"""

import inspect
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from hypothesis import strategies as st

from jaxopt_lite.engine.compensated_update import REMAINDER_KEYS
from jaxopt_lite.optimizers.by_name import OPTIMIZERS
from tests import formulas
from tests.helpers import build_optimizer, get_exact_weights, run_steps

SHAPES = {"dense": {"kernel": (3, 4), "bias": (4,)}, "gain": ()}
STEP_COUNT = 8

BETAS = st.sampled_from([0.9, 0.0, 0.5, 0.95, 0.999]) | st.floats(1e-3, 0.999)
HYPERPARAMETERS = dict.fromkeys(("b1", "b2", "beta", "adam_b2", "rho", "decay"), BETAS) | {
    "momentum": st.just(0.0) | st.floats(0.1, 0.99),
    "dampening": st.floats(0, 0.9),
    "lr_decay": st.floats(0, 0.5),
    "decay_rate": st.floats(0.5, 1),
    "eps": st.sampled_from([1e-8, 1e-6, 1e-2]),
    "precondition_frequency": st.integers(1, 3),
}
# A gradient scale that decreases between steps lowers the second moment, so that AMSGrad differs from Adam.
GRADIENT_SCALES = st.lists(st.sampled_from([1, 0.01, 0.25, 4]), min_size=STEP_COUNT, max_size=STEP_COUNT)


class Example(NamedTuple):
    hyperparameters: dict[str, Any]
    params: Any
    grads: list[Any]


@cache
def list_formula_options(name):
    """Return the argument names that the optimizer shares with its formula."""
    formula_arguments = inspect.signature(getattr(formulas, name)).parameters
    return [key for key in inspect.signature(OPTIMIZERS[name]).parameters if key in formula_arguments]


def make_example(hyperparameters, dtype, seed=0, gradient_scales=(1,) * STEP_COUNT):
    """Return normally distributed parameters and gradients. They are NumPy arrays, which compile nothing."""
    rng = np.random.default_rng(seed)

    def sample_tree(scale):
        return jax.tree.map(
            lambda shape: np.asarray(scale * rng.normal(size=shape), dtype),
            SHAPES,
            is_leaf=lambda node: isinstance(node, tuple),
        )

    return Example(hyperparameters, sample_tree(1), [sample_tree(scale) for scale in gradient_scales])


@st.composite
def draw_example(draw, name, dtype=np.float32):
    strategies = {"learning_rate": st.floats(1e-3, 0.1), "weight_decay": st.floats(0, 0.3)}
    strategies |= {key: HYPERPARAMETERS[key] for key in list_formula_options(name) if key in HYPERPARAMETERS}
    float_type = np.float64 if dtype == np.float64 else np.float32
    hyperparameters = {}
    for key, strategy in strategies.items():
        value = draw(strategy)
        hyperparameters[key] = np.int32(value) if isinstance(value, int) else float_type(value)
    return make_example(hyperparameters, dtype, seed=draw(st.integers(0, 2**16)), gradient_scales=draw(GRADIENT_SCALES))


def build_with_kernel_routing(name, **options):
    """Build an optimizer. One that has a separate rule for matrices applies that rule to every kernel."""
    if "matrix_mask" in inspect.signature(OPTIMIZERS[name]).parameters:
        options["matrix_mask"] = "kernel"
    return build_optimizer(name, **options)


_jitted_exact_weights = jax.jit(get_exact_weights)


def add_remainders(params, state):
    """Return each parameter plus its remainder, by path. All optimizers share one compilation per dtype."""
    return _jitted_exact_weights(params, {key: state[key] for key in REMAINDER_KEYS if key in state})


class JittedOptimizer:
    """Calls `build_optimizer(**hyperparameters)` inside `jit`, so that the hyperparameters are tracers."""

    def __init__(self, build_optimizer):
        @jax.jit
        def init_state(hyperparameters, params):
            return build_optimizer(**hyperparameters).init(params)

        @jax.jit
        def apply_step(hyperparameters, params, state, grads, **extra):
            return run_steps(build_optimizer(**hyperparameters), params, [grads], state, **extra)

        self.init_state = init_state
        self.apply_step = apply_step

    def run_steps(self, hyperparameters, params, grads, **extra):
        state = self.init_state(hyperparameters, params)
        for step_grads in grads:
            params, state = self.apply_step(hyperparameters, params, state, step_grads, **extra)
        return params, state


@cache
def get_jitted_optimizer(name, **static_options):
    return JittedOptimizer(partial(build_with_kernel_routing, name, **static_options))
