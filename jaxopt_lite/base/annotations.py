"""Validate and convert arguments by their annotations, such as `steps: Annotated[int, IntegerRange(1)]`."""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Callable
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin

from jaxopt_lite.base.flags import parse_flag, parse_flag_text, parse_static_flag


class Check:
    """Metadata for `Annotated`. Calling it returns the normalized argument, or raises if the argument is invalid."""

    checks_none = False
    """Whether the check also runs on a `None` that the annotation allows."""

    def __call__(self, name: str, value: Any) -> Any:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Convert(Check):
    """Replaces the argument with `function(value)`."""

    function: Callable[[Any], Any]
    checks_none = True

    def __call__(self, name: str, value: Any) -> Any:
        return self.function(value)


class _StaticFlagCheck(Check):
    def __call__(self, name: str, value: Any) -> bool:
        return parse_static_flag(name, value)


type StaticFlag = Annotated[bool, _StaticFlagCheck()]
"""A `bool` that is read at construction or for all leaves, so it cannot be traced, a schedule or `per_leaf`."""


def convert_argument(annotation: Any, name: str, value: Any) -> Any:
    """Pass `value` through each check in `annotation`. A `bool` in `annotation` counts as a check."""
    allowed_types = list_allowed_types(annotation)
    if bool in allowed_types and not (value is None and type(None) in allowed_types):
        if all(allowed in (bool, type(None)) for allowed in allowed_types):
            value = parse_flag(name, value)
        elif str not in allowed_types:
            value = parse_flag_text(value)
    return _apply_checks(annotation, name, value)


def _apply_checks(annotation: Any, name: str, value: Any) -> Any:
    annotation = _resolve_alias(annotation)
    if get_origin(annotation) is Annotated:
        is_allowed_none = value is None and type(None) in list_allowed_types(annotation)
        for check in annotation.__metadata__:
            if isinstance(check, Check) and (check.checks_none or not is_allowed_none):
                value = check(name, value)
    elif get_origin(annotation) is Union and value is not None:
        for alternative in get_args(annotation):
            value = _apply_checks(alternative, name, value)
    return value


def infer_annotation(parameter: inspect.Parameter) -> Any:
    """Return the annotation of `parameter`. A missing one allows any value, and a `bool` default implies a flag."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    return bool | Any if isinstance(parameter.default, bool) else Any


def validate_flags[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A decorator that passes each keyword argument annotated as `bool` through `parse_static_flag`."""
    flag_names = [
        name for name, parameter in get_signature(function).parameters.items() if parameter.annotation is bool
    ]

    @functools.wraps(function)
    def call_with_flags(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        kwargs.update({name: parse_static_flag(name, kwargs[name]) for name in flag_names if name in kwargs})
        return function(*args, **kwargs)

    return call_with_flags


def list_allowed_types(annotation: Any) -> list[Any]:
    """Return the types that an annotation allows, without `Annotated` and unions."""
    annotation = _resolve_alias(annotation)
    if isinstance(annotation, ForwardRef):
        return [_infer_unresolved_type(annotation.__forward_arg__)]
    if get_origin(annotation) is Annotated:
        return list_allowed_types(annotation.__origin__)
    if get_origin(annotation) is Union:
        return [allowed for alternative in get_args(annotation) for allowed in list_allowed_types(alternative)]
    return [type(None) if annotation is None else annotation]


def _resolve_alias(annotation: Any) -> Any:
    return _resolve_alias(annotation.__value__) if isinstance(annotation, TypeAliasType) else annotation


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, even if its annotations use names imported under `TYPE_CHECKING`."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def resolve_annotation(annotation: Any, module_name: str) -> Any:
    """Evaluate a string annotation, such as one under `from __future__ import annotations`, in the named module."""
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if not isinstance(annotation, str):
        return annotation
    annotated_object = types.SimpleNamespace(__annotations__={"value": annotation})
    module_globals = getattr(sys.modules.get(module_name), "__dict__", {})
    try:
        return typing.get_type_hints(annotated_object, module_globals, include_extras=True)["value"]
    except NameError, TypeError:
        if "Annotated" in annotation:
            raise  # The fallback would silently drop the checks.
        return _infer_unresolved_type(annotation)


def _infer_unresolved_type(annotation: str) -> Any:
    """Approximate an annotation that uses a name imported under `TYPE_CHECKING`. Only `Callable` affects behavior."""
    return Callable if annotation.partition("[")[0].endswith("Callable") else Any
