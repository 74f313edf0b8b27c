"""Build an optimizer from its name, for use with configuration files."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxopt_lite.base.annotations import convert_argument
from jaxopt_lite.base.validation import check_choice
from jaxopt_lite.engine import GradientTransformation, chain
from jaxopt_lite.engine.hyperparameters.types import ClipLimit, Hyper
from jaxopt_lite.optimizers.adafactor import adafactor
from jaxopt_lite.optimizers.adam import adam, adamax, adamw, lamb, nadam, radam
from jaxopt_lite.optimizers.auto import auto
from jaxopt_lite.optimizers.lion import lion
from jaxopt_lite.optimizers.muon import muon
from jaxopt_lite.optimizers.rms import adadelta, adagrad, rmsprop
from jaxopt_lite.optimizers.schedule_free import schedule_free_adamw
from jaxopt_lite.optimizers.sgd import lars, sgd
from jaxopt_lite.optimizers.shampoo import shampoo
from jaxopt_lite.optimizers.soap import soap
from jaxopt_lite.transforms.clipping import clip_by_global_norm

_CONSTRUCTORS: list[Callable[..., GradientTransformation]] = [
    sgd, adam, adamw, lamb, nadam, radam, adamax, adagrad, adadelta, rmsprop, adafactor, lion, lars,
    muon, shampoo, soap, schedule_free_adamw,
]  # fmt: skip
OPTIMIZERS = {constructor.__name__: constructor for constructor in _CONSTRUCTORS}


def optimizer(
    name: str, learning_rate: Hyper | None = None, *, clip_norm: ClipLimit | None = None, **options: Any
) -> GradientTransformation:
    """Build the optimizer called `name`, optionally preceded by `clip_by_global_norm(clip_norm)`.

    Args:
        name: The case-insensitive name of the optimizer, such as `"adamw"` or `"auto"`.
        learning_rate: The learning rate. `auto` takes none.
        clip_norm: The maximum global gradient norm. `None` means no clipping, or for `auto` its default of 1.
        options: The optimizer's other arguments.

    >>> jo.optimizer("AdamW", 1e-3, clip_norm=1.0, b2=0.95)
    chain(clip_by_global_norm(1.0), adamw(0.001, b2=0.95))
    """
    check_choice("optimizer", name.lower() if isinstance(name, str) else repr(name), [*OPTIMIZERS, "auto"])
    if name.lower() == "auto":
        if learning_rate is not None:
            raise TypeError(f"auto sets its own learning rate, but got {learning_rate!r}. Pass scale= to multiply it.")
        return auto(**options) if clip_norm is None else auto(**options, clip_norm=clip_norm)
    constructor = OPTIMIZERS[name.lower()]
    if clip_norm is None:
        return constructor(learning_rate, **options)
    # `clip_by_global_norm` needs the sharding options even if `constructor` does not accept them.
    sharding_options = {key: options.pop(key) for key in ("axis_name", "sharded") if key in options}
    parameters = inspect.signature(constructor).parameters
    options |= {key: value for key, value in sharding_options.items() if key in parameters}
    tx = constructor(learning_rate, **options)
    max_norm = convert_argument(ClipLimit, "clip_norm", clip_norm)
    return chain(clip_by_global_norm(max_norm, **sharding_options), tx)
