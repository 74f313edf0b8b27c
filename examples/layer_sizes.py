"""Plot each layer's update-to-weight ratio, from `jo.monitor`, for a scanned MLP on scikit-learn's digits.

A ratio of about 1e-3 is typical. If a layer's ratio is far above the others, its learning rate is too high. If it is
far below, the layer learns very slowly.
"""

import argparse
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxopt_lite as jo


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.LayerNorm()(x))), None


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
        x, _ = blocks(name="blocks")(nn.Dense(64, name="stem")(x), None)
        return nn.Dense(10, name="head")(x)


def plot_ratios(ratios_by_layer: dict[str, list[float]], path: str) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for layer, ratios in ratios_by_layer.items():
        axes.semilogy(ratios, label=layer)
    axes.set(xlabel="step", ylabel="update RMS / weight RMS")
    axes.legend()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--plot", default="layer_sizes.png")
    options = parser.parse_args(argv)
    pixels, labels = map(jnp.asarray, load_digits(return_X_y=True))
    params = Network().init(jax.random.key(0), pixels)["params"]
    schedule = jo.schedules.warmup_cosine(2e-3, warmup_steps=options.steps // 10, total_steps=options.steps, end=1e-4)
    tx = jo.optimizer("adamw", schedule, clip_norm=1.0)
    tx = jo.monitor(jo.layer_decay(tx, 0.7))

    def compute_loss(params: Any) -> jax.Array:
        logits: Any = Network().apply({"params": params}, pixels / 16)
        return -jnp.take_along_axis(nn.log_softmax(logits), labels[:, None], 1).mean()

    @jax.jit
    def train_step(params: Any, state: jo.OptState) -> tuple[Any, jo.OptState]:
        updates, state = tx.update(jax.grad(compute_loss)(params), state, params)
        return jo.apply_updates(params, updates), state

    state = tx.init(params)
    ratios_by_layer = defaultdict[str, list[float]](list)
    for _ in range(options.steps):
        params, state = train_step(params, state)
        metrics = jo.metrics(state, plain=True)
        for name, value in metrics.items():
            if name.startswith("update_rms/") and "kernel" in name:
                layer = name.removeprefix("update_rms/")
                ratios_by_layer[layer].append(value / metrics[f"param_rms/{layer}"])

    plot_ratios(ratios_by_layer, options.plot)
    return ratios_by_layer


if __name__ == "__main__":
    main()
