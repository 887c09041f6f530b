"""Quantization under a scale and a zero point that follow from the tensor itself."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxval.core.dtypes import FLOAT32, code_type
from jaxval.core.errors import require
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.quant.affine import quantize, round_to_integer
from jaxval.quant.wide import round32, widen, with_64_bits


def dynamic_quantize(x: ArrayLike, dtype: DTypeLike = "qasymm8") -> QArray:
    """The codes that span the finite values of `x` and zero, as ONNX's DynamicQuantizeLinear does.

    Every step is float32, with ties to even. A scale below the normal numbers, as that of an
    all-zero tensor, becomes 1. No gradient flows through the scale or the zero point.
    """
    x = jnp.asarray(x)
    require(jnp.issubdtype(x.dtype, jnp.floating), f"x must be a float array, got {x.dtype}")
    qinfo = QuantInfo(*_spanning(lax.stop_gradient(x), *code_type(dtype).integer_range))
    return quantize(lax.stop_gradient(x), qinfo, dtype, rounding="half_even")


@jax.jit(static_argnums=(1, 2))
@with_64_bits
def _spanning(x: jax.Array, lowest: int, highest: int) -> tuple[jax.Array, jax.Array]:
    finite = jnp.where(jnp.isfinite(x), x, 0)
    # Fused into the reductions, the float64 steps would run on one thread of each warp.
    ends = lax.optimization_barrier((finite.min(initial=0), finite.max(initial=0)))
    low, high = map(widen, ends)
    scale = round32(round32(high - low) / (highest - lowest))
    scale = jnp.where(scale >= FLOAT32.tiny, scale, 1)
    zero_point = lowest + round_to_integer(round32(-low / scale), "half_even")
    return scale.astype(np.float32), zero_point.astype(np.int32)
