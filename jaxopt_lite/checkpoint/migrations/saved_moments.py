"""Find, remove and rotate saved moments in any storage format."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_lite.checkpoint.array_reader import copy_through_host
from jaxopt_lite.checkpoint.moment_loader import find_moment_paths
from jaxopt_lite.checkpoint.paths import SuffixIndex, join_path
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.optimizers.kronecker_factor import KroneckerFactor
from jaxopt_lite.optimizers.soap import rotate_moments
from jaxopt_lite.precision import formats


def find_moment_entries(index: SuffixIndex, state_key: str, name: str, leaf_path: str) -> list[str]:
    """Return the path of each saved entry named `state_key` that has the moment `name` for the leaf."""
    relative_paths = [join_path(name + suffix, leaf_path) for suffix in ("", formats.QUANTIZED_SUFFIX)]
    return [entry_path for path in relative_paths for entry_path in index.find_entries(state_key, path)]


def pop_moment(arrays: dict[str, Any], entry_path: str, name: str, leaf_path: str) -> Any:
    """Remove a moment from `arrays` and return it decoded, or return `None` if it is absent."""
    paths = find_moment_paths(arrays, entry_path, name, leaf_path)
    moment = {suffix: copy_through_host(arrays.pop(path)) for suffix, path in paths.items()}
    return formats.decode_moment(moment, float) if moment else None


def rotate_soap_moments(
    arrays: dict[str, Any], entry_path: str, leaf: Leaf, rotations: dict[KroneckerFactor, Array]
) -> None:
    """Change the basis in which `arrays` holds the leaf's `mu` and `nu`."""
    mu, nu = (leaf.as_matrices(pop_moment(arrays, entry_path, name, leaf.path)) for name in ("mu", "nu"))
    with jax.default_matmul_precision("highest"):
        mu, nu = rotate_moments(mu, nu, rotations)
    template = jnp.zeros(leaf.shape)
    arrays[join_path(entry_path, "mu", leaf.path)] = leaf.from_matrices(mu, template)
    arrays[join_path(entry_path, "nu", leaf.path)] = leaf.from_matrices(nu, template)
