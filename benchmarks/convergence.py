"""Measure the steps and time that optimizers need to reach the final validation loss of a tuned AdamW. Prints a table.

The baseline is Optax's AdamW with the hyperparameters from tune_adamw.py. Each candidate trains on the same seeds, with
a schedule that spans the whole run. The step count changes by factors of √2 until two runs bracket the target loss, and
the required step count is interpolated between them. A run of that length is then timed alternately with AdamW,
excluding compilation.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optax
import tune_adamw
from markdown_table import print_header, print_row
from matplotlib.figure import Figure
from trainer import EVALUATION_SEEDS, cache_losses, create_trainer
from tune_adamw import Hyperparameters
from workloads import FROM_SCRATCH, HELD_OUT, SMALL, format_workload_name

import jaxopt_lite as jo

MIN_EXPONENT = -8
"""A run with exponent `n` has `√2**n` times the step count of the baseline."""


class Candidate(NamedTuple):
    create_tx: Callable[[Hyperparameters, Any], Any]
    """Takes the hyperparameters and the step count. It may read only `learning_rate` and `weight_decay`."""
    is_tuned: bool = False
    initial_exponent: int = 0
    max_exponent: int = 0
    get_eval_params: Callable[[Any, Any, Any], Any] = jo.eval_params


class Speedup(NamedTuple):
    """The baseline's cost divided by a candidate's. Both are `None` if the longest run did not reach the target."""

    steps: float | None
    time: float | None


def _create_linear_schedule(peak: Any, step_count: Any) -> Any:
    warmup_steps = step_count // 10
    return jo.schedules.warmup_stable_decay(
        peak, warmup_steps=warmup_steps, decay_steps=step_count - warmup_steps, total_steps=step_count
    )


def _create_named_optimizer(name: str, hyperparameters: Hyperparameters, step_count: Any) -> Any:
    if name == "schedule_free_adamw":
        schedule = jo.schedules.warmup(hyperparameters.learning_rate, step_count // 10)
    else:
        schedule = _create_linear_schedule(hyperparameters.learning_rate, step_count)
    return jo.optimizer(name, schedule, clip_norm=1.0, weight_decay=hyperparameters.weight_decay)


def _create_optax_prodigy(_: Hyperparameters, step_count: Any) -> Any:
    schedule = _create_linear_schedule(1.0, step_count)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.prodigy(schedule))


def _create_optax_schedule_free(_: Hyperparameters, step_count: Any) -> Any:
    schedule = jo.schedules.warmup(0.0025, step_count // 10)  # Optax's default learning rate.
    return optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.schedule_free_adamw(schedule))


CANDIDATES = {
    "auto": Candidate(lambda _, step_count: jo.auto(step_count, pretrained=False), initial_exponent=-2, max_exponent=2),
    **{
        name: Candidate(partial(_create_named_optimizer, name), is_tuned=True, initial_exponent=-1)
        for name in ("muon", "shampoo", "soap", "schedule_free_adamw")
    },
    "Optax prodigy": Candidate(_create_optax_prodigy),
    "Optax schedule-free": Candidate(
        _create_optax_schedule_free,
        get_eval_params=lambda _, state, params: optax.contrib.schedule_free_eval_params(state[1], params),
    ),
}
DEFAULT_CANDIDATES = ["auto", "muon", "Optax prodigy", "Optax schedule-free"]


def find_steps_to_target(
    target_loss: float, compute_loss: Callable[[int], float], step_counts: list[int], initial_index: int
) -> float | None:
    """Return the step count at which the loss equals `target_loss`, interpolated on a log-log scale.

    Return `step_counts[0]` if the shortest run reaches the target, and `None` if the longest does not.
    """
    index = initial_index
    while compute_loss(step_counts[index]) > target_loss:
        index += 1
        if index == len(step_counts):
            return None
    while index > 0 and compute_loss(step_counts[index - 1]) <= target_loss:
        index -= 1
    if index == 0:
        return step_counts[0]
    lower_count, upper_count = step_counts[index - 1 : index + 1]
    lower_log_ratio = math.log(compute_loss(lower_count) / target_loss)
    upper_log_ratio = math.log(compute_loss(upper_count) / target_loss)
    if not math.isfinite(lower_log_ratio):
        return upper_count
    fraction = lower_log_ratio / (lower_log_ratio - upper_log_ratio)
    return lower_count * (upper_count / lower_count) ** fraction


class ConvergenceBenchmark:
    """Compares candidates with the baseline of one workload."""

    def __init__(self, workload_name: str, options: argparse.Namespace) -> None:
        self.workload_name = workload_name
        self.options = options
        self.workload = FROM_SCRATCH[workload_name]()
        self.baseline = tune_adamw.load_or_tune_baseline(workload_name, options.scale, options.baseline_directory)
        self.train_adamw = create_trainer(self.workload, tune_adamw.create_adamw)
        self.target_loss = np.mean(tune_adamw.get_final_losses(workload_name, self.baseline, self.train_adamw))

    def measure_speedup(self, candidate_name: str) -> Speedup:
        candidate = CANDIDATES[candidate_name]
        train = create_trainer(self.workload, candidate.create_tx, candidate.get_eval_params)
        compute_loss = self._create_cached_loss(candidate_name, train)
        exponents = range(MIN_EXPONENT, candidate.max_exponent + 1)
        step_counts = [max(1, round(self.baseline.step_count * 2 ** (exponent / 2))) for exponent in exponents]
        initial_index = exponents.index(candidate.initial_exponent)

        hyperparameters = Hyperparameters(self.baseline.hyperparameters.learning_rate)
        if candidate.is_tuned:
            tuned_names = ["learning_rate"] if self.workload_name in SMALL else ["learning_rate", "weight_decay"]
            trial_losses = tune_adamw.search_hyperparameters(
                lambda trial: compute_loss(trial, step_counts[initial_index], 0), hyperparameters, [tuned_names]
            )
            hyperparameters = min(trial_losses, key=trial_losses.__getitem__)

        def compute_mean_loss(step_count: int) -> float:
            return np.mean([compute_loss(hyperparameters, step_count, seed) for seed in EVALUATION_SEEDS])

        required_steps = find_steps_to_target(self.target_loss, compute_mean_loss, step_counts, initial_index)
        if required_steps is None:
            return Speedup(None, None)
        time_speedup = None
        if self.options.timings:
            time_speedup = self._measure_time_speedup(partial(train, hyperparameters), round(required_steps))
        return Speedup(self.baseline.step_count / required_steps, time_speedup)

    def _create_cached_loss(self, candidate_name: str, train: Callable[..., Any]) -> Callable[..., float]:
        """Return `compute_loss(hyperparameters, step_count, seed)`."""
        journal_path = None
        if self.options.journal_directory:
            file_name = f"{self.workload_name} {candidate_name} {self.baseline.step_count}.jsonl"
            journal_path = self.options.journal_directory / file_name

        def compute_loss(learning_rate: float, weight_decay: float, step_count: int, seed: int) -> float:
            return train(Hyperparameters(learning_rate, weight_decay=weight_decay), step_count, seed).loss

        get_loss = cache_losses(compute_loss, journal_path)
        return lambda trial, step_count, seed: get_loss(trial.learning_rate, trial.weight_decay, step_count, seed)

    def _measure_time_speedup(self, train_candidate: Callable[..., Any], candidate_steps: int) -> float:
        train_adamw = partial(self.train_adamw, self.baseline.hyperparameters)
        for train in (train_adamw, train_candidate):
            train(step_count=1, seed=0)  # Compiles the step.
        # AdamW's step time is constant, so a quarter of its run is timed and extrapolated.
        adamw_steps = max(1, self.baseline.step_count // 4)
        time_ratios = [
            train_adamw(adamw_steps, seed=0).seconds / train_candidate(candidate_steps, seed=0).seconds
            for _ in range(self.options.timings)
        ]
        return statistics.median(time_ratios) * self.baseline.step_count / adamw_steps


def print_speedups(title: str, speedups: list[Speedup]) -> None:
    cells = [" / ".join(f"{ratio:.2f}" for ratio in speedup if ratio) or "not reached" for speedup in speedups]
    print_row([title, *cells])


def compute_geometric_mean(speedups: list[Speedup]) -> Speedup:
    columns = zip(*speedups, strict=True)
    return Speedup(*(statistics.geometric_mean(ratios) if all(ratios) else None for ratios in columns))


def plot_speedups(speedups: dict[str, dict[str, Speedup]], candidate_names: list[str], path: str) -> None:
    """`speedups` is indexed by workload name, then by candidate name."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.subplots()
    bar_width = 0.8 / len(candidate_names)
    for index, candidate_name in enumerate(candidate_names):
        positions = np.arange(len(speedups)) + (index - (len(candidate_names) - 1) / 2) * bar_width
        heights = [row[candidate_name].steps or 0 for row in speedups.values()]
        axes.bar(positions, heights, bar_width, label=candidate_name)
    axes.axhline(1, color="gray", linewidth=0.8)
    axes.set_xticks(range(len(speedups)), [format_workload_name(name, "\n") for name in speedups], fontsize=8)
    axes.set(ylabel="step speedup over tuned AdamW", xlabel="No bar: target loss not reached in AdamW's step count")
    axes.legend(ncols=2)
    figure.savefig(path, dpi=90)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=FROM_SCRATCH, default=list(SMALL))
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=DEFAULT_CANDIDATES)
    tune_adamw.add_baseline_options(parser)
    parser.add_argument("--journal", dest="journal_directory", type=Path, help="record each run's loss, for resuming")
    parser.add_argument("--timings", type=int, default=3, help="number of timed runs of each candidate")
    parser.add_argument("--plot", help="path of the bar chart")
    options = parser.parse_args(argv)

    print_header(["step speedup / time speedup", *options.candidates])
    speedups = {}
    for workload_name in options.workloads:
        benchmark = ConvergenceBenchmark(workload_name, options)
        speedups[workload_name] = {name: benchmark.measure_speedup(name) for name in options.candidates}
        print_speedups(format_workload_name(workload_name), list(speedups[workload_name].values()))
    held_out_rows = [row for workload_name, row in speedups.items() if workload_name in HELD_OUT]
    for title, rows in (("geometric mean", list(speedups.values())), ("geometric mean, held out", held_out_rows)):
        if rows:
            means = [compute_geometric_mean([row[name] for row in rows]) for name in options.candidates]
            print_speedups(f"**{title}**", means)
    if options.plot:
        plot_speedups(speedups, options.candidates, options.plot)


if __name__ == "__main__":
    main()
