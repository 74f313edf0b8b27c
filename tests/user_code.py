"""Annotated user code. Each type checker must report an error on exactly the lines with an ignore comment."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, assert_type

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import jaxopt_lite as jo


class scale_by_activation(jo.Rule):
    b1: Annotated[jo.Hyper, jo.Range("[0, 1)")] = 0.9
    activation: Callable[[jax.Array], jax.Array] = jnp.tanh
    mask: jo.Mask = None

    def moments(self, leaf: jo.Leaf) -> dict[str, jo.Moment]:
        return {"mu": jo.Moment()} if leaf.shape else {}

    def step(self, g: jax.Array, m: jo.Moments, leaf: jo.LeafStep) -> jax.Array:
        m["mu"] = self.b1 * m["mu"] + (1 - self.b1) * g
        return self.activation(m["mu"] / (1 - self.b1**leaf.t)) * leaf.norm(leaf.param) if self.mask else g


def build_optimizer(learning_rate: jo.Hyper, mask: jo.Mask, frozen: jo.Selector) -> jo.GradientTransformation:
    custom_rule = scale_by_activation(jo.schedules.linear(0.8, 0.9, 10))
    transforms = custom_rule, jo.adamw(learning_rate, mask=mask), optax.scale(0.5)
    return jo.freeze(jo.chain(jo.clip_by_global_norm(1.0), *transforms), frozen, until=5)


def compute_inverse_time_decay(peak: float, step: jax.Array) -> jax.Array:
    return peak / (1 + step)


def call_with_valid_arguments(model: nnx.Module, params: dict[str, jax.Array], train_state: TrainState) -> None:
    schedule: jo.Schedule = jo.schedules.warmup_cosine(1e-3, warmup_steps=1, total_steps=9)
    tx = build_optimizer(schedule, jo.decay_mask, ~jo.select("head") | "bias")
    state: jo.OptState = tx.init(params)
    updates, state = tx.update(params, state, params, lr_scale=0.5)
    assert_type(jo.metrics(state)["step"], jax.Array)
    tx.update(jo.apply_updates(params, updates), train_state.opt_state)
    nnx.Optimizer(model, tx, wrt=nnx.Param)
    optax.chain(tx, jo.scale_by_adam(), jo.low_memory(tx, moments={"mu": jnp.bfloat16}))
    optax.adamw(jo.schedules.cosine(1e-3, 9))
    partial_schedule = partial(compute_inverse_time_decay, 1)
    optax_schedule = optax.constant_schedule(1)
    for learning_rate in (1, np.float32(0.1), jnp.ones(()), optax_schedule, partial_schedule, lambda step: 0.1):
        jo.sgd(learning_rate)
    jo.adamw(jo.per_leaf({jo.select("head"): schedule}, default=0.1), mask={"kernel": True})
    jo.groups(head=("head", optax.sgd(0.1)), default=jo.optimizer("adamw", 0.1, clip_norm=None))


def call_with_invalid_arguments(tx: jo.GradientTransformation) -> None:
    jo.adamw("1e-3")  # type: ignore
    jo.adamw(1e-3, mask=3.5)  # type: ignore
    jo.adamw(1e-3, betas=(0.9, 0.99))  # type: ignore
    jo.adam(None)  # type: ignore
    jo.chain(1, "x")  # type: ignore
    jo.accumulate(tx, "4")  # type: ignore
    jo.accumulate(jo.adam, 4)  # type: ignore
    jo.clip_by_global_norm("1")  # type: ignore
    jo.schedules.cosine("1e-3", 9)  # type: ignore
    jo.select(3)  # type: ignore
    scale_by_activation(b1="0.9")  # type: ignore
