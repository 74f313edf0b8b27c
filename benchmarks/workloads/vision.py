"""Workloads on handwritten digits, each at a random offset in a 12×12 image, and on a photograph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from sklearn.datasets import load_sample_image

from workloads.base import Workload, apply_mlp, create_initializer, digits

_DUMMY_IMAGES = np.zeros((1, 12, 12, 1), np.float32)


def load_noisy_digits(batch_size: int, noise_std: float) -> tuple[Callable[[np.random.Generator], Any], Any]:
    """Return a function that samples a batch of images and labels, and a validation batch from the test split."""
    train_images, test_images, train_labels, test_labels = digits.load_dataset()

    def sample_examples(images: np.ndarray, labels: np.ndarray, rng: np.random.Generator, count: int) -> Any:
        indices = rng.integers(len(images), size=count)
        noisy_images = rng.standard_normal((count, 12, 12, 1), np.float32)
        noisy_images *= noise_std
        rows, columns = rng.integers(5, size=(2, count, 1)) + np.arange(8)
        noisy_images[np.arange(count)[:, None, None], rows[:, :, None], columns[:, None]] += images[indices]
        return noisy_images, labels[indices]

    sample_batch = partial(sample_examples, train_images, train_labels, count=batch_size)
    return sample_batch, sample_examples(test_images, test_labels, np.random.default_rng(0), 4096)


def create_cnn_workload() -> Workload:
    """Classify noisy digits with the CNN of examples/digits.py."""

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        images, labels = batch
        # BatchNorm always uses batch statistics, so that averaged weights need no running statistics.
        logits, _ = digits.CNN().apply({"params": params}, images, train=True, mutable="batch_stats")
        return digits.compute_cross_entropy(logits, labels)

    init_params = create_initializer(digits.CNN(), _DUMMY_IMAGES, False)
    return Workload(600, init_params, compute_loss, *load_noisy_digits(batch_size=64, noise_std=0.3))


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(32, (4, 4), 4, name="patch")(images).reshape(len(images), -1, 32)
        x += self.param("pos_embedding", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(2):
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
            x += apply_mlp(nn.LayerNorm()(x), 96, 32)
        return nn.Dense(10, name="head", kernel_init=nn.initializers.zeros)(nn.LayerNorm()(x).mean(1))


def create_vit_workload() -> Workload:
    """Classify digits from nine patches. The head is initialized to 0."""

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        images, labels = batch
        return digits.compute_cross_entropy(ViT().apply({"params": params}, images), labels)

    init_params = create_initializer(ViT(), _DUMMY_IMAGES)
    return Workload(800, init_params, compute_loss, *load_noisy_digits(batch_size=48, noise_std=0.1))


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        latents = apply_mlp(images.reshape(len(images), -1), 128, 64, 16, activation=jnp.tanh)
        return nn.sigmoid(apply_mlp(latents, 64, 128, 144, activation=jnp.tanh)).reshape(images.shape)


def create_autoencoder_workload() -> Workload:
    """Reconstruct a digit from 16 latent dimensions, through six layers without normalization."""

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        images, _ = batch
        return jnp.square(Autoencoder().apply({"params": params}, images) - images).sum((1, 2, 3)).mean()

    init_params = create_initializer(Autoencoder(), _DUMMY_IMAGES)
    return Workload(1000, init_params, compute_loss, *load_noisy_digits(batch_size=128, noise_std=0))


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
        time_embedding = apply_mlp(jnp.sin(time[:, None] * 1.5 ** np.arange(8)), 32, 32)

        def apply_block(x: jax.Array, width: int, stride: int = 1) -> jax.Array:
            x = nn.GroupNorm(4)(nn.Conv(width, (3, 3), stride)(x))
            return nn.silu(x + nn.Dense(width)(time_embedding)[:, None, None])

        skip_features = apply_block(x, 12)
        downsampled = apply_block(apply_block(skip_features, 24, 2), 24)
        x = apply_block(jnp.concatenate([skip_features, downsampled.repeat(2, 1).repeat(2, 2)], axis=-1), 12)
        return nn.Conv(1, (3, 3), kernel_init=nn.initializers.zeros)(x)


def create_diffusion_workload() -> Workload:
    """Predict the noise that was added to a digit, with a U-Net."""
    sample_digits, (validation_images, _) = load_noisy_digits(batch_size=16, noise_std=0)

    def create_batch(images: np.ndarray, rng: np.random.Generator) -> Any:
        noise = rng.standard_normal(images.shape, np.float32)
        time = rng.random(len(images), np.float32)
        return 2 * images - 1, noise, time

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        images, noise, time = batch
        angle = np.pi / 2 * time[:, None, None, None]
        noisy_images = jnp.cos(angle) * images + jnp.sin(angle) * noise
        return jnp.square(UNet().apply({"params": params}, noisy_images, time) - noise).mean()

    return Workload(
        step_count=500,
        init_params=create_initializer(UNet(), _DUMMY_IMAGES, jnp.zeros(1)),
        compute_loss=compute_loss,
        sample_batch=lambda rng: create_batch(sample_digits(rng)[0], rng),
        validation_batch=create_batch(validation_images[:1024], np.random.default_rng(0)),
    )


class NeuralField(nn.Module):
    @nn.compact
    def __call__(self, positions: jax.Array) -> jax.Array:
        angles = positions @ np.random.default_rng(0).normal(0, 40, (2, 64))
        fourier_features = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)
        return apply_mlp(fourier_features, 128, 128, 128, 3, activation=nn.relu)


def create_field_workload() -> Workload:
    """Regress a photograph's color on the pixel position, with an MLP. Some pixels are held out for validation."""
    photo = load_sample_image("china.jpg")
    positions = (np.indices(photo.shape[:2]).reshape(2, -1).T / max(photo.shape)).astype(np.float32)
    colors = (photo.reshape(-1, 3) / 127.5 - 1).astype(np.float32)
    validation_indices, training_indices = np.split(np.random.default_rng(0).permutation(len(colors)), [16384])

    def get_pixels(indices: np.ndarray) -> Any:
        return positions[indices], colors[indices]

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        batch_positions, batch_colors = batch
        return jnp.square(NeuralField().apply({"params": params}, batch_positions) - batch_colors).mean()

    return Workload(
        step_count=1000,
        init_params=lambda seed: NeuralField().init(jax.random.key(seed), positions[:1])["params"],
        compute_loss=compute_loss,
        sample_batch=lambda rng: get_pixels(rng.choice(training_indices, 1024)),
        validation_batch=get_pixels(validation_indices),
    )
