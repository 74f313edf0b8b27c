"""Convert each torch moment to the axis order of its leaf."""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import numpy as np

from jaxopt_lite.base.tree import format_list
from jaxopt_lite.model.model import Model


class TorchMoment(NamedTuple):
    leaf_path: str
    array: np.ndarray


def convert_layouts(
    moments: Mapping[str, TorchMoment],
    model: Model,
    torch_paths: Container[str],
    convert: Callable[[str, np.ndarray], np.ndarray | None] | None,
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return each moment in the layout of its leaf, and the paths of the leaves whose layout is ambiguous."""
    arrays = {}
    ambiguous_paths = set()
    for state_path, (leaf_path, array) in moments.items():
        converted = convert(leaf_path, array) if convert else None
        if converted is None:
            converted = _apply_default_layout(leaf_path, array, model, has_torch_name=leaf_path in torch_paths)
        if converted is None:
            ambiguous_paths.add(leaf_path)
        arrays[state_path] = array if converted is None else np.asarray(converted)
    return arrays, sorted(ambiguous_paths)


def check_layouts(ambiguous_paths: list[str], mismatched_shapes: Mapping[str, tuple[int, ...]], model: Model) -> None:
    if ambiguous_paths:
        condition = f"if path in {ambiguous_paths} else None"
        raise ValueError(
            f"Neither name nor shape determines the layout of {format_list(ambiguous_paths, 4)}.\n"
            f"For torch's, (out, in), pass convert=lambda path, x: x {condition}\n"
            f"For Haiku's, (in, out), pass convert=lambda path, x: x.transpose(*range(2, x.ndim), 1, 0) {condition}"
        )
    for path, shape in mismatched_shapes.items():
        expected_shape = model.leaves[path].shape
        if np.prod(shape) == np.prod(expected_shape):
            raise ValueError(
                f"The moments of {path!r} have shape {shape}, expected {expected_shape}. Pass convert=, a function "
                "(path, x) that rearranges them as the weight was rearranged, and returns None for other paths."
            )


def _apply_default_layout(path: str, array: np.ndarray, model: Model, has_torch_name: bool) -> np.ndarray | None:
    """Return `None` if both torch's layout and Haiku's match the leaf."""
    if array.ndim < 2 or path not in model.leaves:
        return array
    leaf = model.leaves[path]
    outputs_last = np.moveaxis(array, (0, 1), (-1, -2))
    if leaf.name_tokens == ("kernel",):
        return outputs_last
    has_torch_layout = has_torch_name or leaf.name_tokens in ((), ("weight",)) or leaf.role != "weight"
    if has_torch_layout or outputs_last.shape != leaf.shape:
        return array
    is_ambiguous = array.shape == leaf.shape and max(array.shape) > 1
    return None if is_ambiguous else outputs_last
