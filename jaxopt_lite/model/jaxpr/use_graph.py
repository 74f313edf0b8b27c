"""The dependency graph of all parameter uses in a forward pass, and the depths that follow from it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from jaxopt_lite.model.jaxpr.param_views import AxisIndex, ParamView

ROOT_VERTEX = 0
"""The vertex of an array that depends on no parameter use."""


class ParamSlice(NamedTuple):
    """A parameter, or one layer of a stacked parameter."""

    path: str
    indices: tuple[AxisIndex, ...]


class ParamUse(NamedTuple):
    param_slice: ParamSlice
    is_matmul: bool
    is_repeat: bool
    """Whether `param_slice` was used before. A shared weight has the depth of its first use."""


class Vertex(NamedTuple):
    parents: tuple[int, ...]
    use: ParamUse | None = None
    """`None` if the vertex only joins its parents."""


class DepthLevel(NamedTuple):
    """Consecutive uses with the same `key` count as one level."""

    key: Hashable
    is_block: bool = False


class UseGraph:
    """`vertices` is in topological order, and a vertex is identified by its index."""

    def __init__(self) -> None:
        self.vertices = [Vertex(())]
        self.first_uses: dict[ParamSlice, int] = {}
        self.ambiguous_paths: set[str] = set()

    def join_vertices(self, vertices: Iterable[int]) -> int:
        parents = set(vertices) - {ROOT_VERTEX}
        return self._add_vertex(tuple(parents)) if len(parents) > 1 else max(parents, default=ROOT_VERTEX)

    def add_use(self, view: ParamView, parent: int, is_matmul: bool, replace_first_use: bool = False) -> int:
        param_slice = ParamSlice(view.path, view.indices)
        if view.is_ambiguous:
            self.ambiguous_paths.add(view.path)
        use = ParamUse(param_slice, is_matmul, is_repeat=param_slice in self.first_uses and not replace_first_use)
        if use.is_repeat:
            return self._add_vertex((parent, self.first_uses[param_slice]), use)
        self.first_uses[param_slice] = self._add_vertex((parent,), use)
        return self.first_uses[param_slice]

    def _add_vertex(self, parents: tuple[int, ...], use: ParamUse | None = None) -> int:
        self.vertices.append(Vertex(parents, use))
        return len(self.vertices) - 1

    def compute_distances_to_output(
        self, output_vertex: int, get_level: Callable[[ParamUse], DepthLevel | None]
    ) -> dict[ParamSlice, int]:
        """Return the number of levels after each slice that reaches `output_vertex`, on the longest path.

        A use for which `get_level` returns `None` shares the level of the preceding layer. After a block, it shares
        the next level instead.
        """
        levels = [get_level(vertex.use) if vertex.use else None for vertex in self.vertices]
        is_after_block: list[bool] = []
        for vertex, level in zip(self.vertices, levels, strict=True):
            is_after_block.append(level.is_block if level else any(is_after_block[parent] for parent in vertex.parents))
        # For each vertex, the maximum distance of the next levels, and the keys of the levels with that distance.
        next_levels: dict[int, tuple[int, frozenset[Hashable]]] = {output_vertex: (-1, frozenset({None}))}
        distances = {}
        for index in range(output_vertex, ROOT_VERTEX, -1):
            if index not in next_levels:
                continue
            distance, keys = next_levels[index]
            if level := levels[index]:
                if keys != {level.key}:
                    distance += 1
                keys = frozenset({level.key})
                distances[index] = distance
            else:
                distances[index] = max(0, distance if is_after_block[index] else distance + 1)
            for parent in self.vertices[index].parents:
                parent_distance, parent_keys = next_levels.setdefault(parent, (distance, keys))
                if distance > parent_distance:
                    next_levels[parent] = (distance, keys)
                elif distance == parent_distance and len(parent_keys) < 2:
                    # Two keys are enough, because any earlier key differs from one of them.
                    next_levels[parent] = (distance, parent_keys | keys)
        return {param_slice: distances[index] for param_slice, index in self.first_uses.items() if index in distances}

    def find_last_matrices(self, output_vertex: int) -> set[str]:
        """Return the paths of the parameters with a matmul use that reaches `output_vertex` through no other matmul."""
        has_later_matmul: dict[int, bool] = defaultdict(bool, {output_vertex: False})
        paths = set()
        for index in range(output_vertex, ROOT_VERTEX, -1):
            if index not in has_later_matmul:
                continue
            parents, use = self.vertices[index]
            if use and use.is_matmul and not has_later_matmul[index]:
                paths.add(use.param_slice.path)
            # The second parent of a repeat is the first use, which is not a data dependence.
            for parent in parents[:1] if use else parents:
                has_later_matmul[parent] |= has_later_matmul[index] or bool(use and use.is_matmul)
        return paths
