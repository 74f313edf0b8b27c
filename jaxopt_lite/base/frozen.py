"""Immutable records that compare, hash and print by their fields."""

import contextlib
import dataclasses
import enum
import functools
from annotationlib import Format, get_annotations
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableSequence
from typing import Any, ClassVar, dataclass_transform

import jax
import numpy as np

from jaxopt_lite.base.annotations import convert_argument, resolve_annotation


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


@contextlib.contextmanager
def use_standard_promotion() -> Iterator[None]:
    """Disable strict promotion, which is meant for the user's model: optimizers mix integers, booleans and floats."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar to a Python number, a list to a tuple, and a config library's mapping to a dict."""
    if isinstance(value, MutableSequence):
        return tuple(map(to_builtin, value))
    if isinstance(value, Mapping) and jax.tree_util.all_leaves([value]):
        return {key: to_builtin(item) for key, item in value.items()}
    return value.item() if isinstance(value, np.generic) else value


def as_item_pairs(value: Any) -> tuple[Any, ...]:
    """Return the items of a mapping or of a tuple of `(key, value)` pairs. Return `()` for any other `value`."""
    if isinstance(value, Mapping):
        return tuple(value.items())
    has_only_pairs = type(value) is tuple and all(type(item) is tuple and len(item) == 2 for item in value)
    return value if has_only_pairs else ()


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class FrozenRecord:
    """Declared like a frozen dataclass. Each argument passes through the checks in its field's annotation.

    A subclass is not a dataclass, because Hydra would treat an instance as a structured config and convert it to a
    `DictConfig`. The utilities for records are functions rather than methods, so that a field may have any name.
    """

    __hints__: ClassVar[dict[str, Any]] = {}
    """The resolved annotation of each field, in declaration order."""
    __dataclass__: ClassVar[Any]
    """A dataclass with the same fields, which provides `__init__` and the defaults."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        annotations = get_annotations(cls, format=Format.FORWARDREF)
        cls.__dataclass__ = _create_dataclass(cls, annotations)
        hints: dict[str, Any] = {}
        for base in reversed(cls.__mro__[1:]):
            hints |= vars(base).get("__hints__", {})
        hints |= {name: resolve_annotation(annotation, cls.__module__) for name, annotation in annotations.items()}
        cls.__hints__ = {field.name: hints[field.name] for field in dataclasses.fields(cls.__dataclass__)}

        @functools.wraps(cls.__dataclass__.__init__)
        def initialize(self: FrozenRecord, /, *args: Any, **kwargs: Any) -> None:
            cls.__dataclass__.__init__(self, *args, **kwargs)
            for name, value in get_fields(self).items():
                vars(self)[name] = convert_argument(cls.__hints__[name], name, to_builtin(value))
            self.__post_init__()

        cls.__init__ = initialize  # type: ignore[assignment]

    def __post_init__(self) -> None:
        """Raise if the fields are inconsistent with each other."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(
            f"Cannot assign to {name!r}: {type(self).__name__} is immutable. Construct a new instance."
        )

    def __getstate__(self) -> dict[str, Any]:
        return get_fields(self)  # Excludes cached attributes, such as a compiled program.

    def __hash__(self) -> int:
        return hash(get_hash_key(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenRecord) and are_equal(self, other)

    def __repr__(self) -> str:
        return format_call(type(self).__name__, self)


def _create_dataclass(cls: type[FrozenRecord], annotations: dict[str, Any]) -> type:
    defaults = {name: vars(cls)[name] for name in annotations if name in vars(cls)}
    namespace = defaults | {"__annotations__": annotations, "__module__": cls.__module__}
    bases = tuple(base.__dataclass__ for base in cls.__bases__ if hasattr(base, "__dataclass__"))
    return dataclasses.dataclass(frozen=True, eq=False, repr=False)(type(cls.__name__, bases, namespace))


def get_fields(record: FrozenRecord) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__hints__}


def replace_fields[Record: FrozenRecord](record: Record, /, **changes: Any) -> Record:
    """Return a copy of `record` with `changes`, which are not validated."""
    copy = type(record).__new__(type(record))
    vars(copy).update(get_fields(record) | changes)
    return copy


def get_non_default_fields(record: FrozenRecord) -> dict[str, Any]:
    return {
        field.name: getattr(record, field.name)
        for field in dataclasses.fields(record.__dataclass__)
        if not are_equal(getattr(record, field.name), to_builtin(field.default))
    }


def format_call(function_name: str, record: FrozenRecord) -> str:
    """Format `record` as a call of `function_name`. Only required positional arguments have no keyword."""
    arguments = []
    for name, value in get_non_default_fields(record).items():
        field = record.__dataclass__.__dataclass_fields__[name]
        is_positional = field.default is dataclasses.MISSING and not field.kw_only
        arguments.append(format_value(value) if is_positional else f"{name}={format_value(value)}")
    return f"{function_name}({', '.join(arguments)})"


def format_value(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)


class _IdentityKey:
    """Compares and hashes an unhashable `value`, such as an array, by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def get_hash_key(value: Any) -> Hashable:
    if isinstance(value, FrozenRecord):
        if "__key__" not in vars(value):
            vars(value)["__key__"] = type(value), get_hash_key(tuple(get_fields(value).values()))
        return vars(value)["__key__"]
    if isinstance(value, tuple):
        return tuple(map(get_hash_key, value))
    try:
        hash(value)
    except TypeError:
        return _IdentityKey(value)
    return value


def are_equal(left: Any, right: Any) -> bool:
    return get_hash_key(left) == get_hash_key(right)


def is_builtin(value: Any) -> bool:
    """Return whether jaxopt_lite defines the type of `value`."""
    return type(value).__module__.startswith("jaxopt_lite.")


def is_plain_data(value: Any) -> bool:
    """Return whether `value` consists only of numbers, strings, enums and built-in records, and so has no user code."""
    if isinstance(value, FrozenRecord):
        return is_builtin(value) and all(map(is_plain_data, get_fields(value).values()))
    if type(value) is tuple:
        return all(map(is_plain_data, value))
    return value is None or isinstance(value, int | float | str | enum.Enum)


def map_fields(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each leaf of nested records and tuples."""
    if isinstance(value, FrozenRecord):
        return replace_fields(value, **{name: map_fields(field, function) for name, field in get_fields(value).items()})
    if type(value) is tuple:
        return tuple(map_fields(item, function) for item in value)
    return function(value)


def list_field_values(value: Any) -> list[Any]:
    """Return the leaves that `map_fields` visits, in the same order."""
    leaves: list[Any] = []
    map_fields(value, leaves.append)
    return leaves
