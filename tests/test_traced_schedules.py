"""Every numeric argument of a schedule may be traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jo
from docs.generate import PLOTTED_SCHEDULES
from jaxopt_lite import schedules
from jaxopt_lite.base.frozen import get_fields
from tests.helpers import assert_close, run_steps

STEPS = jnp.arange(130)
SCHEDULES = [
    *PLOTTED_SCHEDULES,
    schedules.constant(0.5),
    schedules.cosine_restarts(1, 15, end=0.1, peak_decay=0.5),
    schedules.cyclic(0.1, 1, 15, 5, peak_decay=0.5),
    schedules.exponential(1, decay_rate=0.5, transition_steps=10, end=0.1),
    schedules.join([1.0, 0.5, 0.25], [10, 20]),
    schedules.warmup(0.5, 10),
    schedules.cool_down(0.5, 10, 20),
]


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: type(schedule).__name__)
@pytest.mark.parametrize("dtype", [None, jnp.float32], ids=["inferred_dtype", "float32"])
def test_traced_arguments_give_same_values(schedule, dtype):
    arguments = get_fields(schedule)
    if isinstance(schedule, schedules.piecewise):
        arguments = {"values": dict(schedule.values)}  # The keys of a dict cannot be traced.
    leaves, treedef = jax.tree.flatten(arguments)

    @jax.jit
    def evaluate_schedule(numbers):
        traced_arguments = treedef.unflatten(numbers.get(index, leaf) for index, leaf in enumerate(leaves))
        traced_schedule = type(schedule)(**traced_arguments)
        return traced_schedule(STEPS), run_steps(jo.sgd(traced_schedule), 0.0, [1.0] * 2)[0]

    numbers = {index: jnp.asarray(leaf, dtype) for index, leaf in enumerate(leaves) if isinstance(leaf, int | float)}
    expected = jax.jit(schedule)(STEPS)
    assert_close(evaluate_schedule(numbers), (expected, -expected[:2].sum()))


def test_cosine_restarts_takes_array_peak_decay_outside_jit():
    tx = jo.sgd(schedules.cosine_restarts(1, 1, peak_decay=jnp.float32(0.5)))
    assert run_steps(tx, 0.0, [1.0] * 3)[0] == -1.75


@pytest.mark.parametrize(("period", "period_mult"), [(1, 2), (7, 3), (10**6, 10**4), (2**30, 2), (3, 2**31 - 1)])
def test_traced_cosine_restarts_is_exact_up_to_int32_limit(period, period_mult):
    @jax.jit
    def evaluate_schedule(period, period_mult, steps):
        return schedules.cosine_restarts(1, period, period_mult=period_mult, peak_decay=0.5)(steps)

    restart_steps = [period * (period_mult**cycle - 1) // (period_mult - 1) for cycle in range(33)]
    restart_steps = [step for step in restart_steps if step < 2**31]
    actual = evaluate_schedule(period, period_mult, np.array([*restart_steps, 2**31 - 1], np.int32))
    peaks = 0.5 ** np.arange(len(restart_steps))
    progress = (2**31 - 1 - restart_steps[-1]) / (period * period_mult ** (len(restart_steps) - 1))
    np.testing.assert_allclose(actual, [*peaks, peaks[-1] * (1 + np.cos(np.pi * progress)) / 2], rtol=1e-5)
