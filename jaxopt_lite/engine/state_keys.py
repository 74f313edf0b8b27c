"""Validate the name of a group or of `named`, which becomes a key of the state."""

from jaxopt_lite.engine import compensated_update, schedule_metrics
from jaxopt_lite.engine.state_spec import LAYER_RMS, LEAF_STEPS

_RESERVED_KEYS = {
    "step": "the step count",
    LEAF_STEPS: "each leaf's step count",
    LAYER_RMS: "monitor's per-leaf metrics",
    schedule_metrics.STATE_KEY: "the values of scheduled hyperparameters",
    **dict.fromkeys(
        (*compensated_update.REMAINDER_KEYS, "remainder", "remainder_codes"), "the remainders of 16-bit parameters"
    ),
}


def check_state_key(name: str, description: str) -> None:
    """Raise if `name` cannot be a key of the state. The error calls it `description`."""
    if name in _RESERVED_KEYS:
        raise ValueError(
            f"{description} {name!r} is reserved: the state uses that key for {_RESERVED_KEYS[name]}. "
            "Choose another name."
        )
    if not name or "." in name:
        raise ValueError(
            f"{description} {name!r} is part of checkpoint paths, so it must be non-empty and have no '.'."
        )
