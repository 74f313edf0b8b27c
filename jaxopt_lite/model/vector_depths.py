"""Infer the distance to the output of modules that contain no matrix, such as norms and class tokens."""

import re
from collections import Counter, defaultdict
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from jaxopt_lite.model import names
from jaxopt_lite.model.module_summary import ModuleSummary, PositionHint, get_token_hint
from jaxopt_lite.model.modules import Module

_INPUT_TOKENS = names.INPUT | {"pre", "init", "initial", "cls"}


class _Candidate(NamedTuple):
    distance: int
    is_after_block: bool


def infer_vector_distances(
    module: Module, children: list[ModuleSummary], distances: dict[str, Any], block_paths: Container[str]
) -> dict[str, int | None]:
    """Return the distance, or `None` if it is ambiguous, of each leaf in a child of `module` that has no matrix.

    `children` summarizes all other children of `module`, and `distances` covers their leaves.
    """
    matcher = _WidthMatcher(module, children, distances, block_paths)
    name_counts = Counter(child.base_name for child in module.children)
    matrix_base_names = {child.module.base_name for child in children}
    previous_distances: dict[str, int] = {}
    vector_distances: list[tuple[Module, int | None]] = []
    for child in module.children:
        index_count = sum(element.name.isdigit() for element in child.children)
        if child.matrices:
            previous_distances[child.base_name] = min(int(np.min(distances[leaf.path])) for leaf in child.leaves)
        elif child.base_name in matrix_base_names:
            # In a sequence such as `layers_0`, `layers_1`, a norm shares the level of the previous element.
            vector_distances.append((child, previous_distances.get(child.base_name, matcher.max_distance)))
        elif index_count:
            for element in child.children:
                distance = matcher.find_distance(element, f"{child.name}/{element.name}", index_count == 1)
                vector_distances.append((element, distance))
        else:
            vector_distances.append(
                (child, matcher.find_distance(child, child.name, name_counts[child.base_name] == 1))
            )
    return {leaf.path: distance for vector, distance in vector_distances for leaf in vector.leaves}


class _WidthMatcher:
    """Matches a vector to the layers and blocks whose width equals its size."""

    def __init__(
        self, module: Module, children: list[ModuleSummary], distances: dict[str, Any], block_paths: Container[str]
    ) -> None:
        self.max_distance = max(int(np.max(distance)) for distance in distances.values())
        self._candidates_by_width: dict[int, set[_Candidate]] = defaultdict(set)
        self._distances_by_width_and_numbers: dict[tuple[int, tuple[str, ...]], set[int]] = defaultdict(set)
        for child in children:
            for matrix in child.module.matrices:
                widths = module.get_widths(matrix)
                distance = int(np.min(distances[matrix.path]))
                # A norm shares the level of a preceding layer, but is one level after a preceding block.
                if matrix.path in block_paths or child.is_block or np.ndim(distances[matrix.path]):
                    for width in widths:
                        self._candidates_by_width[width].add(_Candidate(distance - 1, is_after_block=True))
                elif distance >= 0:
                    self._candidates_by_width[widths.output].add(_Candidate(distance, is_after_block=False))
                    numbers = _find_numbers(module.get_relative_path(matrix))
                    self._distances_by_width_and_numbers[widths.output, numbers].add(distance)

    def find_distance(self, vector: Module, path: str, is_unique: bool) -> int | None:
        """Return the distance of `vector`, or `None`. `is_unique` means that it has no numbered sibling."""
        tokens = set(names.tokenize_name(path))
        is_table = all(leaf.role == "other" and len(leaf.layer_shape) > 1 for leaf in vector.leaves)
        if get_token_hint(tokens) != PositionHint.OUTPUT and (is_table or tokens & _INPUT_TOKENS):
            return self.max_distance
        width = max(leaf.count_elements(leaf.layer_axes) for leaf in vector.leaves)
        candidates = self._candidates_by_width.get(width)
        if not candidates:
            return 0 if is_unique else None
        last = min(candidates)
        # Next to blocks, a single layer norm is the final norm, but a single batch norm belongs to the stem.
        may_be_final = is_unique and not tokens & {"bn", "batch"}
        layer_distances = self._distances_by_width_and_numbers.get((width, _find_numbers(path)))
        if not layer_distances:
            layer_distances = {candidate.distance for candidate in candidates if not candidate.is_after_block}
        if len(layer_distances) == 1 and not (may_be_final and last.is_after_block):
            return min(layer_distances)
        return last.distance if may_be_final or len(candidates) == 1 or (is_unique and last.distance <= 0) else None


def _find_numbers(path: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", path))
