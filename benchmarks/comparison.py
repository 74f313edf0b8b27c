"""Time steps of jaxopt_lite and Optax in one interleaved run, and format the result as table cells."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import jax
from cases import create_case_builders, create_torch_step, with_master_weights
from flax import nnx
from interfaces import INTERFACES, Runner, time_interleaved
from markdown_table import print_header
from trees import TREES, count_params, create_random_tree

RESULT_COLUMNS = [
    "jaxopt_lite, ms", "Optax, ms", "Ratio", "Compile, s", "Compile ratio", "Temp B/param", "Peak B/param",
    "References",
]  # fmt: skip

_REFERENCE_CASES = {
    "auto": "muon",
    **dict.fromkeys(["skip_nonfinite", "skip_spikes", "monitor", "search_rate"], "recipe"),
}
"""For some cases, a second case of jaxopt_lite that is timed in the same run."""
_STEP_PERIODS = {"accumulate": 4, "soap": 10, "shampoo": 5, "auto": 5}
"""The period in steps of each case whose steps differ in cost."""


@dataclasses.dataclass
class TimingOptions:
    round_count: int = 7
    compile_count: int = 3
    include_torch: bool = False


def compare_runners(
    runner_factories: Mapping[str, Callable[[], Runner]], param_count: int, options: TimingOptions, step_period: int = 1
) -> list[str]:
    """Return the cells for `RESULT_COLUMNS`.

    `runner_factories` has the labels "jaxopt_lite" and "Optax", which compile `options.compile_count` times and report
    the minimum time. Any other label is a reference, which reports only its step time.
    """
    compared_labels = ["jaxopt_lite", "Optax"]
    reference_labels = [label for label in runner_factories if label not in compared_labels]
    runners: dict[str, Runner] = {}
    compile_seconds = dict.fromkeys(runner_factories, math.inf)
    for label in reference_labels + compared_labels * options.compile_count:
        jax.clear_caches()
        runners[label] = runner_factories[label]()
        compile_seconds[label] = min(compile_seconds[label], runners[label].compile_seconds)
    medians = time_interleaved([runners[label] for label in runner_factories], options.round_count, step_period)
    step_seconds = dict(zip(runner_factories, medians, strict=True))
    cells = [
        _format_milliseconds(step_seconds["jaxopt_lite"]),
        _format_milliseconds(step_seconds["Optax"]),
        f"{step_seconds['Optax'] / step_seconds['jaxopt_lite']:.2f}",
        f"{compile_seconds['jaxopt_lite']:.2f}",
        f"{compile_seconds['Optax'] / compile_seconds['jaxopt_lite']:.2f}",
        " / ".join(f"{runners[label].temp_bytes / param_count:.2f}" for label in compared_labels),
        " / ".join(f"{runners[label].peak_bytes / param_count:.1f}" for label in compared_labels),
        "; ".join(f"{label} {_format_milliseconds(step_seconds[label])} ms" for label in reference_labels),
    ]
    # An eager runner has no memory analysis.
    return ["" if "nan" in cell else cell for cell in cells]


def measure_case(tree_name: str, dtype: str, case_name: str, interface: str, options: TimingOptions) -> list[str]:
    """Return the cells for `RESULT_COLUMNS`."""
    params, grads = _create_params_and_grads(tree_name, dtype)
    # Optax's masks must have the container type of the parameters.
    tx, optax_tx = create_case_builders(nnx.State(params) if interface == "nnx" else params)[case_name]()
    candidates = {"jaxopt_lite": tx, "Optax": optax_tx if dtype == "float32" else with_master_weights(optax_tx)}
    if case_name in _REFERENCE_CASES:
        reference_name = _REFERENCE_CASES[case_name]
        candidates[f"jaxopt_lite {reference_name}"], _ = create_case_builders(params)[reference_name]()
    runner_factories = {label: partial(INTERFACES[interface], tx, params, grads) for label, tx in candidates.items()}
    if options.include_torch and dtype == "float32" and interface == "jit":
        torch_step = create_torch_step(case_name, params, grads)
        if torch_step is not None:
            runner_factories["torch fused"] = partial(Runner, torch_step, cooldown_seconds=0.25)
    step_period = 1 if interface == "loop" else _STEP_PERIODS.get(case_name, 1)
    return compare_runners(runner_factories, count_params(params), options, step_period)


def print_comparison_header() -> None:
    print(f"jax {jax.__version__}, {jax.device_count()} × {jax.devices()[0].device_kind}\n")
    print_header(["Tree", "Case", *RESULT_COLUMNS])


def _format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


@lru_cache(maxsize=1)
def _create_params_and_grads(tree_name: str, dtype: str) -> tuple[Any, Any]:
    shapes = TREES[tree_name]()
    return create_random_tree(shapes, dtype, seed=0, scale=0.1), create_random_tree(shapes, dtype, seed=1, scale=0.01)
