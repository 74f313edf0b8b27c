"""Tokenize parameter and module names, and classify the tokens."""

import re
from collections.abc import Set
from functools import lru_cache

_TOKEN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NORM = re.compile(r"(layer|layr|rms|batch|group|instance|qk|pre|post)?norms?|normali[sz]ation|ln|lnf|bn|gn|rms")

MATRIX = frozenset({"kernel", "weight", "weights", "w"})
SCALE = frozenset({"scale", "gamma", "gain", "g"})
BIAS = frozenset({"bias", "biases", "b", "offset", "beta", "shift"})
EMBEDDING = frozenset({"embed", "embeds", "embedding", "embeddings", "embedder", "emb", "wte", "wpe", "codebook"})
STANDALONE_PARAM = frozenset(
    {"pos", "position", "positions", "positional", "posemb", "wpe", "rel", "relative", "cls", "class", "log"}
    | {"register", "registers", "probe", "latents", "temperature"}
)
LINEAR = frozenset({"dense", "linear", "fc", "proj", "projection", "modulation"})
QKV = frozenset({"q", "k", "v", "query", "key", "value", "qkv", "kv", "wq", "wk", "wv", "wqkv"})
QUERY = frozenset({"q", "query", "qkv", "wq", "wqkv"})
ATTENTION_OUTPUT = frozenset({"o", "out", "output", "wo", "vec", "post"})
ATTENTION = frozenset({"attn", "attention", "mha"})
SUBLAYER = ATTENTION | {"mlp", "ffn", "ff", "moe", "router"}
INPUT = EMBEDDING | {"embs", "patch", "stem", "pos", "posemb", "input"}
HEAD = frozenset({"head", "heads", "classifier", "logits", "unembed", "unembedding", "readout"})
OUTPUT = HEAD | {"out", "output", "outputs", "final", "pooler"}
EXPERTS = frozenset({"moe", "expert", "experts"})
ENSEMBLE = EXPERTS | {"vmap", "ensemble"}
BLOCK = frozenset({"block", "blocks"})
LAYERS = BLOCK | {"scan", "scanned", "layers", "layer", "stages", "stage"}


@lru_cache(maxsize=4096)
def tokenize_name(name: str) -> tuple[str, ...]:
    """Split `LayerNorm_0` into `layer` and `norm`. Unlike a substring, `norm` then does not match `normal_head`."""
    return tuple(token.lower() for token in _TOKEN.findall(name.replace("LoRA", "Lora").replace("MoE", "Moe")))


def has_token(name: str, tokens: Set[str]) -> bool:
    return not tokens.isdisjoint(tokenize_name(name))


def is_norm_name(tokens: tuple[str, ...]) -> bool:
    return any(map(_NORM.fullmatch, tokens)) and tokens[-1] not in LINEAR


def is_bias_name(tokens: tuple[str, ...]) -> bool:
    if not tokens or tokens[-1] in MATRIX or tokens[0] in MATRIX or "lora" in tokens:
        return False
    return tokens[-1] in BIAS or tokens[0] in ("bias", "b", "bq", "bk", "bv", "bo")


def get_layer_name(leaf_name: str) -> str:
    """Remove the matrix and bias tokens from `leaf_name`: `fc1_w` gives `fc1`, and `W1` and `b1` both give `1`."""
    return _TOKEN.sub(lambda match: "" if match[0].lower() in MATRIX | BIAS else match[0], leaf_name).strip("_")


def get_natural_sort_key(path: str) -> list[str | int]:
    """Return a key that sorts `block_10` after `block_9`."""
    return [int(chunk) if chunk.isdigit() else chunk for chunk in re.split(r"(\d+)", path)]
