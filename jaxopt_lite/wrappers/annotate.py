"""Override the inferred role, axes or depth of leaves."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from jaxopt_lite.base.annotations import Convert
from jaxopt_lite.base.validation import check_choice
from jaxopt_lite.engine import Context, Wrapper, make_constructor
from jaxopt_lite.model.axes import infer_matrix_axes
from jaxopt_lite.model.jaxpr import ModelAnalysis
from jaxopt_lite.model.leaf import ROLES, Axes, Leaf
from jaxopt_lite.model.selectors import Selection, as_selector, match_mask


def _as_analysis_or_selector(value: Any) -> Any:
    return value if isinstance(value, ModelAnalysis) else as_selector(value)


class Annotate(Wrapper):
    """Set the role or the axes of the selected leaves, for every transform inside `tx`.

    Each axis argument is an axis or a sequence of axes. If two are set, the third defaults to the remaining axes.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        selector: The leaves to annotate, or the result of `read_model`, which takes no other argument.
        role: `"weight"`, `"embedding"`, `"bias"`, `"norm"` or `"other"`.
        stack_axes: The axes along which layers are stacked.
        in_axes: The input axes of a matrix.
        out_axes: The output axes of a matrix.

    >>> tx = jo.annotate(jo.muon(1e-3), jo.select("mixer"), stack_axes=0, in_axes=1, out_axes=2)
    """

    selector: Annotated[ModelAnalysis | Selection, Convert(_as_analysis_or_selector)]
    _: KW_ONLY
    role: str | None = None
    stack_axes: int | Sequence[int] | None = None
    in_axes: int | Sequence[int] | None = None
    out_axes: int | Sequence[int] | None = None

    name = "annotate"

    def __post_init__(self) -> None:
        axes = self.stack_axes, self.in_axes, self.out_axes
        if isinstance(self.selector, ModelAnalysis):
            if any(value is not None for value in (self.role, *axes)):
                raise ValueError(
                    "annotate takes no role or axes with the result of read_model. Nest a second annotate."
                )
        elif self.role is not None:
            check_choice("role", self.role, ROLES)
        elif all(value is None for value in axes):
            raise ValueError("annotate needs a role or axes. Pass role, stack_axes, in_axes or out_axes.")

    def create_child_context(self, ctx: Context) -> Context:
        if isinstance(self.selector, ModelAnalysis):
            return ctx.replace(model=self.selector.annotate_model(ctx.model))
        annotated_leaves = {
            path: self._annotate_leaf(ctx.get_leaf(path)) for path in match_mask(self.selector, ctx.model)
        }
        return ctx.replace(model=ctx.model.replace_leaves(annotated_leaves))

    def _annotate_leaf(self, leaf: Leaf) -> Leaf:
        stack, inputs, outputs = (self._normalize_axes(name, leaf) for name in ("stack_axes", "in_axes", "out_axes"))
        all_axes = range(len(leaf.shape))

        def get_other_axes(*axis_groups: tuple[int, ...] | None) -> tuple[int, ...]:
            return tuple(axis for axis in all_axes if not any(axis in group for group in axis_groups if group))

        leaf = dataclasses.replace(leaf, role=self.role or leaf.role)  # type: ignore[arg-type]
        if inputs is None and outputs is None:
            if stack is None and leaf.axes.outputs:
                return leaf
            stacked_leaf = dataclasses.replace(leaf, axes=Axes(leaf.axes.stack if stack is None else stack))
            return dataclasses.replace(leaf, axes=infer_matrix_axes(stacked_leaf, None))
        if stack is None:
            stack = get_other_axes(inputs, outputs) if inputs and outputs else leaf.axes.stack
        axes = Axes(stack, inputs or get_other_axes(stack, outputs), outputs or get_other_axes(stack, inputs))
        if sorted(axes.stack + axes.inputs + axes.outputs) != list(all_axes):
            raise ValueError(f"annotate must name each axis of {leaf.path!r}, of shape {leaf.shape}, once; got {axes}.")
        return dataclasses.replace(leaf, axes=axes)

    def _normalize_axes(self, name: str, leaf: Leaf) -> tuple[int, ...] | None:
        """Return the argument called `name` as sorted, non-negative axes of `leaf`."""
        argument = getattr(self, name)
        if argument is None:
            return None
        axes = np.ravel(argument).tolist()
        rank = len(leaf.shape)
        if not all(-rank <= axis < rank for axis in axes):
            raise ValueError(f"{name}={argument} is out of range for {leaf.path!r}, of shape {leaf.shape}.")
        return tuple(sorted(axis % rank for axis in axes))


annotate = make_constructor(Annotate)
