"""Train the language model with its weights, gradients and int8 moments sharded over all devices.

JAX_NUM_CPU_DEVICES=8 python examples/fsdp.py
"""

import argparse
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from language_model import Transformer, compute_loss, load_dataset, sample_batch
from tqdm import trange

import jaxopt_lite as jo


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args(argv)

    mesh = jax.make_mesh((jax.device_count(),), ("fsdp",), axis_types=(jax.sharding.AxisType.Auto,))

    def shard_array(x: Any) -> jax.Array:
        spec = jax.P("fsdp") if x.ndim > 1 and len(x) % mesh.size == 0 else jax.P()
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    graph, params = nnx.split(Transformer(nnx.Rngs(0)))
    params = jax.tree.map(shard_array, params)
    tx = jo.low_memory(jo.optimizer("adamw", 3e-3, clip_norm=1.0))
    # `tx` needs no mesh argument: its state inherits the sharding of `params`.
    state = jax.jit(tx.init)(params)

    @partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(lambda params: compute_loss(nnx.merge(graph, params), batch))(params)
        updates, state = tx.update(grads, state, params)
        return jo.apply_updates(params, updates), state, loss

    training_text, _ = load_dataset()
    rng = np.random.default_rng(0)
    losses = []
    progress_bar = trange(options.steps, unit="step")
    for _ in progress_bar:
        batch = shard_array(sample_batch(training_text, rng))
        params, state, loss = train_step(params, state, batch)
        losses.append(float(loss))
        progress_bar.set_postfix(loss=losses[-1])
    moment = state["adam"]["mu_codes"]["head"]["kernel"][...]
    print(f"Each device holds {moment.sharding.shard_shape(moment.shape)} of the head's {moment.shape} moment.")
    return losses


if __name__ == "__main__":
    main()
