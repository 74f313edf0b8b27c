"""Time a step of jaxopt_lite without Optax's, for trees on which Optax's step takes too long to compile."""

import argparse
import resource

from cases import create_case_builders
from interfaces import create_jit_runner, time_interleaved
from markdown_table import print_header, print_row
from trees import TREES, count_params, create_random_tree


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=["1000-leaf", "10000-leaf"])
    parser.add_argument("--cases", nargs="+", default=["recipe"], help="see cases.py")
    options = parser.parse_args(argv)
    print_header(["Tree", "Case", "Step, ms", "Compile, s", "Temp B/param", "Peak process memory, GB"])
    for tree_name in options.trees:
        params = create_random_tree(TREES[tree_name](), "float32", seed=0, scale=0.1)
        for case_name in options.cases:
            tx, _ = create_case_builders(params)[case_name]()
            runner = create_jit_runner(tx, params, params)
            [step_seconds] = time_interleaved([runner], round_count=5, step_period=1)
            peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux reports kilobytes.
            temp_bytes_per_param = runner.temp_bytes / count_params(params)
            measurements = step_seconds * 1e3, runner.compile_seconds, temp_bytes_per_param, peak_gigabytes
            print_row([tree_name, case_name, *(f"{value:.3g}" for value in measurements)])


if __name__ == "__main__":
    main()
