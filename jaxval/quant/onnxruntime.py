"""The codes of ONNX Runtime's x86-64 kernels, inside `with_64_bits`.

A `total` is a sum of codes after their zero point is taken off.
A code times a float32 is exact in float64, so one `round32` of `a * b + c` is a fused multiply-add.
"""

import jax
import numpy as np
from jax import lax

from jaxval.core.quantized import QArray, QuantInfo
from jaxval.quant.affine import centered, round_to_integer, saturate
from jaxval.quant.fixed_point import float32_product, wrap32
from jaxval.quant.wide import round32, widen


def add(x: QArray, y: QArray, out: QuantInfo) -> jax.Array:
    first, second = (x, y) if _varies_innermost(x.shape, y.shape) else (y, x)
    a, b = (round32(widen(each.qinfo.scale) / widen(out.scale)) for each in (first, second))
    zeros = round32(a * widen(first.qinfo.zero_point) + round32(b * widen(second.qinfo.zero_point)))
    partial = round32(b * widen(second.values) + round32(widen(out.zero_point) - zeros))
    return _codes(a * widen(first.values) + partial, x.values.dtype)


def mul(x: QArray, y: QArray, out: QuantInfo) -> jax.Array:
    multiplier = round32(round32(widen(x.qinfo.scale) * widen(y.qinfo.scale)) / widen(out.scale))
    steps = round32(round32(centered(x) * centered(y)) * multiplier)
    return _codes(steps + widen(out.zero_point), x.values.dtype)


def mean(total: jax.Array, count: int, x: QArray, out: QuantInfo) -> jax.Array:
    multiplier = widen(x.qinfo.scale) / round32(widen(out.scale) * round32(widen(count)))
    return saturate(float32_product(wrap32(total), multiplier), out.zero_point, x.values.dtype)


def pooled(average: jax.Array, out: QuantInfo, storage: np.dtype) -> jax.Array:
    return _codes(round32(lax.div(average, widen(out.scale))) + widen(out.zero_point), storage)


def _codes(unrounded: jax.Array, storage: np.dtype) -> jax.Array:
    return saturate(round_to_integer(round32(unrounded), "half_even"), 0, storage)


def _varies_innermost(x: tuple[int, ...], y: tuple[int, ...]) -> bool:
    """Whether `x` changes along the kernel's inner loop. If not, the operands swap places."""
    for of_x, of_y in zip(reversed(x or (1,)), reversed(y or (1,))):
        if (of_x, of_y) != (1, 1):
            return of_x != 1
    return False
