"""Problems that are not standardized neural networks: large targets, bare scalars, small initializations and a game."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from sklearn.datasets import load_diabetes, load_sample_image, make_friedman1

from workloads.base import Workload, apply_mlp, create_initializer

STEP_COUNT = 2000


def _create_full_batch_workload(initial_params: Any, compute_loss: Callable[[Any], jax.Array]) -> Workload:
    return Workload(
        STEP_COUNT,
        init_params=lambda seed: jax.tree.map(lambda x: jnp.array(x, jnp.float32), initial_params),
        compute_loss=lambda params, batch: compute_loss(params),
        sample_batch=lambda rng: None,
        validation_batch=None,
    )


def create_scalar_workload() -> Workload:
    """Minimize `(loc − 100)²` from 0."""
    return _create_full_batch_workload({"loc": 0.0}, lambda params: (params["loc"] - 100) ** 2)


def create_decay_curve_workload() -> Workload:
    """Fit `amplitude·exp(−t/time_constant) + offset` to noisy counts, starting with all three at 1."""
    times = np.linspace(0, 200, 100, dtype=np.float32)
    counts = 500 * np.exp(-times / 40) + 30 + np.random.default_rng(0).normal(0, 5, times.shape)

    def compute_loss(params: Any) -> jax.Array:
        predictions = params["amplitude"] * jnp.exp(-times / params["time_constant"]) + params["offset"]
        return jnp.square(predictions - counts).mean()

    return _create_full_batch_workload(dict.fromkeys(("amplitude", "time_constant", "offset"), 1.0), compute_loss)


def create_gaussian_process_workload() -> Workload:
    """Minimize the negative log marginal likelihood of a Gaussian process over its softplus hyperparameters."""
    rng = np.random.default_rng(0)
    inputs = np.sort(rng.uniform(0, 100, 40)).astype(np.float32)
    targets = (60 * np.sin(inputs / 12) + rng.normal(0, 2, inputs.shape)).astype(np.float32)

    def compute_loss(params: Any) -> jax.Array:
        amplitude, length, noise = (nn.softplus(params[name]) for name in ("amplitude", "length", "noise"))
        covariance = amplitude**2 * jnp.exp(-0.5 * jnp.square((inputs[:, None] - inputs) / length))
        covariance += (noise**2 + 1e-4 * amplitude**2) * jnp.eye(len(inputs))
        return -jax.scipy.stats.multivariate_normal.logpdf(targets, jnp.zeros_like(targets), covariance)

    return _create_full_batch_workload(dict.fromkeys(("amplitude", "length", "noise"), 0.0), compute_loss)


def create_variational_workload() -> Workload:
    """Minimize the KL divergence from a diagonal Gaussian to a correlated one whose means range from 0.01 to 300."""
    rng = np.random.default_rng(0)
    target_mean = (np.geomspace(0.01, 300, 12) * rng.choice([-1, 1], 12)).astype(np.float32)
    mixing = rng.normal(size=(12, 24)) / np.geomspace(0.1, 10, 12)[:, None]
    precision = (mixing @ mixing.T / 24).astype(np.float32)
    log_determinant = np.linalg.slogdet(precision)[1]

    def compute_loss(params: Any) -> jax.Array:
        difference = params["loc"] - target_mean
        variance_terms = precision.diagonal() * jnp.exp(2 * params["log_std"]) - 1 - 2 * params["log_std"]
        return 0.5 * (difference @ precision @ difference + variance_terms.sum() - log_determinant)

    return _create_full_batch_workload({"loc": np.zeros(12), "log_std": np.zeros(12)}, compute_loss)


class Regressor(nn.Module):
    hidden_widths: tuple[int, ...]
    use_layer_norm: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.hidden_widths:
            x = nn.Dense(width)(x)
            x = nn.relu(nn.LayerNorm()(x) if self.use_layer_norm else x)
        return nn.Dense(1)(x)[:, 0]


def _create_mse_workload(
    model: nn.Module, train_data: Any, validation_data: Any, *, step_count: int, batch_size: int
) -> Workload:
    """Minimize the mean squared error. Each data argument is `(inputs, targets)`."""
    inputs, targets = map(np.float32, train_data)

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        return jnp.square(model.apply({"params": params}, batch[0]) - batch[1]).mean()

    def sample_batch(rng: np.random.Generator) -> Any:
        indices = rng.integers(len(targets), size=batch_size)
        return inputs[indices], targets[indices]

    validation_batch = tuple(map(np.float32, validation_data))
    return Workload(step_count, create_initializer(model, inputs[:1]), compute_loss, sample_batch, validation_batch)


def _create_regression_workload(model: nn.Module, inputs: np.ndarray, targets: np.ndarray) -> Workload:
    """Train on the first 75% of the rows. The error is the RMSE on the rest."""
    train_count = len(inputs) * 3 // 4
    train_data = inputs[:train_count], targets[:train_count]
    validation_data = inputs[train_count:], targets[train_count:]
    workload = _create_mse_workload(model, train_data, validation_data, step_count=STEP_COUNT, batch_size=64)
    return workload._replace(compute_error=lambda params, batch: jnp.sqrt(workload.compute_loss(params, batch)))


def create_friedman_workload(hidden_widths: tuple[int, ...], use_layer_norm: bool = False) -> Workload:
    """Friedman's first regression problem, with the targets multiplied by 200."""
    inputs, targets = make_friedman1(8000, noise=0.4, random_state=0)
    return _create_regression_workload(Regressor(hidden_widths, use_layer_norm), inputs, 200 * targets)


def create_diabetes_workload() -> Workload:
    """The diabetes data of Efron et al. (2004), with features and targets in their original units."""
    return _create_regression_workload(
        Regressor((32,), use_layer_norm=True), *load_diabetes(return_X_y=True, scaled=False)
    )


class Siren(nn.Module):
    """A network of sines, initialized as in arXiv 2006.09661. The factor of 30 is not in the parameters."""

    hidden_widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        first_init = nn.initializers.variance_scaling(1 / (3 * x.shape[-1]), "fan_in", "uniform")
        hidden_init = nn.initializers.variance_scaling(2 / 30**2, "fan_in", "uniform")
        for index, width in enumerate(self.hidden_widths):
            x = jnp.sin(30 * nn.Dense(width, kernel_init=hidden_init if index else first_init)(x))
        return nn.Dense(1, kernel_init=hidden_init)(x)[:, 0]


def _create_siren_workload(model: Siren, coordinates: np.ndarray, values: np.ndarray, batch_size: int) -> Workload:
    """Fit `values`. The error is the mean squared error over all of them."""
    data = coordinates, values
    return _create_mse_workload(model, data, data, step_count=1000, batch_size=batch_size)


def create_siren_image_workload() -> Workload:
    """Fit a 64 × 64 grayscale crop of scikit-learn's `china.jpg`."""
    pixels = load_sample_image("china.jpg")[100:356:4, 100:356:4].mean(-1) / 127.5 - 1
    coordinates = np.stack(np.meshgrid(*[np.linspace(-1, 1, 64)] * 2, indexing="ij"), axis=-1)
    return _create_siren_workload(Siren((48, 48, 48)), coordinates.reshape(-1, 2), pixels.ravel(), batch_size=256)


def create_siren_signal_workload() -> Workload:
    """Fit an amplitude-modulated chirp."""
    times = np.linspace(-1, 1, 2048)
    signal = np.sin(40 * (times + 1) ** 2) * (0.6 + 0.4 * np.cos(9 * times))
    return _create_siren_workload(Siren((32, 32)), times[:, None], signal, batch_size=128)


class Mlp(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return apply_mlp(x, *self.widths, activation=nn.leaky_relu)


def create_gan_workload() -> Workload:
    """Train a non-saturating GAN on a ring of eight Gaussians, with simultaneous updates of both networks.

    The error is the number of modes that have less than 1% of the samples within three standard deviations, plus a
    fraction of 1 for the samples that are near no mode.
    """
    angles = np.arange(8) * np.pi / 4
    centers = np.float32(2 * np.stack([np.cos(angles), np.sin(angles)], axis=-1))
    mode_std = 0.05
    generator, discriminator = Mlp((64, 64, 2)), Mlp((64, 64, 1))
    init_generator = create_initializer(generator, jnp.zeros((1, 8)))
    init_discriminator = create_initializer(discriminator, jnp.zeros((1, 2)))

    def sample_batch(rng: np.random.Generator, count: int = 128) -> Any:
        real_points = centers[rng.integers(8, size=count)] + mode_std * rng.standard_normal((count, 2), np.float32)
        return real_points, rng.standard_normal((count, 8), np.float32)

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        real_points, latents = batch
        fake_points = generator.apply({"params": params["generator"]}, latents)
        variables = {"params": params["discriminator"]}
        real_loss = nn.softplus(-discriminator.apply(variables, real_points))
        fake_loss = nn.softplus(discriminator.apply(variables, jax.lax.stop_gradient(fake_points)))
        generator_loss = nn.softplus(-discriminator.apply(jax.lax.stop_gradient(variables), fake_points))
        return (real_loss + fake_loss + generator_loss).mean()

    def compute_error(params: Any, batch: Any) -> jax.Array:
        fake_points = generator.apply({"params": params["generator"]}, batch[1])
        mode_fractions = (jnp.linalg.norm(fake_points[:, None] - centers, axis=-1) < 3 * mode_std).mean(0)
        return (mode_fractions < 0.01).sum() + 0.999 * (1 - mode_fractions.sum())

    return Workload(
        STEP_COUNT,
        lambda seed: {"generator": init_generator(seed), "discriminator": init_discriminator(seed + 100)},
        compute_loss,
        sample_batch,
        sample_batch(np.random.default_rng(10**6), 4096),
        compute_error,
    )
