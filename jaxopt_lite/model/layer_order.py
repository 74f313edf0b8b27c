"""Infer the order of layers, and the output layers, from names and shapes.

A depth level is a layer or a repeated block. A leaf's distance is the number of levels between it and the output.
"""

from dataclasses import replace
from graphlib import CycleError
from typing import Any

import numpy as np

from jaxopt_lite.model import module_graph, names
from jaxopt_lite.model.heads import complete_heads
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.module_summary import ModelSummary, ModuleSummary, PositionHint, get_module_hint
from jaxopt_lite.model.modules import Module
from jaxopt_lite.model.vector_depths import infer_vector_distances


def infer_layer_order(leaves: list[Leaf]) -> tuple[dict[str, Any], set[str]]:
    """Return the distances by path, which are empty if the order is ambiguous, and the paths of the heads."""
    model = ModelSummary(Module(leaves))
    root = _summarize_module(model.root, 0, model)
    head_paths = complete_heads({head.path for head in root.head_candidates}, model)
    if not root.is_order_known:
        return {}, head_paths
    # A final norm has distance -1. It shares the level of the head, or without a head becomes the last level.
    offset = 0 if head_paths else -min((int(np.min(distance)) for distance in root.distances.values()), default=0)
    distances = {path: np.maximum(0, distance + offset) for path, distance in root.distances.items()}
    # A head inside a repeated block does not share the level of that block, and neither does its bias.
    head_layers = {leaf.parent for leaf in leaves if leaf.path in head_paths and leaf.path in model.block_paths}
    for leaf in leaves:
        if leaf.path in head_paths or (leaf.role == "bias" and leaf.parent in head_layers):
            distances[leaf.path] = 0
    return distances, head_paths


def _summarize_module(module: Module, ensemble_rank: int, model: ModelSummary) -> ModuleSummary:
    """Order the contents of `module`, whose first `ensemble_rank` stack axes index ensemble members."""
    if module.leaves and all(len(leaf.axes.stack) > ensemble_rank for leaf in module.leaves):
        return _summarize_stack(module, ensemble_rank, model)
    if model.is_single_level(module):
        return model.summarize_level(module)
    return _summarize_container(module, ensemble_rank, model)


def _summarize_stack(module: Module, ensemble_rank: int, model: ModelSummary) -> ModuleSummary:
    has_indexed_children = any(child.name.isdigit() for child in module.children)
    has_layers_name = names.has_token(module.name, names.LAYERS) and not has_indexed_children
    is_network = module.is_standalone_network or any(matrix.role == "embedding" for matrix in module.matrices)
    if names.has_token(module.name, names.ENSEMBLE) or (is_network and not has_layers_name):
        return _summarize_module(module, ensemble_rank + 1, model)
    if len(module.children) == 1 and not has_layers_name and not module.is_flat:
        return replace(_summarize_module(module.children[0], ensemble_rank, model), module=module)
    first_leaf = module.leaves[0]
    layer_count = max(1, first_leaf.shape[first_leaf.axes.stack[ensemble_rank]])
    # The stack could be an ensemble, unless its name says "layers" or it contains attention or named blocks.
    tokens = {token for matrix in module.matrices for token in names.tokenize_name(matrix.path)}
    has_attention = not tokens.isdisjoint(names.ATTENTION | names.QUERY)
    has_layer_tokens = has_attention or any(token.endswith(("block", "layers")) for token in tokens)
    return replace(
        model.summarize_level(module),
        distances={leaf.path: _create_stack_distances(leaf, ensemble_rank, layer_count) for leaf in module.leaves},
        level_count=layer_count,
        head_candidates=[],
        is_block=True,
        is_order_known=has_layers_name or (has_layer_tokens and len(module.leaves) < len(model.root.leaves)),
    )


def _create_stack_distances(leaf: Leaf, ensemble_rank: int, layer_count: int) -> np.ndarray:
    other_axes = [axis for axis in range(len(leaf.shape)) if axis != leaf.axes.stack[ensemble_rank]]
    return np.expand_dims(np.arange(layer_count)[::-1], other_axes)


def _summarize_container(module: Module, ensemble_rank: int, model: ModelSummary) -> ModuleSummary:
    children = [_summarize_module(child, ensemble_rank, model) for child in module.children if child.matrices]
    inputs, body = module_graph.split_input_modules(children)
    if not body:
        return replace(model.summarize_level(module), hint=PositionHint.INPUT)
    has_blocks = any(child.is_block or child.has_blocks for child in body)
    poolers = [child for child in body if has_blocks and _is_pooler(child)]
    if len(poolers) == len(body):  # A pooler follows other layers.
        poolers = []
    body = [child for child in body if child not in poolers]

    predecessors, is_numbering_valid = module_graph.find_predecessors(body, model.root)
    try:
        offsets = module_graph.compute_distances_to_output(predecessors)
        is_order_known = is_numbering_valid and not module_graph.may_have_missing_edge(predecessors)
    except CycleError:
        offsets = dict.fromkeys(body, 0)
        is_order_known = False

    level_count = max(offsets[child] + child.level_count for child in body)
    distances = {path: offsets[child] + distance for child in body for path, distance in child.distances.items()}
    distances |= {path: level_count for child in inputs for path in child.distances}
    # Like a final norm, a pooler shares the level of the head that consumes its output.
    distances |= {path: -1 for child in poolers for path in child.distances}
    vector_distances = infer_vector_distances(module, children, distances, model.block_paths)
    distances |= {path: distance or 0 for path, distance in vector_distances.items()}
    is_order_known &= all(child.is_order_known for child in body) and None not in vector_distances.values()

    sources = inputs or [child for child in body if not predecessors[child]] or body
    sinks = module_graph.find_sinks(predecessors)
    output_sinks = [sink for sink in sinks if predecessors[sink] or _may_be_output(sink) or len(body) == 1]
    summary = ModuleSummary(
        module,
        distances,
        input_widths=frozenset(width for source in sources for width in source.input_widths),
        output_widths=frozenset(width for sink in sinks or body for width in sink.output_widths),
        head_candidates=[weight for sink in output_sinks for weight in sink.head_candidates],
        level_count=level_count + any(child.input_widths for child in inputs),
        hint=get_module_hint(module),
        has_blocks=has_blocks,
        starts_with_convolution=any(source.starts_with_convolution for source in sources),
        ends_with_convolution=any(sink.ends_with_convolution for sink in sinks),
        is_order_known=is_order_known,
    )
    if summary.hint == PositionHint.OUTPUT and (model.block_paths or not is_order_known):
        # If a block of several layers counts as one level, so does a head of several layers.
        distances = dict.fromkeys(distances, 0)
        return replace(summary, distances=distances, level_count=1, has_blocks=False, is_order_known=True)
    return summary


def _is_pooler(summary: ModuleSummary) -> bool:
    return summary.hint == PositionHint.OUTPUT and not summary.head_candidates and not summary.is_block_or_stage


def _may_be_output(sink: ModuleSummary) -> bool:
    """Return whether a sink without predecessors may be an output. An unnamed single layer must reduce the width."""
    if sink.hint == PositionHint.OUTPUT or not sink.is_layer:
        return True
    return max(sink.output_widths) < max(sink.input_widths, default=0)
