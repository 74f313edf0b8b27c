"""Infer the data flow graph among a module's children from their names and widths."""

import itertools
from collections import Counter, defaultdict
from dataclasses import replace
from graphlib import TopologicalSorter

from jaxopt_lite.model import names
from jaxopt_lite.model.module_summary import ModuleSummary, PositionHint
from jaxopt_lite.model.modules import Module
from jaxopt_lite.model.numbering import is_ambiguous_cycle, is_numbering_contradicted

_MAX_BASE_NAME_COUNT = 100
"""Among more distinct sibling names, widths would match by coincidence, and comparing all pairs is slow."""

type Predecessors = dict[ModuleSummary, list[ModuleSummary]]


def split_input_modules(nodes: list[ModuleSummary]) -> tuple[list[ModuleSummary], list[ModuleSummary]]:
    """Return the embeddings and stems, which share depth 0, and the other `nodes` with corrected hints."""
    consumer_counts = Counter(width for node in nodes for width in node.input_widths)
    producer_counts = Counter(width for node in nodes for width in node.output_widths)
    has_blocks = any(node.is_block or node.has_blocks for node in nodes)

    def has_producer(node: ModuleSummary) -> bool:
        return any(producer_counts[width] > int(width in node.output_widths) for width in node.input_widths)

    def has_consumer(node: ModuleSummary) -> bool:
        return any(consumer_counts[width] > int(width in node.input_widths) for width in node.output_widths)

    def is_unconnected(node: ModuleSummary) -> bool:
        return not has_producer(node) and not has_consumer(node)

    def is_unhinted_layer(node: ModuleSummary) -> bool:
        return has_blocks and node.is_layer and not node.is_block and node.hint == PositionHint.UNKNOWN

    def is_input(node: ModuleSummary) -> bool:
        if node.hint == PositionHint.INPUT:
            # A layer named `embedding` may be the last layer.
            return has_consumer(node) or not has_producer(node)
        return is_unhinted_layer(node) and is_unconnected(node) and names.has_token(node.module.name, {"conv"})

    inputs = [node for node in nodes if is_input(node)]

    def correct_hint(node: ModuleSummary) -> ModuleSummary:
        if is_unhinted_layer(node) and (node.module.name == "fc" or (inputs and is_unconnected(node))):
            return replace(node, hint=PositionHint.OUTPUT)
        return replace(node, hint=PositionHint.UNKNOWN) if node.hint == PositionHint.INPUT else node

    return inputs, [correct_hint(node) for node in nodes if not is_input(node)]


def find_predecessors(nodes: list[ModuleSummary], root: Module) -> tuple[Predecessors, bool]:
    """Return the possible direct predecessors of each node, and whether automatic numbers give the execution order.

    A cycle in the result means that the order is ambiguous.
    """
    groups = defaultdict(list)
    for node in nodes:
        groups[node.module.base_name].append(node)
    if len(groups) > _MAX_BASE_NAME_COUNT:
        return {node: [node] for node in nodes}, False
    predecessors: Predecessors = {}
    is_numbering_valid = True
    for base_name, siblings in groups.items():
        is_contradicted = is_numbering_contradicted(siblings, root)
        is_numbering_valid &= not (is_contradicted or is_ambiguous_cycle(siblings, root))
        predecessors |= _link_by_width(siblings) if is_contradicted else _link_by_number(siblings)
        other_nodes = [node for name, group in groups.items() if name != base_name for node in group]
        for node in siblings:
            predecessors[node] += _match_by_name_and_width(node, other_nodes, predecessors[node])
    predecessors = {
        target: [source for source in sources if not _is_reversed_edge(source, target, predecessors)]
        for target, sources in predecessors.items()
    }
    _link_sinks_to_outputs(predecessors)
    return predecessors, is_numbering_valid


def find_sinks(predecessors: Predecessors) -> list[ModuleSummary]:
    non_sinks = {source for sources in predecessors.values() for source in sources}
    return [node for node in predecessors if node not in non_sinks]


def _link_sinks_to_outputs(predecessors: Predecessors) -> None:
    """Add edges in place that ignore widths, because the input of a named output may be concatenated or split."""
    outputs = [node for node in predecessors if node.hint == PositionHint.OUTPUT]
    sinks = [node for node in find_sinks(predecessors) if node.hint != PositionHint.OUTPUT]
    for sink, output in itertools.product(sinks, outputs):
        if not sink.head_candidates or all(source.hint == PositionHint.OUTPUT for source in predecessors[output]):
            predecessors[output].append(sink)


def _link_by_width(siblings: list[ModuleSummary]) -> Predecessors:
    return {node: [other for other in siblings if other is not node and other.can_precede(node)] for node in siblings}


def _link_by_number(siblings: list[ModuleSummary]) -> Predecessors:
    """Link numbered `siblings` in sequence. The sequence may branch into heads, or restart at the input."""
    first = siblings[0]
    predecessors: Predecessors = {first: []}
    last_producers = dict.fromkeys(first.output_widths, first)
    sinks = [first]
    for previous, node in itertools.pairwise(siblings):
        sources = [last_producers[width] for width in node.input_widths & last_producers.keys()]
        has_first_input = node.input_widths == first.input_widths and (node.input_widths or not node.is_layer)
        if previous.is_block_or_stage or node.is_block_or_stage:
            sources = [previous]
        elif sources:
            sources += [sink for sink in sinks if sink.can_precede(node)]
        elif has_first_input and not _is_repeated_layer(previous, node):
            last_producers, sinks = {}, []
        else:
            sources = [previous]
        predecessors[node] = sources
        last_producers |= dict.fromkeys(node.output_widths, node)
        sinks = [sink for sink in sinks if sink not in sources] + [node]
    return predecessors


def _is_repeated_layer(previous: ModuleSummary, node: ModuleSummary) -> bool:
    """Layers of equal shape are assumed to be sequential, unless they more than halve the width, as heads do."""
    has_equal_widths = previous.input_widths == node.input_widths and previous.output_widths == node.output_widths
    is_same_layer = previous.is_layer and node.is_layer and has_equal_widths
    return is_same_layer and max(node.input_widths) <= 2 * max(node.output_widths)


def _match_by_name_and_width(
    node: ModuleSummary, other_nodes: list[ModuleSummary], sibling_sources: list[ModuleSummary]
) -> list[ModuleSummary]:
    """Return the predecessors of `node` in `other_nodes`. `sibling_sources` are those with the same base name."""
    hint_matches = [
        other for other in other_nodes if PositionHint.ENCODER <= other.hint < node.hint <= PositionHint.DECODER
    ]
    max_hint = PositionHint.DECODER if node.hint == PositionHint.UNKNOWN else node.hint
    candidates = [other for other in other_nodes if other.hint <= max_hint and not _is_parallel_tower(other, node)]
    matches = [other for other in candidates if other.can_precede(node)]
    if node.starts_with_convolution and any(other.ends_with_convolution for other in matches + sibling_sources):
        matches = [other for other in matches if other.ends_with_convolution or not other.is_layer]
    if not matches and not sibling_sources:
        matches = [other for other in candidates if _can_precede_with_reshape(other, node)]
    # `critic_fc2` follows `critic_fc1`, and not `actor_fc1`.
    if node.is_layer and any(_has_same_prefix(other, node) for other in matches + sibling_sources):
        matches = [other for other in matches if _has_same_prefix(other, node) or not other.is_layer]
    return hint_matches + matches


def _has_same_prefix(source: ModuleSummary, target: ModuleSummary) -> bool:
    tokens = names.tokenize_name(target.module.name)
    is_match = len(tokens) > 1 and names.tokenize_name(source.module.name)[:1] == tokens[:1]
    return is_match and source.hint != PositionHint.INPUT


def _can_precede_with_reshape(source: ModuleSummary, target: ModuleSummary) -> bool:
    """Return whether a feature map of at least 4 pixels may be flattened or unflattened between the two."""
    if source.ends_with_convolution == target.starts_with_convolution:
        return False
    channel_counts, flat_widths = source.output_widths, target.input_widths
    if target.starts_with_convolution:
        channel_counts, flat_widths = flat_widths, channel_counts
    return any(width % count == 0 and width >= 4 * count for width in flat_widths for count in channel_counts if count)


def _is_parallel_tower(first: ModuleSummary, second: ModuleSummary) -> bool:
    """Return whether both are towers with the same layer names, such as a student and its teacher."""

    def get_matrix_names(module: Module) -> set[tuple[str, ...]]:
        return {names.tokenize_name(module.get_relative_path(matrix)) for matrix in module.matrices}

    is_comparable = first.is_tower and second.is_tower and first.hint == second.hint
    return is_comparable and get_matrix_names(first.module) == get_matrix_names(second.module)


def _is_reversed_edge(source: ModuleSummary, target: ModuleSummary, predecessors: Predecessors) -> bool:
    """If widths allow both orders, a convolution precedes a dense layer."""
    is_dense_to_convolution = target.is_layer and target.ends_with_convolution and not source.starts_with_convolution
    return is_dense_to_convolution and target in predecessors[source]


def compute_distances_to_output(predecessors: Predecessors) -> dict[ModuleSummary, int]:
    """Return the number of depth levels after each node. Raise `CycleError` if the order is ambiguous."""
    distances = dict.fromkeys(predecessors, 0)
    for node in reversed(list(TopologicalSorter(predecessors).static_order())):
        for source in predecessors[node]:
            distances[source] = max(distances[source], distances[node] + node.level_count)
    return distances


def may_have_missing_edge(predecessors: Predecessors) -> bool:
    """Return whether a node without predecessors could consume the concatenated or split output of a sink.

    An edge is also assumed to be missing if one of several sinks is a layer that cannot be a head.
    """
    # Branches whose sources have equal input widths are parallel.
    source_widths: dict[ModuleSummary, set[frozenset[int]]] = {}
    for node in TopologicalSorter(predecessors).static_order():
        inherited_widths = {widths for source in predecessors[node] for widths in source_widths[source]}
        source_widths[node] = inherited_widths or {node.input_widths}
    sinks = find_sinks(predecessors)
    if len(sinks) > 1 and any(map(_is_hidden_layer, sinks)):
        return True
    return any(
        input_width > output_width or output_width % max(1, input_width) == 0
        for widths in {node.input_widths for node in predecessors if not predecessors[node] and not node.is_tower}
        for sink in sinks
        if widths not in source_widths[sink]
        for input_width, output_width in itertools.product(widths, sink.output_widths)
    )


def _is_hidden_layer(node: ModuleSummary) -> bool:
    may_be_head = node.head_candidates or node.hint == PositionHint.OUTPUT
    return node.is_layer and not may_be_head and node.input_widths != node.output_widths
