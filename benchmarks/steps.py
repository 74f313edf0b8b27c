"""Time one optimizer step of jaxopt_lite and of Optax, and print a Markdown table.

    python benchmarks/steps.py                                  the main rows of the manual
    python benchmarks/steps.py --trees llama vit --cases lion accumulate --dtypes float32 bfloat16
    JAX_NUM_CPU_DEVICES=8 python benchmarks/steps.py --interfaces sharded

`recipe` is clip + AdamW + schedule, and the wrapper cases wrap it. A ratio above 1 means that jaxopt_lite is faster.
"""

import argparse
import importlib.util
from itertools import product

from comparison import TimingOptions, measure_case, print_comparison_header
from interfaces import INTERFACES
from markdown_table import print_row
from trees import TREES


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=["gpt2", "resnet50"])
    parser.add_argument("--cases", nargs="+", default=["recipe", "lamb", "adamw"], help="see cases.py")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=["jit"])
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32"])
    parser.add_argument("--rounds", type=int, default=TimingOptions.round_count)
    parser.add_argument("--compiles", type=int, default=TimingOptions.compile_count)
    has_torch = importlib.util.find_spec("torch") is not None
    parser.add_argument("--torch", action=argparse.BooleanOptionalAction, default=has_torch)
    options = parser.parse_args(argv)
    timing_options = TimingOptions(options.rounds, options.compiles, options.torch)
    configurations = product(options.trees, options.dtypes, options.cases, options.interfaces)
    print_comparison_header()
    for tree_name, dtype, case_name, interface in configurations:
        non_default_values = [value for value in (dtype, interface) if value not in ("float32", "jit")]
        cells = measure_case(tree_name, dtype, case_name, interface, timing_options)
        print_row([tree_name, ", ".join([case_name, *non_default_values]), *cells])


if __name__ == "__main__":
    main()
