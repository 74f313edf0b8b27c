"""Support `optax.tree.map_params`, which calls `init` on a placeholder to find the per-parameter entries.

The keys of the state depend on the parameters, which the placeholder hides. Each transformation therefore records
the layout from its own latest `init`. JAX compares every key of that layout with the state, so a layout that was
made for other parameters raises and cannot give a wrong result.
"""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lite.base.frozen import is_array, list_field_values
from jaxopt_lite.base.tree import PyTree
from jaxopt_lite.engine import entry_points
from jaxopt_lite.engine.stage import Stage, State
from jaxopt_lite.engine.state_spec import OpaqueStateSpec, PerParamSpec
from jaxopt_lite.precision.formats import COLUMN_SCALE_SUFFIX, ROW_SCALE_SUFFIX

_PER_PARAM, _OTHER = "per_param", "other"
"""The leaves of a layout. The leaf for an Optax state is instead the index of its stage in `list_descendants`."""

_GENERIC_PARAMS = {
    name: {"kernel": jax.ShapeDtypeStruct((8, 8), jnp.float32), "bias": jax.ShapeDtypeStruct((8,), jnp.float32)}
    for name in ("hidden", "head")
}
_CALL_INIT = "Call jax.eval_shape(tx.init, params) first, on this object and with the parameters of that state."


def is_placeholder(params: PyTree) -> bool:
    return type(params).__name__ == "_ParamsPlaceholder"


@dataclasses.dataclass
class LayoutRecord:
    """The state layout from the latest `init` of one transformation."""

    layout: Any = None
    has_changed: bool = False
    """Whether an earlier `init` gave another layout."""

    def record_spec(self, stage: Stage, state_spec: State) -> None:
        layout = _classify_entries(stage, state_spec)
        self.has_changed |= self.layout not in (None, layout)
        self.layout = layout

    def build_placeholder_state(self, stage: Stage, placeholder: Any) -> State:
        """Return the state with `placeholder` for each per-parameter entry."""
        if self.has_changed:
            warnings.warn(
                f"{stage!r} was initialized with several state layouts, and map_params uses the latest. A state with "
                f"another layout raises a pytree structure error. {_CALL_INIT} Or build one optimizer for each layout.",
                stacklevel=4,
            )

        def build_entry(kind: str | int) -> Any:
            if isinstance(kind, int):
                return stage.list_descendants()[kind].arguments["init_fn"](placeholder)
            return placeholder if kind == _PER_PARAM else 0

        return jax.tree.map(build_entry, self.layout or _infer_injected_layout(stage))


def _classify_entries(stage: Stage, state_spec: State) -> Any:
    def classify_entry(path: Any, entry: Any) -> str | int:
        if isinstance(entry, PerParamSpec) and not path[-1].key.endswith((ROW_SCALE_SUFFIX, COLUMN_SCALE_SUFFIX)):
            return _PER_PARAM
        return stage.list_descendants().index(entry.stage) if isinstance(entry, OpaqueStateSpec) else _OTHER

    return jax.tree.map_with_path(classify_entry, state_spec)


def _infer_injected_layout(stage: Stage) -> Any:
    """Return the layout for `_GENERIC_PARAMS` if `stage` has an array hyperparameter. Otherwise raise.

    `optax.inject_hyperparams` builds a new transformation from arrays in every call, so no `init` can precede this.
    """
    layout_error = ValueError(f"The state layout of {stage!r} depends on the parameters. {_CALL_INIT}")
    if not any(map(is_array, list_field_values(stage))):
        raise layout_error
    try:
        return _classify_entries(stage, entry_points.create_state_spec(stage, _GENERIC_PARAMS))
    except ValueError as error:  # A selector or a mask needs the real paths.
        raise layout_error from error
