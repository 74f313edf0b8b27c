"""A parameter tree with the inferred metadata of its leaves."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from jaxopt_lite.base.tree import PyTree, Tree, format_list
from jaxopt_lite.model.depth import LayerPosition, assign_depths
from jaxopt_lite.model.leaf import READ_MODEL_LINE, Leaf
from jaxopt_lite.model.roles import analyze_leaves


@dataclasses.dataclass(frozen=True)
class Model:
    """The complete tree, never a subtree: roles depend on siblings, and paths start at the root."""

    tree: Tree
    leaves: dict[str, Leaf]
    jaxpr_positions: Mapping[str, LayerPosition] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_params(cls, params: PyTree) -> Self:
        tree = Tree(params)
        return cls(tree, analyze_leaves(tree))

    def replace_leaves(
        self, replacements: dict[str, Leaf], positions: Mapping[str, LayerPosition] | None = None
    ) -> Self:
        """Return a copy with the roles and axes of `replacements`, and with depths and heads recomputed."""
        jaxpr_positions = {**self.jaxpr_positions, **(positions or {})}
        leaves = assign_depths(list((self.leaves | replacements).values()), jaxpr_positions)
        return type(self)(self.tree, {leaf.path: leaf for leaf in leaves}, jaxpr_positions)

    def get_depths(self, required_paths: Iterable[str]) -> dict[str, Any]:
        """Return each known depth: a number, or for stacked layers an array that broadcasts against the leaf."""
        if unknown_paths := [path for path in required_paths if self.leaves[path].depth is None]:
            cause = f"Names and shapes do not determine the depth of {format_list(unknown_paths, 4)}"
            if self.jaxpr_positions:
                raise ValueError(f"{cause}, and read_model could not infer it. Freeze these leaves, or pass depth=.")
            raise ValueError(
                f"{cause}. Pass depth=, or add this line after layer_decay, with your model's forward pass:\n"
                f"    {READ_MODEL_LINE}"
            )
        return {
            path: np.add(leaf.depth, leaf.depth_offsets) for path, leaf in self.leaves.items() if leaf.depth is not None
        }
