"""Read metrics and evaluation weights from an optimizer state."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lite.base.annotations import validate_flags
from jaxopt_lite.base.frozen import is_array, use_standard_promotion
from jaxopt_lite.base.tree import PyTree, Tree, format_list, unbox
from jaxopt_lite.engine import Trait, Transformation, Updates, as_stage, compensated_update, schedule_metrics
from jaxopt_lite.engine.optax_adapter import list_nested_records
from jaxopt_lite.engine.stage import METRIC_NAMES
from jaxopt_lite.engine.state_spec import LAST_LEARNING_RATE, LAYER_RMS, LEAF_STEPS
from jaxopt_lite.precision.remainder import Param, get_exact_value

_AVERAGE_MOMENT_NAMES = {"average_params": "average", "schedule_free": "to_average"}
"""The moment that holds the evaluation weights, by the key of its state entry."""
_LAYER_METRIC_NAMES = ("grad_rms", "update_rms", "param_rms")
"""The metrics that are stacked along the first axis of each array in `LAYER_RMS`."""


@overload
def metrics(state: Any, *, plain: Literal[False] = False) -> dict[str, jax.Array]: ...
@overload
def metrics(state: Any, *, plain: bool) -> dict[str, Any]: ...
@validate_flags
def metrics(state: Any, *, plain: bool = False) -> dict[str, Any]:
    """Return `step` and the recorded metrics, such as `learning_rate`, `grad_norm` and each scheduled argument.

    The values describe the last step. `mini_step` is the number of calls since `accumulate` last applied an update.
    The metrics of a group have its name as a suffix: `learning_rate/<group>`. The function works inside `jit`.

    Args:
        state: The optimizer state, also from `nnx.Optimizer` or inside Optax's wrappers.
        plain: Whether to return Python numbers, for logging. Each layer of a stack then has its index as a suffix.
    """
    arrays: dict[str, Any] = {}
    for suffix, scope in _iterate_metric_scopes(state, None):
        arrays = _read_scope_metrics(scope, suffix) | arrays
    if not arrays:
        raise ValueError(f"metrics needs the state of a jaxopt_lite transformation, got {type(state).__name__}.")
    arrays = dict(sorted(arrays.items()))
    if not plain:
        return arrays
    return {
        "/".join([name, *map(str, index)]): element.item()
        for name, x in jax.device_get(arrays).items()
        for index, element in np.ndenumerate(x)
    }


def _read_scope_metrics(scope: Mapping[str, Any], suffix: str) -> dict[str, Array]:
    arrays = {}
    # Only the outermost scope, which has no suffix, reports `step`.
    for key in METRIC_NAMES if suffix else (*METRIC_NAMES, "step"):
        value = unbox(scope.get(key))
        if is_array(value):
            arrays["learning_rate" if key == LAST_LEARNING_RATE else key] = value
    arrays |= {name: unbox(value) for name, value in scope.get(schedule_metrics.STATE_KEY, {}).items()}
    accumulate_state = scope.get("accumulate")
    if isinstance(accumulate_state, Mapping) and "count" in accumulate_state:
        arrays["mini_step"] = unbox(accumulate_state["count"])
    # A leaf belongs to one group, so its path is unique without the suffix.
    layer_metrics = _unstack_layer_metrics(Tree(scope[LAYER_RMS]).non_null_leaves) if LAYER_RMS in scope else {}
    return {name + suffix: x for name, x in arrays.items()} | layer_metrics


@jax.jit
def _unstack_layer_metrics(rms_by_path: dict[str, Array]) -> dict[str, Array]:
    return {
        f"{name}/{path}".rstrip("/"): rms[index]
        for index, name in enumerate(_LAYER_METRIC_NAMES)
        for path, rms in rms_by_path.items()
    }


def _has_step_count(node: Mapping[str, Any]) -> bool:
    step = unbox(node.get("step"))
    return is_array(step) and step.dtype == jnp.int32


def _iterate_metric_scopes(node: Any, suffix: str | None, key: Any = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the suffix and dict of each scope of metrics: the outermost state, and those of groups and of `named`.

    `key` is the key of `node` in its parent. `suffix` is `None` until the outermost jaxopt_lite state is reached.
    """
    if isinstance(node, Mapping) and LEAF_STEPS not in node:
        if _has_step_count(node):
            suffix = "" if suffix is None else f"{suffix}/{key}"
            yield suffix, node
        elif suffix is not None and all(isinstance(child, Mapping) for child in node.values()):
            yield suffix, node
        for child_key, child in node.items():
            if child_key not in (LAYER_RMS, schedule_metrics.STATE_KEY):
                yield from _iterate_metric_scopes(child, suffix, child_key)
    elif isinstance(node, tuple | list) and suffix is None:
        for child in node:
            yield from _iterate_metric_scopes(child, None)


@use_standard_promotion()
def eval_params(tx: Transformation, state: Any, params: PyTree) -> PyTree:
    """Return the weights for evaluation and export: the average, under `average_params` or `schedule_free_adamw`.

    This also works inside Optax's wrappers. For any other transformation, the result is `params`.

    Args:
        tx: The transformation that trains `params`.
        state: The optimizer state.
        params: The current training parameters.
    """
    if any(type(record).__name__ == "ScheduleFreeState" for record in list_nested_records(state)):
        raise TypeError("state contains Optax's ScheduleFreeState. Use optax.contrib.schedule_free_eval_params.")
    tree = Tree(params)
    averages = {}
    for state_key, moments, remainders in _iterate_averages(state, {}):
        for path, average in moments.items():
            param = tree.values.get(path)
            if jnp.iscomplexobj(param) and not jnp.iscomplexobj(average):
                average = lax.complex(*average)  # `split_complex` stacks the real and imaginary parts.
            if param is None or jnp.shape(param) != average.shape:
                raise ValueError(
                    f"state has an average for {path!r} of shape {average.shape}, but params has no such leaf. "
                    f"The paths of params are {format_list(tree.values)}."
                )
            if state_key == "schedule_free":
                # This moment is the offset from the parameter to the average.
                average += get_exact_value(Param(param, remainders.get(path)), state_key)
            # An update converts a Python number to an array, so a `param` that is not an array was never trained.
            averages[path] = average.astype(param.dtype) if is_array(param) else param
    if not averages and as_stage(tx).has_trait(Trait.AVERAGES):
        raise ValueError(f"state holds no average. Pass the state of {tx!r}, or convert it with jo.restore.")
    return tree.unflatten(tree.values | averages)


def _iterate_averages(node: Any, remainders: Updates) -> Iterator[tuple[str, Updates, Updates]]:
    """Yield the key of each state entry with an average, its moment by path, and the enclosing states' remainders."""
    if isinstance(node, Mapping):
        if _has_step_count(node):
            remainders = remainders | compensated_update.get_remainders(dict(node))
        for key, child in node.items():
            if key in _AVERAGE_MOMENT_NAMES and isinstance(child, Mapping) and _AVERAGE_MOMENT_NAMES[key] in child:
                yield key, Tree(child[_AVERAGE_MOMENT_NAMES[key]]).non_null_leaves, remainders
            elif not (isinstance(child, Mapping) and LEAF_STEPS in child):
                yield from _iterate_averages(child, remainders)
    elif isinstance(node, tuple | list):
        for child in node:
            yield from _iterate_averages(child, remainders)
