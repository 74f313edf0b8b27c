"""Tune one hyperparameter on one-layer transformers of several widths, for runs of several lengths.

The hyperparameter is `scale` for `auto`, and the learning rate for AdamW. `adamw_by_width` follows the manual's recipe
for a wider model: it divides the learning rate of the weights by the width ratio.
"""

import argparse
from typing import Any

from markdown_table import print_header, print_row
from trainer import create_trainer
from tune_adamw import Hyperparameters, search_hyperparameters
from workloads.text import Decoder, create_next_byte_workload

import jaxopt_lite as jo

DEFAULT_SIZES = ["32x200", "32x2000", "32x20000", "128x200", "128x2000", "512x200"]
INITIAL_VALUES = {"auto": 1.0, "adamw": 2**-6, "adamw_by_width": 2**-6}
"""The value at which the search starts, by optimizer."""
BASE_WIDTH = 32


def create_optimizer(name: str, tuned_value: Any, step_count: Any, width: int) -> Any:
    if name == "auto":
        return jo.auto(step_count, pretrained=False, scale=tuned_value)
    width_ratio = width / BASE_WIDTH if name == "adamw_by_width" else 1

    def create_schedule(leaf: jo.Leaf) -> jo.Schedule:
        peak = tuned_value / width_ratio if leaf.role == "weight" else tuned_value
        return jo.schedules.warmup_cosine(peak, warmup_steps=step_count // 10, total_steps=step_count)

    return jo.optimizer("adamw", jo.per_leaf(create_schedule), clip_norm=1.0, b2=0.99)


def measure_losses(optimizer_name: str, width: int, step_count: int) -> dict[float, float]:
    """Return the final validation loss for each value that the search evaluates."""
    workload = create_next_byte_workload(Decoder(width, 1), step_count, batch_size=16, context_length=32)
    train = create_trainer(workload, lambda value, steps: create_optimizer(optimizer_name, value, steps, width))
    # `scale` is searched on the learning rate's grid, the powers of 2.
    trial_losses = search_hyperparameters(
        lambda trial: train(trial.learning_rate, step_count, seed=0).loss,
        Hyperparameters(learning_rate=INITIAL_VALUES[optimizer_name]),
        [["learning_rate"]],
    )
    return {trial.learning_rate: loss for trial, loss in trial_losses.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=DEFAULT_SIZES, help="as WIDTHxSTEPS")
    parser.add_argument("--optimizer", choices=INITIAL_VALUES, default="auto")
    options = parser.parse_args(argv)
    initial_value = INITIAL_VALUES[options.optimizer]
    print_header(["width", "steps", "best value", "best loss", f"loss at {initial_value:g}"])
    for size in options.sizes:
        width, step_count = map(int, size.split("x"))
        losses = measure_losses(options.optimizer, width, step_count)
        best_value = min(losses, key=losses.__getitem__)
        loss_cells = [f"{losses[value]:.3f}" for value in (best_value, initial_value)]
        print_row([str(width), f"{step_count:,}", f"{best_value:g}", *loss_cells])


if __name__ == "__main__":
    main()
