"""Print a Markdown table row by row, so that a long benchmark shows its progress."""

from collections.abc import Sequence

import numpy as np


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(columns: Sequence[str]) -> None:
    print_row(columns)
    print_row(["---"] * len(columns))


def format_mean_and_std(values: list[float]) -> str:
    mean = f"{np.mean(values):.4g}"
    return f"{mean} ± {np.std(values, ddof=1):.1g}" if len(values) > 1 else mean
