"""Train on text in which some batches are corrupted, with and without `skip_spikes`. Prints validation losses."""

import argparse
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from markdown_table import format_mean_and_std, print_header, print_row
from trainer import EVALUATION_SEEDS, create_trainer
from workloads import Workload
from workloads.text import Decoder, create_next_byte_workload

import jaxopt_lite as jo

LEARNING_RATE = 2**-6


def corrupt_batches(workload: Workload, fraction: float) -> Workload:
    """Fill a `fraction` of the batches with one repeated byte, like a file of padding."""

    def sample_batch(rng: np.random.Generator) -> np.ndarray:
        batch = workload.sample_batch(rng)
        is_corrupted = rng.random() < fraction
        fill_byte = rng.integers(256)
        return np.full_like(batch, fill_byte) if is_corrupted else batch

    return workload._replace(sample_batch=sample_batch)


def create_adamw(learning_rate: Any, step_count: Any, clip_norm: float | None, skip_spikes: bool) -> Any:
    schedule = jo.schedules.warmup_cosine(learning_rate, warmup_steps=step_count // 10, total_steps=step_count)
    tx = jo.optimizer("adamw", schedule, clip_norm=clip_norm, b2=0.99)
    return jo.skip_spikes(tx) if skip_spikes else tx


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--shares", dest="corrupted_fractions", nargs="+", type=float, default=[0, 0.02, 0.1])
    options = parser.parse_args(argv)
    print_header(["corrupted batches", "AdamW", "with clipping", "with `skip_spikes`", "with both"])
    for fraction in options.corrupted_fractions:
        workload = create_next_byte_workload(Decoder(32, 1), options.steps, batch_size=16, context_length=32)
        workload = corrupt_batches(workload, fraction)
        cells = []
        for skip_spikes, clip_norm in product((False, True), (None, 1.0)):
            train = create_trainer(workload, partial(create_adamw, clip_norm=clip_norm, skip_spikes=skip_spikes))
            losses = [train(LEARNING_RATE, options.steps, seed).loss for seed in EVALUATION_SEEDS]
            cells.append(format_mean_and_std(losses))
        print_row([f"{fraction:.0%}", *cells])


if __name__ == "__main__":
    main()
