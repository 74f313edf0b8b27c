"""Hyperparameters with a separate value for each leaf."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Self

from jaxopt_lite.base.annotations import Convert
from jaxopt_lite.base.frozen import FrozenRecord, as_item_pairs, format_value, get_hash_key, replace_fields, to_builtin
from jaxopt_lite.base.tree import format_list
from jaxopt_lite.base.validation import Scalar, parse_number
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.model import Model
from jaxopt_lite.model.selectors import as_selector, match_mask
from jaxopt_lite.schedules import Schedule


def _parse_cases(values: Any) -> Any:
    if callable(values):
        return values
    if not as_item_pairs(values):
        raise TypeError(f"per_leaf takes a dict from selector to value, or a function of the leaf, got {values!r}.")
    return tuple((as_selector(mask), parse_number(to_builtin(item))) for mask, item in as_item_pairs(values))


class _ValidatedFunction(FrozenRecord):
    """Defers `check` until `function` is called, because its values depend on the leaves."""

    function: Callable[[Leaf], Any]
    name: str
    check: Callable[[str, Any], Any]

    def __call__(self, leaf: Leaf) -> Any:
        value = self.function(leaf)
        return None if value is None else self.check(f"{self.name} of {leaf.path!r}", value)

    def __repr__(self) -> str:
        return format_value(self.function)


class per_leaf(FrozenRecord):
    """A hyperparameter with a separate value for each leaf.

    Args:
        values: A dict from selector or glob to a number or schedule, in which the first match takes precedence.
            Alternatively, a function that maps a `Leaf` to a number, a schedule, or `None` for `default`.
        default: The value for unmatched leaves. If it is `None`, an unmatched leaf raises an error.

    >>> jo.sgd(jo.per_leaf({jo.select("head"): 1e-2}, default=1e-3))
    sgd(per_leaf({select('head'): 0.01}, default=0.001))
    >>> tx = jo.adam(jo.per_leaf(lambda leaf: 1e-2 if leaf.head else 1e-3))
    """

    values: Annotated[Mapping[Any, Scalar | Schedule | per_leaf] | Callable[[Leaf], Any], Convert(_parse_cases)]
    default: Annotated[Scalar | Schedule | per_leaf | None, Convert(parse_number)] = None

    @property
    def known_values(self) -> list[Any]:
        """The values, including those of a nested `per_leaf`. A function of the leaf is listed unevaluated."""
        values = [self.values] if callable(self.values) else [value for _, value in self.values]
        if self.default is not None:
            values.append(self.default)
        flattened: list[Any] = []
        for value in values:
            flattened += value.known_values if isinstance(value, per_leaf) else [value]
        return flattened

    def validate_values(self, name: str, check: Callable[[str, Any], Any]) -> Self:
        """Return a copy whose values have passed through `check`. For a function, `resolve_values` runs it."""
        default = None if self.default is None else check(name, self.default)
        if callable(self.values):
            return replace_fields(self, values=_ValidatedFunction(self.values, name, check), default=default)
        values = tuple((selector, check(name, value)) for selector, value in self.values)
        return replace_fields(self, values=values, default=default)

    def resolve_values(self, model: Model, paths: Sequence[str]) -> tuple[list[Any], dict[str, int]]:
        """Return the values, with those of `default` last, and the index into them for each of `paths`."""
        cases, case_indices = self._match_cases(model, paths)
        unmatched_paths = [path for path in paths if path not in case_indices]
        if self.default is not None:
            case_indices |= dict.fromkeys(unmatched_paths, len(cases))
            cases.append(self.default)
        elif unmatched_paths:
            raise ValueError(f"{self!r} has no value for {format_list(unmatched_paths)}. Add `default=`.")

        paths_by_case: list[list[str]] = [[] for _ in cases]
        for path in paths:
            paths_by_case[case_indices[path]].append(path)
        values: list[Any] = []
        value_indices: dict[str, int] = {}
        for case, case_paths in zip(cases, paths_by_case, strict=True):
            # A case may be a nested `per_leaf`.
            nested_values, nested_indices = resolve_per_leaf(case, model, case_paths)
            value_indices |= {path: len(values) + index for path, index in nested_indices.items()}
            values += nested_values
        return values, {path: value_indices[path] for path in paths}

    def _match_cases(self, model: Model, paths: Sequence[str]) -> tuple[list[Any], dict[str, int]]:
        """Return the entries or distinct results of `values`, and the index into them for each path that has one."""
        if not callable(self.values):
            case_indices: dict[str, int] = {}
            for index, (selector, _) in enumerate(self.values):
                for path in match_mask(selector, model):
                    case_indices.setdefault(path, index)
            return [value for _, value in self.values], case_indices
        results = {path: to_builtin(self.values(model.leaves[path])) for path in paths}
        results = {path: value for path, value in results.items() if value is not None}
        cases_by_key = {get_hash_key(value): value for value in results.values()}
        indices_by_key = {key: index for index, key in enumerate(cases_by_key)}
        case_indices = {path: indices_by_key[get_hash_key(value)] for path, value in results.items()}
        return list(cases_by_key.values()), case_indices

    def __repr__(self) -> str:
        values = format_value(self.values) if callable(self.values) else dict(self.values)
        default = "" if self.default is None else f", default={format_value(self.default)}"
        return f"per_leaf({values}{default})"


def resolve_per_leaf(hyperparameter: Any, model: Model, paths: Iterable[str]) -> tuple[list[Any], dict[str, int]]:
    """Return the values of any `hyperparameter`, and the index into them for each of `paths`."""
    if isinstance(hyperparameter, per_leaf):
        return hyperparameter.resolve_values(model, tuple(paths))
    return [hyperparameter], dict.fromkeys(paths, 0)


def has_default(hyperparameter: Any) -> bool:
    """Return whether the last value from `resolve_per_leaf` can represent all leaves.

    It cannot for a function without `default`, whose results have no meaningful order.
    """
    if not isinstance(hyperparameter, per_leaf):
        return True
    if hyperparameter.default is None:
        return not callable(hyperparameter.values)
    return has_default(hyperparameter.default)
