"""Predict the next byte of Python source code."""

from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

from workloads.base import Workload, create_initializer, digits, language_model


def create_transformer_workload() -> Workload:
    """The model of examples/language_model.py: two layers of width 96, and 2,048 tokens per batch."""
    training_text, validation_text = language_model.load_dataset()
    graph = nnx.graphdef(language_model.Transformer(nnx.Rngs(0)))
    return Workload(
        step_count=600,
        init_params=lambda seed: nnx.to_pure_dict(nnx.state(language_model.Transformer(nnx.Rngs(seed)))),
        compute_loss=lambda params, batch: language_model.compute_loss(nnx.merge(graph, params), batch),
        sample_batch=partial(language_model.sample_batch, training_text),
        validation_batch=language_model.sample_batch(validation_text, np.random.default_rng(0), 512),
    )


def create_next_byte_workload(
    model: nn.Module,
    step_count: int,
    batch_size: int,
    context_length: int,
    load_dataset: Callable[[], Any] = language_model.load_dataset,
) -> Workload:
    training_text, validation_text = load_dataset()

    def sample_sequences(text: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
        sampled_length = max(context_length, language_model.CONTEXT_LENGTH)
        return language_model.sample_batch(text, rng, count, sampled_length)[:, : context_length + 1]

    def compute_loss(params: Any, batch: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, batch[:, :-1])
        return digits.compute_cross_entropy(logits.reshape(-1, 256), batch[:, 1:].ravel())

    validation_batch = sample_sequences(validation_text, np.random.default_rng(0), 1024)
    init_params = create_initializer(model, validation_batch[:1, :-1])
    sample_batch = partial(sample_sequences, training_text, count=batch_size)
    return Workload(step_count, init_params, compute_loss, sample_batch, validation_batch)


class TiedTransformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        initializer = nn.initializers.normal(0.02)
        dense = partial(nn.Dense, use_bias=False, kernel_init=initializer)
        length = tokens.shape[1]
        embedding = nn.Embed(256, 48, embedding_init=initializer)
        x = embedding(tokens) + self.param("pos_embedding", initializer, (length, 48))
        for _ in range(2):
            attention = nn.MultiHeadAttention(2, use_bias=False, kernel_init=initializer)
            x += attention(nn.RMSNorm()(x), mask=jnp.tri(length, dtype=bool))
            normalized = nn.RMSNorm()(x)
            x += dense(48)(nn.silu(dense(96)(normalized)) * dense(96)(normalized))
        return embedding.attend(nn.RMSNorm()(x))


def create_tied_workload() -> Workload:
    """A gated transformer with tied embeddings. All weights are initialized with a standard deviation of 0.02."""
    return create_next_byte_workload(TiedTransformer(), step_count=600, batch_size=12, context_length=32)


class Decoder(nn.Module):
    width: int
    layer_count: int
    dtype: Any = None
    """The dtype of the matrix products in the blocks. The weights and the residual stream stay float32."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        dense = partial(nn.Dense, use_bias=False, dtype=self.dtype)
        length = tokens.shape[1]
        x = nn.Embed(256, self.width)(tokens) + nn.Embed(length, self.width)(jnp.arange(length))
        for _ in range(self.layer_count):
            attention = nn.MultiHeadAttention(max(1, self.width // 64), self.dtype, use_bias=False, normalize_qk=True)
            x += attention(nn.RMSNorm()(x), mask=jnp.tri(length, dtype=bool))
            x += dense(self.width)(jnp.square(nn.relu(dense(3 * self.width)(nn.RMSNorm()(x)))))
        return dense(256, dtype=None, name="head")(nn.RMSNorm()(x))


def create_large_workload() -> Workload:
    """A transformer of 2.1M parameters with QK-norm: three layers of width 256, and 2,048 tokens per batch."""
    return create_next_byte_workload(Decoder(256, 3), step_count=800, batch_size=32, context_length=64)


def create_largest_workload() -> Workload:
    """For a GPU: 21M parameters in eight layers of width 512, with bfloat16 products and 16,384 tokens per batch."""
    # The standard library is too small: the run would last four epochs.
    directories = [Path(str(files(package))) for package in ("jax", "matplotlib", "numpy", "scipy", "sklearn")]
    source_paths = [path for directory in directories for path in sorted(directory.rglob("*.py"))]
    load_dataset = partial(language_model.read_and_split_files, source_paths)
    model = Decoder(512, 8, jnp.bfloat16)
    return create_next_byte_workload(model, 1000, batch_size=64, context_length=256, load_dataset=load_dataset)


class RecurrentNetwork(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        return nn.Dense(256)(nn.RNN(nn.GRUCell(64))(nn.Embed(256, 32)(tokens)))


def create_gru_workload() -> Workload:
    return create_next_byte_workload(RecurrentNetwork(), step_count=600, batch_size=16, context_length=24)
