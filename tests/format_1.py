"""The runs saved in `data/runs_format_1.msgpack`. Running this script on version 0.1.1 writes that file."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import jaxopt_lite as jo

DATA_PATH = Path(__file__).parent / "data/runs_format_1.msgpack"
SHAPES = {"hidden": {"kernel": (4, 6), "bias": (6,)}, "head": {"kernel": (6, 4)}}
OPTIMIZER_OPTIONS = {
    "sgd": {"momentum": 0.9, "dampening": 0.1},
    "rmsprop": {"momentum": 0.9},
    "adafactor": {"momentum": 0.9},
    "adam": {"amsgrad": True},
}
STORAGE_FORMATS = {
    "float32": (jnp.float32, lambda tx: tx),
    "remainder": (jnp.bfloat16, lambda tx: tx),
    "bfloat16": (jnp.bfloat16, partial(jo.low_memory, moments="bfloat16", remainder="bfloat16")),
    "int8": (jnp.bfloat16, jo.low_memory),
}
CLIP = jo.clip_by_global_norm(1e3)
OPTIMIZER_NAMES = (
    "sgd", "adam", "adamw", "lamb", "nadam", "radam", "adamax", "adagrad", "adadelta", "rmsprop", "adafactor", "lion",
    "lars", "muon", "soap", "schedule_free_adamw",
)  # fmt: skip
"""The optimizers of the release that wrote format 1."""
COMPOSITE_OPTIMIZERS = {
    "per_leaf_nadam": jo.nadam(0.1, b1=jo.per_leaf({"head": 0.5}, default=0.9)),
    "per_leaf_schedule_free": jo.schedule_free_adamw(jo.per_leaf({"bias": 0.5}, default=0.1)),
    "relative_step": jo.adafactor(1.0),
    "groups": jo.groups(a=("head", jo.accumulate(jo.lars(0.1), 2)), default=jo.nadam(0.1)),
    "named": jo.chain(jo.sgd(0.1, momentum=0.5), jo.named("slow", jo.trace(0.9))),
    "average": jo.reduce_on_plateau(jo.skip_nonfinite(jo.accumulate(jo.average_params(jo.adam(0.1), 0.9), 2))),
    "frozen_in_a_chain": jo.accumulate(jo.chain(CLIP, jo.trace(0.5), jo.freeze(jo.adam(0.1), "head")), 2),
    "optax_inside": jo.chain(optax.scale_by_adam(), jo.scale_by_learning_rate(0.1), jo.trace(0.5)),
    "inside_optax_inside": jo.chain(CLIP, optax.apply_if_finite(jo.adam(0.1), 3)),
    "complex": jo.split_complex(jo.adam(0.1)),
}
RUNS = {
    f"{name}-{storage}": (dtype, wrap(getattr(jo, name)(0.05, **OPTIMIZER_OPTIONS.get(name, {}))))
    for name in OPTIMIZER_NAMES
    for storage, (dtype, wrap) in STORAGE_FORMATS.items()
} | {name: (jnp.complex64 if name == "complex" else jnp.float32, tx) for name, tx in COMPOSITE_OPTIMIZERS.items()}


def make_arrays(seed, dtype):
    rng = np.random.default_rng(seed)

    def sample_array(shape):
        return jnp.asarray(rng.normal(size=shape), dtype)

    return jax.tree.map(sample_array, SHAPES, is_leaf=lambda node: type(node) is tuple)


def run_seeded_steps(name, params, state, seeds):
    dtype, tx = RUNS[name]
    for seed in seeds:
        updates, state = tx.update(make_arrays(seed, dtype), state, params)
        params = jo.apply_updates(params, updates)
    return params, state


def continue_run(name, params, state):
    """Return `eval_params` after one more call of `update`."""
    params, state = run_seeded_steps(name, params, state, [20])
    return jo.eval_params(RUNS[name][1], state, params)


def assert_remainders_preserved(params, saved_state, restored_state):
    """Format 1 stores a remainder as a float, or in units of ULP / 254. Migration may round it to the new format."""
    from tests.helpers import flatten_by_path, get_exact_weights  # This import fails on version 0.1.1.

    for path, saved_remainder in flatten_by_path(saved_state.get("remainder")).items():
        weight = np.float64(flatten_by_path(params)[path])
        ulp = 2 ** np.floor(np.log2(abs(weight))) * 2**-7
        bit_count = min(8 * saved_remainder.itemsize, 16)
        expected = np.float64(saved_remainder) * (ulp / 254 if saved_remainder.itemsize == 1 else 1)
        actual = np.float64(get_exact_weights(params, restored_state)[path]) - weight
        # A remainder exceeds half a ULP only as the rounding error of a step as large as its weight.
        tolerance = ulp * 2.0**-bit_count + np.where(abs(expected) < 0.49 * ulp, 0, abs(expected))
        assert (abs(actual - expected) <= tolerance).all(), path


if __name__ == "__main__":
    assert "learning_rate" in jo.sgd(1).init(1.0), "This version does not write format 1."
    saved = {}
    for name, (dtype, tx) in RUNS.items():
        params = make_arrays(0, dtype)
        params, state = run_seeded_steps(name, params, tx.init(params), range(1, 8))
        saved[name] = {"params": params, "state": state, "next": continue_run(name, params, state)}
        jax.clear_caches()
    DATA_PATH.write_bytes(serialization.to_bytes(saved))
