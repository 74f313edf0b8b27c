"""Small models, each with the depths, heads and matrix shapes that `read_model` is expected to infer."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

KEY = jax.random.key(0)
FEATURES = jnp.ones((2, 5))
TOKENS = jnp.ones((2, 6), int)
IMAGES = jnp.ones((2, 8, 8, 3))
MODELS = {}


class Case(NamedTuple):
    call: tuple[Any, ...]
    """The arguments of `read_model`: the forward function, the parameters and the inputs."""
    distances: dict[str, Any]
    """By glob, a leaf's distance to the output, or one distance for each layer of a stack. The first match applies."""
    heads: str
    """The paths of the head weights, separated by spaces."""
    matrix_shapes: Mapping[str, tuple[int, int, int]] = {}
    """By glob, the matrix count, the input size and the output size."""

    @property
    def params(self):
        return self.call[1]


def register_model(build_case):
    MODELS[build_case.__name__.removeprefix("build_")] = build_case
    return build_case


def make_shape_structs(**shapes):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


class Compact(nn.Module):
    forward: Any

    @nn.compact
    def __call__(self, *inputs):
        return self.forward(self, *inputs)


def make_linen_call(forward, *inputs):
    """Return the arguments of `read_model` for a compact Linen module whose `__call__` is `forward`."""
    module = Compact(forward)

    def apply_module(variables, *inputs):
        return module.apply(variables, *inputs, mutable=["batch_stats"], rngs={"dropout": KEY})

    return apply_module, jax.eval_shape(module.init, KEY, *inputs), *inputs


def call_module(module, *inputs):
    return module(*inputs)


def apply_mlp(x, *widths):
    for width in widths[:-1]:
        x = nn.relu(nn.Dense(width)(x))
    return nn.Dense(widths[-1])(x)


class Mlp(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x):
        return apply_mlp(x, *self.widths)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, memory=None):
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
        if memory is not None:
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), memory)
        return x + apply_mlp(nn.LayerNorm()(x), 32, 8)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.remat(Block)(name="block")(x), None


class Residual(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        y = nn.relu(nn.BatchNorm(False)(nn.Conv(self.width, (3, 3))(x)))
        return nn.relu(nn.Conv(self.width, (1, 1), name="skip")(x) + nn.Conv(self.width, (3, 3))(y))


@register_model
def build_tied_language_model():
    def forward(_, tokens):
        embedding = nn.Embed(50, 8)
        x = embedding(tokens) + nn.Embed(6, 8)(jnp.arange(6))
        return embedding.attend(nn.LayerNorm()(Block()(Block()(x))))

    distances = {"Embed*": 3, "Block_0/*": 1, "Block_1/*": 2, "LayerNorm*": 0}
    matrix_shapes = {"*/query/kernel": (1, 8, 8), "*/out/kernel": (1, 8, 8)}
    return Case(make_linen_call(forward, TOKENS), distances, "", matrix_shapes)


@register_model
def build_scanned_transformer():
    def forward(_, tokens):
        layers = nn.scan(Layer, variable_axes={"params": 1}, split_rngs={"params": True}, length=3)
        return nn.Dense(50)(nn.RMSNorm()(layers(name="h")(nn.Embed(50, 8)(tokens), None)[0]))

    distances = {"Embed*": 4, "h/*": [3, 2, 1], "*": 0}
    matrix_shapes = {"*/value/kernel": (3, 8, 8), "*/out/kernel": (3, 8, 8), "h/*/Dense_0/kernel": (3, 8, 32)}
    return Case(make_linen_call(forward, TOKENS), distances, "Dense_0/kernel", matrix_shapes)


@register_model
def build_encoder_decoder():
    def forward(_, source, target):
        memory = nn.LayerNorm()(Block(name="a_1")(Block(name="a_0")(nn.Embed(50, 8)(source))))
        x = Block(name="b_0")(nn.Embed(40, 8)(target), memory)
        return nn.Dense(40)(Block(name="b_1")(x, memory))

    distances = {"Embed_0/*": 5, "a_0/*": 4, "a_1/*": 3, "Embed_1/*": 3, "Layer*": 2, "b_0/*": 2, "b_1/*": 1, "*": 0}
    return Case(make_linen_call(forward, TOKENS, TOKENS), distances, "Dense_0/kernel")


@register_model
def build_vision_transformer():
    def forward(self, images):
        x = nn.Conv(8, (4, 4), 4)(images).reshape(2, 4, 8) + self.param("where", nn.initializers.zeros, (1, 4, 8))
        x = jnp.concatenate([jnp.tile(self.param("registers", nn.initializers.zeros, (1, 2, 8)), (2, 1, 1)), x], 1)
        x = Block(name="block_1")(Block(name="block_0")(x))
        return nn.Dense(10)(nn.LayerNorm()(x)[:, 0])

    distances = {"Conv*": 4, "where": 3, "registers": 3, "block_0/*": 2, "block_1/*": 1, "*": 0}
    return Case(make_linen_call(forward, IMAGES), distances, "Dense_0/kernel", {"Conv_0/kernel": (1, 48, 8)})


@register_model
def build_resnet():
    def forward(_, images):
        x = nn.BatchNorm(False)(nn.Conv(8, (3, 3))(images))
        for width in (8, 16, 16):
            x = Residual(width)(x)
        return nn.Dense(10)(x.mean((1, 2)))

    distances = {f"Residual_{i}/*": 3 - i for i in range(3)} | {"Dense*": 0, "*": 4}
    return Case(make_linen_call(forward, IMAGES), distances, "Dense_0/kernel")


@register_model
def build_unet():
    def forward(_, images):
        skip = nn.Conv(8, (3, 3), name="conv_in")(images)
        x = nn.Conv(16, (3, 3), name="mid_block")(nn.Conv(16, (3, 3), 2, name="down")(skip))
        x = jnp.concatenate([nn.ConvTranspose(8, (2, 2), (2, 2), transpose_kernel=True, name="up")(x), skip], -1)
        return nn.Conv(3, (1, 1), name="conv_out")(nn.Conv(8, (3, 3), name="fuse")(x))

    modules_from_output = ["conv_out", "fuse", "up", "mid_block", "down", "conv_in"]
    distances = {f"{name}/*": distance for distance, name in enumerate(modules_from_output)}
    return Case(make_linen_call(forward, IMAGES), distances, "conv_out/kernel", {"up/kernel": (1, 64, 8)})


@register_model
def build_separable_convolutions():
    def forward(_, images):
        x = nn.Conv(8, (3, 3))(images[..., :1])
        x = nn.Conv(8, (3, 3), feature_group_count=8)(x)
        x = nn.Conv(16, (1, 1))(x)
        return nn.Conv(2, (1, 1))(x)

    return Case(make_linen_call(forward, IMAGES), {f"Conv_{i}/*": 3 - i for i in range(4)}, "Conv_3/kernel")


@register_model
def build_variational_autoencoder():
    def forward(_, x, key):
        hidden = nn.relu(nn.Dense(12)(x))
        mean = nn.Dense(3)(hidden)
        log_std = nn.Dense(3)(hidden)
        return apply_mlp(mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape), 12, 5), mean, log_std

    distances = {"Dense_0/*": 3, "Dense_[12]/*": 2, "Dense_3/*": 1, "*": 0}
    return Case(make_linen_call(forward, FEATURES, KEY), distances, "Dense_4/kernel")


@register_model
def build_actor_and_critic():
    def forward(self, x):
        return apply_mlp(x, 16, 16, 3), self.param("log_std", nn.initializers.zeros, (3,)), apply_mlp(x, 16, 1)[:, 0]

    distances = {"Dense_0/*": 2, "Dense_[13]/*": 1, "*": 0}
    heads = "Dense_2/kernel Dense_4/kernel"
    return Case(make_linen_call(forward, FEATURES), distances, heads, {"Dense_4/kernel": (1, 16, 1)})


@register_model
def build_critics_under_vmap():
    def forward(_, x):
        critics = nn.vmap(Mlp, in_axes=None, variable_axes={"params": 0}, split_rngs={"params": True}, axis_size=2)
        return critics((16, 16, 1), name="q")(x).min(0)

    distances = {f"q/Dense_{i}/*": 2 - i for i in range(3)}
    matrix_shapes = {"q/Dense_0/kernel": (2, 5, 16), "q/Dense_1/kernel": (2, 16, 16), "q/Dense_2/kernel": (2, 16, 1)}
    return Case(make_linen_call(forward, FEATURES), distances, "q/Dense_2/kernel", matrix_shapes)


@register_model
def build_student_and_teacher():
    class Tower(nn.Module):
        depth: int

        @nn.compact
        def __call__(self, x):
            x = nn.Embed(50, 8)(x)
            for _ in range(self.depth):
                x = Block()(x)
            return nn.Dense(50)(x)

    def forward(_, tokens):
        return Tower(2, name="student")(tokens) - jax.lax.stop_gradient(Tower(3, name="teacher")(tokens))

    depths = {"student": 2, "teacher": 3}
    distances = {f"{name}/Block_{i}/*": depth - i for name, depth in depths.items() for i in range(depth)}
    distances |= {"student/Embed*": 3, "teacher/Embed*": 4, "*": 0}
    return Case(make_linen_call(forward, TOKENS), distances, "student/Dense_0/kernel teacher/Dense_0/kernel")


@register_model
def build_stacked_lstm():
    def forward(_, tokens):
        x = nn.RNN(nn.OptimizedLSTMCell(8, name="first"))(nn.Embed(50, 4)(tokens))
        return nn.Dense(2)(nn.RNN(nn.OptimizedLSTMCell(8, name="second"))(x)[:, -1])

    distances = {"Embed*": 3, "first/*": 2, "second/*": 1, "*": 0}
    return Case(make_linen_call(forward, TOKENS), distances, "Dense_0/kernel", {"first/ii/kernel": (1, 4, 8)})


@register_model
def build_normalized_weights():
    def forward(_, x):
        x = nn.relu(nn.WeightNorm(nn.Dense(12))(x))
        x = nn.relu(nn.SpectralNorm(nn.Dense(7))(x, update_stats=True))
        return nn.WeightNorm(nn.Dense(2))(x)

    distances = {"Dense_0/*": 2, "WeightNorm_0/*": 2, "Dense_1/*": 1, "*": 0}
    matrix_shapes = {"Dense_0/kernel": (1, 5, 12), "Dense_1/kernel": (1, 12, 7)}
    return Case(make_linen_call(forward, FEATURES), distances, "Dense_2/kernel", matrix_shapes)


@register_model
def build_attention_pooling():
    def forward(self, x):
        x = nn.Dense(8)(x)[None]
        pooled = nn.MultiHeadAttention(2, name="pool")(self.param("z", nn.initializers.zeros, (1, 3, 8)), x)
        return nn.Dense(4)(pooled)

    distances = {"Dense_0/*": 3, "z": 3, "pool/out/*": 1, "pool/*": 2, "*": 0}
    return Case(make_linen_call(forward, FEATURES), distances, "Dense_1/kernel", {"pool/*/kernel": (1, 8, 8)})


@register_model
def build_einsum_experts():
    def forward(params, x):
        hidden = jnp.einsum("bd,fed->bef", x @ params["a"], params["grow"])
        outputs = jnp.einsum("bef,dfe->bed", jax.nn.gelu(hidden), params["shrink"])
        return jnp.einsum("bed,be->bd", outputs, jax.nn.softmax(x @ params["pick"])) @ params["z"].T

    params = make_shape_structs(a=(5, 8), grow=(12, 3, 8), shrink=(8, 12, 3), pick=(5, 3), z=(2, 8))
    distances = {"a": 3, "grow": 2, "shrink": 1, "pick": 1, "z": 0}
    matrix_shapes = {"grow": (3, 8, 12), "shrink": (3, 12, 8), "z": (1, 8, 2)}
    return Case((forward, params, FEATURES), distances, "z", matrix_shapes)


@register_model
def build_routed_experts():
    def forward(params, x):
        expert_indices = jnp.argmax(x @ params["router"], 1)
        x = jnp.einsum("bd,bdf->bf", x, params["grow"][expert_indices])
        return jax.lax.ragged_dot(x, params["shrink"], jnp.bincount(expert_indices, length=3)) @ params["z"]

    params = make_shape_structs(router=(5, 3), grow=(3, 5, 12), shrink=(3, 12, 8), z=(8, 2))
    distances = {"router": 3, "grow": 2, "shrink": 1, "z": 0}
    return Case((forward, params, FEATURES), distances, "z", {"grow": (3, 5, 12), "shrink": (3, 12, 8)})


@register_model
def build_transposed_conv1d():
    def forward(params, tokens):
        x = params["wte.weight"][tokens]
        for prefix in ("h.0", "h.1"):
            x += jax.nn.gelu(x @ params[f"{prefix}.c_fc.weight"]) @ params[f"{prefix}.c_proj.weight"]
        return x @ params["wte.weight"].T

    layer_shapes = {"c_fc": (8, 32), "c_proj": (32, 8)}
    shapes = {f"h.{i}.{name}.weight": shape for i in range(2) for name, shape in layer_shapes.items()}
    params = make_shape_structs(**shapes, **{"wte.weight": (50, 8)})
    matrix_shapes = {"*c_fc*": (1, 8, 32), "*c_proj*": (1, 32, 8)}
    return Case((forward, params, TOKENS), {"wte*": 2, "h/0/*": 1, "h/1/*": 0}, "", matrix_shapes)


@register_model
def build_merged_lora():
    def forward(params, x):
        for layer in (params["one"], params["two"]):
            x = jnp.tanh(x @ (layer["w"] + 2 * layer["b"] @ layer["a"]))
        return x

    params = {
        "one": make_shape_structs(w=(5, 12), a=(2, 12), b=(5, 2)),
        "two": make_shape_structs(w=(12, 3), a=(2, 3), b=(12, 2)),
    }
    matrix_shapes = {"one/a": (1, 2, 12), "one/b": (1, 5, 2)}
    return Case((forward, params, FEATURES), {"one/*": 1, "*": 0}, "two/w two/a two/b", matrix_shapes)


def make_layer_loop_call(loop):
    """Return the arguments of `read_model` for a model in which `loop(layer, x, stack)` applies four stacked layers."""

    def apply_layer(x, weights):
        return jnp.tanh(x @ weights["m"] + weights["shift"])

    def forward(params, x):
        return loop(apply_layer, x @ params["a"], params["deep"]) @ params["z"]

    params = make_shape_structs(a=(5, 8), z=(8, 2)) | {"deep": make_shape_structs(m=(4, 8, 8), shift=(4, 8))}
    return forward, params, FEATURES


def get_layer(stack, index):
    return jax.tree.map(lambda x: x[index], stack)


def scan_layers(layer, x, stack, **options):
    return jax.lax.scan(lambda x, weights: (layer(x, weights), None), x, stack, **options)[0]


def unroll_layers(layer, x, stack):
    for index in range(4):
        x = layer(x, get_layer(stack, index))
    return x


def scan_layer_groups(layer, x, stack):
    groups = jax.tree.map(lambda w: w.reshape(2, 2, *w.shape[1:]), stack)
    return scan_layers(jax.checkpoint(lambda x, group: scan_layers(layer, x, group)), x, groups)


def apply_layers_in_while_loop(layer, x, stack):
    def apply_next_layer(carry):
        index, x = carry
        return index + 1, layer(x, get_layer(stack, index))

    return jax.lax.while_loop(lambda carry: carry[0] < 4, apply_next_layer, (0, x))[1]


def apply_layers_in_reversed_fori_loop(layer, x, stack):
    return jax.lax.fori_loop(0, 4, lambda index, x: layer(x, get_layer(stack, 3 - index)), x)


def map_ensemble_members(layer, x, stack):
    return jax.lax.map(lambda weights: layer(x, weights), stack).mean(0)


def vmap_ensemble_members(layer, x, stack):
    return jax.vmap(layer, (None, 0))(x, stack).mean(0)


def build_layer_loop(loop, stack_distances):
    distances = {"a": max(stack_distances) + 1, "deep/*": stack_distances, "z": 0}
    return Case(make_layer_loop_call(loop), distances, "z", {"deep/m": (4, 8, 8)})


MODELS |= {
    "scan": partial(build_layer_loop, scan_layers, [4, 3, 2, 1]),
    "reversed_scan": partial(build_layer_loop, partial(scan_layers, reverse=True), [1, 2, 3, 4]),
    "python_loop": partial(build_layer_loop, unroll_layers, [4, 3, 2, 1]),
    "nested_scans": partial(build_layer_loop, scan_layer_groups, [4, 3, 2, 1]),
    "while_loop": partial(build_layer_loop, apply_layers_in_while_loop, [4, 3, 2, 1]),
    "fori_loop": partial(build_layer_loop, apply_layers_in_reversed_fori_loop, [1, 2, 3, 4]),
    "map_over_members": partial(build_layer_loop, map_ensemble_members, [1]),
    "vmap_over_members": partial(build_layer_loop, vmap_ensemble_members, [1]),
}


@register_model
def build_weights_stacked_in_forward():
    def forward(params, x):
        stack = jnp.stack([params[name] for name in "kji"])
        return scan_layers(lambda x, w: jnp.tanh(x @ w), x, stack) @ params["z"]

    params = make_shape_structs(i=(5, 5), j=(5, 5), k=(5, 5), z=(5, 2))
    return Case((forward, params, FEATURES), {"k": 3, "j": 2, "i": 1, "z": 0}, "z", {"j": (1, 5, 5)})


@register_model
def build_control_flow():
    @jax.custom_vjp
    def apply_dense(x, w):
        return x @ w.T

    def backward(residuals, cotangent):
        x, w = residuals
        return cotangent @ w, cotangent.T @ x

    apply_dense.defvjp(lambda x, w: (apply_dense(x, w), (x, w)), backward)

    def forward(params, x):
        x = jax.nn.relu(jax.jit(apply_dense)(x, params["y"].astype(jnp.bfloat16)))
        x = jax.lax.cond(x.sum() > 0, lambda: x @ params["left"], lambda: x @ params["right"].reshape(8, 8))
        return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: jnp.tanh(x @ params["fixed"]), x) @ params["a"]

    params = make_shape_structs(y=(8, 5), left=(8, 8), right=(2, 4, 8), fixed=(8, 8), a=(8, 2))
    distances = {"y": 3, "left": 2, "right": 2, "fixed": 1, "a": 0}
    return Case((forward, params, FEATURES), distances, "a", {"y": (1, 5, 8), "right": (1, 8, 8)})


@register_model
def build_nnx_with_lora():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.z = nnx.LoRALinear(5, 8, lora_rank=2, rngs=rngs)
            self.norm = nnx.BatchNorm(8, rngs=rngs)
            self.drop = nnx.Dropout(0.1, rngs=rngs)
            self.a = nnx.Linear(8, 3, rngs=rngs)

        def __call__(self, x):
            return self.a(self.drop(self.norm(self.z(x))))

    net = nnx.eval_shape(lambda: Net(nnx.Rngs(0)))
    return Case((call_module, net, FEATURES), {"a/*": 0, "*": 1}, "a/kernel", {"z/lora/lora_b": (1, 2, 8)})


@register_model
def build_equinox_recurrent():
    class Net(eqx.Module):
        table: Any
        cell: Any
        mlp: Any

        def __call__(self, tokens):
            embeddings = jax.vmap(self.table)(tokens)
            return self.mlp(jax.lax.scan(lambda h, x: (self.cell(x, h), None), jnp.zeros(8), embeddings)[0])

    net = Net(eqx.nn.Embedding(50, 4, key=KEY), eqx.nn.GRUCell(4, 8, key=KEY), eqx.nn.MLP(8, "scalar", 16, 1, key=KEY))
    distances = {"table/*": 3, "cell/*": 2, "mlp/layers/0/*": 1, "*": 0}
    matrix_shapes = {"cell/weight_ih": (1, 4, 24), "mlp/layers/1/weight": (1, 16, 1)}
    return Case((call_module, net, TOKENS[0]), distances, "mlp/layers/1/weight", matrix_shapes)


@register_model
def build_equinox_convolutional_ensemble():
    def create_member(key):
        return eqx.nn.Sequential([eqx.nn.Conv2d(3, 8, 3, key=key), eqx.nn.Conv2d(8, 2, 3, key=key)])

    members = eqx.filter_vmap(create_member)(jax.random.split(KEY, 5))
    forward = eqx.filter_vmap(call_module, in_axes=(eqx.if_array(0), None))
    call = (forward, members, jnp.ones((3, 8, 8)))
    matrix_shapes = {"layers/0/weight": (5, 27, 8), "layers/1/weight": (5, 72, 2)}
    return Case(call, {"layers/0/*": 1, "*": 0}, "layers/1/weight", matrix_shapes)


@register_model
def build_haiku_flat_transformer():
    def forward(tokens):
        x = hk.Embed(50, 8)(tokens)
        for _ in range(2):
            x += hk.MultiHeadAttention(2, 4, w_init=jnp.ones)(x, x, x)
            x += hk.Linear(8)(jax.nn.gelu(x))
        return hk.Linear(50)(x)

    net = hk.transform(forward)
    distances = {"embed/*": 5, "multi_head_attention/*": 4, "linear/*": 3, "multi*": 2, "linear_1/*": 1, "*": 0}
    return Case((net.apply, jax.eval_shape(net.init, KEY, TOKENS), None, TOKENS), distances, "linear_2/w")
