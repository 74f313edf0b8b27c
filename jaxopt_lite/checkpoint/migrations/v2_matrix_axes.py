"""Convert the state of a leaf that was saved with other stack, input and output axes.

Version 0.2 treated some stacks of experts as one matrix, and ran Shampoo on axes that it had guessed.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.checkpoint.bound_rules import list_bound_rules
from jaxopt_lite.checkpoint.migrations.saved_moments import find_moment_entries, pop_moment, rotate_soap_moments
from jaxopt_lite.checkpoint.paths import SuffixIndex, join_path
from jaxopt_lite.engine import Context, Stage
from jaxopt_lite.model.leaf import Axes, Leaf
from jaxopt_lite.optimizers.shampoo import scale_by_shampoo
from jaxopt_lite.optimizers.soap import scale_by_soap
from jaxopt_lite.precision import formats
from jaxopt_lite.transforms.layer_size import scale_by_layer_size

_GRAM_NAMES = ("in_gram", "out_gram")


def migrate_matrix_axes(arrays: dict[str, Any], stage: Stage, ctx: Context) -> None:
    """Convert `arrays` to the matrix axes that `stage` gives each leaf."""
    index = SuffixIndex(arrays)
    for bound_rule in list_bound_rules(stage, ctx):
        if not isinstance(bound_rule.stage.rule, scale_by_shampoo | scale_by_soap | scale_by_layer_size):
            continue
        for leaf_path, rule in bound_rule.resolve_leaf_rules().items():
            leaf = bound_rule.context.get_leaf(leaf_path)
            if len(leaf.shape) <= 2:
                continue
            if isinstance(rule, scale_by_layer_size):
                for entry_path in find_moment_entries(index, bound_rule.state_key, "first_rms", leaf_path):
                    _broadcast_first_rms(arrays, entry_path, leaf)
            else:
                for entry_path in find_moment_entries(index, bound_rule.state_key, "mu", leaf_path):
                    _reset_preconditioner(arrays, entry_path, rule, leaf)


def _broadcast_first_rms(arrays: dict[str, Any], entry_path: str, leaf: Leaf) -> None:
    """Give each matrix the RMS that was saved for the stack that contains it."""
    path = join_path(entry_path, "first_rms", leaf.path)
    stack_shape = tuple(leaf.shape[axis] for axis in sorted(leaf.axes.stack))
    if np.ndim(arrays[path]) == len(stack_shape):
        return
    rms = np.asarray(jax.device_get(arrays[path]))
    if rms.shape != stack_shape[: rms.ndim]:
        rms = np.sqrt(np.square(rms).mean())
    new_axes = tuple(range(rms.ndim, len(stack_shape)))
    arrays[path] = np.broadcast_to(np.expand_dims(rms, new_axes), stack_shape)


def _reset_preconditioner(
    arrays: dict[str, Any], entry_path: str, rule: scale_by_shampoo | scale_by_soap, leaf: Leaf
) -> None:
    """If the Gram matrices belong to other axes, keep `mu` and `nu` and reinitialize the preconditioner."""

    def get_saved_shapes(*names: str) -> dict[str, Any]:
        paths = {name: join_path(entry_path, name, leaf.path) for name in names}
        return {name: np.shape(arrays[path]) for name, path in paths.items() if path in arrays}

    def get_gram_shapes(candidate: Leaf) -> dict[str, Any]:
        return {name: moment.shape for name, moment in rule.moments(candidate).items() if name in _GRAM_NAMES}

    saved_shapes = get_saved_shapes(*_GRAM_NAMES)
    was_resized = any(shape != leaf.shape for shape in get_saved_shapes("mu", "mu" + formats.QUANTIZED_SUFFIX).values())
    if was_resized or saved_shapes == get_gram_shapes(leaf):
        return
    matches = (candidate for candidate in _list_axis_assignments(leaf) if get_gram_shapes(candidate) == saved_shapes)
    saved_leaf = next(matches, None)
    if saved_leaf is None:
        return
    preconditioner = {
        name: pop_moment(arrays, entry_path, name, leaf.path)
        for name, moment in rule.moments(saved_leaf).items()
        if moment.shape
    }
    if isinstance(rule, scale_by_soap):
        # SOAP stores its moments in the saved basis. A basis of zeros, as at `init`, represents the identity.
        rotations = {factor: preconditioner[f"{factor.name}_basis"].mT for factor in rule._get_factors(saved_leaf)}
        rotate_soap_moments(arrays, entry_path, saved_leaf, rotations)
    for name, moment in rule.moments(leaf).items():
        if moment.shape:
            fill: Any = moment.fill  # `resolve_leaf_rules` has evaluated any schedule.
            arrays[join_path(entry_path, name, leaf.path)] = jnp.full(moment.shape, fill, float)


def _list_axis_assignments(leaf: Leaf) -> Iterator[Leaf]:
    """Yield `leaf` with each assignment of axes that version 0.2 could have inferred, the most likely first."""
    rank = len(leaf.shape)
    leading_axes = [tuple(range(count)) for count in range(rank - 1)]
    for stack_axes in (*leading_axes, (1,), (1, 0), (1, 2)):
        if len(stack_axes) > rank - 2:
            continue
        matrix_axes = [axis for axis in range(rank) if axis not in stack_axes]
        outputs_first = matrix_axes if "weight" in leaf.name_tokens else matrix_axes[::-1]
        contiguous_outputs = [set(outputs_first[:count]) for count in range(1, len(matrix_axes))]
        single_input_outputs = [set(matrix_axes) - {axis} for axis in matrix_axes]
        for output_axes in itertools.chain(contiguous_outputs, single_input_outputs):
            input_axes = tuple(axis for axis in matrix_axes if axis not in output_axes)
            yield dataclasses.replace(leaf, axes=Axes(stack_axes, input_axes, tuple(sorted(output_axes))))
