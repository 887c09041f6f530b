"""ONNX's float operators and attributes that the catalogue does not have, as JAX formulas."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxval.core.dtypes import element_type, is_float
from jaxval.frontends.models.meaning import Asked, Formula, Translator, formula, needs, of_inputs
from jaxval.frontends.models.onnx import windows
from jaxval.frontends.models.onnx.elementwise import coded
from jaxval.frontends.models.onnx.shaping import reduced_axes
from jaxval.frontends.models.tracing import computed

_SELU = {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875}


def hard_sigmoid(x: jax.Array, alpha: float, beta: float) -> jax.Array:
    return jnp.clip(alpha * x + beta, 0, 1)


def _selu(node: Asked, x: jax.Array) -> jax.Array:
    alpha, gamma = (node.take(*pair) for pair in _SELU.items())
    return gamma * jnp.where(x > 0, x, alpha * jnp.exp(x) - alpha)


def _celu(node: Asked, x: jax.Array) -> jax.Array:
    alpha = node.take("alpha", 1.0)
    return jnp.maximum(x, 0) + jnp.minimum(alpha * (jnp.exp(x / alpha) - 1), 0)


def _power(node: Asked, x: jax.Array, y: Any) -> jax.Array:
    needs(not is_float(x.dtype), "Pow: integers to a power of another dtype")
    return jnp.power(x, jnp.asarray(y, x.dtype))


def gemm(node: Asked, a: jax.Array, b: jax.Array, c: jax.Array | None = None) -> jax.Array:
    a, b = a.mT if node.flag("transA") else a, b.mT if node.flag("transB") else b
    product, beta = node.take("alpha", 1.0) * (a @ b), node.take("beta", 1.0)
    return product if c is None else product + beta * c


def _reduction(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def reduce(node: Asked, x: Any, axes: np.ndarray | None = None) -> jax.Array:
        attrs = reduced_axes(node, x, axes)
        return function(x, axis=attrs["axes"], keepdims=attrs["keepdims"])

    return reduce


def normalized(x: jax.Array, axes: tuple[int, ...], epsilon: float, is_centered: bool) -> Any:
    """With the mean and the reciprocal of the deviation."""
    mean = x.mean(axes, keepdims=True)
    centered = x - mean if is_centered else x
    factor = 1 / jnp.sqrt((centered * centered).mean(axes, keepdims=True) + epsilon)
    return centered * factor, mean, factor


def _layer_norm(node: Asked, x: jax.Array, scale: jax.Array, bias: Any = None) -> Any:
    node.ignore("stash_type")
    axes, epsilon = tuple(range(node.take("axis", -1) % x.ndim, x.ndim)), node.take("epsilon", 1e-5)
    y, *statistics = normalized(x.astype(jnp.float32), axes, epsilon, is_centered=True)
    y = y.astype(x.dtype) * scale
    return y if bias is None else y + bias, *statistics


def _local_norm(node: Asked, x: jax.Array) -> jax.Array:
    size, padding = node.take("size"), [(0, 0)] * x.ndim
    padding[1] = (size - 1) // 2, size // 2
    window = (1, size, *[1] * (x.ndim - 2))
    total = jax.lax.reduce_window(x * x, 0.0, jax.lax.add, window, (1,) * x.ndim, padding)
    base = node.take("bias", 1.0) + node.take("alpha", 1e-4) / size * total
    return x / base ** node.take("beta", 0.75)


def _norm(x: jax.Array, p: int, total: Callable[[jax.Array], jax.Array]) -> jax.Array:
    powers = total(jnp.abs(x) ** p)
    return powers if p == 1 else jnp.sqrt(powers) if p == 2 else powers ** (1 / p)


def _lp_pool(node: Asked, x: jax.Array) -> jax.Array:
    node.attributes = {**node.attributes, "count_include_pad": 1}
    needs(node.take("ceil_mode"), "LpPool: ceil_mode")
    cells = math.prod(node.take("kernel_shape") or x.shape[2:])
    return _norm(x, node.take("p", 2), lambda x: computed(windows.pool("avg")(node, x)) * cells)


def _lp_normalize(node: Asked, x: jax.Array) -> jax.Array:
    norm = _norm(x, node.take("p", 2), lambda x: x.sum(node.take("axis", -1), keepdims=True))
    return jnp.where(norm == 0, 0, x / norm)


def _rotary(node: Asked, x: jax.Array, cos: Any, sin: Any, positions: Any = None) -> jax.Array:
    heads, is_interleaved = node.take("num_heads"), node.flag("interleaved")
    by_head = x.reshape(*x.shape[:2], heads, -1) if x.ndim == 3 else x.swapaxes(1, 2)
    turned, kept = jnp.split(by_head, [node.take("rotary_embedding_dim") or by_head.shape[-1]], -1)
    cos, sin = ((t if positions is None else t[positions])[:, :, None] for t in (cos, sin))
    a, b = (turned[..., ::2], turned[..., 1::2]) if is_interleaved else jnp.split(turned, 2, -1)
    pair = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1 if is_interleaved else -2)
    y = jnp.concatenate([pair.reshape(turned.shape), kept], -1)
    return y.reshape(x.shape) if x.ndim == 3 else y.swapaxes(1, 2)


def _dequantize(node: Asked, *inputs: Any) -> Formula:
    codes = coded(node, *inputs)
    node.ignore("output_dtype")
    steps = codes.steps.astype(np.int32 if codes.values.dtype == np.int32 else np.float32)
    return Formula(
        lambda steps, scale: (jnp.asarray(steps, jnp.float32) * scale).astype(node.dtypes[0]),
        (steps, codes.scale),
    )


def _quantize(node: Asked, *inputs: Any) -> Formula:
    """To integers that are no codes of the catalogue, or under a scale that is none."""
    x, scale, zero_point = coded(node, *inputs)
    node.ignore("output_dtype", "saturate")
    codes = element_type(node.dtypes[0])
    needs(codes.is_float, f"dtype {codes.name}")

    def quantize(x: jax.Array, scale: jax.Array, zero_point: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(x / scale) + zero_point, *codes.extremes).astype(codes.storage)

    return Formula(quantize, (x, scale, zero_point.astype(np.float32)))


_UNARY = ("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: of_inputs(getattr(jax.lax, name.lower())) for name in _UNARY},
    "HardSigmoid": lambda node, x: hard_sigmoid(x, node.take("alpha", 0.2), node.take("beta", 0.5)),
    "Selu": _selu,
    "Celu": _celu,
    "Softsign": lambda node, x: x / (1 + jnp.abs(x)),
    "Mish": lambda node, x: x * jnp.tanh(jax.nn.softplus(x)),
    "ThresholdedRelu": lambda node, x: jnp.where(x > node.take("alpha", 1.0), x, 0),
    "Pow": _power,
    "Mod": lambda node, x, y: (jnp.fmod if node.flag("fmod") else jnp.mod)(x, y),
    "Sum": lambda node, *xs: functools.reduce(operator.add, xs),
    "Mean": lambda node, *xs: functools.reduce(operator.add, xs) / len(xs),
    "Gemm": gemm,
    "Einsum": lambda node, *xs: jnp.einsum(node.take("equation"), *xs),
    "ReduceL1": _reduction(lambda x, **how: jnp.abs(x).sum(**how)),
    "ReduceL2": _reduction(lambda x, **how: jnp.sqrt((x * x).sum(**how))),
    "ReduceSumSquare": _reduction(lambda x, **how: (x * x).sum(**how)),
    "ReduceLogSum": _reduction(lambda x, **how: jnp.log(x.sum(**how))),
    "ReduceLogSumExp": _reduction(jax.nn.logsumexp),
    "LayerNormalization": _layer_norm,
    "LRN": _local_norm,
    "LpPool": _lp_pool,
    "GlobalLpPool": _lp_pool,
    "LpNormalization": _lp_normalize,
    "RotaryEmbedding": _rotary,
}
TRANSLATORS: dict[str, Translator] = {
    **{name: formula(function) for name, function in _FORMULAS.items()},
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "com.microsoft.QuantizeLinear": _quantize,
    "com.microsoft.DequantizeLinear": _dequantize,
}
