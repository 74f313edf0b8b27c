"""Compare the hyperparameters that Optax or torch.optim saved with those of `tx`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxopt_lite.engine import Stage
from jaxopt_lite.engine.rule.rule_stage import RuleStage


class Mismatch(NamedTuple):
    name: str
    saved: Any
    actual: Any
    is_fatal: bool = False
    """The saved moments are invalid under `actual`, so `allow_unused` does not override the mismatch."""
    leaf_path: str = ""
    advice: str = ""


def are_close(name: str, saved: Any, actual: Any, absolute_tolerance: float = 1e-12) -> bool:
    """Compare to 0.1%. A decay such as 0.999 acts through `1 - decay`, so that must match too."""
    saved, actual = np.asarray(saved, np.float64), np.asarray(actual, np.float64)
    if saved.shape != actual.shape:
        return False
    complements_match = name == "learning_rate" or np.allclose(1 - saved, 1 - actual, rtol=1e-3, atol=2e-7)
    return complements_match and np.allclose(saved, actual, rtol=1e-3, atol=absolute_tolerance)


def changes_bias_correction(stage: Stage, name: str, saved: Any, actual: Any, step_count: int) -> bool:
    """Return whether `stage` divides a moment by `1 - name**step_count`, and `actual` changes that by over 1%."""
    has_correction = isinstance(stage, RuleStage) and stage.has_prepare and stage.arguments.get("bias_correction", True)
    if not has_correction or name not in stage.arguments or name not in ("b1", "b2", "decay"):
        return False
    return not np.isclose(1 - float(saved) ** step_count, 1 - float(actual) ** step_count, rtol=1e-2, atol=0)


def check_mismatches(mismatches: Iterable[Mismatch], allow_unused: bool) -> None:
    """Raise with the first mismatch of each hyperparameter. `allow_unused` overrides all but the fatal ones."""
    mismatches_by_name: dict[str, Mismatch] = {}
    for mismatch in sorted(mismatches, key=lambda mismatch: not mismatch.is_fatal):
        if mismatch.is_fatal or not allow_unused:
            mismatches_by_name.setdefault(mismatch.name, mismatch)
    if not mismatches_by_name:
        return
    lines = []
    for name, saved, actual, _, leaf_path, advice in mismatches_by_name.values():
        location = f" for {leaf_path!r}" if leaf_path else ""
        lines.append(f"The saved run had {name}={saved!s}{location}, but tx has {name}={actual!s}. {advice}".rstrip())
    if any(mismatch.is_fatal for mismatch in mismatches_by_name.values()):
        lines.append("Give tx the saved values, on which the moments depend, or reinitialize with tx.init(params).")
    else:
        lines.append("Give tx the saved values, or pass allow_unused=True to continue with those of tx.")
    raise ValueError("\n".join(lines))
