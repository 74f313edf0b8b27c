"""Locate the rows of a weight or embedding in `Leaf.matrix_shape`."""

from jaxopt_lite.model.leaf import Leaf


def get_row_axis(leaf: Leaf) -> int:
    """Return the matrix axis along which a gradient may be sparse: the inputs, or an embedding's rows in any layout."""
    return 2 if leaf.role == "embedding" and leaf.layer_axes[-1] in leaf.axes.inputs else 1
