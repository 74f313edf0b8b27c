"""Create a `Runner` for each API through which an optimizer can be called, and time runners."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState

StepFunction = Callable[[Any, Any], Any]
"""Maps `(carry, inputs)` to the next `carry`."""

_STEPS_PER_LOOP = 20
_MIN_SAMPLE_SECONDS = 0.04


@dataclasses.dataclass
class Runner:
    dispatch_step: Callable[[], Any]
    """Starts `steps_per_call` steps and returns a value for `jax.block_until_ready`."""
    compile_seconds: float = math.nan
    temp_bytes: float = math.nan
    peak_bytes: float = math.nan
    """The total size of arguments, results and temporaries."""
    steps_per_call: int = 1
    cooldown_seconds: float = 0
    """How long the runner's threads may busy-wait after a step, which would slow the next runner."""


def compile_runner(step_function: StepFunction, carry: Any, inputs: Any) -> Runner:
    """Compile `carry = step_function(carry, inputs)` with `carry` donated."""
    shardings = jax.tree.map(lambda x: x.sharding if getattr(x, "committed", False) else None, carry)
    start_time = time.perf_counter()
    program = jax.jit(step_function, donate_argnums=0, out_shardings=shardings).lower(carry, inputs).compile()
    compile_seconds = time.perf_counter() - start_time

    def dispatch_step() -> Any:
        nonlocal carry
        carry = program(carry, inputs)
        return carry

    memory = program.memory_analysis()
    io_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Runner(dispatch_step, compile_seconds, memory.temp_size_in_bytes, io_bytes + memory.temp_size_in_bytes)


def compile_loop_runner(step_function: StepFunction, carry: Any, inputs: Any) -> Runner:
    """Like `compile_runner`, but run many steps in one call, so that the time excludes the host's dispatch."""

    def run_loop(carry: Any, inputs: Any) -> Any:
        def run_step(_: Any, carry: Any) -> Any:
            # Without the barrier, XLA would hoist computations that depend only on `inputs` out of the loop.
            return step_function(*jax.lax.optimization_barrier((carry, inputs)))

        return jax.lax.fori_loop(0, _STEPS_PER_LOOP, run_step, carry)

    return dataclasses.replace(compile_runner(run_loop, carry, inputs), steps_per_call=_STEPS_PER_LOOP)


def apply_gradients(tx: Any, carry: tuple[Any, Any], grads: Any) -> tuple[Any, Any]:
    params, state = carry
    updates, new_state = tx.update(grads, state, params)
    # Optax changes the dtype of some 16-bit states, which would prevent their donation.
    return optax.apply_updates(params, updates), optax.tree.cast_like(new_state, state)


def create_jit_runner(tx: Any, params: Any, grads: Any, compile_step: Callable[..., Runner] = compile_runner) -> Runner:
    carry = jax.tree.map(jnp.copy, (params, tx.init(params)))
    return compile_step(partial(apply_gradients, tx), carry, grads)


def create_eager_runner(tx: Any, params: Any, grads: Any) -> Runner:
    """Call only `update`, outside `jit`. `compile_seconds` is the duration of the first call."""
    state = tx.init(params)

    def dispatch_step() -> Any:
        nonlocal state
        updates, state = tx.update(grads, state, params)
        return updates, state

    start_time = time.perf_counter()
    jax.block_until_ready(dispatch_step())
    return Runner(dispatch_step, time.perf_counter() - start_time)


def create_train_state_runner(tx: Any, params: Any, grads: Any) -> Runner:
    def run_step(state: TrainState, grads: Any) -> TrainState:
        new_state = state.apply_gradients(grads=grads)
        return new_state.replace(opt_state=optax.tree.cast_like(new_state.opt_state, state.opt_state))

    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    return compile_runner(run_step, jax.tree.map(jnp.array, state), grads)


def create_nnx_runner(tx: Any, params: Any, grads: Any) -> Runner:
    def create_module(tree: Any) -> Any:
        if isinstance(tree, dict):
            return nnx.Dict({key: create_module(subtree) for key, subtree in tree.items()})
        return nnx.Param(jnp.copy(tree))

    model = create_module(params)
    graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def run_step(state: Any, grads: Any) -> Any:
        model, optimizer = nnx.merge(graph, state, copy=True)
        optimizer.update(model, grads)
        return optax.tree.cast_like(nnx.state((model, optimizer)), state)

    return compile_runner(run_step, jax.tree.map(jnp.copy, state), nnx.state(create_module(grads)))


def create_mesh_runner(tx: Any, params: Any, grads: Any, is_sharded: bool) -> Runner:
    """Run on all devices. If `is_sharded`, use FSDP: shard each matrix along its first evenly divisible axis."""
    mesh = jax.make_mesh((jax.device_count(),), ("fsdp",), axis_types=(jax.sharding.AxisType.Auto,))

    def copy_to_mesh(x: jax.Array) -> jax.Array:
        axis_names: list[str | None] = [None] * x.ndim
        divisible_axes = [axis for axis, size in enumerate(x.shape) if size % mesh.size == 0]
        if is_sharded and x.ndim > 1 and divisible_axes:
            axis_names[divisible_axes[0]] = "fsdp"
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*axis_names)))

    params = jax.tree.map(copy_to_mesh, params)
    state = jax.tree.map(jnp.asarray, tx.init(params))
    state = jax.tree.map(lambda x: x if x.committed else copy_to_mesh(x), state)
    carry = jax.tree.map(jnp.copy, (params, state))
    return compile_runner(partial(apply_gradients, tx), carry, jax.tree.map(copy_to_mesh, grads))


INTERFACES = {
    "jit": create_jit_runner,
    "loop": partial(create_jit_runner, compile_step=compile_loop_runner),
    "eager": create_eager_runner,
    "TrainState": create_train_state_runner,
    "nnx": create_nnx_runner,
    "sharded": partial(create_mesh_runner, is_sharded=True),
    "replicated": partial(create_mesh_runner, is_sharded=False),
}


def time_interleaved(runners: list[Runner], round_count: int, step_period: int) -> list[float]:
    """Return each runner's median seconds per step, from `round_count` samples taken in round-robin order.

    The number of calls in a sample is a multiple of `step_period`.
    """
    for runner in runners:
        _time_calls(runner, step_period)  # Warm-up.
    call_counts = [
        step_period * math.ceil(_MIN_SAMPLE_SECONDS / step_period / _time_calls(runner, step_period))
        for runner in runners
    ]
    samples_by_runner: list[list[float]] = [[] for _ in runners]
    for _ in range(round_count):
        for runner, call_count, samples in zip(runners, call_counts, samples_by_runner, strict=True):
            samples.append(_time_calls(runner, call_count) / runner.steps_per_call)
    return [statistics.median(samples) for samples in samples_by_runner]


def _time_calls(runner: Runner, call_count: int) -> float:
    """Return the mean seconds per call."""
    start_time = time.perf_counter()
    for _ in range(call_count - 1):
        runner.dispatch_step()
    jax.block_until_ready(runner.dispatch_step())
    seconds = time.perf_counter() - start_time
    time.sleep(runner.cooldown_seconds)
    return seconds / call_count
