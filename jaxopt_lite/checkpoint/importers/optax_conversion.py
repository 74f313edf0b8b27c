"""Convert one Optax record to arrays by state path."""

from typing import Any

import numpy as np

from jaxopt_lite.base.tree import PyTree, Tree, format_list
from jaxopt_lite.checkpoint.box_keys import remove_box_keys
from jaxopt_lite.checkpoint.importers.loading import RulesByLeaf
from jaxopt_lite.checkpoint.importers.optax_adam import convert_adam_state
from jaxopt_lite.checkpoint.importers.optax_records import SINGLE_ARRAY_FIELDS, STATE_KEYS_BY_TYPE, get_type_name
from jaxopt_lite.checkpoint.paths import join_path
from jaxopt_lite.checkpoint.saved_state import check_integers
from jaxopt_lite.engine import Stage
from jaxopt_lite.wrappers.accumulate import Accumulate


def flatten_with_prefix(prefix: str, tree: PyTree) -> dict[str, Any]:
    return {join_path(prefix, *path.split("/")): x for path, x in Tree(tree).non_null_leaves.items()}


def unbox_fields(record: Any, rules_by_leaf: RulesByLeaf) -> Any:
    """Return `record` with each per-parameter field as a dict by leaf path."""
    fields = {name: Tree(field).values for name, field in record._asdict().items() if name not in SINGLE_ARRAY_FIELDS}
    return record._replace(**{name: remove_box_keys(values, rules_by_leaf) for name, values in fields.items()})


def convert_record(
    record: Any, update_kinds: list[str], rules_by_leaf: RulesByLeaf, source: str | None
) -> dict[str, Any]:
    """A record of an unknown type keeps its type name as the state key, so its arrays are reported as unexpected."""
    match _select_state_key(record, update_kinds, rules_by_leaf):
        case "ApplyIfFiniteState":
            return {"skipped_steps": record.total_notfinite, "consecutive_skips": record.notfinite_count}
        case "ReduceLROnPlateauState":
            counters = {"bad_values": record.plateau_count, "cooldown": record.cooldown_count}
            return flatten_with_prefix(
                "reduce_on_plateau", {"scale": record.scale, "best": record.best_value} | counters
            )
        case "adam":
            return convert_adam_state(record, rules_by_leaf, source)
        case "adafactor":
            return _convert_adafactor_state(record, rules_by_leaf)
        case "muon":
            return _convert_muon_state(record, rules_by_leaf)
        case state_key:
            moments = {name: field for name, field in record._asdict().items() if name not in ("count", "hyperparams")}
            return flatten_with_prefix(state_key, moments)


def convert_multi_steps_state(record: Any, stage: Stage, use_grad_mean: bool | None) -> dict[str, Any]:
    """Convert the incomplete accumulation window of `MultiSteps`, which holds the mean or the sum of its gradients."""
    check_integers("The saved MultiStepsState.mini_step", record.mini_step)
    call_count = int(record.mini_step)
    accumulators = [node for node in stage.list_descendants() if isinstance(node, Accumulate)]
    if not call_count and not accumulators:
        return {}
    if accumulators and call_count and use_grad_mean is None:
        raise ValueError(
            f"MultiSteps was saved within an accumulation window (mini_step={call_count}), and its state does not "
            "record whether acc_grads is a mean or a sum. Pass use_grad_mean= with the value that optax.MultiSteps had."
        )
    mean = record.acc_grads
    if use_grad_mean is False:
        for accumulator in accumulators:
            _check_scales_mean_to_sum(accumulator)
        mean = {path: total / max(call_count, 1) for path, total in record.acc_grads.items()}
    return flatten_with_prefix("accumulate", {"count": call_count, "weight": call_count, "mean": mean})


def _check_scales_mean_to_sum(accumulator: Accumulate) -> None:
    factors = [node.arguments["step_size"] for node in accumulator.list_descendants() if node.name == "scale"]
    if not any(isinstance(factor, int | float) and factor == accumulator.steps for factor in factors):
        raise ValueError(
            "With use_grad_mean=False, MultiSteps sums its gradients, but accumulate averages them. Use "
            f"jo.accumulate(jo.chain(jo.scale({accumulator.steps}), tx), {accumulator.steps})."
        )


def _select_state_key(record: Any, update_kinds: list[str], rules_by_leaf: RulesByLeaf) -> str:
    """If the Optax state allows several `update_kinds`, select the one that a rule of `tx` has."""
    type_name = get_type_name(record)
    if type_name not in STATE_KEYS_BY_TYPE:
        return type_name
    base_key = STATE_KEYS_BY_TYPE[type_name]
    keys = [base_key if kind == "gradient" else f"{base_key}_of_{kind}" for kind in update_kinds]
    return next((key for key in keys if any(key in rules for rules in rules_by_leaf.values())), keys[0])


def _convert_adafactor_state(record: Any, rules_by_leaf: RulesByLeaf) -> dict[str, Any]:
    """Optax factors a leaf's two longest axes, and has placeholders for the moments that a leaf lacks."""
    v_row, v_col, v = (Tree(field).non_null_leaves for field in (record.v_row, record.v_col, record.v))
    arrays = {}
    for path in v:
        target = rules_by_leaf.get(path, {}).get("adafactor")
        if target is None:
            arrays[join_path("adafactor/v", path)] = v[path]
            continue
        shape = target.context.get_leaf(path).shape
        saved_by_reduced_axes: dict[tuple[int, ...], Any] = {(): v[path]}
        if len(shape) > 1 and np.shape(v[path]) != shape:
            *_, second_longest_axis, longest_axis = np.argsort(shape).tolist()
            saved_by_reduced_axes = {(longest_axis,): v_row[path], (second_longest_axis,): v_col[path]}
        moments = target.stage.get_moment_specs(target.context.restrict_to_paths([path]))[path]
        names_by_reduced_axes = {moment.reduce: name for name, moment in moments.items()}
        if names_by_reduced_axes.keys() != saved_by_reduced_axes.keys():
            raise ValueError(
                f"Optax factored {path!r} along other axes than {target.stage!r} does. Optax's Adafactor is "
                "jo.adafactor(lr, eps=0, eps_root=1e-30, min_dim_size_to_factor=128, relative_step=False). If Optax "
                "factored across stacked layers, add jo.annotate(tx, selector, stack_axes=())."
            )
        for axes, name in names_by_reduced_axes.items():
            arrays[join_path("adafactor", name, path)] = saved_by_reduced_axes[axes]
    return arrays


def _convert_muon_state(record: Any, rules_by_leaf: RulesByLeaf) -> dict[str, Any]:
    saved_paths = Tree(record.mu).non_null_leaves.keys()
    target_paths = {path for path, rules in rules_by_leaf.items() if "muon" in rules}
    rerouted_paths = sorted(path for path in target_paths ^ saved_paths if rules_by_leaf.get(path))
    if target_paths and rerouted_paths:
        raise ValueError(
            f"{format_list(rerouted_paths, 4)} would switch between Muon and AdamW. Optax's default is "
            "matrix_mask=lambda params: jax.tree.map(lambda x: x.ndim == 2, params)."
        )
    return flatten_with_prefix("muon/mu", record.mu)
