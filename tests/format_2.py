"""The runs saved in `data/runs_format_2.msgpack`. Running this script on version 0.2.0 writes that file."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

import jaxopt_lite as jo
from tests import format_1
from tests.helpers import build_optimizer, get_exact_weights, make_gradients, make_random_tree, run_steps

DATA_PATH = Path(__file__).parent / "data/runs_format_2.msgpack"
SHAPES = {"hidden": {"kernel": (4, 6), "bias": (6,)}, "head": {"kernel": (6, 4)}}

FLOAT32_RUNS = {name: build_optimizer(name) for name in (*format_1.OPTIMIZER_NAMES, "shampoo")} | {
    "auto": jo.auto(50, pretrained=False),
    "auto_pretrained": jo.auto(50, pretrained=True),
    "wrappers": jo.monitor(jo.skip_spikes(jo.accumulate(jo.average_params(jo.adam(0.1), 0.9), 2))),
    "low_memory": jo.low_memory(jo.adamw(0.01)),
}
REMAINDER_RUNS = {
    f"{dtype}-{remainder}": (dtype, jo.low_memory(jo.adamw(2e-5), moments="float32", remainder=remainder))
    for dtype in ("bfloat16", "float16")
    for remainder in ("float32", "bfloat16", "int8")
}


def continue_run(tx, params, state):
    return run_steps(tx, params, make_gradients(params, 3, seed=2), state)[0]


def record_run(tx, params):
    params, state = run_steps(tx, params, make_gradients(params, 7))
    return {
        "params": params,
        "state": state,
        "exact": get_exact_weights(params, state),
        "next": continue_run(tx, params, state),
    }


if __name__ == "__main__":
    assert "remainder" in jo.sgd(1).init(jnp.bfloat16(1)), "This version does not write format 2."
    # Magnitudes range from far above the learning rate to far below it, in float16's subnormal range.
    weights = make_random_tree(0, (16, 32)) * np.geomspace(1, 1e-6, 32, dtype=np.float32)
    saved = {name: record_run(tx, make_random_tree(0, SHAPES)) for name, tx in FLOAT32_RUNS.items()}
    saved |= {name: record_run(tx, {"kernel": weights.astype(dtype)}) for name, (dtype, tx) in REMAINDER_RUNS.items()}
    DATA_PATH.write_bytes(serialization.to_bytes(jax.device_get(saved)))
