"""Reject unknown argument names, with a suggestion for those that torch.optim or Optax use."""

from collections.abc import Collection, Iterable

from jaxopt_lite.base.tree import format_list

_ALIASES_BY_NAME = {
    "learning_rate": "lr",
    "b1": "betas beta1",
    "b2": "betas beta2",
    "eps": "epsilon",
    "decay": "alpha",
    "beta": "momentum",
    "clipping_threshold": "d",
    "decay_rate": "beta2_decay",
    "weight_decay": "wd weight_decay_rate adam_weight_decay",
    "mask": "weight_decay_mask",
    "trust_mask": "trust_ratio_mask",
    "ns_coeffs": "ns_coefficients",
    "consistent_rms": "adjust_lr_fn",
}
_UNSUPPORTED_NAMES_BY_SUGGESTION = {
    "Use jo.low_memory(tx, moments='bfloat16').": "mu_dtype accumulator_dtype dtype_momentum state_dtype",
    "Use jo.chain(jo.scale(-1), tx).": "maximize",
    "Use jo.adamw.": "decoupled_weight_decay",
    "Use jo.annotate.": "muon_weight_dimension_numbers",
    "Use jo.optimizer(name, learning_rate, clip_norm=...).": "max_norm max_grad_norm clipnorm clip_norm",
    "Omit the option: every optimizer is compiled and differentiable.": "fused foreach capturable differentiable",
    "Pass the parameters to tx.init(params).": "params",
}


def check_options(function_name: str, names: Iterable[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            raise TypeError(
                f"{function_name} has no option {name!r}. {_suggest_replacement(name, valid_names)} "
                f"Its options are {format_list(valid_names, len(valid_names))}."
            )


def _suggest_replacement(name: str, valid_names: Collection[str]) -> str:
    replacements = [valid_name for valid_name in valid_names if name in _ALIASES_BY_NAME.get(valid_name, "").split()]
    if replacements:
        return f"Use {' and '.join(replacements)}."
    for suggestion, unsupported_names in _UNSUPPORTED_NAMES_BY_SUGGESTION.items():
        if name in unsupported_names.split():
            return suggestion
    return ""
