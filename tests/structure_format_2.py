"""The runs saved in `data/structure_format_2.msgpack`. Running this script on version 0.2.0 writes that file."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import serialization

import jaxopt_lite as jo

DATA_PATH = Path(__file__).parent / "data/structure_format_2.msgpack"
STEP_COUNT = 60
EXPERT_SHAPES = {"moe_block/wo": (3, 6, 4), "dense/kernel": (4, 4)}  # In version 0.2.0, `wo` is one 18 × 4 matrix.
AMBIGUOUS_SHAPES = {"mixer": (3, 6, 4)}
ADAPTER_SHAPES = {"dense/kernel": (5, 8), "lm_head/kernel": (8, 3), "lm_head/lora_a": (8, 2), "lm_head/lora_b": (2, 3)}
NESTED_SHAPES = {"Dense_0/kernel": (8, 3), "Dense_1/kernel": (13, 8)}  # In version 0.2.0, `Dense_1` is the head.
MUON = jo.muon(0.01, weight_decay=0)
AUTO = jo.auto(1000, pretrained=False)
RUNS = {
    "muon_adapters": (MUON, ADAPTER_SHAPES),
    "muon_nested": (MUON, NESTED_SHAPES),
    "muon_int8": (jo.low_memory(MUON), ADAPTER_SHAPES),
    "muon_nadam": (jo.muon(0.01, weight_decay=0, adam_nesterov=True), NESTED_SHAPES),
    "muon_groups": (jo.groups(hidden=(jo.hidden_weights, MUON), default=jo.adam(0.01)), ADAPTER_SHAPES),
    "shampoo": (jo.shampoo(0.01, weight_decay=0), EXPERT_SHAPES),
    "soap": (jo.soap(0.01, weight_decay=0), EXPERT_SHAPES),
    "soap_int8": (jo.low_memory(jo.soap(0.01, weight_decay=0)), EXPERT_SHAPES),
    "auto": (AUTO, EXPERT_SHAPES),
    "auto_guessed": (AUTO, AMBIGUOUS_SHAPES),
}


def make_arrays(shapes, seed):
    rng = np.random.default_rng(seed)
    return {path: jnp.float32(rng.normal(size=shape)) for path, shape in shapes.items()}


if __name__ == "__main__":
    assert hasattr(jo.Leaf, "as_guessed"), "This version did not write these states."
    saved = {}
    for name, (tx, shapes) in RUNS.items():
        params = make_arrays(shapes, 0)
        state = tx.init(params)
        for seed in range(1, STEP_COUNT + 1):
            state = tx.update(make_arrays(shapes, seed), state, params)[1]
        saved[name] = {"state": state, "next": tx.update(make_arrays(shapes, STEP_COUNT + 1), state, params)[0]}
    DATA_PATH.write_bytes(serialization.to_bytes(saved))
