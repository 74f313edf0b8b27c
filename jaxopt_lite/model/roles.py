"""Infer each leaf's role from its name tokens, its shape and its siblings."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lite.base.tree import PyTree, Tree
from jaxopt_lite.model import names
from jaxopt_lite.model.axes import get_module_path, infer_matrix_axes
from jaxopt_lite.model.depth import assign_depths
from jaxopt_lite.model.leaf import Leaf, Role, squeeze_shape
from jaxopt_lite.model.stack_axes import assign_stack_axes

DECAYED_ROLES: tuple[Role, ...] = ("weight", "embedding")


def roles(params: PyTree) -> PyTree:
    """Label each leaf `weight`, `embedding`, `bias`, `norm` or `other`.

    Args:
        params: The parameters, or their shapes from `jax.eval_shape`.

    >>> jo.roles({"ln_f": {"scale": jnp.ones(4)}, "head": {"kernel": jnp.ones((4, 2))}})
    {'head': {'kernel': 'weight'}, 'ln_f': {'scale': 'norm'}}
    """
    return _map_roles(params, lambda role: role)


def decay_mask(params: PyTree) -> PyTree:
    """Mark weights and embeddings `True`, and biases, norms and all other leaves `False`.

    Args:
        params: The parameters, or their shapes from `jax.eval_shape`.

    >>> jo.decay_mask({"kernel": jnp.ones((4, 2)), "bias": jnp.ones(2)})
    {'bias': False, 'kernel': True}
    """
    return _map_roles(params, lambda role: role in DECAYED_ROLES)


def _map_roles(params: PyTree, fn: Callable[[Role], Any]) -> PyTree:
    tree = Tree(params)
    leaves = analyze_leaves(tree)
    return tree.unflatten({path: fn(leaves[path].role if path in leaves else "other") for path in tree.non_null_leaves})


def is_trainable(value: Any) -> bool:
    return isinstance(value, float) or (hasattr(value, "shape") and jnp.issubdtype(value.dtype, jnp.inexact))


def analyze_leaves(tree: Tree) -> dict[str, Leaf]:
    """Return the role, axes and depth of every floating-point leaf, in the order of `tree`."""
    # Equinox modules are dataclasses. The class name of any other container carries no information.
    class_names = {
        path: parent_class.__name__ if parent_class is not None and dataclasses.is_dataclass(parent_class) else ""
        for path, parent_class in tree.get_parent_classes().items()
    }
    float_field_paths = frozenset(
        path for path, value in tree.values.items() if type(value) is float and class_names[path]
    )
    # `jax.grad` rejects a tree that contains functions or flags. The caller must filter such a model first, which
    # also removes the Python floats of its modules.
    is_filtered = all(isinstance(value, float | None) or hasattr(value, "shape") for value in tree.values.values())
    leaves = tuple(
        Leaf(path, getattr(value, "shape", ()), jax.dtypes.result_type(value), class_names[path])
        for path, value in tree.values.items()
        if is_trainable(value) and (is_filtered or path not in float_field_paths)
    )
    return {leaf.path: leaf for leaf in _infer_metadata(leaves, float_field_paths)}


# Every `init`, and every trace of `update`, analyzes one of the same few models.
@lru_cache(maxsize=8)
def _infer_metadata(leaves: tuple[Leaf, ...], float_field_paths: frozenset[str]) -> list[Leaf]:
    leaves_by_parent = defaultdict(list)
    leaves_by_module = defaultdict(list)
    for leaf in assign_stack_axes([leaf for leaf in leaves if leaf.path not in float_field_paths]):
        leaves_by_parent[leaf.parent].append(leaf)
        leaves_by_module[get_module_path(leaf)].append(leaf)
    analyzed_leaves = {}
    for group in leaves_by_parent.values():
        siblings = _Siblings(group)
        for leaf in group:
            role = _infer_role(leaf, siblings)
            is_factor = role == "weight" and _is_low_rank_factor(leaf, siblings)
            analyzed = dataclasses.replace(leaf, role=role, low_rank=is_factor)
            if role in DECAYED_ROLES:
                axes = infer_matrix_axes(analyzed, siblings.bias, leaves_by_module[get_module_path(leaf)])
                analyzed = dataclasses.replace(analyzed, axes=axes)
            analyzed_leaves[leaf.path] = analyzed
    return assign_depths([analyzed_leaves.get(leaf.path, leaf) for leaf in leaves], {})


class _Siblings:
    """A summary of the leaves that have the same parent."""

    def __init__(self, leaves: list[Leaf]) -> None:
        biases = [leaf for leaf in leaves if leaf.has_bias_name and len(leaf.name_tokens) == 1]
        self.bias = biases[0] if len(biases) == 1 else None
        self.names = {leaf.name_tokens for leaf in leaves}
        self.max_rank = max(len(leaf.shape) for leaf in leaves)
        self.has_factor_a = any(name[-1:] == ("a",) for name in self.names)


def _is_low_rank_factor(leaf: Leaf, siblings: _Siblings) -> bool:
    path_tokens = names.tokenize_name(leaf.path)
    if "lora" in path_tokens:
        following_tokens = path_tokens[path_tokens.index("lora") + 1 :]
        return not {"a", "b", "down", "up"}.isdisjoint(following_tokens[:1] + leaf.name_tokens)
    # If `A` and `B` have a sibling `C`, they are the matrices of a state-space layer.
    factor_names = {("a",), ("b",)}
    return leaf.name_tokens in factor_names and factor_names <= siblings.names and ("c",) not in siblings.names


def _infer_role(leaf: Leaf, siblings: _Siblings) -> Role:
    name = leaf.name_tokens
    rank = len(leaf.layer_shape)
    is_matrix = len(squeeze_shape(leaf.layer_shape)) >= 2
    # With a sibling `a`, `b` is a low-rank factor. With a sibling `gating_w`, `gating_b` is a bias.
    is_factor_b = (
        name[-1:] == ("b",) and rank >= 2 and siblings.has_factor_a and (*name[:-1], "w") not in siblings.names
    )
    if leaf.has_bias_name and not is_factor_b and not (is_matrix and _is_low_rank_factor(leaf, siblings)):
        return "bias"
    if len(name) == 1 and name[0] in names.MATRIX | names.SCALE:
        return _infer_role_from_layer(leaf, siblings)
    if not name:
        if rank >= 2:
            return "weight"
        return "bias" if rank == 1 and siblings.max_rank >= 2 else "other"
    tokens = set(name)
    if names.is_norm_name(name) and "kernel" not in tokens:
        return "norm"
    if tokens & names.MATRIX and rank >= 2 and not tokens & names.EMBEDDING:
        return "weight"
    is_standalone = tokens & names.STANDALONE_PARAM and not tokens & (names.LINEAR | {"head"})
    if is_standalone or name[-1] in names.SCALE | {"token", "tokens"}:
        return "other"
    if tokens & names.EMBEDDING and rank >= 2 and not tokens & names.LINEAR:
        return "embedding" if is_matrix or len(name) == 1 else "other"
    return "weight" if is_matrix or (rank == 2 and (leaf.layer_shape[0] > 1 or "lora" in tokens)) else "other"


def _infer_role_from_layer(leaf: Leaf, siblings: _Siblings) -> Role:
    """Return the role of a leaf with a generic name such as `weight` or `scale`, which depends on its layer."""
    (name,) = leaf.name_tokens
    bias = siblings.bias
    has_bias_shape = bias is not None and bias.shape == leaf.shape
    is_in_norm = names.is_norm_name(leaf.module_tokens)
    if name in names.SCALE:
        is_only_param = name == "scale" and len(siblings.names) == 1 and leaf.shape and leaf.parent
        is_layer_scale = not {"scale", "ls"}.isdisjoint(leaf.module_tokens)
        return "norm" if is_in_norm or has_bias_shape or (is_only_param and not is_layer_scale) else "other"
    if name == "kernel" or (bias is not None and len(bias.shape) < len(leaf.shape)):
        return "weight"
    if is_in_norm or (name == "weight" and (has_bias_shape or len(leaf.layer_shape) == 1)):
        return "norm"
    if len(leaf.shape if name == "w" else leaf.layer_shape) < 2:
        return "other"
    tokens = set(leaf.module_tokens or names.tokenize_name(leaf.parent)[-1:])
    is_lookup = tokens & (names.EMBEDDING | {"shared", "relative"}) and not tokens & (names.LINEAR | {"out", "head"})
    return "embedding" if is_lookup and bias is None and len(leaf.layer_shape) == 2 else "weight"
