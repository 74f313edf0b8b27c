"""Arithmetic on whole trees, for training loops."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lite.base.frozen import is_array, use_standard_promotion
from jaxopt_lite.base.numerics import get_compute_dtype
from jaxopt_lite.base.tree import PyTree, Tree, find_ancestor, format_list
from jaxopt_lite.base.validation import Scalar, check_interval, get_concrete_value
from jaxopt_lite.engine.global_norm import compute_global_norm
from jaxopt_lite.engine.manual_axes import AxisName
from jaxopt_lite.model.roles import is_trainable
from jaxopt_lite.precision.bits import is_low_precision

_FP8_COLLECTION = "_overwrite_with_gradient"


@use_standard_promotion()
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Return `params + updates`, in the dtypes of `params`. A `None` update changes nothing.

    Args:
        params: The parameters.
        updates: The updates that `update` returned.

    >>> jo.apply_updates({"w": jnp.ones(2), "name": "mlp"}, {"w": jnp.full(2, -0.5), "name": None})
    {'name': 'mlp', 'w': Array([0.5, 0.5], dtype=float32)}
    """
    tree = Tree(params)
    steps = Tree(updates).values
    if unexpected_paths := [path for path, step in steps.items() if step is not None and tree.values.get(path) is None]:
        raise ValueError(f"There is an update but no parameter at {format_list(unexpected_paths)}.")
    new_params = dict(tree.values)
    for path, param in tree.values.items():
        update_path = find_ancestor(path, steps)
        if update_path is None and param is not None:
            raise ValueError(f"There is no update for {path!r}. Pass None to leave it unchanged.")
        step = None if update_path is None else steps[update_path]
        if step is not None:
            if jnp.shape(step) != jnp.shape(param):
                raise ValueError(f"The update of {path!r} has shape {jnp.shape(step)}, not {jnp.shape(param)}.")
            new_params[path] = jnp.asarray(param + step, jnp.result_type(param))
    return tree.unflatten(new_params)


def apply_gradients(train_state: Any, grads: PyTree, **extra: Any) -> Any:
    """Like Flax's `TrainState.apply_gradients`, but also pass `extra` to `update`.

    Args:
        train_state: A `TrainState`.
        grads: The gradients.
        extra: Keyword arguments for `update`, such as `lr_scale` or `value`.
    """
    # Flax's fp8 layers store their scales in a collection whose gradient is its next value.
    has_fp8 = isinstance(grads, Mapping) and _FP8_COLLECTION in grads
    param_grads = grads["params"] if has_fp8 else grads
    params = train_state.params["params"] if has_fp8 else train_state.params
    updates, opt_state = train_state.tx.update(param_grads, train_state.opt_state, params, **extra)
    params = apply_updates(params, updates)
    if has_fp8:
        params = {"params": params, _FP8_COLLECTION: grads[_FP8_COLLECTION]}
    return train_state.replace(step=train_state.step + 1, params=params, opt_state=opt_state)


@use_standard_promotion()
def global_norm(tree: PyTree, *, axis_name: AxisName = None) -> Array:
    """Return the L2 norm over all floating-point leaves, summed in at least float32 and safe from overflow.

    Args:
        tree: Gradients, updates or parameters.
        axis_name: Inside `shard_map`, the mesh axes that shard the leaves, or `()` for a device-local norm.

    >>> float(jo.global_norm({"a": jnp.array([3.0]), "b": jnp.array([4.0]), "frozen": None}))
    5.0
    """
    return _compute_norm({path: x for path, x in Tree(tree).values.items() if is_trainable(x)}, 0, axis_name)


@jax.jit(static_argnums=2)
def _compute_norm(arrays: dict[str, Array], start: Array, axis_name: AxisName) -> Array:
    upcasts = {path: x.astype(get_compute_dtype(x.dtype)) for path, x in arrays.items()}
    inputs = {path: (upcasts[path], x) for path, x in arrays.items()}
    return compute_global_norm(upcasts, axis_name, upcasts, "global_norm", inputs=inputs, start=start).value


@use_standard_promotion()
def incremental_update(new_tensors: PyTree, old_tensors: PyTree, step_size: Scalar) -> PyTree:
    """Return `step_size·new + (1 − step_size)·old` in the dtypes of `old`, as for a target network.

    Leaves that are not floating-point stay as in `old`. A 16-bit `old` would lose a small step, so that raises.

    Args:
        new_tensors: The target of the interpolation.
        old_tensors: The current values.
        step_size: The interpolation weight of `new_tensors`.

    >>> jo.incremental_update(jnp.ones(2), jnp.zeros(2), 0.25)
    Array([0.25, 0.25], dtype=float32)
    """
    check_interval("step_size", step_size, "[0, 1]")
    tree = Tree(old_tensors)
    new = Tree(new_tensors).non_null_leaves
    mismatched_paths = [
        path for path in tree.non_null_leaves | new if _get_shape(new.get(path)) != _get_shape(tree.values.get(path))
    ]
    if mismatched_paths:
        raise ValueError(f"The two trees differ at {format_list(mismatched_paths)}.")
    old = {path: x for path, x in tree.values.items() if is_array(x) and is_trainable(x)}
    concrete_step_size = get_concrete_value(step_size)
    may_be_small = concrete_step_size is None or 0 < concrete_step_size < 0.25
    low_precision_paths = [path for path, x in old.items() if is_low_precision(x.dtype)]
    if may_be_small and low_precision_paths:
        raise TypeError(
            f"{format_list(low_precision_paths, 3)} of old_tensors has 16 bits, so a small step_size is lost to "
            "rounding. Keep that tree in float32, or use jo.average_params(tx, 1 - step_size, debias=False)."
        )
    return tree.unflatten(tree.values | _interpolate_leaves({path: new[path] for path in old}, old, step_size))


def _get_shape(leaf: Any) -> Any:
    return None if leaf is None else getattr(leaf, "shape", ())


@jax.jit
def _interpolate_leaves(new: dict[str, Array], old: dict[str, Array], step_size: Array) -> dict[str, Array]:
    def interpolate_leaf(new_leaf: Array, old_leaf: Array) -> Array:
        dtype = get_compute_dtype(old_leaf.dtype)
        return (step_size * new_leaf.astype(dtype) + (1 - step_size) * old_leaf.astype(dtype)).astype(old_leaf.dtype)

    return jax.tree.map(interpolate_leaf, new, old)
