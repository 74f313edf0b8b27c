import pydoc_data.topics
import re
import subprocess
import sys

import chex
import convergence
import digits
import fine_tuning
import finetune
import fsdp
import gpt2
import jax
import jax.numpy as jnp
import language_model
import layer_sizes
import numpy as np
import pytest
import robustness
import spikes
import standalone_timing
import steps
import sweep
import training
import transfer
import tune_adamw
import workloads
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from trainer import create_trainer
from tune_adamw import Hyperparameters

import jaxopt_lite as jo
from tests.helpers import run_steps
from tests.test_docs import PAGES

TEXT = pydoc_data.topics.topics["specialnames"]


def is_png(path):
    return path.read_bytes().startswith(b"\x89PNG")


def parse_mean_losses(table):
    return [float(mean) for mean in re.findall(r"([\d.]+) ±", table)]


def test_digits_reaches_97_percent_accuracy_with_each_optimizer(tmp_path):
    histories = digits.main(["--plot", str(tmp_path / "curves.png")])
    assert [name for name, history in histories.items() if history.accuracies[-1] >= 0.97] == digits.OPTIMIZER_NAMES
    assert is_png(tmp_path / "curves.png")


def test_language_model_loss_decreases():
    assert language_model.main(["--steps", "100", "--optimizer", "muon", "--moments", "int8", "--bfloat16"]) < 2.8


def test_layer_sizes_ratios_follow_layer_decay(tmp_path):
    ratios = layer_sizes.main(["--steps", "10", "--plot", str(tmp_path / "sizes.png")])
    block_ratios = [ratios[f"blocks/Dense_0/kernel/{layer}"][1] for layer in range(4)]
    assert np.divide(block_ratios[:-1], block_ratios[1:]) == pytest.approx(0.7, rel=0.1)
    assert is_png(tmp_path / "sizes.png")


def test_skip_spikes_lowers_loss_on_corrupted_text(capsys):
    spikes.main(["--steps", "200", "--shares", "0.1"])
    adamw_loss, clipping_loss, skipping_loss, combined_loss = parse_mean_losses(capsys.readouterr().out)
    assert skipping_loss < adamw_loss - 0.05
    assert combined_loss < clipping_loss


def test_fsdp_loss_decreases():
    losses = fsdp.main(["--steps", "10"])
    assert losses[-1] < 0.75 * losses[0]


def test_benchmarks_print_one_row_per_configuration(capsys):
    timing_flags = ["--rounds", "1", "--compiles", "1"]
    steps.main(["--trees", "50-leaf", "--cases", "recipe", *timing_flags, "--interfaces", *steps.INTERFACES])
    standalone_timing.main(["--trees", "50-leaf"])
    training.main(["--width", "8", "--compiles", "1"])
    transfer.main(["8x5"])
    assert len(re.findall(r"^\| (50-leaf|MLP|8 )", capsys.readouterr().out, re.MULTILINE)) == 7 + 1 + 8 + 1


def test_sweep_summary_matches_manual(capsys):
    sweep.main([])
    assert capsys.readouterr().out in PAGES["benchmarks.md"].read_text(encoding="utf-8")


def test_sweep_measures_only_missing_rows(tmp_path, monkeypatch):
    configurations = [("50-leaf", "float32", "sgd", interface) for interface in ("jit", "sharded")]
    monkeypatch.setattr(sweep, "CONFIGURATIONS", configurations)
    for _ in range(2):
        sweep.main(["--measure", "--file", str(tmp_path / "sweep.csv")])
    assert len((tmp_path / "sweep.csv").read_text(encoding="utf-8").splitlines()) == 2


def test_convergence_benchmark_resumes_from_journal(capsys, tmp_path):
    options = ["--workloads", "policy", "--scale", "0.05", "--store", str(tmp_path), "--journal", str(tmp_path)]
    convergence.main([*options, "--timings", "1", "--plot", str(tmp_path / "convergence.png")])
    assert re.search(r"^\| policy \| [\d.]+ / [\d.]+ \|", capsys.readouterr().out, re.MULTILINE)
    assert is_png(tmp_path / "convergence.png")
    journal_path = tmp_path / "policy auto 30.jsonl"
    expected_journal = journal_path.read_text(encoding="utf-8")
    convergence.main([*options, "--timings", "0", "--candidates", "auto"])
    assert journal_path.read_text(encoding="utf-8") == expected_journal


@pytest.mark.parametrize(("target_loss", "expected"), [(1 / 30, 30), (1 / 70, 70), (1 / 5, 10), (1 / 90, None)])
def test_steps_to_target_are_interpolated(target_loss, expected):
    actual = convergence.find_steps_to_target(target_loss, lambda count: 1 / count, [10, 20, 40, 80], initial_index=2)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("name", sorted(workloads.FROM_SCRATCH.keys() - {"largest"}))
def test_workload_loss_decreases(name):
    train = create_trainer(workloads.WORKLOADS[name](), tune_adamw.create_adamw)
    initial_loss = train(Hyperparameters(learning_rate=0.0), step_count=40, seed=0).loss
    final_loss = train(Hyperparameters(learning_rate=2**-8), step_count=40, seed=0).loss
    assert final_loss < 0.99 * initial_loss


def test_largest_workload_has_21m_params_and_near_uniform_initial_loss():
    workload = workloads.FROM_SCRATCH["largest"]()
    params = workload.init_params(0)
    batch = workload.sample_batch(np.random.default_rng(0))
    assert sum(x.size for x in jax.tree.leaves(params)) // 10**6 == 21
    assert batch.shape == (64, 257)
    assert workload.compute_loss(params, batch[:1]) == pytest.approx(np.log(256), abs=1)


@pytest.mark.parametrize("name", ["minilm", "resnet_lora"])
def test_pretrained_workload_loss_decreases(name):
    try:
        workload = workloads.PRETRAINED[name]()
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    train = create_trainer(workload, tune_adamw.create_adamw)
    initial_loss = train(Hyperparameters(learning_rate=0.0), step_count=1, seed=0).loss
    final_loss = train(Hyperparameters(learning_rate=2**-10), step_count=20, seed=0).loss
    assert final_loss < 0.99 * initial_loss


def test_fine_tuning_prints_baseline_and_auto_losses(capsys, monkeypatch):
    monkeypatch.setattr(fine_tuning, "PRETRAINED", {"policy": workloads.SMALL["policy"]})
    fine_tuning.main([])
    adamw_loss, auto_loss = parse_mean_losses(capsys.readouterr().out)
    assert adamw_loss == pytest.approx(0.245, abs=0.03)
    assert 0 < auto_loss < 0.6
    assert auto_loss != adamw_loss


def test_search_finds_optimum_of_coupled_hyperparameters():
    def compute_loss(trial):
        if trial.learning_rate > 2**-5:
            return np.nan
        best_exponent = -5 if trial.b1 >= 0.9 else -6
        learning_rate_error = (np.log2(trial.learning_rate) - best_exponent) ** 2 / 99
        return learning_rate_error + abs(trial.b1 - 0.9) + trial.weight_decay - trial.cosine_decay

    trial_losses = tune_adamw.search_hyperparameters(compute_loss, Hyperparameters())
    expected = Hyperparameters(learning_rate=2**-5, b1=0.9, weight_decay=0, cosine_decay=True)
    assert min(trial_losses, key=trial_losses.get) == expected


def test_baseline_is_tuned_only_once(capsys, tmp_path, monkeypatch):
    options = ["--workloads", "recommender", "--scale", "0.02", "--store", str(tmp_path)]
    tune_adamw.main(options)
    first_output = capsys.readouterr().out
    assert "| recommender | 20 |" in first_output
    monkeypatch.delattr(tune_adamw, "tune_baseline")
    tune_adamw.main(options)
    assert capsys.readouterr().out == first_output


@pytest.mark.parametrize("name", workloads.ROBUSTNESS)
def test_robustness_workload_has_finite_gradients_and_the_initial_error_in_the_manual(name):
    workload = workloads.ROBUSTNESS[name]()
    batch = workload.sample_batch(np.random.default_rng(0))
    chex.assert_tree_all_finite(jax.jit(jax.grad(workload.compute_loss))(workload.init_params(0), batch))
    initial_error = robustness.compute_initial_error(workload)
    row_pattern = re.escape(f"| {workloads.format_workload_name(name)} | ") + r"(\S+)"
    documented_error = re.search(row_pattern, PAGES["choosing.md"].read_text(encoding="utf-8"))[1]
    assert initial_error == pytest.approx(float(documented_error), rel=0.01)


def test_robustness_row_matches_manual(capsys):
    robustness.main(["--workloads", "scalar"])
    assert capsys.readouterr().out in PAGES["choosing.md"].read_text(encoding="utf-8")


def test_stored_baselines_match_manual(capsys):
    tune_adamw.main([])
    assert capsys.readouterr().out in PAGES["benchmarks-README.md"].read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def distilgpt2_directory():
    try:
        return str(gpt2.get_model_directory("distilbert/distilgpt2"))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


def test_finetune_resumes_from_checkpoint_after_kill(distilgpt2_directory, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    options = ["--model", distilgpt2_directory, "--steps", "6", "--context", "32", "--save-every", "3"]
    command = [sys.executable, finetune.__file__, "text", *options]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if " 4/12 " in line)
        process.kill()
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    initial_loss, final_loss = map(float, re.findall(r"validation loss \w+: (\S+)", output))
    assert "resumed after micro-batch 3" in output
    assert final_loss < initial_loss - 0.1


def test_distilgpt2_losses_match_pytorch_for_20_steps(distilgpt2_directory):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, params, tokenizer = gpt2.load_pretrained(distilgpt2_directory, jnp.float32)
    schedule = jo.schedules.warmup_cosine(2e-4, warmup_steps=4, total_steps=20)
    tx = jo.optimizer("adamw", schedule, clip_norm=1.0, weight_decay=0.1)
    torch_model = transformers.GPT2LMHeadModel.from_pretrained(distilgpt2_directory).eval()
    # timm's rule: no weight decay for vectors, including biases.
    param_groups = [
        {"params": [param for param in torch_model.parameters() if param.ndim > 1], "weight_decay": 0.1},
        {"params": [param for param in torch_model.parameters() if param.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(param_groups, lr=2e-4, fused=True)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 4, 20)

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params, state, batch):
        loss, grads = jax.value_and_grad(model.compute_loss)(params, batch)
        return *run_steps(tx, params, [grads], state), loss

    state = tx.init(params)
    for batch in np.reshape(tokenizer.encode(TEXT).ids[: 20 * 33], (20, 1, 33)):
        params, state, loss = train_step(params, state, batch)
        torch_loss = torch_model(torch.tensor(batch), labels=torch.tensor(batch)).loss
        assert float(loss) == pytest.approx(torch_loss.item(), abs=1e-3)
        torch_loss.backward()
        torch.nn.utils.clip_grad_norm_(torch_model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
