"""The gradient transformation type, which subclasses Optax's if Optax is installed."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, Self

import jax

from jaxopt_lite.base.tree import PyTree

try:
    from optax import GradientTransformationExtraArgs as _Base
except ImportError:
    if not TYPE_CHECKING:
        _Base = tuple

type OptState = dict[str, Any]


class Transformation(Protocol):
    """Any object with `init` and `update`, such as a transformation from jaxopt_lite or Optax."""

    @property
    def init(self) -> Callable[..., Any]: ...
    @property
    def update(self) -> Callable[..., Any]: ...


class GradientTransformation(_Base):
    """Two pure functions, `init` and `update`. It unpacks like a tuple: `init, update = tx`.

    If Optax is installed, it is an `optax.GradientTransformationExtraArgs`.

    Args:
        init: `init(params)` returns the initial state.
        update: `update(updates, state, params=None, **extra)` returns the updates to add, and the next state.
    """

    if TYPE_CHECKING:

        def init(self, params: PyTree) -> OptState: ...
        def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, OptState]: ...  # type: ignore[override]

    else:
        init = update = None  # The underlying tuple is empty, so this shadows Optax's field accessors.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return tuple.__new__(cls)

    def __init__(self, init: Callable[..., Any], update: Callable[..., Any]) -> None:
        vars(self).update(init=init, update=update)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_static(cls)

    def __getnewargs__(self) -> tuple[()]:
        return ()

    def __iter__(self) -> Iterator[Any]:
        return iter((self.init, self.update))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        return (self.init, self.update)[index]

    def _replace(self, **functions: Callable[..., Any]) -> GradientTransformation:
        return GradientTransformation(functions.get("init", self.init), functions.get("update", self.update))

    def __eq__(self, other: object) -> bool:
        return type(other) is GradientTransformation and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __dir__(self) -> set[str]:
        return set(super().__dir__()) - ({"count", "index"} - vars(self).keys())

    def __repr__(self) -> str:
        return f"GradientTransformation({self.init!r}, {self.update!r})"


jax.tree_util.register_static(GradientTransformation)
