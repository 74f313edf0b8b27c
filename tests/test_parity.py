"""Parameter trajectories match those of torch.optim and Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jo
from tests.helpers import assert_close, flatten_by_path, get_decayed_paths, make_gradients, make_random_tree, scan_steps

SHAPES = {"fc": {"weight": (6, 5), "bias": (6,)}, "conv": {"weight": (4, 2, 3, 3)}, "temperature": ()}
WEIGHT_DECAY = {"weight_decay": 0.1}
ADAM_OPTIONS = {"b1": 0.8, "b2": 0.95, "eps": 1e-4}
DECOUPLED_DECAY = WEIGHT_DECAY | {"decoupled_weight_decay": True}
TORCH_CASES = {
    "SGD": [
        {},
        WEIGHT_DECAY | {"momentum": 0.9},
        {"momentum": 0.9, "dampening": 0.3},
        WEIGHT_DECAY | {"momentum": 0.8, "nesterov": True},
    ],
    "Adam": [
        {},
        WEIGHT_DECAY | ADAM_OPTIONS,
        {"amsgrad": True},
        WEIGHT_DECAY | ADAM_OPTIONS | {"amsgrad": True, "maximize": True},
    ],
    "AdamW": [{}, WEIGHT_DECAY | ADAM_OPTIONS, WEIGHT_DECAY | {"amsgrad": True}],
    "NAdam": [{}, WEIGHT_DECAY | ADAM_OPTIONS | {"momentum_decay": 0.02}, DECOUPLED_DECAY],
    "RAdam": [{}, WEIGHT_DECAY | ADAM_OPTIONS, DECOUPLED_DECAY],
    "Adamax": [{}, WEIGHT_DECAY | ADAM_OPTIONS],
    "Adagrad": [{}, WEIGHT_DECAY | {"lr_decay": 0.01, "initial_accumulator_value": 0.5, "eps": 1e-3}],
    "Adadelta": [{}, WEIGHT_DECAY | {"rho": 0.7, "eps": 1e-3}],
    "RMSprop": [{}, WEIGHT_DECAY | {"decay": 0.9, "eps": 1e-3, "momentum": 0.5}, {"centered": True}],
    "Adafactor": [{}, WEIGHT_DECAY | {"decay_rate": 0.6, "clipping_threshold": 2.0, "eps": 0.9, "min_scale": 1.5}],
}
every_precision = pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-10)])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def to_torch_options(name, options):
    options = dict(options)
    if "b1" in options:
        options["betas"] = options.pop("b1"), options.pop("b2")
    if "decay" in options:
        options["alpha"] = options.pop("decay")
    if name == "Adafactor" and options:
        options |= {"beta2_decay": -options.pop("decay_rate"), "d": options.pop("clipping_threshold")}
        options["eps"] = options["eps"], options.pop("min_scale")
        options = {key: value for key, value in options.items() if key not in ("decay_rate", "clipping_threshold")}
    return options


def make_torch_groups(torch, params):
    tensors = {path: torch.tensor(np.array(x), requires_grad=True) for path, x in flatten_by_path(params).items()}
    decayed_paths = get_decayed_paths(params)
    return tensors, [
        {"params": [(path, x) for path, x in tensors.items() if path in decayed_paths]},
        {"params": [(path, x) for path, x in tensors.items() if path not in decayed_paths], "weight_decay": 0},
    ]


def run_torch_steps(torch, tensors, optimizer, grads, scheduler=None, clip_norm=None):
    for step_grads in grads:
        for path, x in flatten_by_path(step_grads).items():
            tensors[path].grad = torch.tensor(np.array(x))
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(tensors.values(), clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return {path: x.detach().numpy().copy() for path, x in tensors.items()}


@every_precision
@pytest.mark.parametrize(
    ("name", "options"), [(name, options) for name, cases in TORCH_CASES.items() for options in cases], ids=str
)
def test_trajectory_matches_torch(torch, name, options, dtype, tolerance):
    learning_rate = {"Adadelta": 1.0, "Adafactor": 0.1 if options else 0.01}.get(name, 0.01)
    with jax.enable_x64(dtype == np.float64):
        params = make_random_tree(0, SHAPES, dtype)
        grads = make_gradients(params, 200)
        tx_options = dict(options)
        sign = -1 if tx_options.pop("maximize", False) else 1
        tx = jo.chain(jo.scale(sign), jo.optimizer(name, learning_rate, **tx_options))
        actual = scan_steps(tx, params, grads)[0]
    tensors, groups = make_torch_groups(torch, params)
    # torch keeps its step count, and NAdam's product, in the default dtype.
    torch.set_default_dtype(tensors["fc/bias"].dtype)
    try:
        optimizer = getattr(torch.optim, name)(groups, lr=learning_rate, **to_torch_options(name, options))
        assert_close(actual, run_torch_steps(torch, tensors, optimizer, grads), tolerance)
    finally:
        torch.set_default_dtype(torch.float32)


@every_precision
@pytest.mark.parametrize(("name", "momentum_argument"), [("SGD", "momentum"), ("AdamW", "b1")])
def test_one_cycle_with_momentum_and_clipping_matches_torch(torch, name, momentum_argument, dtype, tolerance):
    momentum = jo.schedules.one_cycle(0.85, 200, div_factor=0.85 / 0.95, final_div_factor=1)
    tx = jo.optimizer(name, jo.schedules.one_cycle(0.05, 200), clip_norm=10.0, **{momentum_argument: momentum})
    with jax.enable_x64(dtype == np.float64):
        params = make_random_tree(0, SHAPES, dtype)
        grads = make_gradients(params, 200)
        actual = scan_steps(tx, params, grads)[0]
    tensors, groups = make_torch_groups(torch, params)
    optimizer = getattr(torch.optim, name)(groups, lr=1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 200)
    assert_close(actual, run_torch_steps(torch, tensors, optimizer, grads, scheduler, clip_norm=10.0), tolerance)


def test_three_groups_match_torch(torch):
    params = make_random_tree(0, SHAPES | {"temperature": None, "norm": {"weight": (6,), "bias": (6,)}})
    tx = jo.groups(
        weights=(jo.select(role="weight"), jo.adamw(0.01, weight_decay=0.1)),
        norms=(jo.select(role="norm"), jo.adamw(0.02)),
        biases=(jo.select(role="bias"), jo.adamw(jo.schedules.warmup(0.03, 20))),
    )
    tensors, _ = make_torch_groups(torch, params)
    group_paths = [["fc/weight", "conv/weight"], ["norm/weight"], ["fc/bias", "norm/bias"]]
    settings = zip(group_paths, (0.01, 0.02, 0.03), (0.1, 0, 0), strict=True)
    groups = [
        {"params": [tensors[path] for path in paths], "lr": learning_rate, "weight_decay": weight_decay}
        for paths, learning_rate, weight_decay in settings
    ]
    optimizer = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 1, lambda _: 1, lambda step: min(step / 20, 1)])
    grads = make_gradients(params, 100)
    assert_close(scan_steps(tx, params, grads)[0], run_torch_steps(torch, tensors, optimizer, grads, scheduler))


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("shape", [(16, 48), (40, 24), (256, 640)])
@pytest.mark.parametrize(
    ("adjust_lr_fn", "consistent_rms", "nesterov"), [(None, None, True), ("match_rms_adamw", 0.2, False)]
)
def test_muon_matches_torch_within_bfloat16_precision(torch, shape, adjust_lr_fn, consistent_rms, nesterov):
    params = make_random_tree(0, {"weight": shape})
    grads = make_gradients(params, 5)
    tensors = make_torch_groups(torch, params)[0]
    optimizer = torch.optim.Muon(tensors.values(), lr=0.02, adjust_lr_fn=adjust_lr_fn, nesterov=nesterov)
    tx = jo.muon(
        0.02,
        beta=0.95,
        weight_decay=0.1,
        consistent_rms=consistent_rms,
        nesterov=nesterov,
        ns_coeffs=(3.4445, -4.775, 2.0315),
    )
    actual = scan_steps(tx, params, grads)[0]["weight"]
    expected = run_torch_steps(torch, tensors, optimizer, grads)["weight"]
    displacement_without_decay = expected - params["weight"] * (1 - 0.002) ** 5
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(displacement_without_decay)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "max", "patience": 1, "cooldown": 2, "factor": 0.5},
        {"threshold_mode": "abs", "threshold": 0.3, "patience": 0},
    ],
)
def test_reduce_on_plateau_matches_torch(torch, options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=1e-3, **options)
    tx = jo.reduce_on_plateau(jo.sgd(1.0), min_scale=1e-3, **options)
    unit_scalar = jnp.ones(())
    state = tx.init(unit_scalar)
    for value in np.random.default_rng(0).normal(3, 1, 60).tolist():
        scheduler.step(value)
        for extra in ({"value": value}, {}):
            update, state = tx.update(unit_scalar, state, unit_scalar, **extra)
            assert -update == pytest.approx(scheduler.get_last_lr()[0], rel=1e-5)
    assert jo.metrics(state)["learning_rate"] == -update < 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.1}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
        *((name, {}) for name in ("Adadelta", "RAdam", "Adamax", "Adagrad", "RMSprop")),
    ],
)
def test_from_torch_continues_the_run(torch, name, options):
    params = make_random_tree(0, {"fc": {"weight": (5, 5), "bias": (5,)}, "conv": {"weight": (4, 2, 3, 3)}})
    grads = make_gradients(params, 120)
    tensors, groups = make_torch_groups(torch, params)
    optimizer = getattr(torch.optim, name)(groups, lr=0.01, **options)

    def to_flax_layout(tree):
        return {
            path.replace("weight", "kernel"): jnp.moveaxis(x, (0, 1), (-1, -2)) if x.ndim > 1 else x
            for path, x in flatten_by_path(tree).items()
        }

    saved_params = to_flax_layout(run_torch_steps(torch, tensors, optimizer, grads[:20]))
    tx = jo.optimizer(name, 0.01, **options)
    state = jo.from_torch(tx, saved_params, optimizer.state_dict())
    actual = scan_steps(tx, saved_params, [to_flax_layout(step_grads) for step_grads in grads[20:]], state)[0]
    assert_close(actual, to_flax_layout(run_torch_steps(torch, tensors, optimizer, grads[20:])))
    with pytest.raises(ValueError, match="Pass `names`"):
        jo.from_torch(tx, saved_params, optimizer.state_dict(), ["fc/kernel"])


NO_MASK = {"mask": None}
OPTAX_ADAFACTOR_OPTIONS = {"eps": 0, "eps_root": 1e-30, "min_dim_size_to_factor": 128, "relative_step": False}
SCHEDULE = jo.schedules.linear(0.02, 0.001, 200)
OPTAX_CASES = {
    "lamb": (jo.lamb(0.01, **WEIGHT_DECAY, **NO_MASK, trust_mask=None), optax.lamb(0.01, **WEIGHT_DECAY)),
    "adadelta": (jo.adadelta(1.0), optax.adadelta(1.0)),
    "lion": (jo.lion(0.01, **NO_MASK), optax.lion(0.01)),
    "lars": (
        jo.lars(SCHEDULE, **WEIGHT_DECAY, **NO_MASK, trust_mask=None, nesterov=True),
        optax.lars(SCHEDULE, **WEIGHT_DECAY, nesterov=True),
    ),
    "adagrad": (jo.adagrad(0.01, initial_accumulator_value=0.1, eps=1e-7, eps_in_sqrt=True), optax.adagrad(0.01)),
    "rmsprop": (jo.rmsprop(0.01, decay=0.9, eps_in_sqrt=True), optax.rmsprop(0.01)),
    "rmsprop momentum": (
        jo.chain(jo.rmsprop(SCHEDULE, decay=0.9, eps_in_sqrt=True, centered=True), jo.trace(0.5)),
        optax.rmsprop(SCHEDULE, centered=True, momentum=0.5),
    ),
    "adafactor": (jo.adafactor(0.1, **OPTAX_ADAFACTOR_OPTIONS), optax.adafactor(0.1)),
    "adafactor momentum": (
        jo.adafactor(
            0.01, **OPTAX_ADAFACTOR_OPTIONS | {"min_dim_size_to_factor": 3}, momentum=0.9, **WEIGHT_DECAY, **NO_MASK
        ),
        optax.adafactor(0.01, min_dim_size_to_factor=3, momentum=0.9, weight_decay_rate=0.001),
    ),
    "schedule_free": (
        jo.schedule_free_adamw(0.01, **WEIGHT_DECAY, **NO_MASK),
        optax.contrib.schedule_free_adamw(0.01, **WEIGHT_DECAY),
    ),
}


@pytest.mark.parametrize("case", OPTAX_CASES)
def test_trajectory_matches_optax(case):
    tx, optax_tx = OPTAX_CASES[case]
    shapes = SHAPES | {"wide": {"kernel": (128, 130)}} if case == "adafactor" else SHAPES
    params = make_random_tree(0, shapes)
    grads = make_gradients(params, 200)
    tolerance = 1e-4 if case == "schedule_free" else 1e-5
    assert_close(scan_steps(tx, params, grads)[0], scan_steps(optax_tx, params, grads)[0], tolerance)


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "lion"])
def test_from_optax_continues_the_run(name):
    params = make_random_tree()
    options = {"sgd": {"momentum": 0.9}, "adam": {}}.get(name, WEIGHT_DECAY | {"mask": jo.decay_mask})
    optax_tx = optax.chain(optax.clip_by_global_norm(5.0), getattr(optax, name)(SCHEDULE, **options))
    tx = jo.optimizer(name, SCHEDULE, clip_norm=5.0, **options)
    grads = make_gradients(params, 120)
    params, state = scan_steps(optax_tx, params, grads[:20])
    actual = scan_steps(tx, params, grads[20:], jo.from_optax(tx, params, state))[0]
    assert_close(actual, scan_steps(optax_tx, params, grads[20:], state)[0])


@pytest.mark.slow_after_first_case
@pytest.mark.parametrize("case", ["lamb", "lars", "adagrad", "rmsprop", "adadelta"])
def test_from_optax_continues_parity_cases(case):
    tx, optax_tx = OPTAX_CASES[case]
    params = make_random_tree(0, SHAPES)
    grads = make_gradients(params, 40)
    params, state = scan_steps(optax_tx, params, grads[:20])
    actual = scan_steps(tx, params, grads[20:], jo.from_optax(tx, params, state))[0]
    assert_close(actual, scan_steps(optax_tx, params, grads[20:], state)[0])


def test_from_optax_rejects_missing_step_and_unexpected_moments():
    params = make_random_tree()
    with pytest.raises(ValueError, match="Pass step="):
        jo.from_optax(jo.sgd(SCHEDULE, momentum=0.9), params, optax.sgd(0.1, 0.9).init(params))
    with pytest.raises(ValueError, match=r"Unexpected.*nu"):
        jo.from_optax(jo.lion(0.1), params, optax.adam(0.1).init(params))
    injected_state = optax.inject_hyperparams(optax.adam)(0.1).init(params)
    assert_close(jo.from_optax(jo.adam(0.1), params, injected_state), jo.adam(0.1).init(params))
