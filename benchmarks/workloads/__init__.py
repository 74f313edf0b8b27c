"""The training tasks of the convergence benchmark. Their data is synthetic, or ships with Python and scikit-learn.

Only `PRETRAINED` needs a download.
"""

from collections.abc import Callable
from functools import partial

from workloads import pretrained, robustness, synthetic, text, vision
from workloads.base import Workload

SMALL: dict[str, Callable[[], Workload]] = {
    "transformer": text.create_transformer_workload,
    "tied": text.create_tied_workload,
    "vit": vision.create_vit_workload,
    "cnn": vision.create_cnn_workload,
    "autoencoder": vision.create_autoencoder_workload,
    "field": vision.create_field_workload,
    "pinn": synthetic.create_pinn_workload,
    "recommender": synthetic.create_recommender_workload,
    "policy": synthetic.create_policy_workload,
    "gru": text.create_gru_workload,
    "diffusion": vision.create_diffusion_workload,
    "graph": synthetic.create_graph_workload,
}
PRETRAINED: dict[str, Callable[[], Workload]] = {
    "minilm": partial(pretrained.create_minilm_workload, use_lora=False),
    "minilm_lora": partial(pretrained.create_minilm_workload, use_lora=True),
    "resnet": partial(pretrained.create_resnet_workload, use_lora=False),
    "resnet_lora": partial(pretrained.create_resnet_workload, use_lora=True),
    "distilgpt2": pretrained.create_distilgpt2_workload,
}
ROBUSTNESS: dict[str, Callable[[], Workload]] = {
    "scalar": robustness.create_scalar_workload,
    "friedman_layer_norm": partial(robustness.create_friedman_workload, (64, 64), use_layer_norm=True),
    "friedman_mlp": partial(robustness.create_friedman_workload, (64, 64)),
    "friedman_linear": partial(robustness.create_friedman_workload, ()),
    "gaussian_process": robustness.create_gaussian_process_workload,
    "siren_image": robustness.create_siren_image_workload,
    "gan": robustness.create_gan_workload,
    "decay_curve": robustness.create_decay_curve_workload,
    "variational": robustness.create_variational_workload,
    "diabetes": robustness.create_diabetes_workload,
    "siren_signal": robustness.create_siren_signal_workload,
}
FROM_SCRATCH = SMALL | {"large": text.create_large_workload, "largest": text.create_largest_workload}
WORKLOADS = FROM_SCRATCH | PRETRAINED | ROBUSTNESS

HELD_OUT = ("gru", "diffusion", "graph", "decay_curve", "variational", "diabetes", "siren_signal")
"""No default or constant of jaxopt_lite may be tuned on these workloads."""


def format_workload_name(name: str, separator: str = " ") -> str:
    return f"{name}{separator}(held out)" if name in HELD_OUT else name
