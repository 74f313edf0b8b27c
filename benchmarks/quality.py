"""Compare the language model's final loss in each storage format, over three seeds."""

import contextlib
import io
import statistics

from markdown_table import print_header, print_row
from workloads.base import language_model

FLAGS_BY_STORAGE_FORMAT = {
    "float32": [],
    "bfloat16 weights": ["--bfloat16"],
    "bfloat16 weights and moments": ["--bfloat16", "--moments", "bfloat16"],
    "bfloat16 weights, int8 moments": ["--bfloat16", "--moments", "int8"],
}


def measure_final_loss(flags: list[str]) -> str:
    with contextlib.redirect_stdout(io.StringIO()):
        losses = [language_model.main([*flags, "--seed", str(seed)]) for seed in range(3)]
    return f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}"


def main() -> None:
    print_header(["Storage", "AdamW", "`auto`"])
    for storage_format, flags in FLAGS_BY_STORAGE_FORMAT.items():
        cells = [measure_final_loss([*flags, "--optimizer", optimizer]) for optimizer in ("adamw", "auto")]
        print_row([storage_format, *cells])


if __name__ == "__main__":
    main()
