"""Fine-tune distilgpt2 on a text file, in bfloat16 with int8 moments. Run it again to resume.

python examples/finetune.py book.txt
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from tqdm import trange

import jaxopt_lite as jo


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file; the last 10%% is used for validation")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face model name or a directory")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--steps", type=int, default=30, help="optimizer steps")
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches per optimizer step")
    parser.add_argument("--batch", type=int, default=2, help="sequences per micro-batch")
    parser.add_argument("--context", type=int, default=128, help="input tokens per sequence")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--save-every", type=int, default=15, help="micro-batches between checkpoints")
    return parser.parse_args(argv)


def split_tokens(tokens: np.ndarray, sequence_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first 90% of `tokens` for training, and up to 16 validation batches of one sequence from the rest."""
    training_tokens, validation_tokens = np.split(tokens, [len(tokens) * 9 // 10])
    batch_count = min(16, len(validation_tokens) // sequence_length)
    return training_tokens, validation_tokens[: batch_count * sequence_length].reshape(-1, 1, sequence_length)


def sample_batch(tokens: np.ndarray, batch_index: int, batch_size: int, sequence_length: int) -> np.ndarray:
    # `batch_index` is the seed, so a resumed run gets the same batches.
    rng = np.random.default_rng(batch_index)
    start_indices = rng.integers(len(tokens) - sequence_length + 1, size=(batch_size, 1))
    return tokens[start_indices + np.arange(sequence_length)]


def create_optimizer(learning_rate: float, step_count: int, micro_batches_per_step: int) -> jo.GradientTransformation:
    schedule = jo.schedules.warmup_cosine(learning_rate, warmup_steps=step_count // 10, total_steps=step_count)
    tx = jo.optimizer("adamw", schedule, clip_norm=1.0, weight_decay=0.1)
    tx = jo.layer_decay(tx, 0.9)
    tx = jo.accumulate(tx, micro_batches_per_step)
    return jo.low_memory(tx)


def main(argv: list[str] | None = None) -> None:
    options = parse_arguments(argv)
    text = options.text.read_text(encoding="utf-8-sig")
    model, params, tokenizer = gpt2.load_pretrained(options.model, jnp.bfloat16)
    tokens = np.array(tokenizer.encode(text).ids)
    sequence_length = options.context + 1
    min_tokens = 10 * sequence_length
    if options.context > model.n_positions:
        raise SystemExit(f"--context must be at most {model.n_positions} for this model.")
    if len(tokens) < min_tokens:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens; --context {options.context} needs {min_tokens}.")
    training_tokens, validation_batches = split_tokens(tokens, sequence_length)

    tx = create_optimizer(options.learning_rate, options.steps, options.accumulate)
    print(jo.explain(tx, params))

    @partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(model.compute_loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return jo.apply_updates(params, updates), state, loss

    def print_validation_loss(label: str, params: Any) -> None:
        loss = np.mean([jax.jit(model.compute_loss)(params, batch) for batch in validation_batches])
        print(f"validation loss {label}: {loss:.6f}", flush=True)

    print_validation_loss("before", params)
    manager_options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(options.checkpoints.resolve(), options=manager_options) as manager:
        start_index = manager.latest_step() or 0
        if start_index:
            checkpoint = manager.restore(start_index, args=ocp.args.StandardRestore())
            params = checkpoint["params"]
            state = jo.restore(tx, params, checkpoint["state"])
            print(f"resumed after micro-batch {start_index} from {options.checkpoints}", flush=True)
        else:
            state = tx.init(params)

        batch_count = options.steps * options.accumulate
        progress_bar = trange(start_index, batch_count, initial=start_index, total=batch_count, unit="micro-batch")
        for index in progress_bar:
            batch = sample_batch(training_tokens, index, options.batch, sequence_length)
            params, state, loss = train_step(params, state, batch)
            metrics = {"loss": loss} | jo.metrics(state)
            progress_bar.set_postfix({name: float(value) for name, value in metrics.items()})
            if (index + 1) % options.save_every == 0 or index + 1 == batch_count:
                manager.save(index + 1, args=ocp.args.StandardSave({"params": params, "state": state}))
                manager.wait_until_finished()
    print_validation_loss("after", params)


if __name__ == "__main__":
    main()
