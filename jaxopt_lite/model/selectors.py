"""Select leaves by path or role."""

import fnmatch
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, Protocol

import numpy as np

from jaxopt_lite.base.annotations import Convert
from jaxopt_lite.base.frozen import FrozenRecord, format_call, format_value
from jaxopt_lite.base.tree import PyTree, Tree, find_ancestor, format_list, suggest_paths
from jaxopt_lite.model.leaf import ROLES, Leaf
from jaxopt_lite.model.model import Model
from jaxopt_lite.model.roles import DECAYED_ROLES, decay_mask


class Selector(FrozenRecord):
    """What `select` returns. Combine selectors with `|`, `&` and `~`."""

    def match(self, model: Model) -> set[str]:
        """Return the paths of the selected leaves."""
        raise NotImplementedError

    def __or__(self, other: Mask) -> Selector:
        return CombinedSelector("|", as_selector(self), as_selector(other))

    def __and__(self, other: Mask) -> Selector:
        return CombinedSelector("&", as_selector(self), as_selector(other))

    def __invert__(self) -> Selector:
        return CombinedSelector("~", EVERY_LEAF, as_selector(self))

    def __bool__(self) -> bool:
        raise TypeError("Combine selectors with |, & and ~, not with `or`, `and` and `not`.")


def _sort_roles(role: Any) -> Any:
    return tuple(sorted(role)) if isinstance(role, set | tuple) else role


class select(Selector):
    """Select the leaves that satisfy all specified conditions. Combine with `|`, `&` and `~`.

    A selector that matches nothing is an error.

    Args:
        glob: Matches consecutive complete segments anywhere in the path.
        regex: Matches anywhere in the path, as in `re.search`.
        role: One role, or several.

    >>> jo.select("encoder/*/attention") & ~jo.select(role="bias")
    (select('encoder/*/attention') & ~select(role='bias'))
    """

    glob: str | None = None
    _: KW_ONLY
    regex: str | None = None
    role: Annotated[str | Collection[str] | None, Convert(_sort_roles)] = None

    def __post_init__(self) -> None:
        if self.role in ("", (), {}) or not (self.glob or self.regex or self.role):
            raise ValueError(f"select needs a glob, a regex or a role that is not empty, got {self!r}.")
        if not isinstance(self.glob, str | None):
            raise TypeError(f"select takes one glob as a string, got {self.glob!r}. Join several with |.")
        if unknown_roles := set(self._roles) - set(ROLES):
            raise ValueError(f"Unknown role {format_list(unknown_roles)}. The roles are {format_list(ROLES)}.")
        re.compile(self.regex or "")  # Raises for an invalid pattern.

    @property
    def _roles(self) -> Collection[str]:
        return (self.role,) if isinstance(self.role, str) else self.role or ROLES

    def match(self, model: Model) -> set[str]:
        globs = re.split(r"[/.]", self.glob.strip("/")) if self.glob else []
        paths = {
            path
            for path in model.tree.values
            if (model.leaves[path].role if path in model.leaves else "other") in self._roles
            and re.search(self.regex or "", path)
            and _has_matching_segments(path.split("/"), globs)
        }
        if not paths:
            if pattern := "/".join(globs) or self.regex:
                hint = f"Nearest paths: {suggest_paths(pattern, model.leaves)}"
            else:
                hint = f"Roles in params: {format_list(sorted({leaf.role for leaf in model.leaves.values()}))}"
            raise ValueError(f"{self!r} matches no leaf. {hint}.")
        return paths & model.leaves.keys()

    def __repr__(self) -> str:
        return format_call("select", self).replace("select(glob=", "select(")


def _has_matching_segments(segments: list[str], globs: list[str]) -> bool:
    starts = range(len(segments) - len(globs) + 1)
    return any(all(map(fnmatch.fnmatchcase, segments[start:], globs, strict=False)) for start in starts)


class CombinedSelector(Selector):
    """The union (`|`), intersection (`&`) or difference (`~`) of two selectors."""

    operator: str
    left: Selector
    right: Selector

    def match(self, model: Model) -> set[str]:
        left, right = self.left.match(model), self.right.match(model)
        return {"|": left | right, "&": left & right, "~": left - right}[self.operator]

    def __repr__(self) -> str:
        return f"~{self.right!r}" if self.operator == "~" else f"({self.left!r} {self.operator} {self.right!r})"


class BooleanMask(Selector):
    """A tree of booleans. The flag of a subtree applies to all its leaves."""

    flags: tuple[tuple[str, bool], ...]

    def match(self, model: Model) -> set[str]:
        flags = dict(self.flags)
        ancestors = {path: find_ancestor(path, flags) for path in model.leaves}
        if missing := [path for path, ancestor in ancestors.items() if ancestor is None]:
            raise ValueError(f"The mask has no entry for {format_list(missing)}. Its keys are {format_list(flags)}.")
        return {path for path, ancestor in ancestors.items() if ancestor is not None and flags[ancestor]}

    def __repr__(self) -> str:
        return "None" if self == EVERY_LEAF else repr(dict(self.flags))


class _FunctionSelector(Selector):
    function: Callable[[PyTree], PyTree]

    def match(self, model: Model) -> set[str]:
        # Unboxed, because NNX passes boxes to `init` but not to `update`.
        return _parse_boolean_tree(self.function(model.tree.unflatten_unboxed(model.tree.values))).match(model)

    def __repr__(self) -> str:
        return format_value(self.function)


class _RoleSelector(Selector):
    """Unlike `select(role=...)`, it may match nothing."""

    roles: tuple[str, ...]

    def match(self, model: Model) -> set[str]:
        return {path for path, leaf in model.leaves.items() if leaf.role in self.roles}

    def __repr__(self) -> str:
        return "decay_mask" if self.roles == DECAYED_ROLES else f"select(role={self.roles!r})"


class Complement(Selector):
    """Unlike `~selector`, it may match nothing."""

    selector: Selector

    def match(self, model: Model) -> set[str]:
        return model.leaves.keys() - self.selector.match(model)


def is_matrix(leaf: Leaf) -> bool:
    return leaf.role in DECAYED_ROLES and len(leaf.layer_shape) >= 2


class _MatrixSelector(Selector):
    hidden_only: bool

    def match(self, model: Model) -> set[str]:
        matrices = [leaf for leaf in model.leaves.values() if is_matrix(leaf)]
        if self.hidden_only:
            return {leaf.path for leaf in matrices if leaf.role == "weight" and not leaf.head and not leaf.depthwise}
        return {leaf.path for leaf in matrices}

    def __repr__(self) -> str:
        return "hidden_weights" if self.hidden_only else "matrices"


class _CallableMatrixSelector(_MatrixSelector):
    """Muon's default selector: weight matrices, excluding embeddings, heads and depthwise kernels.

    Calling it with the parameters returns a tree of booleans, so it also works as an Optax mask.

    >>> tx = jo.muon(1e-3, matrix_mask=jo.hidden_weights & ~jo.select("router"))
    """

    def __call__(self, params: PyTree) -> PyTree:
        model = Model.from_params(params)
        paths = self.match(model)
        return model.tree.unflatten({path: path in paths for path in model.tree.non_null_leaves})


class _AllIfModelHasNorms(Selector):
    def match(self, model: Model) -> set[str]:
        return set(model.leaves) if NORMS.match(model) else set()


NORMS = _RoleSelector(("norm",))
ALL_IF_MODEL_HAS_NORMS = _AllIfModelHasNorms()
EVERY_LEAF = BooleanMask((("", True),))
HIDDEN_WEIGHTS = _MatrixSelector(hidden_only=True)
MATRICES = _MatrixSelector(hidden_only=False)

# Replaces `decay_mask` as a default argument, because `optax.inject_hyperparams` treats any callable as a schedule.
DECAY_MASK = _RoleSelector(DECAYED_ROLES)
hidden_weights = _CallableMatrixSelector(hidden_only=True)


def _parse_boolean_tree(tree: PyTree) -> BooleanMask:
    flags = Tree(tree).values
    for path, flag in flags.items():
        if flag is not None and (np.ndim(flag) or np.asarray(flag).dtype.kind not in "biu"):
            raise TypeError(f"A mask must contain one boolean per leaf, but {path!r} is {flag!r}.")
    return BooleanMask(tuple(sorted((path, bool(flag)) for path, flag in flags.items())))


def _create_union(selectors: list[Selector]) -> Selector:
    """Combine `selectors` in a balanced tree, so that a long list stays within the recursion limit."""
    middle = len(selectors) // 2
    return _create_union(selectors[:middle]) | _create_union(selectors[middle:]) if middle else selectors[0]


def _is_nnx_filter(mask: Any) -> bool:
    if isinstance(mask, type):
        return hasattr(mask, "get_metadata")
    # An NNX predicate takes `(path, variable)`, and a mask function takes only `params`.
    is_predicate = inspect.isfunction(mask) and mask.__code__.co_argcount - len(mask.__defaults__ or ()) == 2
    return mask is ... or is_predicate or type(mask).__module__ == "flax.nnx.filterlib"


def as_selector(mask: Any) -> Selector:
    if isinstance(mask, Selector):
        return HIDDEN_WEIGHTS if mask is hidden_weights else mask
    if mask is None:
        return EVERY_LEAF
    if mask is decay_mask:
        return DECAY_MASK
    if isinstance(mask, str):
        return select(mask)
    if type(mask) in (list, tuple) and all(isinstance(item, str | Selector) for item in mask):
        return _create_union(list(map(as_selector, mask))) if mask else BooleanMask((("", False),))
    if any(map(_is_nnx_filter, mask if isinstance(mask, tuple) else [mask])):
        # NNX passes unboxed arrays to `update`, so a variable's type and tag are not available there.
        raise TypeError(
            f"{format_value(mask)} is an NNX filter. "
            "To train only those leaves, write nnx.Optimizer(model, tx, wrt=filter). "
            'As a selector, write a glob such as "lora_*", or convert the filter to a tree of booleans:\n'
            "    nnx.map_state(nnx.filterlib.to_predicate(filter), nnx.state(model, nnx.Param))"
        )
    # An Equinox or NNX mask is a module with boolean leaves, and so may be callable.
    is_tree = not callable(mask) or any(isinstance(flag, bool | np.bool_) for flag in Tree(mask).values.values())
    return _parse_boolean_tree(mask) if is_tree else _FunctionSelector(mask)


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


type _BooleanTree = bool | Mapping[Any, Any] | list[Any] | tuple[Any, ...] | _Dataclass
type Selection = Selector | str | _BooleanTree | Callable[..., Any] | None
type Mask = Annotated[Selection, Convert(as_selector)]
"""A selector, a glob, a list of those, a tree of booleans, a function from parameters to one, or `None` for all."""


def match_mask(mask: Mask, model: Model) -> set[str]:
    """Return the paths that a user's `mask` selects. Raise if a combination of selectors matches no leaf."""
    selector = as_selector(mask)
    paths = selector.match(model)
    if not paths and isinstance(selector, CombinedSelector):
        raise ValueError(f"{selector!r} matches no leaf. The leaves are {format_list(model.leaves)}.")
    return paths
