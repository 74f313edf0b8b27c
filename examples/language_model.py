"""Train a small NNX transformer on the bytes of Python's standard library, through `nnx.Optimizer`.

python examples/language_model.py --optimizer muon
python examples/language_model.py --moments int8 --bfloat16
"""

import argparse
import sysconfig
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm import trange

import jaxopt_lite as jo

WIDTH = 96
LAYER_COUNT = 2
HEAD_COUNT = 4
CONTEXT_LENGTH = 64
BATCH_SIZE = 32


class Block(nnx.Module):
    def __init__(self, **layer_options: Any) -> None:
        self.norm_1 = nnx.LayerNorm(WIDTH, **layer_options)
        self.attention = nnx.MultiHeadAttention(HEAD_COUNT, WIDTH, decode=False, **layer_options)
        self.norm_2 = nnx.LayerNorm(WIDTH, **layer_options)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, **layer_options)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, **layer_options)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm_1(x), mask=jnp.tri(x.shape[1], dtype=bool))
        return x + self.down(nnx.gelu(self.up(self.norm_2(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, param_dtype: Any = jnp.float32) -> None:
        layer_options = {"rngs": rngs, "param_dtype": param_dtype, "dtype": jnp.float32}
        self.tokens = nnx.Embed(256, WIDTH, **layer_options)
        self.positions = nnx.Embed(CONTEXT_LENGTH, WIDTH, **layer_options)
        self.blocks = nnx.List([Block(**layer_options) for _ in range(LAYER_COUNT)])
        self.norm = nnx.LayerNorm(WIDTH, **layer_options)
        self.head = nnx.Linear(WIDTH, 256, **layer_options)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def load_dataset() -> tuple[np.ndarray, np.ndarray]:
    return read_and_split_files(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))


def read_and_split_files(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Return training bytes and validation bytes. Every tenth file is used for validation."""
    contents = [path.read_bytes() for path in paths]
    training_text = b"".join(text for index, text in enumerate(contents) if index % 10 != 0)
    validation_text = b"".join(contents[::10])
    return np.frombuffer(training_text, np.uint8), np.frombuffer(validation_text, np.uint8)


def sample_batch(
    text: np.ndarray, rng: np.random.Generator, batch_size: int = BATCH_SIZE, context_length: int = CONTEXT_LENGTH
) -> np.ndarray:
    """Return random sequences of `context_length + 1` bytes. The targets are the inputs, shifted by one byte."""
    start_indices = rng.integers(len(text) - context_length, size=(batch_size, 1))
    return text[start_indices + np.arange(context_length + 1)].astype(np.int32)


def compute_loss(model: Transformer, batch: jax.Array) -> jax.Array:
    log_probabilities = nnx.log_softmax(model(batch[:, :-1]))
    return -jnp.take_along_axis(log_probabilities, batch[:, 1:, None], axis=2).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Transformer, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(compute_loss)(model, batch)
    optimizer.update(model, grads)
    return loss


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--optimizer", default="adamw", help="auto, or a name that jo.optimizer accepts")
    parser.add_argument("--learning-rate", type=float, default=5e-3)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--moments", choices=["bfloat16", "int8"], help="store the moments in fewer bits")
    parser.add_argument("--bfloat16", action="store_true", help="store the weights in 16 bits")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)

    step_count = options.steps
    schedule = jo.schedules.warmup_cosine(options.learning_rate, warmup_steps=step_count // 10, total_steps=step_count)
    if options.optimizer == "auto":
        tx = jo.auto(step_count, pretrained=False)
    else:
        tx = jo.optimizer(options.optimizer, schedule, clip_norm=1.0)
    if options.moments:
        tx = jo.low_memory(tx, moments=options.moments)
    model = Transformer(nnx.Rngs(options.seed), jnp.bfloat16 if options.bfloat16 else jnp.float32)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    print(jo.explain(tx, nnx.state(model, nnx.Param)))

    training_text, validation_text = load_dataset()
    rng = np.random.default_rng(options.seed)
    progress_bar = trange(step_count, unit="step")
    for step in progress_bar:
        loss = train_step(model, optimizer, jnp.asarray(sample_batch(training_text, rng)))
        if step % 20 == 0:
            progress_bar.set_postfix(loss=float(loss), grad_norm=float(jo.metrics(optimizer.opt_state)["grad_norm"]))

    validation_batch = sample_batch(validation_text, np.random.default_rng(0), batch_size=512)
    validation_loss = float(nnx.jit(compute_loss)(model, jnp.asarray(validation_batch)))
    print(f"validation loss: {validation_loss:.4f} nats per byte")
    return validation_loss


if __name__ == "__main__":
    main()
