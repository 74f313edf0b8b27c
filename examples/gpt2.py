"""GPT-2 in Linen, and a loader for its weights from Hugging Face or a directory."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.traverse_util import unflatten_dict
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer


class Block(nn.Module):
    head_count: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        qkv = nn.Dense(3 * width, name="attn_c_attn")(nn.LayerNorm(1e-5, name="ln_1")(x))
        query, key, value = (chunk.reshape(*x.shape[:2], self.head_count, -1) for chunk in jnp.split(qkv, 3, axis=-1))
        attention = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += nn.Dense(width, name="attn_c_proj")(attention.reshape(x.shape))
        hidden = nn.Dense(4 * width, name="mlp_c_fc")(nn.LayerNorm(1e-5, name="ln_2")(x))
        return x + nn.Dense(width, name="mlp_c_proj")(nn.gelu(hidden))


class GPT2(nn.Module):
    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        # Activations are float32 for any dtype of the weights.
        embedding = nn.Embed(self.vocab_size, self.n_embd, jnp.float32, name="wte")
        x = embedding(tokens) + nn.Embed(self.n_positions, self.n_embd, name="wpe")(jnp.arange(tokens.shape[1]))
        for layer in range(self.n_layer):
            x = Block(self.n_head, name=f"h_{layer}")(x)
        return embedding.attend(nn.LayerNorm(1e-5, name="ln_f")(x))

    @nn.nowrap
    def compute_loss(self, params: Any, batch: jax.Array) -> jax.Array:
        logits: Any = self.apply({"params": params}, batch[:, :-1])
        log_probabilities = nn.log_softmax(logits)
        return -jnp.take_along_axis(log_probabilities, batch[:, 1:, None], axis=2).mean()


def get_model_directory(source: str) -> Path:
    """Return `source` if it is a directory. Otherwise download the Hugging Face model of that name."""
    if Path(source).is_dir():
        return Path(source)
    return Path(snapshot_download(source, allow_patterns=["config.json", "model.safetensors", "tokenizer.json"]))


def get_flax_param_name(module_path: list[str], torch_name: str, ndim: int) -> str:
    if torch_name != "weight":
        return torch_name
    if module_path[0] in ("wte", "wpe"):
        return "embedding"
    return "scale" if ndim == 1 else "kernel"


def load_pretrained(source: str, dtype: Any) -> tuple[GPT2, dict[str, Any], Tokenizer]:
    directory = get_model_directory(source)
    config = json.loads((directory / "config.json").read_text())
    model = GPT2(*(config[key] for key in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")))
    params = {}
    for key, array in load_file(directory / "model.safetensors").items():
        *module_path, torch_name = key.removeprefix("transformer.").split(".")
        # The stored causal masks are not parameters, and the head is tied to `wte`.
        if module_path[-1] in ("attn", "lm_head"):
            continue
        param_name = get_flax_param_name(module_path, torch_name, array.ndim)
        if module_path[0] == "h":  # "h.0.attn.c_attn" becomes ["h_0", "attn_c_attn"].
            module_path = [f"h_{module_path[1]}", "_".join(module_path[2:])]
        params[*module_path, param_name] = jnp.asarray(array, dtype)
    return model, unflatten_dict(params), Tokenizer.from_file(str(directory / "tokenizer.json"))
