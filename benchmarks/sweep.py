"""Summarize sweep.csv, which compares step times with Optax's for every optimizer, wrapper and interface.

To measure again, delete that file and run both of these commands. Each appends the missing rows.

    python benchmarks/sweep.py --measure
    JAX_NUM_CPU_DEVICES=8 python benchmarks/sweep.py --measure
"""

import argparse
import csv
import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, cycle, product
from pathlib import Path

import jax
from cases import PLAIN_CASES, RECIPE_CASES
from comparison import RESULT_COLUMNS, TimingOptions, measure_case
from markdown_table import print_header, print_row

Row = dict[str, str]

KEY_COLUMNS = ["Tree", "Weights", "Case", "Interface"]
CSV_COLUMNS = [*KEY_COLUMNS, *RESULT_COLUMNS]
JIT_INTERFACES = ["jit", "TrainState", "nnx"]
MESH_INTERFACES = ["sharded", "replicated"]
DTYPES = ["float32", "bfloat16"]
CASES_BY_CATEGORY = {
    "Recipes": RECIPE_CASES,
    "Plain optimizers": PLAIN_CASES,
    "Low-precision moments": ["bfloat16 moments", "int8 moments"],
    "Optax in `keep_remainder`": ["keep_remainder"],
}
MATRIX_CASES = ["muon", "shampoo", "auto"]
UNGROUPED_CASES = ["monitor", "skip_spikes", "search_rate", *MATRIX_CASES]
"""Each of these has its own summary row, and is measured through every single-device interface."""


def _generate_configurations() -> Iterator[tuple[str, str, str, str]]:
    """Yield values of `KEY_COLUMNS`. Trees and interfaces rotate, because their full product would take hours."""
    tree_names = cycle(["llama", "vit", "scanned", "lora"])
    jit_interfaces = cycle(JIT_INTERFACES)
    for index, case_name in enumerate(chain.from_iterable(CASES_BY_CATEGORY.values())):
        for dtype in DTYPES:
            yield next(tree_names), dtype, case_name, next(jit_interfaces)
        for interface in ("eager", "sharded"):
            yield next(tree_names), DTYPES[index % 2], case_name, interface
        next(tree_names)  # The next case starts at a different tree.
    for case_name, (index, interface) in product(UNGROUPED_CASES, enumerate([*JIT_INTERFACES, "eager"])):
        large_tree_name = "narrow" if case_name in MATRIX_CASES else "llama"
        for tree_name in (large_tree_name, "50-leaf"):
            yield tree_name, DTYPES[index % 2], case_name, interface
    for dtype in DTYPES:
        yield "vit", dtype, "shard_state", "replicated"
    for case_name in ("recipe", "lamb", "sgd", "adamw", "accumulate"):
        yield "1000-leaf", "float32", case_name, "jit"


CONFIGURATIONS = list(_generate_configurations())


def read_rows(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def measure_missing_rows(path: Path) -> None:
    """Measure the mesh interfaces if there are several devices, and the other interfaces if there is one."""
    if not path.exists():
        path.write_text(",".join(f'"{column}"' for column in CSV_COLUMNS) + "\n", encoding="utf-8")
    measured_keys = {tuple(row[column] for column in KEY_COLUMNS) for row in read_rows(path)}
    has_mesh = jax.device_count() > 1
    for configuration in CONFIGURATIONS:
        *_, interface = configuration
        if configuration not in measured_keys and (interface in MESH_INTERFACES) == has_mesh:
            cells = measure_case(*configuration, TimingOptions(round_count=3, compile_count=1))
            with path.open("a", encoding="utf-8") as file:
                csv.writer(file, lineterminator="\n").writerow([*configuration, *cells])


def get_group_name(row: Row) -> str:
    if row["Interface"] == "eager":
        return "All, outside `jit`"
    if row["Interface"] == "sharded":
        return "All, on 8 simulated devices"
    if row["Tree"] == "1000-leaf":
        return "1,000 small leaves"
    for category, case_names in CASES_BY_CATEGORY.items():
        if row["Case"] in case_names:
            return f"{category}, {row['Weights']}" if category in ("Recipes", "Plain optimizers") else category
    return f"`{row['Case']}`"


def compute_median(rows: list[Row], column: str) -> float:
    return statistics.median(float(row[column]) for row in rows)


def format_median_and_range(rows: list[Row], column: str) -> str:
    values = [float(row[column]) for row in rows]
    return f"{compute_median(rows, column):.2f} ({min(values):.2f} to {max(values):.2f})"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--measure", action="store_true")
    parser.add_argument("--file", type=Path, default=Path(__file__).with_suffix(".csv"))
    options = parser.parse_args(argv)
    if options.measure:
        measure_missing_rows(options.file)
    rows_by_group = defaultdict(list)
    for row in read_rows(options.file):
        rows_by_group[get_group_name(row)].append(row)
    print_header(["Case", "Rows", "Step ratio", "Compile ratio"])
    for group_name, rows in sorted(rows_by_group.items(), key=lambda item: -compute_median(item[1], "Ratio")):
        ratios = [format_median_and_range(rows, column) for column in ("Ratio", "Compile ratio")]
        print_row([group_name, str(len(rows)), *ratios])


if __name__ == "__main__":
    main()
