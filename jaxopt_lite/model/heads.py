"""Find the output layers that the module graph does not show, and the low-rank adapters of output layers."""

from collections import Counter
from collections.abc import Container, Iterable

from jaxopt_lite.model import names
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.module_summary import ModelSummary
from jaxopt_lite.model.modules import is_convolution

_FACTOR_TOKENS = names.MATRIX | {"a", "b", "down", "up", "default"}
_WRAPPED_LAYER_NAMES = names.MATRIX | {"base", "base_layer", "base_module"}


def complete_heads(heads: set[str], model: ModelSummary) -> set[str]:
    """Return the paths in `heads`, of every other output layer, and of the adapters of all of them."""
    root = model.root
    matrices = [matrix for matrix in root.matrices if not matrix.low_rank]
    weights = [matrix for matrix in matrices if matrix.role == "weight"]
    consumer_counts = Counter(root.get_widths(weight).input for weight in weights)
    output_widths = {root.get_widths(matrix).output for matrix in matrices}

    def is_sink(weight: Leaf) -> bool:
        inputs, outputs = root.get_widths(weight)
        # A square weight is counted as a consumer of its own output.
        return consumer_counts[outputs] == int(inputs == outputs) and not weight.depthwise

    def is_widening_sink(weight: Leaf) -> bool:
        inputs, outputs = root.get_widths(weight)
        is_layer = weight.parent and not is_convolution(weight) and not _is_in_sublayer(weight, model.block_paths)
        return bool(is_layer) and not weight.axes.stack and outputs > inputs and inputs in output_widths

    sinks = [weight for weight in weights if is_sink(weight)]
    heads = heads | {sink.path for sink in sinks if _has_head_name(sink, _get_layer_path(sink))}
    # A model with an embedding and no head may have tied the two.
    if not heads and len(weights) == len(matrices):
        heads = {sink.path for sink in sinks if is_widening_sink(sink)}
    return heads | set(_find_head_adapters(matrices, heads, model))


def _find_head_adapters(matrices: list[Leaf], heads: set[str], model: ModelSummary) -> Iterable[str]:
    """Yield each factor whose base weight is a head or, if the tree has no base weight for it, has a head's name."""
    base_weights: dict[str, list[Leaf]] = {}
    for matrix in matrices:
        base_weights.setdefault(_get_layer_path(matrix), []).append(matrix)
    for factor in (leaf for leaf in model.root.leaves if leaf.low_rank):
        layers = _list_adapted_layers(factor)
        bases = next((base_weights[layer] for layer in layers if layer in base_weights), [])
        if len(bases) == 1 and (factor.parent or not bases[0].parent):
            is_head = bases[0].path in heads
        else:
            has_output_name = names.tokenize_name(layers[-1])[-1:] in (("out",), ("output",))
            is_head = has_output_name and not _is_in_sublayer(factor, model.block_paths)
        if is_head or (len(bases) != 1 and _has_head_name(factor, layers[-1])):
            yield factor.path


def _get_layer_path(weight: Leaf) -> str:
    """Return `head` for `head/kernel`, `head/kernel/w` and `head/base_layer/weight`."""
    segments = weight.path.split("/")
    while segments and segments[-1] in _WRAPPED_LAYER_NAMES:
        segments.pop()
    return "/".join(segments)


def _list_adapted_layers(factor: Leaf) -> list[str]:
    """Return the ancestors of `factor` below which its path has only adapter names, innermost first."""
    segments = factor.path.split("/")
    layers: list[str] = []
    while segments and _is_adapter_name(segments[-1]):
        layer_name, separator, _ = segments.pop().lower().partition("_lora")
        if separator and layer_name:
            return [*layers, "/".join([*segments, layer_name])]
        layers.append("/".join(segments))
    return layers or [factor.parent]


def _is_adapter_name(name: str) -> bool:
    tokens = set(names.tokenize_name(name))
    return bool(tokens) and ("lora" in tokens or tokens <= _FACTOR_TOKENS)


def _has_head_name(weight: Leaf, layer_path: str) -> bool:
    tokens = names.tokenize_name(layer_path.rpartition("/")[2])
    is_hidden = {"pre", "conv", "multi"}.intersection(tokens) or _is_in_sublayer(weight, ())
    return bool(tokens) and tokens[-1] in names.HEAD - {"heads"} and not is_hidden and not layer_path[-1].isdigit()


def _is_in_sublayer(weight: Leaf, block_paths: Container[str]) -> bool:
    return weight.path in block_paths or names.has_token(weight.path, names.SUBLAYER)
