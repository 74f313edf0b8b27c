"""Summarize a module from its name and shapes: its input and output widths, its position and its possible heads."""

import dataclasses
import enum
from typing import Any

from jaxopt_lite.model import names
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.modules import MAX_IMAGE_CHANNELS, Module, get_input_channels, is_convolution

_MAX_HIDDEN_EXPANSION = 12
"""The output width of gates and fused projections is at most this multiple of their input width."""


class PositionHint(enum.IntEnum):
    """The position in the network that a module's name indicates."""

    UNKNOWN, INPUT, ENCODER, MIDDLE, DECODER, OUTPUT = range(6)


_HINT_TOKENS = {
    PositionHint.OUTPUT: names.OUTPUT,
    PositionHint.DECODER: {"decoder", "dec", "up", "ups"},
    PositionHint.MIDDLE: {"mid", "middle", "bottleneck"},
    PositionHint.INPUT: names.INPUT,
    PositionHint.ENCODER: {"encoder", "enc", "down", "downs"},
}


def get_token_hint(tokens: set[str]) -> PositionHint:
    if tokens & names.BLOCK and tokens & {"input", "output"}:
        return PositionHint.ENCODER if "input" in tokens else PositionHint.DECODER
    if "multi" in tokens:
        tokens = tokens - {"head"}
    return next((hint for hint, hint_tokens in _HINT_TOKENS.items() if tokens & hint_tokens), PositionHint.UNKNOWN)


def get_module_hint(module: Module) -> PositionHint:
    tokens = set(names.tokenize_name(module.name))
    if len(module.matrices) == 1:
        tokens.update(names.tokenize_name(module.get_relative_path(module.matrices[0])))
        if not is_convolution(module.matrices[0]):
            # For a dense layer, these tokens refer to the width and not to the resolution.
            tokens -= {"up", "down"}
    return PositionHint.OUTPUT if tokens == {"cls"} else get_token_hint(tokens)


@dataclasses.dataclass(eq=False)
class ModuleSummary:
    """A module whose contents have been ordered."""

    module: Module
    distances: dict[str, Any]
    """By leaf path, the number of this module's depth levels after the leaf."""
    input_widths: frozenset[int]
    """Empty if the input is token IDs or an image."""
    output_widths: frozenset[int]
    head_candidates: list[Leaf]
    """The weights that may be heads, and have no successor in this module."""
    level_count: int = 1
    hint: PositionHint = PositionHint.UNKNOWN
    is_layer: bool = False
    is_block: bool = False
    has_blocks: bool = False
    starts_with_convolution: bool = False
    ends_with_convolution: bool = False
    is_order_known: bool = True

    @property
    def is_tower(self) -> bool:
        """Whether the module contains blocks, and has its own input layer or a name more specific than "blocks"."""
        tokens = names.tokenize_name(self.module.name)
        return self.has_blocks and (not self.input_widths or (bool(tokens) and names.LAYERS.isdisjoint(tokens)))

    @property
    def is_block_or_stage(self) -> bool:
        return self.is_block or (self.has_blocks and not self.is_tower)

    def can_precede(self, other: ModuleSummary) -> bool:
        return not self.output_widths.isdisjoint(other.input_widths)


class ModelSummary:
    """The properties of the complete model that are needed to summarize one module."""

    def __init__(self, root: Module) -> None:
        blocks = root.find_blocks()
        embeddings = [root.get_widths(matrix) for matrix in root.matrices if matrix.role == "embedding"]
        self.root = root
        self.block_paths = {leaf.path for block in blocks for leaf in block.leaves}
        self._block_keys = {(block.prefix_length, block.leaves[0].path) for block in blocks}
        self._vocabulary_sizes = {widths.input for widths in embeddings} - {widths.output for widths in embeddings}

    def is_single_level(self, module: Module) -> bool:
        """Return whether `module` is a layer, a repeated block, a recurrent cell or an attention layer."""
        if len(module.matrices) < 2:
            return True
        if module.prefix_length == 0:
            return False
        projection_count = sum(names.has_token(child.name, names.QKV) for child in module.children)
        is_attention = projection_count >= (1 if names.has_token(module.name, names.ATTENTION) else 3)
        is_cell = module.is_flat and all(child.base_name == child.name for child in module.children)
        return is_attention or is_cell or (module.prefix_length, module.leaves[0].path) in self._block_keys

    def summarize_level(self, module: Module) -> ModuleSummary:
        """Return the summary of `module` as a single depth level."""
        weights = [matrix for matrix in module.matrices if matrix.role != "embedding"]
        is_layer = len(module.matrices) == 1
        input_widths = frozenset(module.get_widths(weight).input for weight in weights if not _has_image_input(weight))
        output_widths = frozenset(module.get_widths(matrix).output for matrix in module.matrices)
        head_candidates = [weight for weight in weights if is_layer and self._may_be_head(weight, module)]
        if head_candidates and output_widths <= self._vocabulary_sizes:
            hint = PositionHint.OUTPUT
        else:
            hint = get_module_hint(module) if weights else PositionHint.INPUT
        if module.is_flat and not is_layer:
            # The matrices of a recurrent cell compute several gates, but the cell outputs its state.
            output_widths |= input_widths
        has_convolution = any(map(is_convolution, weights))
        return ModuleSummary(
            module,
            {leaf.path: 0 for leaf in module.leaves},
            input_widths,
            output_widths,
            head_candidates,
            hint=hint,
            is_layer=is_layer,
            is_block=any(matrix.path in self.block_paths for matrix in module.matrices),
            starts_with_convolution=has_convolution,
            ends_with_convolution=has_convolution,
        )

    def _may_be_head(self, weight: Leaf, module: Module) -> bool:
        tokens = set(weight.module_tokens + weight.name_tokens)
        if weight.low_rank or weight.depthwise or "pre" in tokens or weight.path in self.block_paths:
            return False
        if tokens & (names.HEAD | {"out", "output"}) and not names.has_token(weight.path, names.SUBLAYER):
            return True
        inputs, outputs = module.get_widths(weight)
        is_multiple = 0 < inputs <= outputs <= _MAX_HIDDEN_EXPANSION * inputs and outputs % inputs == 0
        is_hidden = is_multiple and outputs not in self._vocabulary_sizes
        is_in_layer = bool(weight.parent) or weight.path.isdigit() or len(module.leaves) > 1
        return is_in_layer and not is_hidden and len(self.root.matrices) > 1


def _has_image_input(weight: Leaf) -> bool:
    return is_convolution(weight) and get_input_channels(weight) <= MAX_IMAGE_CHANNELS and not weight.depthwise
