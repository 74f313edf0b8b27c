"""Shard the optimizer state across data-parallel devices."""

from jaxopt_lite.engine import Context, Trait, Wrapper, make_constructor


class ShardState(Wrapper):
    """Shard the state of `tx` over a mesh axis, in addition to the sharding of the parameters, which is unchanged.

    An array with no dimension divisible by the mesh axis size stays replicated. Each step all-gathers the updates.

    Args:
        tx: The gradient transformation to wrap, from jaxopt_lite or Optax.
        axis_name: The mesh axis, or a tuple of mesh axes, along which the parameters are replicated.
    """

    axis_name: str | tuple[str, ...]

    name = "shard_state"
    traits = Trait.SHARDS_STATE

    def __post_init__(self) -> None:
        if not self.axis_name:
            raise ValueError(f"shard_state needs the name of a mesh axis, got {self.axis_name!r}.")

    def create_child_context(self, ctx: Context) -> Context:
        return ctx.replace(state_axis=self.axis_name)


shard_state = make_constructor(ShardState)
