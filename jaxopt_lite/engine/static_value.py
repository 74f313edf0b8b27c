"""Return a Python value from a function that JAX transforms."""

import dataclasses

import jax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class StaticValue[Value]:
    """A pytree without leaves, so that `vmap` and `auto_axes` return `value` unchanged."""

    value: Value
