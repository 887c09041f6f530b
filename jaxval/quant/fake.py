"""Fake quantization: float computations that see what an 8-bit path would."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.dtypes import QUANTIZED, STORAGE, code_range
from jaxval.core.errors import choose, require
from jaxval.core.quantized import QArray, QuantInfo, dtype_of
from jaxval.quant.affine import dequantize, float32_steps, quantize, spread
from jaxval.quant.wide import widen, with_64_bits


def fake_quant(
    x: Any, qinfo: QuantInfo, dtype: str = "qasymm8", *, rounding: str = "half_away", axis: int = -1
) -> jax.Array:
    """dequantize(quantize(x)), in the dtype of `x`.

    The gradient passes straight through, except where the code saturates: there it is zero.
    """
    x = jnp.asarray(x)
    require(jnp.issubdtype(x.dtype, jnp.floating), f"x must be a float array, got {x.dtype}")
    return _fake_quant(x, qinfo, choose("dtype", dtype, QUANTIZED), rounding, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _fake_quant(x: jax.Array, qinfo: QuantInfo, dtype: str, rounding: str, axis: int) -> jax.Array:
    codes = quantize(x, qinfo, dtype, rounding=rounding, axis=axis)
    return dequantize(codes, axis=axis).astype(x.dtype)


@_fake_quant.defjvp
def _straight_through(
    dtype: str, rounding: str, axis: int, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    x, qinfo = primals
    inside = _unsaturated(x, qinfo, dtype, rounding, axis)
    return _fake_quant(x, qinfo, dtype, rounding, axis), jnp.where(inside, tangents[0], 0)


@jax.jit(static_argnums=(2, 3, 4))
@with_64_bits
def _unsaturated(x: jax.Array, qinfo: QuantInfo, dtype: str, rounding: str, axis: int) -> jax.Array:
    zero_point = spread(widen(qinfo.zero_point), x.shape, axis)
    codes = float32_steps(widen(x), qinfo, rounding, axis) + zero_point
    low, high = code_range(STORAGE[dtype])
    return (codes >= low) & (codes <= high)


def quantized(
    operator: Callable[..., Any], *, rounding: str = "half_away", channel_axis: int = -1
) -> Callable[..., QArray]:
    """The QASYMM8 path of a float `operator`: dequantize, run it in float32, quantize.

    The result takes QArrays where `operator` takes floats, and `out_qinfo` (by default the first
    input's). A plain int32 input after two QArrays is a bias, in units of the product of their
    scales. A per-channel scale runs along `channel_axis` of its tensor.
    """

    @functools.wraps(operator)
    def path(*inputs: Any, out_qinfo: QuantInfo | None = None, **attributes: Any) -> QArray:
        require(inputs and isinstance(inputs[0], QArray), "the first input must be a QArray")
        scales = [x.qinfo.scale for x in inputs if isinstance(x, QArray)]

        def real(x: Any) -> Any:
            if isinstance(x, QArray):
                return dequantize(x, axis=channel_axis)
            if len(scales) == 2 and dtype_of(x) == "int32":
                return lax.convert_element_type(x, np.float32) * scales[0] * scales[1]
            return x

        y = operator(*map(real, inputs), **attributes)
        return quantize(y, out_qinfo or inputs[0].qinfo, dtype_of(inputs[0]), rounding=rounding)

    path.__signature__ = _with_out_qinfo(operator)  # type: ignore[attr-defined]
    return path


def _with_out_qinfo(operator: Callable[..., Any]) -> inspect.Signature:
    """`check` reads a kernel's signature to learn which attributes it takes."""
    parameters = dict(inspect.signature(operator).parameters)
    parameters["out_qinfo"] = inspect.Parameter(
        "out_qinfo", inspect.Parameter.KEYWORD_ONLY, default=None
    )
    return inspect.Signature(sorted(parameters.values(), key=lambda parameter: parameter.kind))
