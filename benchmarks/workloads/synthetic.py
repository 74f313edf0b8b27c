"""Workloads with synthetic data: graphs, a differential equation, ratings, and control."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from workloads.base import Workload, apply_mlp, create_initializer

_VALIDATION_SEED = 10**6
"""Training runs use small seeds, so none of them samples the validation batch."""


def _create_workload(
    init_params: Callable[[int], Any],
    compute_loss: Callable[[Any, Any], jax.Array],
    sample_examples: Callable[[np.random.Generator, int], Any],
    *,
    step_count: int,
    batch_size: int,
    validation_size: int,
) -> Workload:
    validation_batch = sample_examples(np.random.default_rng(_VALIDATION_SEED), validation_size)
    return Workload(
        step_count, init_params, compute_loss, lambda rng: sample_examples(rng, batch_size), validation_batch
    )


class GraphNetwork(nn.Module):
    @nn.compact
    def __call__(self, adjacency: jax.Array) -> jax.Array:
        is_first_node = jnp.ones(adjacency.shape[:2]).at[:, 1:].set(0)
        x = nn.Dense(32)(jnp.stack([is_first_node, adjacency.sum(-1) / 4], axis=-1))
        for _ in range(4):
            messages = adjacency @ nn.relu(nn.Dense(32)(x))
            x = nn.LayerNorm()(x + apply_mlp(jnp.concatenate([x, messages], axis=-1), 32, 32))
        return nn.Dense(1)(x)[..., 0]


def create_graph_workload() -> Workload:
    """Regress each node's effective resistance to the first node of a random graph, in four message-passing rounds."""

    def sample_graphs(rng: np.random.Generator, count: int) -> Any:
        upper_triangle = np.triu(rng.random((count, 16, 16)) < 0.2, 1)
        adjacency = np.float32(upper_triangle | upper_triangle.swapaxes(1, 2))
        # A conductance of 0.3 to ground keeps the resistance finite in a disconnected graph.
        inverse_laplacian = np.linalg.inv(np.eye(16) * (adjacency.sum(-1, keepdims=True) + 0.3) - adjacency)
        resistance = inverse_laplacian[:, :1, 0] + inverse_laplacian.diagonal(0, 1, 2) - 2 * inverse_laplacian[:, 0]
        return adjacency, np.float32(np.log1p(resistance))

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        adjacency, targets = batch
        return jnp.square(GraphNetwork().apply({"params": params}, adjacency) - targets).mean()

    init = create_initializer(GraphNetwork(), jnp.zeros((1, 16, 16)))
    return _create_workload(init, compute_loss, sample_graphs, step_count=600, batch_size=16, validation_size=1024)


class PoissonNetwork(nn.Module):
    @nn.compact
    def __call__(self, point: jax.Array) -> jax.Array:
        return apply_mlp(point, 48, 48, 48, 1, activation=jnp.tanh)[0]


def create_pinn_workload() -> Workload:
    """Solve Poisson's equation on a square, using only its residual and its boundary values."""

    def compute_exact_solution(point: jax.Array) -> jax.Array:
        return jnp.sin(np.pi * point[0]) * jnp.sin(2 * np.pi * point[1])

    def compute_loss(params: Any, points: jax.Array) -> jax.Array:
        def compute_error(point: jax.Array) -> jax.Array:
            return PoissonNetwork().apply({"params": params}, point) - compute_exact_solution(point)

        residual = jax.vmap(lambda point: jnp.trace(jax.jacfwd(jax.jacfwd(compute_error))(point)))(points)
        boundary_points = points / jnp.abs(points).max(1, keepdims=True)
        residual_loss = jnp.square(residual / (5 * np.pi**2)).mean()
        return residual_loss + jnp.square(jax.vmap(compute_error)(boundary_points)).mean()

    def sample_points(rng: np.random.Generator, count: int) -> np.ndarray:
        return np.float32(rng.uniform(-1, 1, (count, 2)))

    init = create_initializer(PoissonNetwork(), jnp.zeros(2))
    return _create_workload(init, compute_loss, sample_points, step_count=1000, batch_size=128, validation_size=4096)


_USER_COUNT = 2000
_ITEM_COUNT = 1000


class Recommender(nn.Module):
    @nn.compact
    def __call__(self, user_ids: jax.Array, item_ids: jax.Array) -> jax.Array:
        users = nn.Embed(_USER_COUNT, 16)(user_ids)
        items = nn.Embed(_ITEM_COUNT, 16)(item_ids)
        dot_products = (users * items).sum(-1)
        return dot_products + apply_mlp(jnp.concatenate([users, items, users * items], axis=-1), 64, 1)[:, 0]


def create_recommender_workload() -> Workload:
    """Regress low-rank ratings. Popularity follows a power law, so most embedding rows have no gradient in a batch."""
    user_factors = np.random.default_rng(_USER_COUNT).normal(size=(_USER_COUNT, 6))
    item_factors = np.random.default_rng(_ITEM_COUNT).normal(size=(_ITEM_COUNT, 6))

    def sample_ratings(rng: np.random.Generator, count: int) -> Any:
        user_ids = np.int32(_USER_COUNT * rng.random(count) ** 2)
        item_ids = np.int32(_ITEM_COUNT * rng.random(count) ** 2)
        return user_ids, item_ids, np.float32(np.tanh((user_factors[user_ids] * item_factors[item_ids]).sum(1) / 3))

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        user_ids, item_ids, ratings = batch
        return jnp.square(Recommender().apply({"params": params}, user_ids, item_ids) - ratings).mean()

    init = create_initializer(Recommender(), *np.zeros((2, 1), np.int32))
    return _create_workload(init, compute_loss, sample_ratings, step_count=1000, batch_size=1024, validation_size=16384)


class Policy(nn.Module):
    @nn.compact
    def __call__(self, observation: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_std = self.param("log_std", nn.initializers.constant(-1.0), (3,))
        return apply_mlp(observation, 64, 64, 3, activation=jnp.tanh), log_std


def create_policy_workload() -> Workload:
    """Move a three-link arm to a goal in six actions, by REINFORCE. The loss is the mean distance over an episode."""
    rollout_count = 8

    def sample_episodes(rng: np.random.Generator, count: int) -> Any:
        start_angles, goal_angles = np.float32(rng.uniform(-2, 2, (2, count, 1, 3))).repeat(rollout_count, axis=2)
        return start_angles, goal_angles, rng.standard_normal((6, count, rollout_count, 3), np.float32)

    def compute_tip_position(angles: jax.Array) -> jax.Array:
        return jnp.stack([function(angles.cumsum(-1)).mean(-1) for function in (jnp.cos, jnp.sin)], axis=-1)

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        start_angles, goal_angles, action_noise = batch

        def compute_goal_offset(angles: jax.Array) -> jax.Array:
            return compute_tip_position(goal_angles) - compute_tip_position(angles)

        def apply_action(angles: jax.Array, noise: jax.Array) -> Any:
            observation = jnp.concatenate([jnp.cos(angles), jnp.sin(angles), compute_goal_offset(angles)], axis=-1)
            mean, log_std = Policy().apply({"params": params}, observation)
            action = jax.lax.stop_gradient(mean + jnp.exp(log_std) * noise)
            log_probability = -(jnp.square((action - mean) / jnp.exp(log_std)) / 2 + log_std).sum(-1)
            angles += 0.7 * jnp.tanh(action)
            return angles, (log_probability, jnp.linalg.norm(compute_goal_offset(angles), axis=-1))

        _, (log_probabilities, costs) = jax.lax.scan(apply_action, start_angles, action_noise)
        costs_to_go = jax.lax.cumsum(costs, reverse=True)
        # The baseline is the mean over the rollouts with the same goal.
        surrogate = (log_probabilities * (costs_to_go - costs_to_go.mean(-1, keepdims=True))).mean()
        # `surrogate` contributes its gradient, but not its value.
        return costs.mean() + surrogate - jax.lax.stop_gradient(surrogate)

    init = create_initializer(Policy(), jnp.zeros(8))
    return _create_workload(init, compute_loss, sample_episodes, step_count=600, batch_size=16, validation_size=1024)
