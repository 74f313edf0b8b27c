"""Every public Optax transformation runs as a stage of a jaxopt_lite chain, or is rejected with the reason."""

import inspect
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_lite as jo
from tests.helpers import assert_close, make_random_tree

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PARAMS = make_random_tree(0, {"kernel": (4, 4), "bias": (4,)})
MASK = {"kernel": True, "bias": False}
SGD = optax.sgd(0.1, 0.5)
MUON_DIMENSIONS = optax.contrib.MuonDimensionNumbers()
ARGUMENTS = (
    dict.fromkeys(("learning_rate", "clipping", "eta", "gamma", "max_delta", "threshold", "max_norm", "decay"), 0.1)
    | dict.fromkeys(("step_size", "slow_step_size", "l2_norm_clip", "noise_multiplier"), 0.1)
    | dict.fromkeys(("max_consecutive_errors", "sync_period", "max_backtracking_steps", "max_linesearch_steps"), 2)
    | dict.fromkeys(("inner", "fast_optimizer", "optimizer", "adv_optimizer", "base_optimizer", "tx"), SGD)
    | {"mask": MASK, "freeze_mask": MASK, "transforms": {True: SGD, False: SGD}, "param_labels": MASK}
    | {"should_transform_fn": lambda step: step > 0, "step_size_fn": lambda step: 0.1, "f": lambda grads, params: grads}
    | {"measure_name": "norm", "measure": optax.tree.norm}
)
CUSTOM_BUILDERS = {
    "chain": lambda: optax.chain(SGD),
    "named_chain": lambda: optax.named_chain(("sgd", SGD)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "inject_stateful_hyperparams": lambda: optax.inject_stateful_hyperparams(optax.adam)(0.1),
    "MultiSteps": lambda: optax.MultiSteps(SGD, 2),
    "scale_by_muon": lambda: optax.masked(
        optax.contrib.scale_by_muon(
            weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: MUON_DIMENSIONS, tree)
        ),
        MASK,
    ),
    "monitor": lambda: optax.monitor({"norm": optax.tree.norm}),
}
EXPECTED_ERRORS = {
    "lookahead": "a fast and a slow copy",
    "differentially_private_aggregate": "a gradient for each example",
    "dpsgd": "a gradient for each example",
    "monitor": "changes the structure of its state",
    "measure_with_ema": "does not return an update",
}


def is_constructor(name, member):
    """Whether `member` returns a gradient transformation. Without a return annotation, its source decides."""
    function = getattr(member, "func", member)
    if not inspect.isfunction(function) or name.startswith("_"):
        return False
    annotation = inspect.signature(member).return_annotation
    if annotation is inspect.Signature.empty:
        return bool(re.search(r"return (base\.GradientTr|_?combin\w+\.chain)", inspect.getsource(function)))
    return "GradientTransformation" in str(annotation)


CONSTRUCTORS = {
    name: member
    for module in (optax.contrib, optax)
    for name, member in vars(module).items()
    if is_constructor(name, member)
}


def build_optax_transformation(name):
    if name in CUSTOM_BUILDERS:
        return CUSTOM_BUILDERS[name]()
    parameters = inspect.signature(CONSTRUCTORS[name]).parameters
    arguments = {
        key: ARGUMENTS[key]
        for key, parameter in parameters.items()
        if parameter.default is parameter.empty or key == "learning_rate"
    }
    if "key" in parameters:
        arguments["key"] = 0
    return CONSTRUCTORS[name](**arguments)


def compute_loss(params):
    # The factor 0.05 keeps steps of size 1 from saturating tanh, whose gradient would then be mostly rounding error.
    return jnp.square(jnp.tanh(0.05 * params["kernel"] @ params["bias"]) - 0.5).sum()


def run_two_steps(tx, loss_fn=compute_loss, params=PARAMS, name=""):
    """Return the parameters after two steps, passing the extra arguments that Optax's transformation `name` needs."""
    if isinstance(tx, optax.MultiSteps):
        tx = tx.gradient_transformation()
    tx = optax.with_extra_args_support(tx)

    @jax.jit
    def run_step(params, state):
        value, grads = jax.value_and_grad(loss_fn)(params)
        if name.startswith(("sophia", "hutchinson")):
            extra = {"obj_fn": loss_fn}
        elif name == "sam":
            extra = {}
        else:
            extra = {"value": value, "grad": grads, "value_fn": loss_fn}
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(2):
        params, state = run_step(params, state)
    return params


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", sorted(CONSTRUCTORS | CUSTOM_BUILDERS))
def test_chained_optax_transformation_matches_standalone_or_is_rejected(name):
    if name in EXPECTED_ERRORS:
        with pytest.raises(TypeError, match=EXPECTED_ERRORS[name]):
            run_two_steps(jo.chain(build_optax_transformation(name)))
    else:
        chained_tx = jo.skip_nonfinite(jo.chain(build_optax_transformation(name), jo.scale(1)))
        assert_close(run_two_steps(chained_tx, name=name), run_two_steps(build_optax_transformation(name), name=name))


def test_line_search_treats_frozen_leaves_as_constants():
    def compute_kernel_loss(params):
        return compute_loss(PARAMS | params)

    expected = PARAMS | run_two_steps(optax.lbfgs(), compute_kernel_loss, {"kernel": PARAMS["kernel"]})
    assert_close(run_two_steps(jo.freeze(optax.lbfgs(), "bias")), expected)
