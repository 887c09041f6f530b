"""A flax.linen vision transformer that ends in logits.

The parameters are a concrete tree fresh from `init`, so biases are zero and gains are one. Products
run at the default precision, and flax keeps the statistics of its norms in float32.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from .protocol import Built, drop_channels, usual_right_kernels, widen

IMAGE_SIDE, PATCH_SIDE, WIDTH, HEADS, CLASSES = 12, 3, 48, 3, 10
FAULTS = (
    "attention branch dropped",
    "last key masked out",
    "relu for gelu",
    "2% of the MLP output channels dropped",
    "backward: no gradient through the keys",
)


class EncoderBlock(nn.Module):
    fault: str | None = None

    @nn.compact
    def __call__(self, x):
        normed = nn.LayerNorm(name="attention_norm")(x)
        key_source, mask = normed, None
        if self.fault == "backward: no gradient through the keys":
            key_source = jax.lax.stop_gradient(normed)
        if self.fault == "last key masked out":
            mask = (jnp.arange(x.shape[1]) < x.shape[1] - 1)[None, None, None]
        attention = nn.MultiHeadDotProductAttention(HEADS, name="attention")
        attended = attention(normed, key_source, normed, mask=mask)
        if self.fault != "attention branch dropped":
            x = x + attended

        hidden = nn.Dense(2 * WIDTH, name="expand")(nn.LayerNorm(name="mlp_norm")(x))
        hidden = nn.relu(hidden) if self.fault == "relu for gelu" else nn.gelu(hidden)
        update = nn.Dense(WIDTH, name="contract")(hidden)
        if self.fault == "2% of the MLP output channels dropped":
            update = drop_channels(update)
        return x + update


class VisionTransformer(nn.Module):
    depth: int
    fault: str | None = None
    faulty_block: int | None = None

    @nn.compact
    def __call__(self, images):
        patch = (PATCH_SIDE, PATCH_SIDE)
        x = nn.Conv(WIDTH, patch, strides=patch, padding="VALID", name="patches")(images)
        x = x.reshape(len(images), -1, WIDTH)
        class_token = self.param("class_token", nn.initializers.normal(1.0), (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(class_token, (len(images), 1, 1)), x], axis=1)
        x = x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for index in range(self.depth):
            fault = self.fault if index == self.faulty_block else None
            x = EncoderBlock(fault, name=f"block_{index}")(x)
        return nn.Dense(CLASSES, name="head")(nn.LayerNorm(name="final_norm")(x)[:, 0])


def two_pass_layer_norm(params, x):
    centred = widen(x)
    centred = centred - centred.mean(-1, keepdims=True)
    deviation = jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-6)
    return (centred / deviation * params["scale"] + params["bias"]).astype(x.dtype)


def dense(params, x):
    return x @ params["kernel"].reshape(x.shape[-1], -1) + params["bias"]


def fused_attention(params, x):
    kernel, bias = (
        jnp.stack([params[role][part] for role in ("query", "key", "value")])
        for part in ("kernel", "bias")
    )
    query, key, value = jnp.einsum("btd,rdhe->rbhte", x, kernel) + bias[:, None, :, None]
    scores = query @ key.swapaxes(-1, -2) * query.shape[-1] ** -0.5
    attended = jax.nn.softmax(scores) @ value
    return dense(params["out"], attended.swapaxes(1, 2).reshape(x.shape))


def without_flax(variables, images):
    """Patches by reshaping, one product for Q, K and V, and the scale put on the scores."""
    params = variables["params"]
    batch, grid = len(images), IMAGE_SIDE // PATCH_SIDE
    patches = images.reshape(batch, grid, PATCH_SIDE, grid, PATCH_SIDE, 3).swapaxes(2, 3)
    x = dense(params["patches"], patches.reshape(batch, grid * grid, -1))
    class_token = jnp.broadcast_to(params["class_token"], (batch, 1, WIDTH))
    x = jnp.concatenate([class_token, x], axis=1) + params["positions"]
    for index in range(sum(name.startswith("block_") for name in params)):
        block = params[f"block_{index}"]
        x = x + fused_attention(block["attention"], two_pass_layer_norm(block["attention_norm"], x))
        hidden = dense(block["expand"], two_pass_layer_norm(block["mlp_norm"], x))
        x = x + dense(block["contract"], jax.nn.gelu(hidden))
    return dense(params["head"], two_pass_layer_norm(params["final_norm"], x[:, 0]))


def build(blocks, dtype):
    images = jax.ShapeDtypeStruct((2, IMAGE_SIDE, IMAGE_SIDE, 3), dtype)
    variables = VisionTransformer(blocks).init(jax.random.key(0), jnp.zeros(images.shape))
    variables = jax.tree.map(lambda leaf: leaf.astype(dtype), variables)

    def forward(*fault_and_block):
        model = VisionTransformer(blocks, *fault_and_block)
        return lambda variables, images: model.apply(variables, images)

    spec = forward()
    return Built(
        spec,
        (variables, images),
        {**usual_right_kernels(spec, dtype), "reordered": without_flax},
        lambda block_index: {fault: forward(fault, block_index) for fault in FAULTS},
    )
