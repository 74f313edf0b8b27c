"""Settings, parameter order and checkpoint formats of `from_torch`, against real torch optimizers."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jo
from tests.helpers import assert_close, run_steps

torch = pytest.importorskip("torch")
ALL_FLAGS = {"allow_missing": True, "allow_unused": True}


def create_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))


def run_torch_steps(optimizer, step_count=2, scheduler=None):
    for _ in range(step_count):
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                tensor.grad = tensor.detach() + 1
        optimizer.step()
        if scheduler:
            scheduler.step()
    return optimizer.state_dict()


def get_params(model):
    return {name: jnp.array(tensor.detach().numpy()) for name, tensor in model.named_parameters()}


def assert_next_step_matches(tx, state, model, optimizer):
    params = get_params(model)
    grads = {name: weight + 1 for name, weight in params.items()}
    actual = run_steps(tx, params, [grads], state)[0]
    run_torch_steps(optimizer, 1)
    assert_close(actual, get_params(model), 1e-6)


@pytest.mark.parametrize(
    ("name", "options", "tx", "message"),
    [
        ("Adam", {"betas": (0.9, 0.95)}, jo.adam(0.1), "b2=0.95 .*b2=0.999"),
        ("Adam", {"betas": (0.9, 0.9995)}, jo.adam(0.1), "b2=0.9995 .*b2=0.999"),
        ("NAdam", {"betas": (0.5, 0.999)}, jo.nadam(0.1), "b1=0.5 .*b1=0.9"),
        ("Adam", {"maximize": True}, jo.adam(0.1), "maximize=True .*maximize=False"),
        ("SGD", {"maximize": True}, jo.sgd(0.1), "maximize=True .*maximize=False"),
        ("Adam", {}, jo.chain(jo.scale(-1), jo.adam(0.1)), "maximize=False .*maximize=True"),
    ],
)
def test_setting_that_invalidates_the_moments_is_rejected_despite_flags(name, options, tx, message):
    model = create_model()
    saved = run_torch_steps(getattr(torch.optim, name)(model.named_parameters(), lr=0.1, **options))
    for flags in ({}, ALL_FLAGS):
        with pytest.raises(ValueError, match=message) as error:
            jo.from_torch(tx, get_params(model), saved, **flags)
        assert "allow_" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "options", "tx", "new_settings", "message"),
    [
        ("Adam", {}, jo.adam(0.2), {"lr": 0.2}, "learning_rate=0.1 .*learning_rate=0.2"),
        ("Adam", {"eps": 0.1}, jo.adam(0.1), {"eps": 1e-8}, "eps=0.1 .*eps=1e-08"),
        ("Adam", {"amsgrad": True}, jo.adam(0.1), {"amsgrad": False}, "amsgrad=True .*amsgrad=False"),
        ("AdamW", {}, jo.adam(0.1), {"weight_decay": 0}, "weight_decay=0.01 .*weight_decay=0"),
        ("Adam", {"weight_decay": 0.01}, jo.adamw(0.1, mask=None), {"decoupled_weight_decay": True}, "decoupled"),
        ("SGD", {"momentum": 0.5}, jo.sgd(0.1, momentum=0.9), {"momentum": 0.9}, "momentum=0.5 .*momentum=0.9"),
        ("RMSprop", {"alpha": 0.5}, jo.rmsprop(0.1), {"alpha": 0.99}, "decay=0.5 .*decay=0.99"),
    ],
)
def test_suggested_allow_unused_equals_changing_the_setting_in_torch(name, options, tx, new_settings, message):
    model = create_model()
    optimizer = getattr(torch.optim, name)(model.named_parameters(), lr=0.1, **options)
    saved = run_torch_steps(optimizer)
    with pytest.raises(ValueError, match=f"(?s){message}.*allow_unused=True"):
        jo.from_torch(tx, get_params(model), saved)
    state = jo.from_torch(tx, get_params(model), saved, allow_unused=True)
    optimizer.param_groups[0].update(new_settings)
    assert_next_step_matches(tx, state, model, optimizer)


def test_maximize_and_group_settings_are_matched_by_leaf():
    model = create_model()
    tensors = list(model.named_parameters())
    groups = [{"params": tensors[:2], "betas": (0.9, 0.5), "lr": 0.05}, {"params": tensors[2:]}]
    optimizer = torch.optim.Adam(groups, lr=0.1, maximize=True)
    saved = run_torch_steps(optimizer)

    def build_layerwise_adam(layer):
        adam = jo.adam(0.1, b2=jo.per_leaf({layer: 0.5}, default=0.999))
        return jo.chain(jo.scale(-1), jo.layer_decay(adam, 0.5, depth=lambda path: int(path[0])))

    with pytest.raises(ValueError, match=r"b2=0\.5 for '0/"):
        jo.from_torch(build_layerwise_adam("1"), get_params(model), saved)
    tx = build_layerwise_adam("0")
    assert_next_step_matches(tx, jo.from_torch(tx, get_params(model), saved), model, optimizer)


def test_scheduler_is_compared_at_the_saved_step():
    model = create_model()
    optimizer = torch.optim.SGD(model.named_parameters(), 0.1, 0.9)
    tx = jo.sgd(lambda step: 0.1 * 0.5**step, momentum=0.9)
    saved = run_torch_steps(optimizer, 3, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    for step, message in ((None, "Pass step="), (9, "learning_rate=0.0125"), (-1, "step is -1")):
        with pytest.raises(ValueError, match=message):
            jo.from_torch(tx, get_params(model), saved, step=step)
    assert_next_step_matches(tx, jo.from_torch(tx, get_params(model), saved, step=3), model, optimizer)


@pytest.mark.parametrize("step", [float("nan"), -1.0, 2.0**32])
def test_invalid_step_is_rejected(step):
    model = create_model()
    saved = run_torch_steps(torch.optim.Adam(model.named_parameters(), 0.1))
    saved["state"][0]["step"] = torch.tensor(step)
    with pytest.raises(ValueError, match=r"step of '0/weight' is .*expected an integer"):
        jo.from_torch(jo.adam(0.1), get_params(model), saved)


def test_list_with_reordered_groups_needs_names():
    tensors = [torch.full((2,), float(index), requires_grad=True) for index in range(3)]
    tx = jo.adam(0.1)
    optimizer = torch.optim.Adam([{"params": [tensors[2]]}, {"params": tensors[:2]}], 0.1)
    saved = run_torch_steps(optimizer)
    params = [jnp.zeros(2)] * 3
    with pytest.raises(ValueError, match=r"Pass `names`.*2 groups"):
        jo.from_torch(tx, params, saved, **ALL_FLAGS)
    expected = [optimizer.state[tensor]["exp_avg"].numpy() for tensor in tensors]
    assert_close(jo.from_torch(tx, params, saved, ["2", "0", "1"])["adam"]["mu"], expected)
    with pytest.raises(ValueError, match="Several torch parameters have the path '0'"):
        jo.from_torch(tx, params, saved, ["0", "0", "1"], **ALL_FLAGS)


def test_list_is_matched_by_index_only_if_its_order_is_known():
    tensors = [torch.ones(size, requires_grad=True) for size in (2, 2, 3)]
    tx = jo.adam(0.1)
    saved = run_torch_steps(torch.optim.Adam([{"params": tensors[:2]}, {"params": tensors[2:]}], 0.1))
    first, second, third = (jnp.ones(size) for size in (2, 2, 3))
    assert jo.from_torch(tx, [first, second, third], saved)["step"] == 2
    with pytest.raises(ValueError, match="not in the optimizer's order"):
        jo.from_torch(tx, [third, first, second], saved, **ALL_FLAGS)
    with pytest.raises(ValueError, match="Pass `names`"):
        jo.from_torch(tx, [{"scale": first, "bias": second}, third], saved)


@pytest.mark.slow
def test_error_for_trainer_checkpoint_suggests_names_in_optimizer_order(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=7, max_position_embeddings=5, **sizes))
    tensors = dict(model.named_parameters())
    decayed_names = transformers.Trainer.get_decay_parameter_names(None, model)
    groups = [
        {"params": [tensor for name, tensor in tensors.items() if name in decayed_names], "weight_decay": 0.1},
        {"params": [tensor for name, tensor in tensors.items() if name not in decayed_names], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, 0.01)
    tx = jo.adamw(jo.schedules.linear(0.01, 0, 10), weight_decay=0.1)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 10)
    torch.save(run_torch_steps(optimizer, 3, scheduler), tmp_path / "optimizer.pt")
    saved = torch.load(tmp_path / "optimizer.pt")
    for flags in ({}, ALL_FLAGS):
        with pytest.raises(ValueError, match="not in the optimizer's order") as error:
            jo.from_torch(tx, get_params(model), saved, list(tensors), **flags)
        assert "allow_" not in str(error.value)
    names = eval(str(error.value).rpartition("names=")[2])
    assert_next_step_matches(tx, jo.from_torch(tx, get_params(model), saved, names), model, optimizer)


def test_names_that_contradict_the_saved_names_are_rejected():
    model = create_model()
    saved = run_torch_steps(torch.optim.Adam(model.named_parameters(), 0.1))
    with pytest.raises(ValueError, match="Omit `names`"):
        jo.from_torch(jo.adam(0.1), get_params(model), saved, ["1.weight", "1.bias", "0.weight", "0.bias"])


@pytest.mark.parametrize(
    "checkpoint_format", ["compiled", "parallel", "distributed", "flattened", "nested", "lightning"]
)
def test_each_checkpoint_format_is_imported(checkpoint_format):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    model = create_model()
    tx = jo.adam(0.1)
    wrappers = {"compiled": torch.compile(model, backend="eager"), "parallel": torch.nn.DataParallel(model)}
    is_distributed = checkpoint_format in ("distributed", "flattened")
    tensors = model.parameters() if is_distributed else wrappers.get(checkpoint_format, model).named_parameters()
    optimizer = torch.optim.Adam(tensors, 0.1)
    saved = run_torch_steps(optimizer)
    if is_distributed:
        options = StateDictOptions(flatten_optimizer_state_dict=checkpoint_format == "flattened")
        saved = get_optimizer_state_dict(model, optimizer, options=options)
    elif checkpoint_format == "nested":
        saved = {"model": model.state_dict(), "optimizer": saved, "epoch": 3}
    elif checkpoint_format == "lightning":
        saved = {"state_dict": model.state_dict(), "optimizer_states": [saved]}
    assert_next_step_matches(tx, jo.from_torch(tx, get_params(model), saved), model, optimizer)


def test_checkpoint_without_exactly_one_optimizer_is_rejected():
    model = create_model()
    saved = run_torch_steps(torch.optim.Adam(model.named_parameters(), 0.1))
    with pytest.raises(ValueError, match=r"state_dict\['actor'\], state_dict\['critic'\]"):
        jo.from_torch(jo.adam(0.1), get_params(model), {"actor": saved, "critic": saved})
    for checkpoint in (model.state_dict(), "optimizer.pt"):
        with pytest.raises(TypeError, match="no dict with 'state' and 'param_groups'"):
            jo.from_torch(jo.adam(0.1), get_params(model), checkpoint)


def test_suggested_convert_changes_only_the_ambiguous_leaves():
    tensors = {f"{name}.weight": torch.arange(4.0).reshape(2, 2).requires_grad_() for name in ("a", "b", "embed")}
    saved = run_torch_steps(torch.optim.SGD(tensors.items(), 0.1, 0.9), 1)
    tx = jo.sgd(0.1, momentum=0.9)
    params = dict.fromkeys(("a/w", "b/kernel", "embed/embeddings"), jnp.ones((2, 2)))
    with pytest.raises(ValueError, match="layout of 'a/w'") as error:
        jo.from_torch(tx, params, saved)
    gradient = np.arange(1.0, 5.0).reshape(2, 2)
    suggestions = re.findall("convert=(.*)", str(error.value))
    for suggestion, expected in zip(suggestions, (gradient, gradient.T), strict=True):
        actual = jo.from_torch(tx, params, saved, convert=eval(suggestion))["trace"]["trace"]
        assert_close(actual, {"a/w": expected, "b/kernel": gradient.T, "embed/embeddings": gradient})


def test_allow_missing_reinitializes_a_resized_leaf_but_not_a_reshaped_one():
    model = create_model()
    tx = jo.adam(0.1)
    saved = run_torch_steps(torch.optim.Adam(model.named_parameters(), 0.1))
    params = get_params(model)
    with pytest.raises(ValueError, match=r"shape \(3, 3\), expected \(3, 1, 3\)\. Pass convert="):
        jo.from_torch(tx, params | {"1.weight": jnp.ones((3, 1, 3))}, saved, **ALL_FLAGS)
    state = jo.from_torch(tx, params | {"1.weight": jnp.ones((5, 3))}, saved, allow_missing=True)
    assert state["adam"]["leaf_steps"].tolist() == [2, 2, 2, 0]


def test_state_without_a_matching_moment_is_rejected_despite_flags():
    model = create_model()
    saved = run_torch_steps(torch.optim.Adam(model.named_parameters(), 0.1))
    for tx, params in ((jo.nadam(0.1), get_params(model)), (jo.adam(0.1), {"params": get_params(model)})):
        with pytest.raises(ValueError, match="No saved moment can be restored"):
            jo.from_torch(tx, params, saved, **ALL_FLAGS)
