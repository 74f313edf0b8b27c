"""Assign each leaf its depth, from the jaxpr if `read_model` was used and otherwise from names and shapes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxopt_lite.base.frozen import to_builtin
from jaxopt_lite.model import names
from jaxopt_lite.model.layer_order import infer_layer_order
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.modules import MAX_IMAGE_CHANNELS, get_input_channels, is_convolution

_NON_STEM_TOKENS = names.BLOCK | {"dw", "dwconv", "depthwise"}


class LayerPosition(NamedTuple):
    distance_to_output: Any
    """The number of depth levels after the leaf, or `None`. For stacked layers, an array that broadcasts against it."""
    is_head: bool
    is_depthwise: bool


def assign_depths(leaves: list[Leaf], jaxpr_positions: Mapping[str, LayerPosition]) -> list[Leaf]:
    """Return `leaves`, whose roles and axes are known, with their depths and `head`, `depthwise` and `traced` set."""
    depthwise_paths = _find_depthwise_paths(leaves)
    leaves = [replace(leaf, depthwise=leaf.path in depthwise_paths) for leaf in leaves]
    inferred_distances, head_paths = infer_layer_order(leaves)
    positions = [
        jaxpr_positions.get(leaf.path)
        or LayerPosition(inferred_distances.get(leaf.path), leaf.path in head_paths, leaf.depthwise)
        for leaf in leaves
    ]
    max_depth = max((np.max(distance, initial=0) for distance, _, _ in positions if distance is not None), default=0)

    def apply_position(leaf: Leaf, position: LayerPosition) -> Leaf:
        leaf = replace(leaf, head=position.is_head, depthwise=position.is_depthwise)
        if position.distance_to_output is None:
            return replace(leaf, depth=None, depth_offsets=0, traced=False)
        max_distance = np.max(position.distance_to_output, initial=0)
        depth = int(max_depth - max_distance)
        offsets = to_builtin(np.subtract(max_distance, position.distance_to_output).tolist())
        return replace(leaf, depth=depth, depth_offsets=offsets, traced=leaf.path in jaxpr_positions)

    return list(map(apply_position, leaves, positions, strict=True))


def _find_depthwise_paths(leaves: list[Leaf]) -> set[str]:
    """Return the kernels with one input channel, except the stem of a model whose input is a grayscale image."""
    kernels = [leaf for leaf in leaves if leaf.role == "weight" and leaf.axes.outputs and is_convolution(leaf)]
    paths = [kernel.path for kernel in kernels if get_input_channels(kernel) == 1]
    has_color_stem = any(1 < get_input_channels(kernel) <= MAX_IMAGE_CHANNELS for kernel in kernels)
    if has_color_stem or any(leaf.role == "embedding" for leaf in leaves):
        return set(paths)
    candidates = [path for path in paths if not names.has_token(path, _NON_STEM_TOKENS)]
    stem_path = min(candidates, key=lambda path: (path.count("/"), names.get_natural_sort_key(path)), default="")
    return set(paths) - {stem_path}
