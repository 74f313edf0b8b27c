"""Tune Optax's AdamW for each workload, store its hyperparameters and losses, and print them as a table.

The optimizer clips the global gradient norm to 1, decays only weights and embeddings, and has a schedule that warms up
and then decays to 0. The search is coordinate descent on a grid: it changes one hyperparameter while the final
validation loss on seed 0 decreases, and ends when no single change lowers that loss. The large and the pretrained
models are too expensive for that, so after one round only their learning rate changes. The best hyperparameters then
train on other seeds for several step counts. A workload with a stored baseline is not tuned again.
"""

import argparse
import json
import math
import platform
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from markdown_table import format_mean_and_std, print_header, print_row
from trainer import EVALUATION_SEEDS, TrainingResult, cache_losses, create_trainer
from workloads import ROBUSTNESS, SMALL, WORKLOADS, format_workload_name

import jaxopt_lite as jo

STEP_COUNT_FRACTIONS = (0.5, 1.0)
BASELINE_DIRECTORY = Path(__file__).with_name("baselines")


class Hyperparameters(NamedTuple):
    learning_rate: float = 2**-7
    b1: float = 0.8
    b2: float = 0.99
    weight_decay: float = 0.1
    warmup_fraction: float = 0.1
    cosine_decay: bool = False
    """If false, the learning rate decays linearly."""


_JSON_KEYS = ("rate", "b1", "b2", "decay", "warmup", "cosine")
"""The key in a baseline file of each field of `Hyperparameters`."""


class Baseline(NamedTuple):
    hyperparameters: Hyperparameters
    trial_count: int
    losses_by_step_count: dict[int, list[float]]
    """The final validation loss for each of `EVALUATION_SEEDS`."""
    python_version: str

    @property
    def step_count(self) -> int:
        return max(self.losses_by_step_count)


INITIAL_HYPERPARAMETERS = {
    "large": Hyperparameters(learning_rate=2**-8, weight_decay=0.3),
    "largest": Hyperparameters(learning_rate=2**-9, b2=0.95, weight_decay=0.3, warmup_fraction=0.25),
    "friedman_mlp": Hyperparameters(learning_rate=2**-4, weight_decay=0.01),
    "siren_image": Hyperparameters(learning_rate=2**-11),
    "siren_signal": Hyperparameters(learning_rate=2**-11),
    "gan": Hyperparameters(learning_rate=2**-9, b1=0.6),
    "distilgpt2": Hyperparameters(learning_rate=2**-12),
    "minilm": Hyperparameters(learning_rate=2**-12),
    "minilm_lora": Hyperparameters(learning_rate=2**-8),
}
"""For workloads whose optimum is far from the defaults. At a far too high learning rate, losses do not rank trials."""

GRIDS: dict[str, list[Any]] = {
    "learning_rate": [2.0**exponent for exponent in range(-16, 8)],
    "b1": [0.0, 0.6, 0.8, 0.9, 0.95, 0.98],
    "b2": [0.8, 0.9, 0.95, 0.99, 0.999],
    "weight_decay": [0.0, 0.01, 0.1, 0.3, 1.0, 3.0],
    "warmup_fraction": [0.0, 0.03, 0.1, 0.25, 0.5, 0.75],
    "cosine_decay": [False, True],
}


def create_adamw(hyperparameters: Hyperparameters, step_count: Any) -> Any:
    learning_rate, b1, b2, weight_decay, warmup_fraction, cosine_decay = hyperparameters
    warmup_steps = jnp.round(warmup_fraction * step_count)
    cosine_schedule = jo.schedules.warmup_cosine(learning_rate, warmup_steps=warmup_steps, total_steps=step_count)
    linear_schedule = jo.schedules.warmup_stable_decay(
        learning_rate, warmup_steps=warmup_steps, decay_steps=step_count - warmup_steps, total_steps=step_count
    )

    def get_learning_rate(step: jax.Array) -> jax.Array:
        return jnp.where(cosine_decay, cosine_schedule(step), linear_schedule(step))

    adamw = optax.adamw(get_learning_rate, b1, b2, weight_decay=weight_decay, mask=jo.decay_mask)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def search_hyperparameters(
    compute_loss: Callable[[Hyperparameters], float],
    initial: Hyperparameters,
    rounds: Sequence[Iterable[str]] = (GRIDS,),
    journal_path: Path | None = None,
) -> dict[Hyperparameters, float]:
    """Run coordinate descent from `initial`, and return the loss of every trial.

    Each element of `rounds` names the hyperparameters to change. The last one repeats until a round changes nothing.
    """
    trial_losses = {}
    get_cached_loss = cache_losses(lambda *values: compute_loss(Hyperparameters(*values)), journal_path)

    def evaluate_trial(trial: Hyperparameters) -> float:
        trial_losses[trial] = get_cached_loss(*trial)
        return trial_losses[trial]

    best = initial
    for names in chain(rounds, repeat(rounds[-1])):
        previous_best = best
        for name in names:
            best = _search_coordinate(evaluate_trial, best, name)
        if best == previous_best:
            break
    if not math.isfinite(trial_losses[best]):
        raise RuntimeError(f"Training diverged at {best} and at all adjacent grid points.")
    return trial_losses


def _search_coordinate(
    evaluate_trial: Callable[[Hyperparameters], float], initial: Hyperparameters, name: str
) -> Hyperparameters:
    """Increase the hyperparameter `name` while the loss decreases. If the first increase fails, decrease it instead."""
    grid = GRIDS[name]
    index = grid.index(getattr(initial, name))
    best = initial
    for values in (grid[index + 1 :], reversed(grid[:index])):
        for value in values:
            trial = best._replace(**{name: value})
            if evaluate_trial(best) <= evaluate_trial(trial):
                break
            best = trial
        if best != initial:
            break
    return best


def tune_baseline(workload_name: str, scale: float, journal_path: Path) -> dict[str, Any]:
    """Return the contents of a baseline file."""
    workload = WORKLOADS[workload_name]()
    train = create_trainer(workload, create_adamw)
    full_step_count = round(workload.step_count * scale)
    trial_losses = search_hyperparameters(
        lambda trial: train(trial, full_step_count, seed=0).loss,
        INITIAL_HYPERPARAMETERS.get(workload_name, Hyperparameters()),
        [GRIDS] if workload_name in SMALL | ROBUSTNESS else [GRIDS, ["learning_rate"]],
        journal_path,
    )
    best = min(trial_losses, key=trial_losses.__getitem__)
    step_counts = [round(full_step_count * fraction) for fraction in STEP_COUNT_FRACTIONS]
    return {
        # The text workloads train on Python's standard library, which differs between versions.
        "versions": {"python": platform.python_version(), "jax": jax.__version__, "optax": optax.__version__},
        "settings": dict(zip(_JSON_KEYS, best, strict=True)),
        "trials": len(trial_losses),
        "losses": {str(count): [train(best, count, seed).loss for seed in EVALUATION_SEEDS] for count in step_counts},
    }


def load_or_tune_baseline(workload_name: str, scale: float = 1, directory: Path = BASELINE_DIRECTORY) -> Baseline:
    """Tune the workload if `directory` has no baseline for it. An interrupted search resumes from its journal."""
    path = directory / (f"{workload_name}.json" if scale == 1 else f"{workload_name}_{scale:g}.json")
    if not path.exists():
        journal_path = path.with_suffix(".jsonl")
        record = tune_baseline(workload_name, scale, journal_path)
        path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        journal_path.unlink()
    record = json.loads(path.read_text(encoding="utf-8"))
    return Baseline(
        hyperparameters=Hyperparameters(*(record["settings"][key] for key in _JSON_KEYS)),
        trial_count=record["trials"],
        losses_by_step_count={int(step_count): losses for step_count, losses in record["losses"].items()},
        python_version=record["versions"]["python"],
    )


def get_final_losses(workload_name: str, baseline: Baseline, train: Callable[..., TrainingResult]) -> list[float]:
    """Return the losses of the baseline's full-length runs, and repeat those runs if the training text may differ.

    The text depends on Python's version, and for `largest` also on the versions of several packages.
    """
    if baseline.python_version == platform.python_version() and workload_name != "largest":
        return baseline.losses_by_step_count[baseline.step_count]
    return [train(baseline.hyperparameters, baseline.step_count, seed).loss for seed in EVALUATION_SEEDS]


def format_row(workload_name: str, baseline: Baseline) -> list[str]:
    *numeric_values, cosine_decay = baseline.hyperparameters
    loss_cells = [format_mean_and_std(losses) for losses in baseline.losses_by_step_count.values()]
    missing_cells = [""] * (len(STEP_COUNT_FRACTIONS) - len(loss_cells))
    return [
        format_workload_name(workload_name),
        str(baseline.step_count),
        str(baseline.trial_count),
        *(f"{value:.3g}" for value in numeric_values),
        "cosine" if cosine_decay else "linear",
        *missing_cells,
        *loss_cells,
    ]


def add_baseline_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scale", type=float, default=1.0, help="multiplier for the step count of every run")
    parser.add_argument("--store", dest="baseline_directory", type=Path, default=BASELINE_DIRECTORY)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(SMALL))
    add_baseline_options(parser)
    options = parser.parse_args(argv)
    hyperparameter_columns = ["learning rate", "b1", "b2", "weight decay", "warmup", "schedule"]
    print_header(["workload", "steps", "trials", *hyperparameter_columns, "loss of a run half as long", "loss"])
    for workload_name in options.workloads:
        baseline = load_or_tune_baseline(workload_name, options.scale, options.baseline_directory)
        print_row(format_row(workload_name, baseline))


if __name__ == "__main__":
    main()
