"""List the records (named tuples) of an Optax state in chain order, also from a checkpoint without their types."""

from collections import namedtuple
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxopt_lite.base.tree import format_list, unbox
from jaxopt_lite.engine.optax_adapter import list_nested_records

UNTYPED_MOMENTS = "UntypedMomentsState"
"""The type name for an untyped record with Adam's fields, which several other optimizers share."""

SCHEDULE_TYPE = "ScaleByScheduleState"

STATE_KEYS_BY_TYPE = {
    UNTYPED_MOMENTS: "adam",
    "ScaleByAdamState": "adam",
    "TraceState": "trace",
    "ScaleByLionState": "lion",
    "ScaleByRmsState": "rmsprop",
    "ScaleByRmsWithCountState": "rmsprop",
    "ScaleByRStdDevState": "rmsprop",
    "ScaleByRStdDevWithCountState": "rmsprop",
    "ScaleByRssState": "adagrad",
    "ScaleByAdaDeltaState": "adadelta",
    "FactoredState": "adafactor",
    "MuonState": "muon",
}
"""The base key of the rule that continues each type of record. Both libraries use the same moment names."""

_FIELDS_BY_TYPE = {
    UNTYPED_MOMENTS: "count mu nu",
    "TraceState": "trace",
    "ScaleByLionState": "count mu",
    "ScaleByRmsState": "nu",
    "ScaleByRmsWithCountState": "count nu",
    "ScaleByRStdDevState": "mu nu",
    "ScaleByRssState": "sum_of_squares",
    "ScaleByAdaDeltaState": "e_g e_x",
    "FactoredState": "count v_row v_col v",
    "MuonState": "count mu ns_coeffs",
    "EmaState": "count ema",
    SCHEDULE_TYPE: "count",
    "MaskedState": "inner_state",
    "PartitionState": "inner_states",
    "MultiStepsState": "mini_step gradient_step inner_opt_state acc_grads skip_state",
    "ApplyIfFiniteState": "notfinite_count last_finite total_notfinite inner_state",
    "ReduceLROnPlateauState": "scale best_value plateau_count cooldown_count count avg_value",
    "InjectHyperparamsState": "count hyperparams inner_state",
    "InjectStatefulHyperparamsState": "count hyperparams hyperparams_states inner_state",
}

_OPTIONAL_FIELDS = {"skip_state", "hyperparams_states"}
"""A checkpoint may omit these fields, because they can be empty."""

SINGLE_ARRAY_FIELDS = {
    "count", "mini_step", "gradient_step", "notfinite_count", "total_notfinite", "ns_coeffs", "scale", "best_value",
    "plateau_count", "cooldown_count",
}  # fmt: skip
"""Each of these fields holds one array, so a dict there represents a box."""


def get_type_name(record: Any) -> str:
    return type(record).__name__


def is_record(node: Any) -> bool:
    return hasattr(node, "_fields")


def restore_record_types(state: Any, templates: Iterable[Any]) -> Any:
    """Return `state` with each dict converted to the record that has its keys. `templates` adds record types."""
    fields_by_type = {get_type_name(template): set(template._fields) for template in templates}
    fields_by_type |= {type_name: set(fields.split()) for type_name, fields in _FIELDS_BY_TYPE.items()}

    def build_record(record_type: Any, fields: Mapping[str, Any]) -> Any:
        return record_type(**{name: convert_field(name, value) for name, value in fields.items()})

    def convert_field(name: str, value: Any) -> Any:
        if name.endswith("_states"):
            return {label: convert_node(child) for label, child in value.items()}
        if name in SINGLE_ARRAY_FIELDS and isinstance(value, Mapping) and list(value) == ["value"]:
            return value["value"]
        return convert_node(value) if _is_nested_state_field(name) else unbox(value)

    def convert_node(node: Any) -> Any:
        if is_record(node):
            return build_record(type(node), node._asdict())
        if isinstance(node, Mapping) and all(str(key).isdigit() for key in node):
            node = [node[key] for key in sorted(node, key=int)]
        if node is None or isinstance(node, tuple | list):
            return tuple(map(convert_node, node or ()))
        if not isinstance(node, Mapping):
            raise TypeError(f"from_optax expected an Optax state in optax_state, got {type(node).__name__}.")
        for type_name, fields in fields_by_type.items():
            if fields - _OPTIONAL_FIELDS <= node.keys() <= fields:
                return build_record(namedtuple(type_name, list(node)), node)
        if all(isinstance(child, Mapping | tuple | list | None) for child in node.values()):
            return {key: convert_node(child) for key, child in node.items()}  # The state of `optax.named_chain`.
        raise TypeError(
            f"from_optax supports no Optax state with the fields {format_list(node)}. Pass the optimizer's part of the "
            "checkpoint, or read it with Optax's init as the template."
        )

    return convert_node(state)


def walk_records(
    state: Any, update_kind: str = "gradient", later_states: tuple[Any, ...] = ()
) -> Iterator[tuple[Any, list[str]]]:
    """Yield each record, with `None` for its nested states, and the update kinds that its input may have.

    `later_states` has the states of the stages that follow `state` in the enclosing chains.
    """
    if is_record(state):
        nested_fields = list(filter(_is_nested_state_field, state._fields))
        yield state._replace(**dict.fromkeys(nested_fields)), [update_kind]
        for field in nested_fields:
            yield from walk_records(getattr(state, field), update_kind, later_states)
    elif isinstance(state, dict):
        for child in state.values():
            yield from walk_records(child, update_kind, later_states)
    elif isinstance(state, tuple | list):
        for index, child in enumerate(state):
            if get_type_name(child) == "TraceState" and 0 < index == len(state) - 1:
                yield child, _infer_trailing_trace_kinds(state, update_kind, later_states)
            else:
                yield from walk_records(child, update_kind, (*state[index + 1 :], *later_states))
            if any(map(_outputs_direction, list_nested_records(child))):
                update_kind = "direction"


def _is_nested_state_field(name: str) -> bool:
    return name.startswith("inner_") or name.endswith("_states")


def _outputs_direction(record: Any) -> bool:
    return STATE_KEYS_BY_TYPE.get(get_type_name(record)) not in (None, "trace")


def _infer_trailing_trace_kinds(chain: Sequence[Any], update_kind: str, later_states: tuple[Any, ...]) -> list[str]:
    """A trace that ends a chain averages steps if the learning rate precedes it. A constant one has no state."""
    type_names = list(map(get_type_name, chain))
    is_lars = len(type_names) == 4 and type_names[:2] == ["MaskedState", "MaskedState"]
    is_rmsprop = len(type_names) == 3 and STATE_KEYS_BY_TYPE.get(type_names[0]) == "rmsprop"
    if not later_states or is_lars or is_rmsprop or SCHEDULE_TYPE in type_names:
        return ["step"]
    is_learning_rate_later = SCHEDULE_TYPE in map(get_type_name, list_nested_records(later_states))
    return [update_kind] if is_learning_rate_later else [update_kind, "step"]
