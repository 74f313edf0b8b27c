"""The runs saved in `data/rerouted_format_1.msgpack`. Running this script on version 0.1.1 writes that file."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import serialization

import jaxopt_lite as jo

DATA_PATH = Path(__file__).parent / "data/rerouted_format_1.msgpack"
SHAPES = {
    "Dense_0": {"w": (5, 8), "a": (2, 8), "b": (5, 2)},  # Version 0.1.1 classifies `b` as a bias.
    "policy": {"kernel": (8, 3)},  # Version 0.1.1 routes both heads to Muon.
    "value": {"kernel": (8, 1)},
}
RUNS = {
    "muon": jo.muon(0.01, weight_decay=0),
    "int8": jo.low_memory(jo.muon(0.01, weight_decay=0)),
    "group": jo.groups(default=jo.muon(0.01, weight_decay=0)),
    "soap": jo.soap(0.01, weight_decay=0),
}


def make_arrays(seed):
    rng = np.random.default_rng(seed)
    return {
        module: {name: jnp.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
        for module, shapes in SHAPES.items()
    }


if __name__ == "__main__":
    assert "learning_rate" in jo.sgd(1).init(1.0), "This version does not write format 1."
    saved = {}
    for name, tx in RUNS.items():
        state = tx.init(make_arrays(0))
        for seed in range(1, 200):
            state = tx.update(make_arrays(seed), state, make_arrays(0))[1]
        saved[name] = {"state": state, "next": tx.update(make_arrays(200), state, make_arrays(0))[0]}
    DATA_PATH.write_bytes(serialization.to_bytes(saved))
