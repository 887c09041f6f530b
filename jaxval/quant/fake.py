"""Fake quantization: float computations that see what a quantized path would."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxval.core.attributes import AttrValue
from jaxval.core.dtypes import code_type
from jaxval.core.errors import UsageError, require
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, dtype_of
from jaxval.core.signatures import wrapping
from jaxval.quant.affine import dequantize, float32_steps, quantize, spread
from jaxval.quant.wide import widen, with_64_bits

_Arguments = tuple[jax.Array, QuantInfo]


def fake_quant(
    x: ArrayLike,
    qinfo: QuantInfo,
    dtype: str = "qasymm8",
    *,
    rounding: str = "half_away",
    axis: int = -1,
) -> jax.Array:
    """`x` rounded to the values that codes can stand for: dequantize(quantize(x)), in its dtype.

    The gradient passes straight through, except where the code saturates: there it is zero.
    """
    x = jnp.asarray(x)
    require(jnp.issubdtype(x.dtype, jnp.floating), f"x must be a float array, got {x.dtype}")
    return _fake_quant(x, qinfo, code_type(dtype).name, rounding, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _fake_quant(x: jax.Array, qinfo: QuantInfo, dtype: str, rounding: str, axis: int) -> jax.Array:
    codes = quantize(x, qinfo, dtype, rounding=rounding, axis=axis)
    return dequantize(codes, axis=axis).astype(x.dtype)


@_fake_quant.defjvp
def _straight_through(
    dtype: str, rounding: str, axis: int, primals: _Arguments, tangents: _Arguments
) -> tuple[jax.Array, jax.Array]:
    x, qinfo = primals
    inside = _unsaturated(x, qinfo, dtype, rounding, axis)
    return _fake_quant(x, qinfo, dtype, rounding, axis), jnp.where(inside, tangents[0], 0)


@jax.jit(static_argnums=(2, 3, 4))
@with_64_bits
def _unsaturated(x: jax.Array, qinfo: QuantInfo, dtype: str, rounding: str, axis: int) -> jax.Array:
    zero_point = spread(widen(qinfo.zero_point), x.shape, axis)
    codes = float32_steps(widen(x), qinfo, rounding, axis) + zero_point
    low, high = code_type(dtype).integer_range
    return (codes >= low) & (codes <= high)


def quantized(
    operator: Callable[..., ArrayLike], *, rounding: str = "half_away", channel_axis: int = -1
) -> Callable[..., QArray]:
    """Makes a quantized operator of a float one: dequantize, run it in float32, quantize.

    The result takes QArrays where `operator` takes floats, and `out_qinfo` (by default the first
    input's). A plain int32 input after two QArrays is a bias, in units of the product of their
    scales. A per-channel scale runs along `channel_axis` of its tensor.
    """

    def path(
        *inputs: DeviceTensor, out_qinfo: QuantInfo | None = None, **attrs: AttrValue
    ) -> QArray:
        if not inputs or not isinstance(inputs[0], QArray):
            raise UsageError("the first input must be a QArray")
        scales = [x.qinfo.scale for x in inputs if isinstance(x, QArray)]

        def real(x: DeviceTensor) -> jax.Array:
            if isinstance(x, QArray):
                return dequantize(x, axis=channel_axis)
            if len(scales) == 2 and dtype_of(x) == "int32":
                return lax.convert_element_type(x, np.float32) * scales[0] * scales[1]
            return x

        y = operator(*map(real, inputs), **attrs)
        return quantize(y, out_qinfo or inputs[0].qinfo, dtype_of(inputs[0]), rounding=rounding)

    return wrapping(operator, path, out_qinfo=None)
