"""Compare the time and peak memory of an MLP's full training step with Optax's. The default has 25M parameters."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from cases import create_case_builders, with_master_weights
from comparison import TimingOptions, compare_runners, print_comparison_header
from interfaces import Runner, apply_gradients, compile_loop_runner, compile_runner
from markdown_table import print_row
from trees import count_params, create_random_tree

LAYER_COUNT = 6
CASES = [("recipe", "float32"), ("adamw", "float32"), ("recipe", "bfloat16"), ("int8 moments", "bfloat16")]


def compute_loss(params: Any, x: jax.Array) -> jax.Array:
    for layer in params.values():
        x = jax.nn.gelu(x @ layer["kernel"] + layer["bias"])
    return jnp.square(x - 1).mean()


def create_training_runner(tx: Any, params: Any, batch: jax.Array, compile_step: Callable[..., Runner]) -> Runner:
    def train_step(carry: Any, batch: jax.Array) -> Any:
        params, _ = carry
        return apply_gradients(tx, carry, jax.grad(compute_loss)(params, batch))

    return compile_step(train_step, jax.tree.map(jnp.copy, (params, tx.init(params))), batch)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--batches", dest="batch_sizes", type=int, nargs="+", default=[32, 512])
    parser.add_argument("--compiles", type=int, default=TimingOptions.compile_count)
    parser.add_argument("--loop", action="store_true", help="run many steps in one call")
    options = parser.parse_args(argv)
    timing_options = TimingOptions(compile_count=options.compiles)
    compile_step = compile_loop_runner if options.loop else compile_runner
    layer_shapes = {"kernel": (options.width, options.width), "bias": (options.width,)}
    shapes = {f"Dense_{index}/{name}": shape for index in range(LAYER_COUNT) for name, shape in layer_shapes.items()}
    print_comparison_header()
    for batch_size, (case_name, dtype) in product(options.batch_sizes, CASES):
        params = create_random_tree(shapes, dtype, seed=0, scale=0.1)
        batch = jax.random.normal(jax.random.key(0), (batch_size, options.width), dtype)
        tx, optax_tx = create_case_builders(params)[case_name]()
        candidates = {"jaxopt_lite": tx, "Optax": optax_tx if dtype == "float32" else with_master_weights(optax_tx)}
        runner_factories = {
            label: partial(create_training_runner, tx, params, batch, compile_step) for label, tx in candidates.items()
        }
        cells = compare_runners(runner_factories, count_params(params), timing_options)
        print_row([f"MLP, batch {batch_size}", f"{case_name}, {dtype}", *cells])


if __name__ == "__main__":
    main()
