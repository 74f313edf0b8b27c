"""Train a Linen CNN with BatchNorm on scikit-learn's handwritten digits, through `TrainState`.

python examples/digits.py                    compare five optimizers and plot digits.png
python examples/digits.py --optimizer lamb   train with one optimizer
"""

import argparse
import time
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.training import train_state
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxopt_lite as jo

BATCH_SIZE = 64
# The peak learning rate and the other arguments of each optimizer.
HYPERPARAMETERS = {
    "sgd": (0.1, {"momentum": 0.9, "nesterov": True, "weight_decay": 5e-4}),
    "adam": (3e-3, {}),
    "adamw": (3e-3, {"weight_decay": 0.1}),
    "lamb": (2e-2, {}),
}
OPTIMIZER_NAMES = ["auto", *HYPERPARAMETERS]


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for features, stride in ((16, 1), (32, 2), (64, 2)):
            x = nn.Conv(features, (3, 3), stride, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class TrainState(train_state.TrainState):
    batch_stats: Any


class TrainingHistory(NamedTuple):
    losses: list[float]
    accuracies: list[float]
    seconds: float


def load_dataset() -> list[Any]:
    """Return training images, test images, training labels and test labels."""
    digits: Any = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    return train_test_split(images, digits.target, test_size=0.2, random_state=0, stratify=digits.target)


def compute_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(nn.log_softmax(logits), labels[:, None], axis=1).mean()


@partial(jax.jit, donate_argnums=0)
def train_step(state: TrainState, images: jax.Array, labels: jax.Array) -> tuple[TrainState, jax.Array]:
    def compute_loss(params: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, new_variables = state.apply_fn(variables, images, train=True, mutable="batch_stats")
        return compute_cross_entropy(logits, labels), new_variables

    (loss, new_variables), grads = jax.value_and_grad(compute_loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **new_variables), loss


@jax.jit
def compute_accuracy(state: TrainState, images: jax.Array, labels: jax.Array) -> jax.Array:
    logits = state.apply_fn({"params": state.params, "batch_stats": state.batch_stats}, images, train=False)
    return (logits.argmax(1) == labels).mean()


def create_optimizer(name: str, step_count: int) -> jo.GradientTransformation:
    if name == "auto":
        return jo.auto(step_count, pretrained=False)
    learning_rate, optimizer_options = HYPERPARAMETERS[name]
    schedule = jo.schedules.warmup_cosine(learning_rate, warmup_steps=step_count // 15, total_steps=step_count)
    # Weight decay applies only to the kernels, not to BatchNorm's scales or to biases.
    return jo.optimizer(name, schedule, clip_norm=1.0, **optimizer_options)


def train_model(optimizer_name: str, epoch_count: int = 15) -> TrainingHistory:
    images, test_images, labels, test_labels = load_dataset()
    batch_count = len(images) // BATCH_SIZE
    tx = create_optimizer(optimizer_name, epoch_count * batch_count)
    variables = CNN().init(jax.random.key(0), images[:1], train=False)
    state = TrainState.create(apply_fn=CNN().apply, tx=tx, **variables)

    rng = np.random.default_rng(0)
    losses = []
    accuracies = []
    start_time = time.perf_counter()
    progress_bar = trange(epoch_count, desc=f"{optimizer_name:5}", unit="epoch")
    for _ in progress_bar:
        shuffled_indices = rng.permutation(len(images))[: batch_count * BATCH_SIZE]
        total_loss = 0.0
        for indices in shuffled_indices.reshape(batch_count, BATCH_SIZE):
            state, loss = train_step(state, images[indices], labels[indices])
            total_loss += float(loss)
        losses.append(total_loss / batch_count)
        accuracies.append(float(compute_accuracy(state, test_images, test_labels)))
        progress_bar.set_postfix(loss=losses[-1], lr=float(jo.metrics(state.opt_state)["learning_rate"]))
    return TrainingHistory(losses, accuracies, time.perf_counter() - start_time)


def plot_histories(histories: dict[str, TrainingHistory], path: str) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2)
    for name, history in histories.items():
        epochs = range(1, len(history.losses) + 1)
        loss_axes.semilogy(epochs, history.losses, label=name)
        accuracy_axes.plot(epochs, history.accuracies)
    loss_axes.set(xlabel="epoch", ylabel="training loss")
    accuracy_axes.set(xlabel="epoch", ylabel="test accuracy", ylim=(0.8, 1))
    loss_axes.legend()
    figure.savefig(path, dpi=120)


def main(argv: list[str] | None = None) -> dict[str, TrainingHistory]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--optimizer", choices=OPTIMIZER_NAMES)
    parser.add_argument("--plot", default="digits.png")
    options = parser.parse_args(argv)
    optimizer_names = [options.optimizer] if options.optimizer else OPTIMIZER_NAMES
    histories = {name: train_model(name) for name in optimizer_names}
    print("\noptimizer  training loss  test accuracy  seconds")
    for name, history in histories.items():
        print(f"{name:9}  {history.losses[-1]:13.4f}  {history.accuracies[-1]:13.1%}  {history.seconds:7.1f}")
    if not options.optimizer:
        plot_histories(histories, options.plot)
        print(f"\nSaved the learning curves to {options.plot}")
    return histories


if __name__ == "__main__":
    main()
