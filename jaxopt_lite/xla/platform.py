"""Choose between the CPU's and the accelerator's code path while tracing."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
from jax import Array, lax

_is_accelerator_forced = jax.make_user_context(default_value=False)


def use_accelerator_code_path() -> AbstractContextManager[Any]:
    """Return a context in which a CPU host traces what a GPU or TPU host would. It is part of `jit`'s cache key."""
    return _is_accelerator_forced(True)


def is_cpu_target() -> bool:
    return jax.default_backend() == "cpu" and not _is_accelerator_forced.value


def is_single_device(x: Array) -> bool:
    return jax.typeof(x).sharding.mesh.size <= 1


def create_cpu_hint(hint: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that applies `hint` in a program for a CPU, and otherwise returns its first argument.

    A CPU host may still export the trace to an accelerator, so there the choice is made at lowering.
    """
    dispatch = jax.jit(partial(lax.platform_dependent, cpu=hint, default=lambda x, *_: x))
    return lambda x, *others: dispatch(x, *others) if is_cpu_target() else x
