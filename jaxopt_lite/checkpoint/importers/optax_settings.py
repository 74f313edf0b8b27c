"""Find the hyperparameters in an Optax record that differ from those of `tx`. A training loop may have changed them."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_lite.base.tree import Tree
from jaxopt_lite.checkpoint.box_keys import remove_box_keys
from jaxopt_lite.checkpoint.importers.hyperparameters import Mismatch, are_close, changes_bias_correction
from jaxopt_lite.checkpoint.importers.optax_records import get_type_name
from jaxopt_lite.engine import Context, Stage


def find_mismatches(record: Any, stage: Stage, ctx: Context) -> Iterator[Mismatch]:
    is_muon = get_type_name(record) == "MuonState"
    settings = {"ns_coeffs": record.ns_coeffs} if is_muon else getattr(record, "hyperparams", {})
    if not settings:
        return
    step_count = int(record.count)
    descendants = list(stage.walk_descendants(ctx.replace(step=jnp.int32(max(0, step_count - 1)))))
    for name, saved in remove_box_keys(Tree(settings).values, settings).items():
        # The two libraries do not always mean the same by `eps`.
        if "eps" in name:
            continue
        saved = np.asarray(saved)
        candidates = []
        for node, child_context, _ in descendants:
            argument = (node.arguments | node.call_arguments).get(name)
            if argument is not None:
                values = child_context.resolve_hyperparameter(name, argument)[0]
                candidates += [(node, np.asarray(value, saved.dtype)) for value in values]
        if candidates and not any(are_close(name, saved, value) for _, value in candidates):
            is_fatal = any(changes_bias_correction(node, name, saved, value, step_count) for node, value in candidates)
            yield Mismatch(name, saved, candidates[0][1], is_fatal)
