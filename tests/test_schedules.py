"""Values and argument validation of the schedules, and parity with torch's schedulers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxopt_lite import schedules

TORCH_CASES = [
    (schedules.cosine(1.0, 100, end=0.1), "CosineAnnealingLR", {"T_max": 100, "eta_min": 0.1}),
    (schedules.cosine_restarts(1.0, 7), "CosineAnnealingWarmRestarts", {"T_0": 7}),
    (
        schedules.cosine_restarts(1.0, 2, period_mult=3, end=0.1),
        "CosineAnnealingWarmRestarts",
        {"T_0": 2, "T_mult": 3, "eta_min": 0.1},
    ),
    (schedules.one_cycle(1.0, 100), "OneCycleLR", {"max_lr": 1.0, "total_steps": 100}),
    (
        schedules.one_cycle(1.0, 100, pct_start=0.255, anneal="linear"),
        "OneCycleLR",
        {"max_lr": 1.0, "total_steps": 100, "pct_start": 0.255, "anneal_strategy": "linear"},
    ),
    (schedules.one_cycle(1.0, 100, pct_start=0), "OneCycleLR", {"max_lr": 1.0, "total_steps": 100, "pct_start": 0.0}),
    (schedules.step_decay(1.0, 30, 0.5), "StepLR", {"step_size": 30, "gamma": 0.5}),
    (schedules.exponential(1.0, decay_rate=0.97), "ExponentialLR", {"gamma": 0.97}),
    (schedules.polynomial(1.0, 0.0, total_steps=80, power=2), "PolynomialLR", {"total_iters": 80, "power": 2}),
    (schedules.linear(0.25, 1.0, 40), "LinearLR", {"start_factor": 0.25, "total_iters": 40}),
    (
        schedules.cyclic(0.1, 1.0, 5, 9, peak_decay=0.5),
        "CyclicLR",
        {"base_lr": 0.1, "max_lr": 1.0, "step_size_up": 5, "step_size_down": 9, "mode": "triangular2"},
    ),
]


@pytest.mark.parametrize(("schedule", "scheduler_name", "options"), TORCH_CASES, ids=str)
def test_schedule_matches_torch_at_every_step(schedule, scheduler_name, options):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0, momentum=0.9)
    scheduler = getattr(torch.optim.lr_scheduler, scheduler_name)(optimizer, **options)
    expected = []
    for _ in range(100):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(jax.jit(jax.vmap(schedule))(jnp.arange(100)), expected, rtol=1e-5)
    with jax.enable_x64():
        np.testing.assert_allclose(schedule(np.arange(100)), expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("schedule", "expected_by_step"),
    [
        (schedules.constant(2), {0: 2, 10**9: 2}),
        (schedules.warmup(schedules.constant(1), 0), {0: 1, 1000: 1}),
        (schedules.warmup(schedules.linear(2, 0, 8), 4), {0: 0, 2: 0.75, 4: 1, 8: 0}),
        (schedules.one_cycle(1, 10), {0: 0.04, 2: 1, 9: 4e-6, 50: 4e-6}),
        (schedules.cosine(1, 10, end=0.1), {10: 0.1, 20: 0.1}),
        (schedules.cosine(1, 2e7), {10**7: 0.5, 2 * 10**7 - 1: math.sin(math.pi / 4e7) ** 2}),
        (
            schedules.cosine_restarts(1, 1000),
            {10**7: 1, 10**7 + 500: 0.5, 2 * 10**9 - 1: math.sin(math.pi / 2000) ** 2},
        ),
        (schedules.cosine_restarts(1, 1, period_mult=3), {(3**cycle - 1) // 2: 1 for cycle in range(21)}),
        (schedules.cosine_restarts(1, 10, period_mult=2, peak_decay=0.5), {10: 0.5, 20: 0.25, 30: 0.25}),
        (
            schedules.warmup_cosine(1, warmup_steps=10, total_steps=30, start=0.2, end=0.1),
            {0: 0.2, 10: 1, 20: 0.55, 99: 0.1},
        ),
        (schedules.warmup_cosine(1, warmup_steps=0, total_steps=10), {0: 1, 10: 0}),
        (
            schedules.warmup_stable_decay(1, warmup_steps=2, decay_steps=4, total_steps=10),
            {1: 0.5, 6: 1, 8: 0.5, 11: 0},
        ),
        (schedules.warmup_stable_decay(1, warmup_steps=0, decay_steps=0, total_steps=10), {0: 1, 11: 1}),
        (schedules.exponential(1, decay_rate=0.9999999), {10**7: math.exp(-1)}),
        (schedules.exponential(1, decay_rate=2, end=3), {0: 1, 1: 2, 4: 3, 10**6: 3}),
        (schedules.exponential(1, decay_rate=0.5, end=0.3), {1: 0.5, 2: 0.3}),
        (schedules.inverse_sqrt(1, 4), {2: 0.5, 4: 1, 16: 0.5}),
        (schedules.piecewise({5: 0.5, 0: 1, 9: 0}), {4: 1, 5: 0.5, 99: 0}),
        (
            schedules.join([schedules.linear(0, 1, 4), 1, schedules.linear(1, 0, 2)], [4, 6]),
            {2: 0.5, 5: 1, 7: 0.5, 9: 0},
        ),
    ],
    ids=lambda argument: repr(argument)[:40],
)
def test_schedule_has_expected_values(schedule, expected_by_step):
    actual = [schedule(step) for step in expected_by_step]
    np.testing.assert_allclose(actual, list(expected_by_step.values()), rtol=1e-5)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: schedules.cosine(1e-3, 10, end=0.1), "above peak"),
        (lambda: schedules.warmup_cosine(1, warmup_steps=20, total_steps=10), "warmup_steps must not exceed"),
        (lambda: schedules.cosine(10, 1e-3), "total_steps must be an integer"),
        (lambda: schedules.cosine_restarts(1, 0), "period"),
        (lambda: schedules.one_cycle(1, 10, anneal="cosine"), "'cos'"),
        (lambda: schedules.exponential(1, decay_rate=0.5, end=3), "away from end"),
        (lambda: schedules.piecewise({5: 1}), "step 0"),
        (lambda: schedules.join([1, 2], [3, 4]), "boundaries"),
    ],
)
def test_invalid_schedule_arguments_raise(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()


def test_positional_arguments_in_optax_order_are_rejected():
    for invalid_call in (lambda: schedules.polynomial(1, 0, 2, 100), lambda: schedules.exponential(1, 100, 2)):
        with pytest.raises(TypeError, match="positional"):
            invalid_call()
