"""Detect, while `init` runs, that an enclosing Optax chain has further stages after the one being initialized.

Optax does not pass a stage its position, so this reads the local variables of the chain's `init` from the call
stack. `tests/test_remainder_in_optax.py` fails if a release of Optax renames them.
"""

import traceback
from types import FrameType


def has_later_optax_stage() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    optax_frames = (frame for frame in frames if frame.f_globals.get("__name__", "").startswith("optax."))
    return any(map(_is_before_last_stage, optax_frames))


def _is_before_last_stage(frame: FrameType) -> bool:
    match frame.f_code.co_qualname:
        case "chain.<locals>.init_fn.<locals>.<genexpr>" if frame.f_back:
            return frame.f_locals["fn"] in frame.f_back.f_locals["init_fns"][:-1]
        case "named_chain.<locals>.init_fn":
            return frame.f_locals["name"] != frame.f_locals["transforms"][-1][0]
    return False
