"""Convert between a stage and the public gradient transformation that runs it."""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any, ClassVar, Self

from jaxopt_lite.base.annotations import get_signature
from jaxopt_lite.base.frozen import FrozenRecord, are_equal
from jaxopt_lite.base.tree import PyTree
from jaxopt_lite.engine import entry_points, map_params
from jaxopt_lite.engine.optax_adapter import OptaxAdapter
from jaxopt_lite.engine.program import Program
from jaxopt_lite.engine.stage import Stage
from jaxopt_lite.engine.state_spec import build_state
from jaxopt_lite.engine.transformation import GradientTransformation, OptState


class CompiledTransformation(FrozenRecord, GradientTransformation):
    """A gradient transformation that runs `_stage`. The stage is private, so that its methods are not public API."""

    _stage: ClassVar[Stage]

    def init(self, params: PyTree) -> OptState:
        """Return the initial state."""
        if map_params.is_placeholder(params):
            return self.__layout_record.build_placeholder_state(self._stage, params)
        state_spec = entry_points.create_state_spec(self._stage, params)
        self.__layout_record.record_spec(self._stage, state_spec)
        return build_state(state_spec)

    def update(self, updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[Any, OptState]:  # type: ignore[override]
        """Return the updates to add to `params`, and the next state."""
        return self.__program(updates, state, params, extra)

    @cached_property
    def __program(self) -> Program:
        return Program(self._stage)

    @cached_property
    def __layout_record(self) -> map_params.LayoutRecord:
        return map_params.LayoutRecord()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_CompiledTransformation__layout_record": self.__layout_record}

    def __eq__(self, other: object) -> bool:
        # `jit` reuses a trace for an equal `TrainState.tx`, and a user's function may read values that have changed
        # since that trace. A transformation that holds such a function therefore compares by identity.
        return self is other or (
            isinstance(other, CompiledTransformation) and self.__program.is_shared and are_equal(self, other)
        )

    def __hash__(self) -> int:
        return FrozenRecord.__hash__(self) if self.__program.is_shared else object.__hash__(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class StageTransformation(CompiledTransformation):
    _stage: Stage  # type: ignore[misc]

    def __repr__(self) -> str:
        return repr(self._stage)


def make_constructor[**Arguments](
    stage_class: Callable[Arguments, Stage],
) -> Callable[Arguments, GradientTransformation]:
    """Return the public constructor of `stage_class`, such as `skip_nonfinite` for `SkipNonfinite`."""

    def construct(*args: Arguments.args, **kwargs: Arguments.kwargs) -> GradientTransformation:
        return StageTransformation(stage_class(*args, **kwargs))

    update_wrapper(construct, stage_class, ("__module__", "__doc__"), ())
    construct.__name__ = construct.__qualname__ = vars(stage_class)["name"]
    vars(construct)["__signature__"] = get_signature(stage_class).replace(return_annotation=GradientTransformation)
    return construct


def as_stage(tx: Any) -> Stage:
    if isinstance(tx, type) or not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        hint = " Call it to create one." if callable(tx) else ""
        raise TypeError(f"Expected a transformation with `init` and `update`, got {tx!r}.{hint}")
    return tx._stage if isinstance(tx, CompiledTransformation) else OptaxAdapter(tx.init, tx.update)
