"""JAX optimizers as composable gradient transformations with pure `init` and `update` functions."""

from jaxopt_lite import schedules
from jaxopt_lite.checkpoint.importers.from_optax import from_optax
from jaxopt_lite.checkpoint.importers.from_torch import from_torch
from jaxopt_lite.checkpoint.restore import restore
from jaxopt_lite.config import from_config, to_config
from jaxopt_lite.engine import chain, recipe
from jaxopt_lite.engine.compose import identity
from jaxopt_lite.engine.hyperparameters.per_leaf import per_leaf
from jaxopt_lite.engine.hyperparameters.types import Hyper, Range
from jaxopt_lite.engine.rule import LeafStep, Moment, Moments, Rule
from jaxopt_lite.engine.transformation import GradientTransformation, OptState
from jaxopt_lite.engine.tree_arithmetic import apply_gradients, apply_updates, global_norm, incremental_update
from jaxopt_lite.explain import explain
from jaxopt_lite.metrics import eval_params, metrics
from jaxopt_lite.model.jaxpr import read_model
from jaxopt_lite.model.leaf import Leaf
from jaxopt_lite.model.roles import decay_mask, roles
from jaxopt_lite.model.selectors import Mask, Selector, hidden_weights, select
from jaxopt_lite.optimizers.adafactor import adafactor, scale_by_adafactor, scale_by_relative_step
from jaxopt_lite.optimizers.adam import (
    adam,
    adamax,
    adamw,
    lamb,
    nadam,
    radam,
    scale_by_adam,
    scale_by_adamax,
    scale_by_nadam,
    scale_by_radam,
)
from jaxopt_lite.optimizers.auto import auto
from jaxopt_lite.optimizers.by_name import optimizer
from jaxopt_lite.optimizers.lion import lion, scale_by_lion
from jaxopt_lite.optimizers.muon import muon, orthogonalize, scale_by_muon
from jaxopt_lite.optimizers.rms import adadelta, adagrad, rmsprop, scale_by_adadelta, scale_by_adagrad, scale_by_rmsprop
from jaxopt_lite.optimizers.schedule_free import scale_by_schedule_free, schedule_free_adamw
from jaxopt_lite.optimizers.sgd import lars, sgd
from jaxopt_lite.optimizers.shampoo import scale_by_shampoo, shampoo
from jaxopt_lite.optimizers.soap import scale_by_soap, soap
from jaxopt_lite.schedules import Schedule
from jaxopt_lite.transforms.clipping import clip_by_global_norm, clip_by_value
from jaxopt_lite.transforms.layer_size import scale_by_layer_size
from jaxopt_lite.transforms.momentum import trace
from jaxopt_lite.transforms.scaling import scale, scale_by_learning_rate, scale_by_trust_ratio
from jaxopt_lite.transforms.weight_decay import add_decayed_weights
from jaxopt_lite.wrappers.accumulate import accumulate
from jaxopt_lite.wrappers.annotate import annotate
from jaxopt_lite.wrappers.average import average_params
from jaxopt_lite.wrappers.complex import split_complex
from jaxopt_lite.wrappers.freeze import freeze
from jaxopt_lite.wrappers.groups import groups
from jaxopt_lite.wrappers.layer_decay import layer_decay
from jaxopt_lite.wrappers.monitor import monitor
from jaxopt_lite.wrappers.named import named
from jaxopt_lite.wrappers.plateau import reduce_on_plateau
from jaxopt_lite.wrappers.precision import keep_remainder, low_memory
from jaxopt_lite.wrappers.rate_search import search_rate
from jaxopt_lite.wrappers.sharding import shard_state
from jaxopt_lite.wrappers.skip import skip_nonfinite, skip_spikes

__all__ = [
    "GradientTransformation", "Hyper", "Leaf", "LeafStep", "Mask", "Moment", "Moments", "OptState", "Range", "Rule",
    "Schedule", "Selector", "accumulate", "adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw",
    "add_decayed_weights", "annotate", "apply_gradients", "apply_updates", "auto", "average_params", "chain",
    "clip_by_global_norm", "clip_by_value", "decay_mask", "eval_params", "explain", "freeze", "from_config",
    "from_optax", "from_torch", "global_norm", "groups", "hidden_weights", "identity", "incremental_update",
    "keep_remainder", "lamb", "lars", "layer_decay", "lion", "low_memory", "metrics", "monitor", "muon", "nadam",
    "named", "optimizer", "orthogonalize", "per_leaf", "radam", "read_model", "recipe", "reduce_on_plateau", "restore",
    "rmsprop", "roles", "scale", "scale_by_adadelta", "scale_by_adafactor", "scale_by_adagrad", "scale_by_adam",
    "scale_by_adamax", "scale_by_layer_size", "scale_by_learning_rate", "scale_by_lion", "scale_by_muon",
    "scale_by_nadam", "scale_by_radam", "scale_by_relative_step", "scale_by_rmsprop", "scale_by_schedule_free",
    "scale_by_shampoo", "scale_by_soap", "scale_by_trust_ratio", "schedule_free_adamw", "schedules", "search_rate",
    "select", "sgd", "shampoo", "shard_state", "skip_nonfinite", "skip_spikes", "soap", "split_complex", "to_config",
    "trace",
]  # fmt: skip
