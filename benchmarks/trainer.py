"""Train a workload, and measure the run's duration and final validation loss."""

import json
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import Workload

import jaxopt_lite as jo

EVALUATION_SEEDS = (1, 2, 3)
"""The seeds of reported results. Hyperparameters are tuned on seed 0."""


class TrainingResult(NamedTuple):
    seconds: float
    loss: float


def cache_losses(compute_loss: Callable[..., float], journal_path: Path | None) -> Callable[..., float]:
    """Memoize `compute_loss` by its numeric arguments, also in `journal_path` if it is set. NaN becomes `inf`."""
    losses = {}
    if journal_path and journal_path.exists():
        records = map(json.loads, journal_path.read_text(encoding="utf-8").splitlines())
        losses = {tuple(arguments): loss for *arguments, loss in records}

    def get_loss(*arguments: float) -> float:
        if arguments not in losses:
            loss = compute_loss(*arguments)
            losses[arguments] = loss if math.isfinite(loss) else math.inf
            if journal_path:
                journal_path.parent.mkdir(exist_ok=True)
                with journal_path.open("a", encoding="utf-8") as file:
                    print(json.dumps([*arguments, losses[arguments]]), file=file)
        return losses[arguments]

    return get_loss


def create_trainer(
    workload: Workload, create_tx: Callable[[Any, Any], Any], get_eval_params: Callable[..., Any] = jo.eval_params
) -> Callable[..., TrainingResult]:
    """Return `train(hyperparameters, step_count, seed)`, which trains with `create_tx(hyperparameters, step_count)`.

    `hyperparameters` and `step_count` are traced, so all calls share one compiled step.
    """

    @partial(jax.jit, donate_argnums=0)
    def train_step(carry: Any, batch: Any, hyperparameters: Any, step_count: Any) -> Any:
        params, state = carry
        tx = create_tx(hyperparameters, step_count)
        updates, state = tx.update(jax.grad(workload.compute_loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    def train(hyperparameters: Any, step_count: int, seed: int) -> TrainingResult:
        tx = create_tx(hyperparameters, step_count)
        params = workload.init_params(seed)
        rng = np.random.default_rng(seed)
        batches = [workload.sample_batch(rng) for _ in range(step_count)]
        # Some of Optax's states alias the buffers of `params`, and a buffer cannot be donated twice.
        carry = jax.block_until_ready((params, jax.tree.map(jnp.copy, tx.init(params))))
        traced_arguments = jax.tree.map(jnp.float32, hyperparameters), jnp.int32(step_count)
        start_time = time.perf_counter()
        for batch in batches:
            carry = train_step(carry, batch, *traced_arguments)
        params, state = jax.block_until_ready(carry)
        seconds = time.perf_counter() - start_time
        return TrainingResult(seconds, workload.evaluate_params(get_eval_params(tx, state, params)))

    return train
