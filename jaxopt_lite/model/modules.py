"""The module hierarchy of a parameter tree, and the detection of repeated blocks."""

import dataclasses
import re
from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

from jaxopt_lite.model import names
from jaxopt_lite.model.leaf import Leaf

MAX_IMAGE_CHANNELS = 4
"""The input of a convolution with at most this many input channels is assumed to be an image."""

_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_BLOCK_LIST_NAMES = ("blocks", "layers", "~")
"""Names of modules that only contain the blocks of a stage. Haiku uses `~`."""


class Widths(NamedTuple):
    """The feature counts of a matrix."""

    input: int
    output: int


@dataclasses.dataclass(frozen=True)
class Module:
    """The leaves whose paths share their first `prefix_length` segments, of which the last is `name`."""

    leaves: list[Leaf]
    name: str = ""
    prefix_length: int = 0

    @cached_property
    def children(self) -> list[Module]:
        """The submodules in natural sort order. Leaves of one layer, such as `w1` and `b1`, form one child."""
        groups = defaultdict(list)
        for leaf in self.leaves:
            name, separator, _ = self.get_relative_path(leaf).partition("/")
            groups[name if separator else names.get_layer_name(name)].append(leaf)
        sorted_names = sorted(groups, key=names.get_natural_sort_key)
        return [Module(groups[name], name, self.prefix_length + 1) for name in sorted_names]

    @property
    def base_name(self) -> str:
        """`name` without its last number. Haiku's `linear` and `linear_1` have the same base name."""
        return _LAST_NUMBER.sub("", self.name).rstrip("_")

    @cached_property
    def matrices(self) -> list[Leaf]:
        """The weights and embeddings in natural sort order. Low-rank factors count only if there is no other matrix."""
        matrices = [leaf for leaf in self.leaves if leaf.axes.outputs]
        matrices.sort(key=lambda matrix: names.get_natural_sort_key(matrix.path))
        return [matrix for matrix in matrices if not matrix.low_rank] or matrices

    def get_relative_path(self, leaf: Leaf) -> str:
        return "/".join(leaf.path.split("/")[self.prefix_length :])

    @property
    def is_flat(self) -> bool:
        return not any("/" in self.get_relative_path(leaf) for leaf in self.leaves)

    @property
    def is_standalone_network(self) -> bool:
        """Whether the layers form a chain from one width to another, so that a copy of the module cannot follow it."""
        if not self.matrices or is_convolution(self.matrices[-1]):
            return False
        inputs, outputs = zip(*map(self.get_widths, self.matrices), strict=True)
        is_connected = all(
            inputs[index] in outputs[:index] or is_convolution(previous)
            for index, previous in enumerate(self.matrices[:-1], 1)
        )
        return is_connected and inputs[0] not in outputs and outputs[-1] not in inputs

    def get_widths(self, matrix: Leaf) -> Widths:
        if matrix.role == "embedding":
            return Widths(matrix.layer_shape[0], matrix.layer_shape[-1])
        outputs = matrix.count_elements(matrix.axes.outputs)
        if is_convolution(matrix):
            return Widths(outputs if matrix.depthwise else get_input_channels(matrix), outputs)
        inputs = matrix.count_elements(matrix.axes.inputs)
        # The name may not show that a matrix is stored transposed, but the size of its bias does.
        is_transposed = self._bias_sizes.get(matrix.parent) == {inputs}
        return Widths(outputs, inputs) if is_transposed else Widths(inputs, outputs)

    @cached_property
    def _bias_sizes(self) -> dict[str, set[int]]:
        """The bias sizes of each parent that has exactly one matrix."""
        matrix_counts = Counter(leaf.parent for leaf in self.leaves if leaf.axes.outputs)
        sizes = defaultdict(set)
        for leaf in self.leaves:
            if leaf.role == "bias" and matrix_counts[leaf.parent] == 1:
                sizes[leaf.parent].add(leaf.count_elements(leaf.layer_axes))
        return sizes

    def find_blocks(self, is_in_stage: bool = False) -> list[Module]:
        """Return the repeated blocks: numbered descendants that contain layers. A stage is replaced by its blocks."""
        groups = defaultdict(list)
        for child in self.children:
            if child._has_sublayers:
                groups[child.base_name].append(child)
        blocks = []
        for base_name, siblings in groups.items():
            name = base_name or self.name
            has_layers_name = names.has_token(name, names.LAYERS) and not names.has_token(name, names.OUTPUT)
            if is_in_stage or has_layers_name:
                is_repeated = len(siblings) > 1 or siblings[0].name != base_name
            else:
                is_repeated = len(siblings) > 1 and not all(sibling.is_standalone_network for sibling in siblings)
            for sibling in siblings:
                if is_repeated:
                    blocks += sibling.find_blocks(True) if not is_in_stage and sibling._is_stage else [sibling]
                elif not sibling.is_flat:
                    blocks += sibling.find_blocks(is_in_stage)
        return blocks

    @property
    def _has_sublayers(self) -> bool:
        """False for a single layer, even if its kernel is a subtree such as `kernel/w`."""
        if len(self.matrices) != 1:
            return bool(self.matrices)
        name, separator, _ = self.get_relative_path(self.matrices[0]).partition("/")
        return bool(separator) and name not in names.MATRIX

    @property
    def _is_stage(self) -> bool:
        """Whether the module consists of similar numbered blocks, and little else besides a resampling layer."""
        container = next((child for child in self.children if child.name in _BLOCK_LIST_NAMES), self)
        blocks = [
            child
            for child in container.children
            if child.base_name != child.name
            and child._has_sublayers
            and not names.has_token(child.name, names.SUBLAYER)
        ]
        if not blocks or not set.intersection(*(set(map(block.get_relative_path, block.matrices)) for block in blocks)):
            return False
        other_matrix_count = len(self.matrices) - sum(len(block.matrices) for block in blocks)
        if other_matrix_count > 1:
            return len(blocks) > 1 and names.has_token(f"{container.name} {blocks[0].name}", names.BLOCK)
        return len(blocks) > 1 or blocks[0].base_name in ("", "block", "unit")


def is_convolution(matrix: Leaf) -> bool:
    tokens = set(matrix.module_tokens + matrix.name_tokens)
    input_rank = len(matrix.axes.inputs)
    # An attention output projection has two input axes too: (heads, dim).
    return input_rank > 2 or (input_rank == 2 and ("conv" in tokens or not tokens & names.ATTENTION_OUTPUT))


def get_input_channels(kernel: Leaf) -> int:
    """Return the size of the input axis next to the output axis, which is the channel axis in every layout."""
    inputs, outputs = kernel.axes.inputs, kernel.axes.outputs
    return kernel.shape[inputs[0] if outputs[0] < inputs[0] else inputs[-1]]
