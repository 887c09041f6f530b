"""The nodes that ONNX Runtime and its tools make by fusing others, as JAX formulas."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxval import ops
from jaxval.frontends.models.coded import Coded
from jaxval.frontends.models.meaning import Asked, Formula, Translator, formula, needs, padded
from jaxval.frontends.models.onnx import elementwise, formulas, windows
from jaxval.frontends.models.tracing import computed, dynamically_quantized, quantized_in_blocks

_INT8_ACTIVATIONS = 4
"""The `accuracy_level` at which MatMulNBits may round its input to 8 bits."""


def _plus(x: jax.Array, *addends: Any) -> jax.Array:
    return sum((each for each in addends if each is not None), x)


def _activated(x: jax.Array, kind: str | None, parameters: list[float]) -> jax.Array:
    if kind == "HardSigmoid":
        return formulas.hard_sigmoid(x, *parameters)
    if kind == "Clip":
        return jnp.clip(x, *parameters)
    node = Asked(dict(zip(["alpha"], parameters)))
    return computed(elementwise.TRANSLATORS[kind](node, x)) if kind else x


def convolution(node: Asked, x: Any, w: Any, bias: Any, addend: Any) -> jax.Array:
    y = computed(windows.convolution(node, x, w, bias))
    y = y if addend is None else y + addend.reshape(y.shape)
    return _activated(y, node.take("activation"), node.take("activation_params", []))


def _gemm(node: Asked, *inputs: Any) -> jax.Array:
    parameters = (node.take(f"activation_{name}") for name in ("alpha", "beta"))
    given = [each for each in parameters if each is not None]
    return _activated(formulas.gemm(node, *inputs), node.take("activation"), given)


def _matmul(node: Asked, a: jax.Array, b: jax.Array) -> jax.Array:
    def arranged(x: jax.Array, name: str) -> jax.Array:
        x = jnp.moveaxis(x, 0, -2) if node.flag(f"transBatch{name}") else x
        return x.mT if node.flag(f"trans{name}") and x.ndim > 1 else x

    return node.take("alpha", 1.0) * (arranged(a, "A") @ arranged(b, "B"))


def _gelu(name: str) -> Callable[..., jax.Array]:
    return lambda node, x, bias=None: ops.activation(_plus(x, bias), activation=name)


def _skip_norm(is_centered: bool) -> Callable[..., Any]:
    def norm(node: Asked, x: jax.Array, skip: jax.Array, scale: jax.Array, *rest: Any) -> Any:
        shift, bias = padded(rest if is_centered else (None, *rest), 2)
        total, epsilon = _plus(x, skip, bias), node.take("epsilon", 1e-12)
        y, *statistics = formulas.normalized(total.astype(jnp.float32), (-1,), epsilon, is_centered)
        return _plus(y.astype(x.dtype) * scale, shift), *statistics, total

    return norm


def _embedding(node: Asked, ids: Any, segments: Any, *inputs: Any) -> Any:
    words, places, kinds, scale, shift, mask, positions = padded(inputs, 7)
    node.ignore("mask_index_type")
    positions = np.arange(ids.shape[1]) if positions is None else positions
    total = _plus(words[ids], places[positions], None if kinds is None else kinds[segments])
    y, *_ = formulas.normalized(total, (-1,), node.take("epsilon", 1e-12), is_centered=True)
    lengths = np.zeros(len(ids)) if mask is None else mask.sum(1)
    return y * scale + shift, jnp.asarray(lengths, jnp.int32), total


def _attended(node: Asked, q: Any, k: Any, v: Any, mask: Any, bias: Any) -> jax.Array:
    """`mask` has a flag for each key, or the count of keys for each sequence."""
    heads, filtered = node.take("num_heads"), node.take("mask_filter_value", -10000.0)
    q, k, v = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (q, k, v))
    keys, seen = np.arange(k.shape[2]), np.ones((), bool)
    if mask is not None:
        needs(mask.ndim > 2 or len(mask) != len(q), "this form of mask")
        seen = (mask > 0 if mask.ndim == 2 else keys < mask[:, None])[:, None, None]
    if node.flag("unidirectional"):
        seen = seen & (keys <= np.arange(q.shape[2])[:, None])
    scores = q @ k.mT * (node.take("scale") or 1 / math.sqrt(q.shape[-1]))
    y = jax.nn.softmax(_plus(scores, bias, np.where(seen, 0, filtered).astype(q.dtype))) @ v
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1)


def _attention(node: Asked, x: Any, w: Any, *optional: Any) -> jax.Array:
    bias, mask, past, scores_bias = padded(optional, 4)
    needs(past is not None, "a cache")
    sizes = node.take("qkv_hidden_sizes") or [w.shape[1] // 3] * 3
    q, k, v = jnp.split(_plus(x @ w, bias), np.cumsum(sizes)[:2], -1)
    return _attended(node, q, k, v, mask, scores_bias)


def _multi_head_attention(node: Asked, q: Any, k: Any, v: Any, *optional: Any) -> jax.Array:
    bias, mask, scores_bias = padded(optional, 3)
    needs({q.ndim, k.ndim} != {3}, "packed inputs")
    if bias is not None:
        q, k, v = map(_plus, (q, k, v), jnp.split(bias, [q.shape[-1], 2 * q.shape[-1]]))
    return _attended(node, q, k, v, mask, scores_bias)


def _scaled_integer_matmul(node: Asked, a: Any, b: Any, *inputs: Any) -> Formula:
    a_scale, b_scale, a_zero, b_zero, bias = padded(inputs, 5)
    a, b = Coded.along(a, a_scale, a_zero), Coded.along(b, b_scale, b_zero)
    sums = (a.steps @ b.steps).astype(np.int32)
    return Formula(
        lambda *scales: _plus(jnp.asarray(sums, jnp.float32) * (scales[0] * scales[1]), scales[2]),
        (a.scale, b.scale, bias),
    )


def _dynamic_matmul(node: Asked, a: Any, b: Any, scale: Any, *optional: Any) -> Formula:
    zero_point, bias = padded(optional, 2)

    def product(a: jax.Array, b: jax.Array, bias: jax.Array | None) -> jax.Array:
        return _plus(dynamically_quantized(a, tuple(range(a.ndim)), is_symmetric=False) @ b, bias)

    return Formula(product, (a, Coded.along(b, scale, zero_point).real, bias))


def _unpacked(x: np.ndarray, bits: int) -> np.ndarray:
    """Bytes that hold several codes along the last axis, the lowest bits first."""
    parts = x[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return (parts & 2**bits - 1).reshape(*x.shape[:-1], -1)


def _narrow_gather(node: Asked, x: Any, indices: Any, scales: Any, zeros: Any = None) -> Formula:
    gathered, axis = node.take("gather_axis", 0), node.take("quantize_axis", 1)
    bits, block = node.take("bits", 4), node.take("block_size", 128)
    if x.dtype == np.uint8:
        middle = np.full(scales.shape, 2 ** (bits - 1))
        x, zeros = _unpacked(x, bits), middle if zeros is None else _unpacked(zeros, bits)
    cells = np.arange(x.shape[axis]) // block
    needs(gathered % x.ndim >= axis % x.ndim, "blocks before or along the gathered axis")
    scales, zeros = (
        each.take(indices, gathered).take(cells, axis % x.ndim - x.ndim)
        for each in (scales, np.zeros_like(scales) if zeros is None else zeros)
    )
    steps = Coded(x.take(indices, gathered), scales, zeros).steps.astype(scales.dtype)
    return Formula(jnp.multiply, (steps, scales))


def _narrow_matmul(node: Asked, a: Any, packed: Any, scales: Any, *optional: Any) -> Formula:
    zeros, groups, bias = padded(optional, 3)
    terms, columns, block = (node.take(name) for name in ("K", "N", "block_size"))
    bits = node.take("bits", 4)
    needs(groups is not None or node.take("weight_prepacked"), "MatMulNBits: reordered weights")
    rounds = node.take("accuracy_level") == _INT8_ACTIVATIONS and node.either(True, False)
    count = -(-terms // block)

    if zeros is None:
        zeros = np.full((columns, count), 2 ** (bits - 1))
    zeros = (
        _unpacked(zeros.reshape(columns, -1), bits)[:, :count] if zeros.dtype == np.uint8 else zeros
    )
    codes = _unpacked(packed, bits).reshape(columns, count, block)
    weights = Coded(codes, *(x.reshape(columns, count, 1) for x in (scales, zeros))).real

    def product(a: jax.Array, w: jax.Array, bias: jax.Array | None) -> jax.Array:
        return _plus((quantized_in_blocks(a, block) if rounds else a) @ w.T, bias)

    return Formula(product, (a, weights.reshape(columns, -1)[:, :terms], bias))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "BiasGelu": _gelu("gelu"),
    "FastGelu": _gelu("gelu_tanh"),
    "SkipLayerNormalization": _skip_norm(is_centered=True),
    "SkipSimplifiedLayerNormalization": _skip_norm(is_centered=False),
    "EmbedLayerNormalization": _embedding,
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
}
TRANSLATORS: dict[str, Translator] = {
    **{f"com.microsoft.{name}": formula(function) for name, function in _FORMULAS.items()},
    "com.microsoft.MatMulIntegerToFloat": _scaled_integer_matmul,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft.MatMulNBits": _narrow_matmul,
    "com.microsoft.GatherBlockQuantized": _narrow_gather,
}
