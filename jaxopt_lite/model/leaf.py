"""The metadata of one parameter."""

import dataclasses
import math
import re
from functools import cached_property
from typing import Any, Literal, NamedTuple, cast, get_args

import jax
import numpy as np
from jax import Array

from jaxopt_lite.base.mesh import reshard_array
from jaxopt_lite.model.names import is_bias_name, is_norm_name, tokenize_name

Role = Literal["weight", "embedding", "bias", "norm", "other"]
ROLES: tuple[str, ...] = get_args(Role)
READ_MODEL_LINE = "tx = jo.annotate(tx, jo.read_model(apply, params, *inputs))"


class Axes(NamedTuple):
    """The stack, input and output axes of a leaf. `guessed` is true if names and shapes do not determine them."""

    stack: tuple[int, ...] = ()
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    guessed: bool = False


@dataclasses.dataclass(frozen=True)
class Leaf:
    """The metadata of one parameter. A rule's `moments` and `step` receive one.

    `leaf.as_matrices(x)` reshapes an array of the leaf's shape to `leaf.matrix_shape`, which is
    (layers, inputs, outputs), and `leaf.from_matrices(matrices, like=x)` is the inverse.

    Args:
        path: The keys from the root to the leaf, joined by `/`.
        shape: The shape, including stack axes.
        dtype: The storage dtype.
        module_class: The class name of the parent module, in an Equinox model.
        role: `"weight"`, `"embedding"`, `"bias"`, `"norm"` or `"other"`.
        axes: The axes that index stacked layers (`axes.stack`), and a matrix's `axes.inputs` and `axes.outputs`.
        low_rank: Whether the leaf is one of the two factors of a LoRA adapter.
        depthwise: Whether the leaf is a convolution kernel with one filter per channel.
        depth: The layer index, or `None` if it cannot be inferred. The minimum is 0, and all heads have the maximum.
        depth_offsets: The offset from `depth` of each stacked layer, as nested tuples that broadcast against the leaf.
        head: Whether the leaf is the weight of an output layer, or a factor of that layer's LoRA adapter.
        traced: Whether `depth` and `head` come from `read_model`. Otherwise they are inferred from names.
    """

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    module_class: str = ""
    role: Role = "other"
    axes: Axes = Axes()
    low_rank: bool = False
    depthwise: bool = False
    depth: int | None = None
    depth_offsets: Any = 0
    head: bool = False
    traced: bool = False

    @cached_property
    def without_position(self) -> Leaf:
        """A copy without path, depth and `head`, which equals that of other leaves with the same shape and role."""
        return dataclasses.replace(self, path=cast(str, None), depth=None, depth_offsets=0, head=False)

    @property
    def parent(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def name_tokens(self) -> tuple[str, ...]:
        return tokenize_name(self.path.rpartition("/")[2])

    @cached_property
    def module_tokens(self) -> tuple[str, ...]:
        """The tokens of the parent module's name and class."""
        class_tokens = [token for token in tokenize_name(self.module_class) if token not in ("d", "params")]
        # Only the last token of a class name can mark a norm: `BatchNorm2d` is one, and `PreNormBlock` is not.
        qualifiers = [token for token in class_tokens[:-1] if not is_norm_name((token,))]
        return (*tokenize_name(self.parent.rpartition("/")[2]), *qualifiers, *class_tokens[-1:])

    @property
    def has_bias_name(self) -> bool:
        # An uppercase `B` is the input matrix of a state-space layer.
        return is_bias_name(self.name_tokens) and not re.search(r"(^|/)B(_[a-z]+)?$", self.path)

    @property
    def layer_axes(self) -> tuple[int, ...]:
        """The axes that are not in `axes.stack`."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes.stack)

    @property
    def layer_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.layer_axes)

    def count_elements(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        """The number of layers, inputs and outputs. Raises `ValueError` if the axes are unknown."""
        if self.axes.guessed or not self.axes.inputs or not self.axes.outputs:
            raise ValueError(
                f"Cannot infer which axes of {self.path!r}, of shape {self.shape}, are stacked layers, inputs and "
                f"outputs. Add this line, with your model's forward pass:\n    {READ_MODEL_LINE}\n"
                "Or specify the axes. For a stack of (inputs, outputs) matrices, such as experts:\n"
                f"    tx = jo.annotate(tx, jo.select({self.path!r}), in_axes=-2, out_axes=-1)"
            )
        return (
            self.count_elements(self.axes.stack),
            self.count_elements(self.axes.inputs),
            self.count_elements(self.axes.outputs),
        )

    def as_matrices(self, x: Array) -> Array:
        """Return `x`, which has this leaf's shape, in `matrix_shape`."""
        shape = self.matrix_shape
        # On an Explicit mesh, a product over a sharded axis has no default output sharding.
        return reshard_array(x, jax.P()).transpose(self._matrix_axis_order).reshape(shape)

    def from_matrices(self, matrices: Array, like: Array) -> Array:
        """Invert `as_matrices`, and give the result the sharding of `like`."""
        x = matrices.reshape([self.shape[axis] for axis in self._matrix_axis_order])
        inverse_order = np.argsort(self._matrix_axis_order).tolist()
        return reshard_array(x.transpose(inverse_order), jax.typeof(like).sharding.spec)

    @property
    def _matrix_axis_order(self) -> tuple[int, ...]:
        return self.axes.stack + self.axes.inputs + self.axes.outputs


def squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
