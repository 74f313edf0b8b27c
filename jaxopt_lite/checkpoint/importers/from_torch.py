"""Import the state of a torch.optim optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxopt_lite.base.annotations import validate_flags
from jaxopt_lite.base.tree import PyTree
from jaxopt_lite.checkpoint.importers.hyperparameters import check_mismatches
from jaxopt_lite.checkpoint.importers.loading import (
    RulesByLeaf,
    group_rules_by_leaf,
    load_imported_state,
    resolve_step,
    select_adam_key,
)
from jaxopt_lite.checkpoint.importers.torch_layouts import TorchMoment, check_layouts, convert_layouts
from jaxopt_lite.checkpoint.importers.torch_paths import check_order, list_name_variants, match_paths
from jaxopt_lite.checkpoint.importers.torch_settings import find_mismatches
from jaxopt_lite.checkpoint.importers.torch_state_dict import TorchParam, read_torch_params
from jaxopt_lite.checkpoint.paths import join_path
from jaxopt_lite.checkpoint.saved_state import SavedState, check_integers
from jaxopt_lite.engine import Transformation, as_stage, entry_points
from jaxopt_lite.engine.state_spec import LEAF_STEPS
from jaxopt_lite.engine.transformation import OptState
from jaxopt_lite.model.model import Model

_MOMENT_PATHS = {
    "exp_inf": {"exp_avg": "adamax/mu", "exp_inf": "adamax/nu"},
    "exp_avg_sq": {"exp_avg": "{adam}/mu", "exp_avg_sq": "{adam}/nu", "max_exp_avg_sq": "{adam}/nu_max"},
    "acc_delta": {"square_avg": "adadelta/e_g", "acc_delta": "adadelta/e_x"},
    "square_avg": {"square_avg": "rmsprop/nu", "grad_avg": "rmsprop/mu", "momentum_buffer": "trace_of_direction/trace"},
    "sum": {"sum": "adagrad/sum_of_squares"},
    "ns_steps": {"momentum_buffer": "muon/mu"},
    "momentum_buffer": {"momentum_buffer": "trace/trace"},
}
"""The state path of each torch moment. The first outer key in a parameter's state or group identifies the optimizer."""

_UNKNOWN_PREFIX = "torch/"
"""No state has this key, so an unknown torch moment is reported as unexpected."""


@validate_flags
def from_torch(
    tx: Transformation,
    params: PyTree,
    state_dict: Mapping[str, Any],
    names: Sequence[str] | None = None,
    *,
    convert: Callable[[str, np.ndarray], np.ndarray | None] | None = None,
    step: int | None = None,
    allow_missing: bool = False,
    allow_unused: bool = False,
) -> OptState:
    """Return the state of `tx` that continues from a torch optimizer's `state_dict()`.

    A `weight` also matches a `kernel`, `w`, `scale` or `embedding`. By default, a `kernel`'s moments are transposed
    from (out, in, *window) to (*window, in, out). A parameter group's hyperparameter that differs from that of `tx` is
    an error.

    Args:
        tx: The transformation whose state is returned.
        params: The parameters.
        state_dict: The torch optimizer's `state_dict()`, its `torch.distributed.checkpoint` form, or a checkpoint
            that contains one of them.
        names: The path in `params` of each torch parameter, in the optimizer's order: group by group. Not needed if
            `state_dict` has names, or if `params` is a list in that order whose groups share no shape.
        convert: `convert(path, array)` changes a moment's layout, where neither name nor shape determines it. A result
            of `None` selects the default layout.
        step: The step count, if `tx` has a schedule and torch saved none, as for SGD.
        allow_missing: Reinitialize a leaf whose moments are missing or of the wrong shape, as under a new optimizer.
        allow_unused: Drop saved arrays that the state of `tx` has no key for, and saved hyperparameters that differ
            from those of `tx` and on which the moments do not depend.
    """
    stage = as_stage(tx)
    model = Model.from_params(params)
    torch_params = read_torch_params(state_dict)
    leaf_paths = match_paths(torch_params, names, params)
    ctx = entry_points.create_context(stage, params)
    moments, leaf_scalars = _read_states(torch_params, leaf_paths, group_rules_by_leaf(stage, ctx))

    torch_paths = {path for param in torch_params if param.name for path in list_name_variants(param.name)}
    arrays, ambiguous_paths = convert_layouts(moments, model, torch_paths, convert)
    mismatched_shapes = _find_mismatched_shapes(moments, arrays, model)
    if names is not None or not torch_paths:
        check_order(torch_params, leaf_paths, mismatched_shapes, params)
    check_layouts(ambiguous_paths, mismatched_shapes, model)

    if step is None:
        step = max((int(param.state["step"]) for param in torch_params if "step" in param.state), default=None)
    step = resolve_step(stage, step, has_moments=bool(arrays))
    check_mismatches(find_mismatches(stage, ctx, dict(zip(leaf_paths, torch_params, strict=True)), step), allow_unused)
    return load_imported_state(stage, params, SavedState(arrays, leaf_scalars), step, allow_missing, allow_unused)


def _read_states(
    torch_params: list[TorchParam], leaf_paths: list[str], rules_by_leaf: RulesByLeaf
) -> tuple[dict[str, TorchMoment], dict[str, float]]:
    """Return the moments, still in torch's layout, and the per-leaf scalars, both by state path."""
    moments = {}
    leaf_scalars: dict[str, float] = {}
    for leaf_path, param in zip(leaf_paths, torch_params, strict=True):
        state_keys = rules_by_leaf.get(leaf_path, {})
        marker = next((key for key in _MOMENT_PATHS if key in param.state or key in param.group), "")
        moment_paths = _MOMENT_PATHS.get(marker, {})
        for key, tensor in param.state.items():
            if key == "step":
                check_integers(f"The saved step of {leaf_path!r}", float(tensor))
                leaf_scalars |= {join_path(state_key, LEAF_STEPS, leaf_path): int(tensor) for state_key in state_keys}
            elif key == "mu_product":
                leaf_scalars[join_path("nadam/mu_product", leaf_path)] = float(tensor)
            elif tensor is not None:
                array = tensor.detach().cpu().double().numpy() if hasattr(tensor, "detach") else np.asarray(tensor)
                moment_path = moment_paths.get(key, f"{_UNKNOWN_PREFIX}{key}").format(adam=select_adam_key(state_keys))
                moments[join_path(moment_path, leaf_path)] = TorchMoment(leaf_path, array)
    return moments, leaf_scalars


def _find_mismatched_shapes(
    moments: dict[str, TorchMoment], arrays: dict[str, np.ndarray], model: Model
) -> dict[str, tuple[int, ...]]:
    """Return the shape of each converted moment in `arrays` that differs from its leaf's, by leaf path."""
    return {
        leaf_path: arrays[state_path].shape
        for state_path, (leaf_path, _) in moments.items()
        if leaf_path in model.leaves
        and not state_path.startswith(_UNKNOWN_PREFIX)
        and arrays[state_path].shape != model.leaves[leaf_path].shape
    }
