"""Load a saved state into a transformation that may differ from the one that saved it."""

from typing import Any

from jaxopt_lite.base.annotations import validate_flags
from jaxopt_lite.base.tree import PyTree
from jaxopt_lite.checkpoint.containers import extract_state_arrays
from jaxopt_lite.checkpoint.migrations.v1 import is_v1_state, migrate_v1_state
from jaxopt_lite.checkpoint.migrations.v2_matrix_axes import migrate_matrix_axes
from jaxopt_lite.checkpoint.migrations.v2_remainders import migrate_remainders
from jaxopt_lite.checkpoint.migrations.v2_routing import migrate_muon_routing
from jaxopt_lite.checkpoint.saved_state import unpack_leaf_scalars
from jaxopt_lite.checkpoint.state_loader import load_state
from jaxopt_lite.engine import Transformation, as_stage, entry_points
from jaxopt_lite.engine.transformation import OptState


@validate_flags
def restore(
    tx: Transformation, params: PyTree, saved: Any, *, allow_missing: bool = False, allow_unused: bool = False
) -> OptState:
    """Return `tx.init(params)` with the values of a saved state, which may come from another chain or an older release.

    Moments are matched by name and leaf path, across groups, then converted to the storage format and sharding that
    `tx` and `params` require.

    Args:
        tx: The transformation whose state is returned.
        params: The parameters.
        saved: A jaxopt_lite state, or an `nnx.Optimizer` or `TrainState` that contains one. It may have been read
            without a template.
        allow_missing: Reinitialize a leaf whose moments are missing or of the wrong shape, as under a new optimizer.
        allow_unused: Drop saved arrays that the state of `tx` has no key for.

    >>> params = {"kernel": jnp.ones((2, 2))}
    >>> saved = jo.adam(1e-3).init(params)
    >>> state = jo.restore(jo.chain(jo.clip_by_global_norm(1.0), jo.adam(1e-3)), params, saved)
    """
    stage = as_stage(tx)
    state_spec = entry_points.create_state_spec(stage, params)
    ctx = entry_points.create_context(stage, params)
    arrays = extract_state_arrays(saved, state_spec, params)
    is_format_1 = is_v1_state(arrays)
    migrate_remainders(arrays, state_spec, params, is_format_1)
    saved_state = migrate_v1_state(arrays, stage, ctx) if is_format_1 else unpack_leaf_scalars(arrays, params)
    migrate_muon_routing(saved_state, stage, ctx)
    migrate_matrix_axes(saved_state.arrays, stage, ctx)
    state, report = load_state(stage, params, state_spec, saved_state)
    report.check_mismatches(allow_missing, allow_unused)
    return state
