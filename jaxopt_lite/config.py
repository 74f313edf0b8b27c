"""Serialize transformations, schedules and selectors to configs of built-in types, and deserialize them."""

import importlib
import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping, MutableSequence
from functools import cache, partial
from itertools import count
from typing import Any

import jax

from jaxopt_lite import schedules
from jaxopt_lite.base.frozen import FrozenRecord, format_value, get_non_default_fields, is_array, is_builtin
from jaxopt_lite.base.tree import format_list, suggest_paths
from jaxopt_lite.engine import Stage, as_stage
from jaxopt_lite.engine.compose import Chain, Recipe
from jaxopt_lite.engine.hyperparameters.argument_aliases import check_options
from jaxopt_lite.engine.rule.rule_stage import RuleStage
from jaxopt_lite.model import selectors
from jaxopt_lite.model.jaxpr import ModelAnalysis
from jaxopt_lite.model.jaxpr.leaf_analysis import LeafAnalysis
from jaxopt_lite.model.roles import decay_mask
from jaxopt_lite.wrappers.groups import Groups
from jaxopt_lite.wrappers.named import Named

MAX_DEPTH = 64
MAX_VALUE_COUNT = 10**6
"""With aliases, a YAML file of a few lines can expand to any size."""

_CONSTANT_SELECTORS = {"decay_mask": selectors.DECAY_MASK, "hidden_weights": selectors.HIDDEN_WEIGHTS}
_TYPE_NAMES_BY_OPERATOR = {"|": "either", "&": "both", "~": "all_but"}
_TRANSFORMATION_PACKAGES = ("jaxopt_lite.optimizers.", "jaxopt_lite.transforms.", "jaxopt_lite.wrappers.")


def _build_model_analysis(findings: list[Any]) -> ModelAnalysis:
    return ModelAnalysis(tuple(LeafAnalysis(**fields) for fields in findings))


@cache
def _get_builders() -> dict[str, Callable[..., Any]]:
    """Return every function that a config may call, by type name. Their parameter names are config keys."""
    package = importlib.import_module("jaxopt_lite")
    exports = {name: getattr(package, name) for name in package.__all__ if name != "schedules"}
    builders = {name: value for name, value in exports.items() if value.__module__.startswith(_TRANSFORMATION_PACKAGES)}
    builders |= {name: exports[name] for name in ("chain", "identity", "per_leaf", "select")}
    builders |= {name: getattr(schedules, name) for name in schedules.__all__ if name != "Schedule"}
    builders |= {name: partial(lambda value: value, selector) for name, selector in _CONSTANT_SELECTORS.items()}
    return builders | {
        "either": lambda left, right: selectors.as_selector(left) | right,
        "both": lambda left, right: selectors.as_selector(left) & right,
        "all_but": lambda selector: ~selectors.as_selector(selector),
        "read_model": _build_model_analysis,
    }


def to_config(tx: Any) -> Any:
    """Return a built-in transformation, schedule or selector as data for JSON or YAML. `from_config` rebuilds it.

    Each call becomes a dict of its `"type"` and its non-default arguments. A user-defined or Optax object raises
    `TypeError`.

    Args:
        tx: The transformation, schedule or selector to serialize.

    >>> jo.to_config(jo.adamw(jo.schedules.cosine(0.1, 100), b2=0.95))
    {'type': 'adamw', 'learning_rate': {'type': 'cosine', 'peak': 0.1, 'total_steps': 100}, 'b2': 0.95}
    """
    return _serialize_value(as_stage(tx) if hasattr(tx, "init") else tx, 0)


def _serialize_value(value: Any, depth: int) -> Any:
    _check_depth(depth)
    if is_array(value) and not isinstance(value, jax.core.Tracer):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)  # JSON has no infinity.
    if isinstance(value, dict):
        return {key: _serialize_value(item, depth + 1) for key, item in value.items()}
    if type(value) in (tuple, list):
        return [_serialize_value(item, depth + 1) for item in value]
    return _serialize_value(_describe_call(value), depth)


def _describe_call(value: Any) -> Any:
    """Return the config of the outermost call that builds `value`. Its arguments are not serialized yet."""
    if hasattr(value, "init") and is_builtin(value):
        value = as_stage(value)
    if isinstance(value, RuleStage):
        value = value.rule
    if value is decay_mask or isinstance(value, selectors.Selector):
        return _describe_selector(selectors.as_selector(value))
    if isinstance(value, Chain):
        return {"type": "chain", "txs": value.stages}
    if isinstance(value, Groups):
        return _describe_groups(value)
    if isinstance(value, Named):
        return {"type": "named", "name": value.key, "tx": value.tx}
    if isinstance(value, Recipe) and value.is_builtin:
        return {"type": value.function_name, **value.call_arguments}
    if isinstance(value, ModelAnalysis):
        return {"type": "read_model", "findings": [get_non_default_fields(analysis) for analysis in value.findings]}
    type_name = value.name if isinstance(value, Stage) else type(value).__name__
    if not isinstance(value, FrozenRecord) or not is_builtin(value) or type_name not in _get_builders():
        raise _create_serialization_error(value)
    return {"type": type_name, **get_non_default_fields(value)}


def _describe_groups(groups: Groups) -> dict[str, Any]:
    groups_by_name = {
        name: (selector, stage)
        for name, selector, stage in zip(groups.names, groups.selectors, groups.stages, strict=True)
    }
    default_entry = {"default": groups_by_name.pop("default")[1]} if "default" in groups_by_name else {}
    # The first matching group takes precedence, so `named` is a list: a JSON or YAML writer may sort a dict.
    return {"type": "groups", "named": list(groups_by_name.items()), **default_entry}


def _describe_selector(selector: selectors.Selector) -> Any:
    if selector is selectors.EVERY_LEAF:
        return None
    if isinstance(selector, selectors.BooleanMask):
        return dict(selector.flags)
    if isinstance(selector, selectors.CombinedSelector):
        type_name = _TYPE_NAMES_BY_OPERATOR[selector.operator]
        if selector.operator == "~":
            return {"type": type_name, "selector": selector.right}
        return {"type": type_name, "left": selector.left, "right": selector.right}
    if type(selector) is selectors.select:
        return {"type": "select", **get_non_default_fields(selector)}
    if selector not in _CONSTANT_SELECTORS.values():
        raise _create_serialization_error(selector)
    return {"type": repr(selector)}


def _create_serialization_error(value: Any) -> TypeError:
    return TypeError(
        f"to_config cannot serialize {format_value(value)}, which is code or a traced value. "
        "Use a built-in transformation, one of jo.schedules, jo.select, or per_leaf with a dict."
    )


def from_config(config: Any) -> Any:
    """Build a transformation, schedule or selector from a config in the format of `to_config`, also from Hydra.

    It calls only this library's transformations, schedules and selectors, and evaluates no code. It rejects more
    than 64 levels of nesting, and more than a million values.

    Args:
        config: A dict with a `"type"`, in any letter case, whose other entries are the arguments.

    >>> jo.from_config({"type": "sgd", "learning_rate": "1e-3", "momentum": None})
    sgd(0.001)
    """
    value_counter = count()

    def build_value(value: Any, depth: int) -> Any:
        _check_depth(depth)
        if next(value_counter) > MAX_VALUE_COUNT:
            raise ValueError(f"The config has more than {MAX_VALUE_COUNT:,} values.")
        if isinstance(value, Mapping):
            entries = {key: build_value(item, depth + 1) for key, item in value.items()}
            return _call_builder(entries.pop("type"), entries) if isinstance(entries.get("type"), str) else entries
        if isinstance(value, MutableSequence) or type(value) is tuple:
            return [build_value(item, depth + 1) for item in value]
        if not isinstance(value, bool | int | float | str | None):
            raise TypeError(f"config must contain only numbers, strings, lists and dicts, got {format_value(value)}.")
        return value

    if not isinstance(config, Mapping) or not isinstance(config.get("type"), str):
        raise TypeError("from_config takes a dict with a 'type', such as {'type': 'adamw', 'learning_rate': 1e-3}.")
    return build_value(config, 0)


def _call_builder(type_name: str, arguments: dict[str, Any]) -> Any:
    name = type_name.lower()
    if name not in _get_builders():
        suggestions = suggest_paths(name, _get_builders())
        raise ValueError(f"The config has the unknown type {type_name!r}. The closest matches are {suggestions}.")
    builder = _get_builders()[name]
    parameters = inspect.signature(builder).parameters
    for key, parameter in parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            check_options(name, arguments, parameters)
            return builder(*_parse_transformations(name, key, arguments.get(key)))
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords = _parse_keywords(name, key, arguments.pop(key, {}))
            return builder(**keywords, **arguments)
    check_options(name, arguments, parameters)
    required_keys = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    if missing_keys := [key for key in required_keys if key not in arguments]:
        raise TypeError(f"The config of {name} has no entry for the required {format_list(missing_keys)}.")
    return builder(**arguments)


def _parse_transformations(type_name: str, key: str, entry: Any) -> list[Any]:
    if not isinstance(entry, list) or not entry:
        raise ValueError(
            f"The config of {type_name} needs {key!r}, a non-empty list of transformations, got {entry!r}. "
            "To return the gradient unchanged, write {'type': 'identity'}."
        )
    return entry


def _parse_keywords(type_name: str, key: str, entry: Any) -> dict[str, Any]:
    """Return the `**kwargs` that `entry` holds as a dict or as a list of `[name, value]` pairs."""
    if isinstance(entry, dict):
        return entry
    if not isinstance(entry, list) or not all(isinstance(item, list) and len(item) == 2 for item in entry):
        raise TypeError(f"{key!r} in the config of {type_name} must be a dict or a list of pairs, got {entry!r}.")
    name_counts = Counter(name for name, _ in entry)
    if duplicates := [name for name, name_count in name_counts.items() if name_count > 1]:
        raise ValueError(f"{key!r} in the config of {type_name} has {format_list(duplicates)} more than once.")
    return dict(entry)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"The config is nested more than {MAX_DEPTH} levels deep.")
