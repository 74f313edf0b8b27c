"""Inputs, training loops and assertions that several test modules share."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jo
from jaxopt_lite.base.tree import Tree
from jaxopt_lite.engine.compensated_update import get_remainders
from jaxopt_lite.optimizers.by_name import OPTIMIZERS
from jaxopt_lite.precision.remainder import Param, get_exact_value

every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)

SHAPES = {"hidden": {"kernel": (8, 16), "bias": (16,)}, "norm": {"scale": (16,)}, "head": {"kernel": (16, 4)}}


def build_optimizer(name, learning_rate=0.01, **options):
    """Build the optimizer `name`. SGD gets a momentum, so that it has state."""
    defaults = {"momentum": 0.9} if name == "sgd" else {}
    return jo.optimizer(name, learning_rate, **defaults | options)


def make_random_tree(seed=0, shapes=SHAPES, dtype=jnp.float32):
    rng = np.random.default_rng(seed)

    def sample_array(shape):
        return jnp.asarray(np.asarray(rng.normal(size=shape), dtype))

    return jax.tree.map(sample_array, shapes, is_leaf=lambda node: type(node) is tuple)


def make_gradients(params, count, seed=1):
    rng = np.random.default_rng(seed)
    return [jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), params) for _ in range(count)]


def run_steps(tx, params, grads, state=None, apply=jo.apply_updates, **extra):
    """Take one step for each tree in `grads`, in a Python loop. Return the parameters and the state."""
    state = tx.init(params) if state is None else state
    for step_grads in grads:
        updates, state = tx.update(step_grads, state, params, **extra)
        params = apply(params, updates)
    return params, state


def scan_steps(tx, params, grads, state=None, apply=jo.apply_updates):
    """Like `run_steps`, in `lax.scan`. `grads` is a list of trees, or a tree with a leading step axis."""

    def run_step(carry, step_grads):
        params, state = carry
        return run_steps(tx, params, [step_grads], state, apply), None

    state = tx.init(params) if state is None else state
    stacked_grads = jax.tree.map(lambda *xs: np.stack(xs), *grads) if isinstance(grads, list) else grads
    return jax.lax.scan(run_step, (params, state), stacked_grads)[0]


def compile_step(tx, params, state=None):
    """Compile `update` and `apply_updates`, with the parameters and the state donated."""

    def run_step(params, state, grads):
        return run_steps(tx, params, [grads], state)

    state = jax.eval_shape(tx.init, params) if state is None else state
    return jax.jit(run_step, donate_argnums=(0, 1)).lower(params, state, params).compile()


def flatten_by_path(tree):
    return Tree(tree).non_null_leaves


def assert_close(actual, expected, tolerance=1e-5):
    """Compare two trees by path, ignoring container types, Flax's boxes and dtypes. A NaN fails."""
    actual, expected = (
        {path: np.asarray(x).astype(np.complex128) for path, x in flatten_by_path(tree).items()}
        for tree in (actual, expected)
    )
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
    assert [path for path, x in actual.items() if np.isnan(x).any()] == []


def assert_equal(actual, expected):
    assert_close(actual, expected, 0)


def get_decayed_paths(params):
    return {path for path, is_decayed in flatten_by_path(jo.decay_mask(params)).items() if is_decayed}


def get_exact_weights(params, state):
    """Return each parameter plus its remainder, by path."""
    remainders = get_remainders(state)
    return {
        path: get_exact_value(Param(x, remainders.get(path)), "get_exact_weights")
        for path, x in flatten_by_path(params).items()
    }
