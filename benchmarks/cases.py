"""The benchmark cases. A case is a gradient transformation of jaxopt_lite and its equivalent in Optax.

Besides `PLAIN_CASES`, `RECIPE_CASES` and the other wrappers and optimizers by name, there are:

    clip+NAME   an optimizer after global norm clipping, such as `clip+lion`
    until       `freeze(..., until=2)`
    floor       a lower bound for AdamW's step time
    noise       Optax's AdamW against itself, which shows the measurement noise
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_lite as jo
from jaxopt_lite.base.tree import Tree
from jaxopt_lite.model.model import Model
from jaxopt_lite.model.selectors import HIDDEN_WEIGHTS

LR = 1e-3
Case = tuple[Any, Any]
"""`(tx, optax_tx)`."""

PLAIN_CASES = ["sgd", "adam", "adamw", "nadam", "radam", "adamax", "adagrad", "rmsprop", "groups"]
RECIPE_CASES = [
    "recipe", "lamb", "adadelta", "adafactor", "lion", "lars", "schedule_free", "freeze", "layer_decay", "annotate",
    "accumulate", "skip_nonfinite", "average_params", "reduce_on_plateau", "split_complex",
]  # fmt: skip


def create_case_builders(params: Any) -> dict[str, Callable[[], Case]]:
    """Return a function for each case name. Optax's masks and labels are precomputed, so they are not timed."""
    decay_mask = jo.decay_mask(params)
    model = Model.from_params(params)
    optimizers = _create_optimizer_cases(decay_mask)
    adamw, optax_adamw = optimizers["adamw"]
    recipe = _prepend_clipping(
        jo.adamw(jo.schedules.warmup_cosine(LR, warmup_steps=10, total_steps=1000)),
        optax.adamw(optax.warmup_cosine_decay_schedule(0, LR, 10, 1000), weight_decay=0.01, mask=decay_mask),
    )
    cases = {
        **optimizers,
        **{f"clip+{name}": _prepend_clipping(*case) for name, case in optimizers.items() if name != "adamw"},
        **_create_wrapper_cases(*recipe, model, decay_mask),
        "recipe": recipe,
        "bfloat16 moments": (jo.low_memory(adamw, moments="bfloat16"), optax_adamw),
        "int8 moments": (jo.low_memory(adamw), optax_adamw),
        "noise": (optax_adamw, optax_adamw),
        "floor": (_create_lower_bound(), optax_adamw),
    }
    # These cases need further analysis of the model, so they are built on demand.
    return {name: lambda case=case: case for name, case in cases.items()} | {
        "groups": partial(_create_groups_case, params),
        "freeze": partial(_create_freeze_case, model),
        "until": partial(_create_freeze_until_case, model),
        "layer_decay": partial(_create_layer_decay_case, *recipe, model),
        "muon": lambda: (jo.muon(LR), _create_optax_muon(model)),
        # Optax has none of these, so its Muon is the reference.
        "soap": lambda: (jo.soap(LR), _create_optax_muon(model)),
        "shampoo": lambda: (jo.shampoo(LR), _create_optax_muon(model)),
        "auto": lambda: (jo.auto(10**6, pretrained=False), _create_optax_muon(model)),
    }


def _create_optimizer_cases(decay_mask: Any) -> dict[str, Case]:
    optax_adafactor_defaults = {"eps": 0, "eps_root": 1e-30, "min_dim_size_to_factor": 128, "relative_step": False}
    return {
        "sgd": (jo.sgd(LR, momentum=0.9), optax.sgd(LR, momentum=0.9)),
        "adam": (jo.adam(LR), optax.adam(LR)),
        "adamw": (jo.adamw(LR), optax.adamw(LR, weight_decay=0.01, mask=decay_mask)),
        "lamb": (jo.lamb(LR), _create_optax_lamb(decay_mask)),
        "nadam": (jo.nadam(LR), optax.nadam(LR)),
        "radam": (jo.radam(LR), optax.radam(LR)),
        "adamax": (jo.adamax(LR), optax.adamax(LR)),
        "adagrad": (jo.adagrad(LR), optax.adagrad(LR)),
        "adadelta": (jo.adadelta(LR), optax.adadelta(LR)),
        "rmsprop": (jo.rmsprop(LR), optax.rmsprop(LR)),
        "adafactor": (jo.adafactor(LR, **optax_adafactor_defaults), optax.adafactor(LR)),
        "lion": (jo.lion(LR), optax.lion(LR, mask=decay_mask)),
        "lars": (jo.lars(LR), optax.lars(LR, weight_decay_mask=decay_mask, trust_ratio_mask=decay_mask)),
        "schedule_free": (jo.schedule_free_adamw(LR), optax.contrib.schedule_free_adamw(LR)),
    }


def _create_wrapper_cases(tx: Any, optax_tx: Any, model: Model, decay_mask: Any) -> dict[str, Case]:
    return {
        "accumulate": (jo.accumulate(tx, 4), optax.MultiSteps(optax_tx, 4).gradient_transformation()),
        "monitor": (jo.monitor(tx), _create_optax_monitor(optax_tx, model)),
        "search_rate": (jo.search_rate(tx, 10**6), optax_tx),
        "shard_state": (jo.shard_state(tx, "fsdp"), optax_tx),
        "skip_spikes": (jo.skip_spikes(tx), optax.apply_if_finite(optax_tx, 10)),
        "skip_nonfinite": (jo.skip_nonfinite(tx), optax.apply_if_finite(optax_tx, 10)),
        "average_params": (jo.average_params(tx, 0.999), optax.chain(optax_tx, _create_optax_average(0.999))),
        "reduce_on_plateau": (jo.reduce_on_plateau(tx), optax.chain(optax_tx, _create_optax_plateau())),
        "split_complex": (jo.split_complex(tx), optax.contrib.split_real_and_imaginary(optax_tx)),
        "annotate": (jo.annotate(tx, decay_mask, role="weight"), optax_tx),
        "keep_remainder": (jo.keep_remainder(optax_tx), optax_tx),
    }


def _prepend_clipping(tx: Any, optax_tx: Any) -> Case:
    return jo.chain(jo.clip_by_global_norm(1.0), tx), optax.chain(optax.clip_by_global_norm(1.0), optax_tx)


def _map_paths(model: Model, get_leaf: Callable[[str], Any]) -> Any:
    return model.tree.unflatten({path: get_leaf(path) for path in model.leaves})


def _create_groups_case(params: Any) -> Case:
    learning_rates = {"weight": LR, "norm": LR / 2, "bias": LR * 2}
    labels = jax.tree.map(lambda role: role if role in learning_rates else "weight", jo.roles(params))
    groups = {role: (jax.tree.map(role.__eq__, labels), jo.adam(value)) for role, value in learning_rates.items()}
    optax_groups = {role: optax.adam(value) for role, value in learning_rates.items()}
    return jo.groups(**groups), optax.partition(optax_groups, labels)


def _create_freeze_case(model: Model) -> Case:
    frozen_mask = _map_paths(model, lambda path: "attn" in path and "lora_a" not in path)
    labels = jax.tree.map(lambda is_frozen: "frozen" if is_frozen else "trained", frozen_mask)
    optax_adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(LR))
    return (
        jo.freeze(jo.optimizer("adam", LR, clip_norm=1.0), frozen_mask),
        optax.partition({"frozen": optax.set_to_zero(), "trained": optax_adam}, labels),
    )


def _create_freeze_until_case(model: Model) -> Case:
    frozen_mask = _map_paths(model, lambda path: "attn" in path)
    delayed_adam = optax.conditionally_mask(optax.adam(LR), lambda step: step >= 2)
    return (
        jo.freeze(jo.adam(LR), frozen_mask, until=2),
        optax.partition({True: delayed_adam, False: optax.adam(LR)}, frozen_mask),
    )


def _create_layer_decay_case(tx: Any, optax_tx: Any, model: Model) -> Case:
    depths = model.get_depths(model.leaves)
    max_depth = max(int(jnp.max(jnp.asarray(depth))) for depth in depths.values())
    factors = _map_paths(model, lambda path: 0.9 ** (max_depth - depths[path]))
    scale_by_factors = optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, factors))
    return jo.layer_decay(tx, 0.9), optax.chain(optax_tx, scale_by_factors)


def _create_optax_muon(model: Model) -> Any:
    hidden_paths = HIDDEN_WEIGHTS.match(model)

    def get_dimension_numbers(path: str) -> Any:
        return optax.contrib.MuonDimensionNumbers(*model.leaves[path].axes[1:3]) if path in hidden_paths else None

    dimension_numbers = _map_paths(model, get_dimension_numbers)
    return optax.contrib.muon(LR, consistent_rms=0.2, muon_weight_dimension_numbers=dimension_numbers)


def _create_optax_lamb(mask: Any) -> Any:
    return optax.chain(
        optax.scale_by_adam(eps=1e-6),
        optax.add_decayed_weights(0.01, mask),
        optax.masked(optax.scale_by_trust_ratio(), mask),
        optax.scale_by_learning_rate(LR),
    )


def _create_optax_average(decay: float) -> Any:
    def update(updates: Any, average: Any, params: Any) -> tuple[Any, Any]:
        return updates, optax.incremental_update(optax.apply_updates(params, updates), average, 1 - decay)

    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.copy, params), update)


def _create_optax_monitor(optax_tx: Any, model: Model) -> Any:
    """Compute the per-layer norms of `jo.monitor` as an Optax user would."""
    leaf_axes = [leaf.layer_axes for leaf in model.leaves.values()]

    def sum_layer_squares(tree: Any) -> list[jax.Array]:
        return [jnp.square(x).sum(axes) for x, axes in zip(jax.tree.leaves(tree), leaf_axes, strict=True)]

    def compute_norms(*trees: Any) -> list[jax.Array]:
        squares_by_tree = [sum_layer_squares(tree) for tree in trees]
        return [jnp.sqrt(jnp.stack(leaf_squares)) for leaf_squares in zip(*squares_by_tree, strict=True)]

    def init(params: Any) -> Any:
        return optax_tx.init(params), compute_norms(params, params, params)

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, child_state = optax_tx.update(grads, state[0], params)
        return updates, (child_state, compute_norms(grads, updates, params))

    return optax.GradientTransformation(init, update)


def _create_optax_plateau() -> Any:
    plateau = optax.contrib.reduce_on_plateau()
    return optax.GradientTransformation(plateau.init, lambda *args: plateau.update(*args, value=1.0))


def _create_lower_bound() -> Any:
    """Update AdamW's buffers with one addition each, which is less computation than any optimizer needs."""

    def init(params: Any) -> Any:
        return optax.tree.zeros_like(params), optax.tree.zeros_like(params)

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        return grads, tuple(jax.tree.map(jnp.add, moment, grads) for moment in state)

    return optax.GradientTransformation(init, update)


def with_master_weights(optax_tx: Any) -> Any:
    """Apply the updates to a float32 copy of the parameters, which Optax needs to train 16-bit weights."""

    def upcast_tree(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.float32), tree)

    def init(params: Any) -> Any:
        return {"master": upcast_tree(params), "child": optax_tx.init(upcast_tree(params))}

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        master_updates, child_state = optax_tx.update(upcast_tree(grads), state["child"], state["master"])
        master_params = optax.apply_updates(state["master"], master_updates)
        updates = jax.tree.map(lambda master, param: master - param, master_params, params)
        return updates, {"master": master_params, "child": child_state}

    return optax.GradientTransformation(init, update)


def create_torch_step(case_name: str, params: Any, grads: Any) -> Callable[[], Any] | None:
    """Return a function that runs one step of torch's fused optimizer, or `None` if torch has none for this case."""
    import torch

    constructors = {
        "sgd": partial(torch.optim.SGD, momentum=0.9),
        "adam": torch.optim.Adam,
        "adamw": torch.optim.AdamW,
        "recipe": torch.optim.AdamW,
    }
    if case_name not in constructors:
        return None
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    tensors = [torch.tensor(jax.device_get(x), device=device) for x in Tree(params).values.values()]
    for tensor, grad in zip(tensors, jax.tree.leaves(grads), strict=True):
        tensor.grad = torch.tensor(jax.device_get(grad), device=device)
    optimizer = constructors[case_name](tensors, lr=LR, fused=True)

    def run_step() -> None:
        if case_name == "recipe":
            torch.nn.utils.clip_grad_norm_(tensors, 1.0, foreach=True)
        optimizer.step()
        tensors[-1].ravel()[0].item()  # Synchronizes with the device.

    return run_step
