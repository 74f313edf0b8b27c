"""Compare `auto` with tune_adamw.py's baseline on pretrained models, at equal steps. Downloads the models."""

import argparse

import tune_adamw
from markdown_table import format_mean_and_std, print_header, print_row
from trainer import EVALUATION_SEEDS, create_trainer
from workloads import PRETRAINED

import jaxopt_lite as jo


def measure_row(workload_name: str) -> list[str]:
    workload = PRETRAINED[workload_name]()
    baseline = tune_adamw.load_or_tune_baseline(workload_name)
    train_auto = create_trainer(workload, lambda _, step_count: jo.auto(step_count, pretrained=True))
    train_adamw = create_trainer(workload, tune_adamw.create_adamw)
    auto_losses = [train_auto((), workload.step_count, seed).loss for seed in EVALUATION_SEEDS]
    adamw_losses = tune_adamw.get_final_losses(workload_name, baseline, train_adamw)
    return [
        workload_name,
        str(workload.step_count),
        f"{baseline.hyperparameters.learning_rate:.2g}",
        format_mean_and_std(adamw_losses),
        format_mean_and_std(auto_losses),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=PRETRAINED, default=list(PRETRAINED))
    options = parser.parse_args(argv)
    print_header(["workload", "steps", "AdamW's best learning rate", "loss of AdamW", "loss of `auto`"])
    for workload_name in options.workloads:
        print_row(measure_row(workload_name))


if __name__ == "__main__":
    main()
