"""Fine-tune models from Hugging Face: two with a new head, in full and with LoRA, and one on its original task."""

import math
import pydoc_data.topics
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from workloads.base import Workload, digits, gpt2
from workloads.vision import load_noisy_digits

Weights = dict[str, Any]
"""Arrays by torch's names, in torch's layout."""

_TEXT_MODEL = "sentence-transformers/paraphrase-MiniLM-L3-v2"
_VISION_MODEL = "timm/resnet18.a1_in1k"
_STDLIB_MODULES = (
    "argparse", "configparser", "difflib", "doctest", "inspect", "ipaddress", "mailbox", "pickle", "subprocess",
    "tarfile", "turtle", "typing",
)  # fmt: skip
_STEP_COUNT = 80
_LORA_RANK = 8


def _download_weights(model_name: str, *prefixes: str) -> Weights:
    arrays = load_file(hf_hub_download(model_name, "model.safetensors"))
    return {key: x for key, x in arrays.items() if key.startswith(prefixes) and key.endswith(("weight", "bias"))}


def _split_into_sequences(tokens: np.ndarray, length: int) -> np.ndarray:
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def _create_classifier_workload(
    weights: Weights,
    compute_features: Callable[[Weights, Any], jax.Array],
    head_shape: tuple[int, int],
    use_lora: bool,
    sample_batch: Callable[[np.random.Generator], Any],
    validation_batch: Any,
) -> Workload:
    lora_keys = [key for key, x in weights.items() if use_lora and x.ndim > 1 and "embeddings" not in key]

    def init_params(seed: int) -> Any:
        rng = np.random.default_rng(seed)
        body = {} if use_lora else weights
        for key in lora_keys:
            fan_out = len(weights[key])
            fan_in = weights[key][0].size
            lora_a = rng.uniform(-1, 1, (fan_in, _LORA_RANK)) / math.sqrt(fan_in)
            body[key.removesuffix(".weight")] = {"lora_a": lora_a, "lora_b": np.zeros((_LORA_RANK, fan_out))}
        head = {"kernel": rng.normal(0, 0.02, head_shape), "bias": np.zeros(head_shape[1])}
        return jax.tree.map(lambda x: jnp.array(x, jnp.float32), {"body": body, "head": head})

    def compute_loss(params: Any, batch: Any) -> jax.Array:
        inputs, labels = batch
        merged_weights = dict(weights if use_lora else params["body"])
        for key in lora_keys:
            adapter = params["body"][key.removesuffix(".weight")]
            delta = (adapter["lora_a"] @ adapter["lora_b"]).T.reshape(weights[key].shape)
            merged_weights[key] = weights[key] + 2 * delta
        logits = compute_features(merged_weights, inputs) @ params["head"]["kernel"] + params["head"]["bias"]
        return digits.compute_cross_entropy(logits, labels)

    return Workload(_STEP_COUNT, init_params, compute_loss, sample_batch, validation_batch)


def _compute_bert_features(weights: Weights, tokens: jax.Array) -> jax.Array:
    def apply_dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def apply_norm(name: str, x: jax.Array) -> jax.Array:
        normalized = nn.standardize(x, epsilon=1e-12)
        return normalized * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    x = jnp.asarray(weights["embeddings.word_embeddings.weight"])[tokens]
    x += weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = apply_norm("embeddings", x)
    for prefix in (f"encoder.layer.{index}" for index in range(3)):
        query, key, value = (
            apply_dense(f"{prefix}.attention.self.{projection}", x).reshape(*tokens.shape, 12, -1)
            for projection in ("query", "key", "value")
        )
        attention = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        x = apply_norm(f"{prefix}.attention.output", x + apply_dense(f"{prefix}.attention.output.dense", attention))
        hidden = nn.gelu(apply_dense(f"{prefix}.intermediate.dense", x), approximate=False)
        x = apply_norm(f"{prefix}.output", x + apply_dense(f"{prefix}.output.dense", hidden))
    return x.mean(1)


def create_minilm_workload(use_lora: bool) -> Workload:
    """Classify 24 tokens by their source, one of twelve standard library modules. A fifth of each is for validation."""
    tokenizer = Tokenizer.from_file(hf_hub_download(_TEXT_MODEL, "tokenizer.json"))
    tokenizer.no_truncation()
    training_sequences = []
    validation_sequences = []
    for module_name in _STDLIB_MODULES:
        source = Path(sysconfig.get_path("stdlib"), f"{module_name}.py").read_text(encoding="utf-8")
        sequences = _split_into_sequences(np.int32(tokenizer.encode(source).ids), 24)
        # The split is by groups of ten sequences, so that few validation sequences are adjacent to a training one.
        is_validation = np.arange(len(sequences)) // 10 % 5 == 0
        training_sequences.append(sequences[~is_validation])
        validation_sequences.append(sequences[is_validation])

    def sample_examples(sequences_by_label: list[np.ndarray], rng: np.random.Generator, count: int) -> Any:
        labels = rng.integers(len(sequences_by_label), size=count)
        return np.stack([rng.choice(sequences_by_label[label]) for label in labels]), labels

    return _create_classifier_workload(
        _download_weights(_TEXT_MODEL, "embeddings", "encoder"),
        _compute_bert_features,
        head_shape=(384, len(_STDLIB_MODULES)),
        use_lora=use_lora,
        sample_batch=lambda rng: sample_examples(training_sequences, rng, 16),
        validation_batch=sample_examples(validation_sequences, np.random.default_rng(0), 512),
    )


def _compute_resnet_features(weights: Weights, images: jax.Array) -> jax.Array:
    def apply_conv_norm(conv_name: str, norm_name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel = weights[f"{conv_name}.weight"].transpose(2, 3, 1, 0)
        padding = [(len(kernel) // 2,) * 2] * 2
        layouts = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layouts)
        return nn.standardize(x, (0, 1, 2)) * weights[f"{norm_name}.weight"] + weights[f"{norm_name}.bias"]

    x = apply_conv_norm("conv1", "bn1", jax.image.resize(images, (len(images), 32, 32, 3), "linear"), 2)
    x = nn.max_pool(nn.relu(x), (3, 3), (2, 2), [(1, 1)] * 2)
    for prefix in (f"layer{stage}.{block}" for stage in (1, 2, 3) for block in (0, 1)):
        has_downsample = f"{prefix}.downsample.0.weight" in weights
        shortcut = apply_conv_norm(f"{prefix}.downsample.0", f"{prefix}.downsample.1", x, 2) if has_downsample else x
        x = nn.relu(apply_conv_norm(f"{prefix}.conv1", f"{prefix}.bn1", x, 2 if has_downsample else 1))
        x = nn.relu(shortcut + apply_conv_norm(f"{prefix}.conv2", f"{prefix}.bn2", x))
    return x.mean((1, 2))


def create_resnet_workload(use_lora: bool) -> Workload:
    """Classify noisy digits with the first three of ResNet-18's four stages."""
    sample_batch, (images, labels) = load_noisy_digits(batch_size=32, noise_std=0.3)
    return _create_classifier_workload(
        _download_weights(_VISION_MODEL, "conv1", "bn1", "layer1", "layer2", "layer3"),
        _compute_resnet_features,
        head_shape=(256, 10),
        use_lora=use_lora,
        sample_batch=sample_batch,
        validation_batch=(images[:1024], labels[:1024]),
    )


def create_distilgpt2_workload() -> Workload:
    """Continue next-token training on Python's documentation. Most of what was learned in pretraining still applies."""
    model, params, tokenizer = gpt2.load_pretrained("distilbert/distilgpt2", jnp.float32)
    # Topics quote each other, so duplicate paragraphs are removed.
    paragraphs = dict.fromkeys("\n\n".join(pydoc_data.topics.topics.values()).split("\n\n"))
    tokens = np.int32(tokenizer.encode(" ".join(" ".join(paragraphs).split())).ids)
    sequences = np.random.default_rng(0).permutation(_split_into_sequences(tokens, 65))
    return Workload(
        step_count=20,
        init_params=lambda _: jax.tree.map(jnp.copy, params),
        compute_loss=model.compute_loss,
        sample_batch=lambda rng: rng.choice(sequences[24:], 4),
        validation_batch=sequences[:24],
    )
