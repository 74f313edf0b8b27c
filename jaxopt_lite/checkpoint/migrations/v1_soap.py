"""Format 1 has one full basis for the long axis of a thin weight, where SOAP now has diagonal blocks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lite.checkpoint.bound_rules import BoundRule
from jaxopt_lite.checkpoint.migrations.saved_moments import pop_moment, rotate_soap_moments
from jaxopt_lite.checkpoint.paths import SuffixIndex, join_path
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.optimizers.kronecker_factor import KroneckerFactor
from jaxopt_lite.optimizers.soap import scale_by_soap


def migrate_soap_bases(arrays: dict[str, Any], bound_rules: list[BoundRule]) -> None:
    index = SuffixIndex(arrays)
    for bound_rule in bound_rules:
        if not isinstance(bound_rule.stage.rule, scale_by_soap):
            continue
        rule: scale_by_soap
        for leaf_path, rule in bound_rule.resolve_leaf_rules().items():
            leaf = bound_rule.context.get_leaf(leaf_path)
            for factor in rule._get_factors(leaf):
                basis_path = join_path(f"{factor.name}_basis", leaf_path)
                size = factor.block_count * factor.block_size
                for entry_path in index.find_entries(bound_rule.state_key, basis_path):
                    saved_shape = np.shape(arrays[join_path(entry_path, basis_path)])
                    if factor.block_count > 1 and saved_shape == (factor.layer_count, size, size):
                        _split_basis(arrays, entry_path, leaf, factor)


@jax.default_matmul_precision("highest")
def _split_basis(arrays: dict[str, Any], entry_path: str, leaf: Leaf, factor: KroneckerFactor) -> None:
    """Replace the basis by the eigenvectors of each diagonal block, and rotate the moments as a refresh does."""
    gram_name = f"{factor.name}_gram"
    basis_name = f"{factor.name}_basis"
    full_gram = pop_moment(arrays, entry_path, gram_name, leaf.path)
    full_basis = pop_moment(arrays, entry_path, basis_name, leaf.path)
    full_factor = factor._replace(block_count=1, block_size=factor.block_count * factor.block_size)

    blocked_axis = (factor.block_count, factor.block_size)
    blocks = np.reshape(full_gram, (factor.layer_count, *blocked_axis, *blocked_axis))
    gram = np.einsum("lkikj->lkij", blocks).reshape(factor.shape)
    basis = jnp.asarray(np.linalg.eigh(gram).eigenvectors)
    rotation = factor._replace(axis=2).multiply_blocks(basis, full_basis.mT)
    rotate_soap_moments(arrays, entry_path, leaf, {full_factor: rotation})
    arrays[join_path(entry_path, gram_name, leaf.path)] = gram
    arrays[join_path(entry_path, basis_name, leaf.path)] = basis
