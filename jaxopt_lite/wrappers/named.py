"""Nest a transformation's state under a key."""

from jaxopt_lite.engine import (
    Context,
    GradientTransformation,
    StageResult,
    State,
    Transformation,
    Updates,
    Wrapper,
    merge_states,
)
from jaxopt_lite.engine.compiled import StageTransformation
from jaxopt_lite.engine.stage import ChildStage, is_nested_entry
from jaxopt_lite.engine.state_keys import check_state_key


class Named(Wrapper):
    key: str

    name = "named"

    def bind_children(self, ctx: Context) -> list[ChildStage]:
        return [ChildStage(self.wrapped, ctx, (self.key,))]

    def init_state(self, ctx: Context) -> State:
        return self._nest_entries(super().init_state(ctx))

    def transform_updates(self, updates: Updates, state: State, ctx: Context) -> StageResult:
        scalars = {key: entry for key, entry in state.items() if not is_nested_entry(entry)}
        nested_entries = state[self.key] if is_nested_entry(state.get(self.key)) else {}
        result = super().transform_updates(updates, scalars | dict(nested_entries), ctx)
        return result._replace(entries=self._nest_entries(result.entries))

    def _nest_entries(self, entries: State) -> State:
        """Move the nested entries under `self.key`. Scalars, such as metrics, stay at the top level."""
        nested_entries = {key: entry for key, entry in entries.items() if is_nested_entry(entry)}
        scalars = {key: entry for key, entry in entries.items() if key not in nested_entries}
        return merge_states(scalars, {self.key: nested_entries} if nested_entries else {})

    def __repr__(self) -> str:
        return f"named({self.key!r}, {self.tx!r})"


def named(name: str, tx: Transformation) -> GradientTransformation:
    """Store the state of `tx` under the key `name`, so that a chain can contain two transforms of the same type.

    Args:
        name: The state key. It must be a Python identifier.
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.

    >>> sorted(jo.chain(jo.trace(0.9), jo.named("slow", jo.trace(0.99))).init(jnp.ones(3)))
    ['slow', 'step', 'trace']
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"name must be an identifier, got {name!r}.")
    check_state_key(name, "The name")
    return StageTransformation(Named(tx, name))
