"""Compare the final error of `auto` with that of a tuned AdamW on the robustness workloads, and print a table.

A workload passes if `auto`'s mean error is at most 1.5 times AdamW's, or below 0.001 of the initial error. The GAN
passes only if every seed finds all eight modes.
"""

import argparse

import numpy as np
import tune_adamw
from markdown_table import format_mean_and_std, print_header, print_row
from trainer import EVALUATION_SEEDS, create_trainer
from workloads import ROBUSTNESS, Workload, format_workload_name

import jaxopt_lite as jo


def compute_initial_error(workload: Workload) -> float:
    return np.mean([workload.evaluate_params(workload.init_params(seed)) for seed in EVALUATION_SEEDS])


def measure_row(workload_name: str, options: argparse.Namespace) -> list[str]:
    workload = ROBUSTNESS[workload_name]()
    baseline = tune_adamw.load_or_tune_baseline(workload_name, options.scale, options.baseline_directory)
    adamw_errors = baseline.losses_by_step_count[baseline.step_count]
    train = create_trainer(workload, lambda _, step_count: jo.auto(step_count, pretrained=False))
    auto_errors = [train((), baseline.step_count, seed).loss for seed in EVALUATION_SEEDS]
    initial_error = compute_initial_error(workload)
    if workload_name == "gan":
        has_passed = max(auto_errors) < 1
    else:
        has_passed = np.mean(auto_errors) <= max(1.5 * np.mean(adamw_errors), 1e-3 * initial_error)
    error_cells = [f"{initial_error:.4g}", format_mean_and_std(adamw_errors), format_mean_and_std(auto_errors)]
    return [format_workload_name(workload_name), *error_cells, "yes" if has_passed else "no"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=ROBUSTNESS, default=list(ROBUSTNESS))
    tune_adamw.add_baseline_options(parser)
    options = parser.parse_args(argv)
    print_header(["workload", "initial error", "tuned AdamW", "auto", "passes"])
    for workload_name in options.workloads:
        print_row(measure_row(workload_name, options))


if __name__ == "__main__":
    main()
