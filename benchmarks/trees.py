"""The parameter shapes of models, by Flax-style path."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

Shapes = dict[str, tuple[int, ...]]


def _create_dense_shapes(name: str, input_width: int, output_width: int) -> Shapes:
    return {f"{name}/kernel": (input_width, output_width), f"{name}/bias": (output_width,)}


def _create_norm_shapes(name: str, width: int) -> Shapes:
    return {f"{name}/scale": (width,), f"{name}/bias": (width,)}


def _create_block_shapes(name: str, width: int) -> Shapes:
    return (
        _create_norm_shapes(f"{name}/ln_1", width)
        | _create_dense_shapes(f"{name}/attn/qkv", width, 3 * width)
        | _create_dense_shapes(f"{name}/attn/out", width, width)
        | _create_norm_shapes(f"{name}/ln_2", width)
        | _create_dense_shapes(f"{name}/mlp/up", width, 4 * width)
        | _create_dense_shapes(f"{name}/mlp/down", 4 * width, width)
    )


def create_transformer_shapes(layer_count: int, width: int, vocabulary_size: int, context_length: int) -> Shapes:
    shapes: Shapes = {"wte/embedding": (vocabulary_size, width), "wpe/embedding": (context_length, width)}
    shapes |= _create_norm_shapes("ln_f", width)
    for layer in range(layer_count):
        shapes |= _create_block_shapes(f"block_{layer}", width)
    return shapes


def create_resnet50_shapes() -> Shapes:
    channels = 64
    shapes = {"stem/conv/kernel": (7, 7, 3, channels)} | _create_norm_shapes("stem/bn", channels)
    for stage, (width, block_count) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)]):
        for block in range(block_count):
            name = f"layer{stage}/{block}"
            kernel_shapes = [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            if block == 0:
                kernel_shapes.append((1, 1, channels, 4 * width))  # The projection shortcut.
            for index, kernel_shape in enumerate(kernel_shapes):
                shapes[f"{name}/conv{index}/kernel"] = kernel_shape
                shapes |= _create_norm_shapes(f"{name}/bn{index}", kernel_shape[-1])
            channels = 4 * width
    return shapes | _create_dense_shapes("head", 2048, 1000)


def create_llama_shapes() -> Shapes:
    width = 512
    shapes = {"embed/embedding": (16000, width), "norm/scale": (width,), "lm_head/kernel": (width, 16000)}
    for name in (f"layers/{layer}" for layer in range(8)):
        shapes |= {f"{name}/input_norm/scale": (width,), f"{name}/post_norm/scale": (width,)}
        for projection, output_width in {"q": width, "k": width // 4, "v": width // 4, "o": width}.items():
            shapes[f"{name}/attn/{projection}_proj/kernel"] = (width, output_width)
        for projection, shape in {"gate": (width, 1376), "up": (width, 1376), "down": (1376, width)}.items():
            shapes[f"{name}/mlp/{projection}_proj/kernel"] = shape
    return shapes


def create_vit_shapes() -> Shapes:
    stem = {"patch/kernel": (16, 16, 3, 384), "patch/bias": (384,), "cls": (1, 1, 384), "pos_embed": (1, 197, 384)}
    transformer = create_transformer_shapes(12, 384, 1, 1)
    encoder = {path: shape for path, shape in transformer.items() if "embedding" not in path}
    return stem | encoder | _create_dense_shapes("head", 384, 1000)


def create_scanned_shapes() -> Shapes:
    stacked_blocks = {path: (8, *shape) for path, shape in _create_block_shapes("layers", 512).items()}
    return create_transformer_shapes(0, 512, 8000, 512) | stacked_blocks


def create_lora_shapes() -> Shapes:
    factor_shapes = {"lora_a": (2048, 16), "lora_b": (16, 2048)}
    return {
        f"layers/{layer}/attn/{projection}/{factor}": factor_shapes[factor]
        for layer, projection, factor in product(range(24), ("q", "v"), factor_shapes)
    }


TREES: dict[str, Callable[[], Shapes]] = {
    "gpt2": partial(create_transformer_shapes, 12, 768, 50257, 1024),
    "700M": partial(create_transformer_shapes, 12, 2048, 50257, 1024),
    "resnet50": create_resnet50_shapes,
    "50-leaf": partial(create_transformer_shapes, 4, 128, 256, 64),
    "1000-leaf": partial(create_transformer_shapes, 83, 32, 256, 64),
    "10000-leaf": partial(create_transformer_shapes, 833, 32, 256, 64),
    "llama": create_llama_shapes,
    "vit": create_vit_shapes,
    "scanned": create_scanned_shapes,
    "lora": create_lora_shapes,
    "100-leaf": partial(create_transformer_shapes, 8, 32, 256, 64),
    "narrow": partial(create_transformer_shapes, 4, 320, 256, 64),
    "wide": partial(create_transformer_shapes, 4, 1012, 256, 64),
}


def nest_by_path(leaves: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(leaves, sep="/")


def count_params(params: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(params))


def create_random_tree(shapes: Shapes, dtype: Any, seed: int, scale: float) -> dict[str, Any]:
    """Return a nested dict of arrays that are uniform in `[-scale / 2, scale / 2)`."""
    rng = np.random.default_rng(seed)
    leaves = {path: (rng.random(shape, np.float32) - 0.5) * scale for path, shape in shapes.items()}
    return jax.device_put(nest_by_path({path: x.astype(jnp.dtype(dtype)) for path, x in leaves.items()}))
