"""Compile one optimizer step for an H100, without a GPU, and print a Markdown table of jaxopt_lite / Optax.

It needs `pip install "jax[cuda13]"`. Nothing runs, and nothing is autotuned. With bfloat16 weights, Optax keeps
float32 master weights. Compile time is CPU time, including tracing, and is the minimum over the repetitions.
"""

import argparse
import math
import os
import re
import time
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
from cases import create_case_builders, with_master_weights
from interfaces import apply_gradients
from jax.experimental import topologies
from markdown_table import print_header, print_row
from trees import TREES, nest_by_path

from jaxopt_lite.xla import use_accelerator_code_path

H100_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048  max_blocks_per_multiprocessor: 32
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
}
"""
DEFAULT_CASES = [
    ("adamw", "float32"),
    ("adamw", "bfloat16"),
    ("bfloat16 moments", "bfloat16"),
    ("int8 moments", "bfloat16"),
]


class CompiledCost(NamedTuple):
    kernel_count: int
    bytes_moved: int
    temporary_bytes: int
    compile_seconds: float


def create_h100_sharding() -> jax.sharding.Sharding:
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # The check loads libraries that need a driver.
    topology = topologies.get_topology_desc("h100", "cuda", topology="1x1x1", target_config=H100_DESCRIPTION)
    return jax.sharding.make_single_device_sharding(topology.devices[0])


def count_shape_bytes(shape: str) -> int:
    """Return the size of an HLO shape such as `bf16[8,4]` or a tuple of them. `pred` takes one byte."""
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays)


def count_kernel_bytes(hlo_text: str) -> list[int]:
    """Return the bytes of the operands and results of each kernel or copy outside loops and branches."""
    instructions = re.findall(r"(%\S+) = (.+?) ([a-z-]+)\((.*?)\)", hlo_text.partition("\nENTRY")[2])
    sizes = {name: count_shape_bytes(shape) for name, shape, _, _ in instructions}
    return [
        sizes[name] + sum(sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands)))
        for name, _, opcode, operands in instructions
        if opcode in ("fusion", "custom-call", "copy")
    ]


def compile_step(tx: Any, params: Any, sharding: jax.sharding.Sharding) -> CompiledCost:
    carry = params, jax.eval_shape(tx.init, params)
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), (carry, params))
    jax.clear_caches()
    start_time = time.process_time()
    with use_accelerator_code_path():
        program = jax.jit(partial(apply_gradients, tx), donate_argnums=0).lower(*arguments).compile()
    seconds = time.process_time() - start_time
    kernel_bytes = count_kernel_bytes(program.as_text())
    return CompiledCost(len(kernel_bytes), sum(kernel_bytes), program.memory_analysis().temp_size_in_bytes, seconds)


def measure_row(
    tree_name: str, case_name: str, dtype: str, repetitions: int, sharding: jax.sharding.Sharding
) -> list[str]:
    shapes = TREES[tree_name]()
    params = nest_by_path({path: jax.ShapeDtypeStruct(shape, dtype) for path, shape in shapes.items()})
    tx, optax_tx = create_case_builders(params)[case_name]()
    candidates = tx, optax_tx if dtype == "float32" else with_master_weights(optax_tx)
    samples = [[compile_step(candidate, params, sharding) for candidate in candidates] for _ in range(repetitions)]
    costs = [min(column, key=lambda cost: cost.compile_seconds) for column in zip(*samples, strict=True)]
    param_count = sum(map(math.prod, shapes.values()))
    return [
        tree_name,
        f"{case_name}, {dtype}",
        " / ".join(str(cost.kernel_count) for cost in costs),
        " / ".join(f"{cost.bytes_moved / param_count:.1f}" for cost in costs),
        " / ".join(f"{cost.temporary_bytes / param_count:.1f}" for cost in costs),
        " / ".join(f"{cost.compile_seconds:.1f}" for cost in costs),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES, default=["gpt2"])
    parser.add_argument("--cases", nargs="+", help="see cases.py; by default, AdamW in each storage format")
    parser.add_argument(
        "--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["bfloat16"], help="for --cases"
    )
    parser.add_argument("--repetitions", type=int, default=3)
    options = parser.parse_args(argv)
    sharding = create_h100_sharding()
    columns = ["Tree", "Case, weights", "Kernels and copies", "Moved B/param", "Temp B/param", "Compile, core-seconds"]
    print_header(columns)
    cases = list(product(options.cases, options.dtypes)) if options.cases else DEFAULT_CASES
    for tree_name, (case_name, dtype) in product(options.trees, cases):
        print_row(measure_row(tree_name, case_name, dtype, options.repetitions, sharding))


if __name__ == "__main__":
    main()
