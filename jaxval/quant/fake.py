"""Fake quantization: float computations that see what a quantized path would."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jaxval.core.attributes import AttrValue
from jaxval.core.dtypes import element_type
from jaxval.core.errors import UsageError, require
from jaxval.core.quantized import BlockInfo, DeviceTensor, QArray, QuantInfo, dtype_of
from jaxval.core.signatures import wrapping
from jaxval.quant.affine import (
    codes_under,
    dequantize,
    float32_steps,
    placed,
    quantize,
    read,
    scale_along,
    zero_point_along,
)
from jaxval.quant.wide import with_64_bits

_Arguments = tuple[jax.Array, QuantInfo]


def fake_quant(
    x: ArrayLike,
    qinfo: QuantInfo,
    dtype: DTypeLike = "qasymm8",
    *,
    rounding: str = "half_away",
    axis: int = -1,
) -> jax.Array:
    """`x` rounded to the values that codes can stand for: dequantize(quantize(x)), in its dtype.

    Gradients treat the rounding as the identity, as in learned step size quantization. That of
    `x` is zero where the code saturates. A traced scale gets its own, and so does a traced float
    zero point, which is rounded to the nearest integer first.
    """
    x = jnp.asarray(x)
    require(jnp.issubdtype(x.dtype, jnp.floating), f"x must be a float array, got {x.dtype}")
    if isinstance(qinfo, BlockInfo) and qinfo.tensor_scale is not None:
        scale = jnp.asarray(qinfo.scale, np.float32) * qinfo.tensor_scale
        qinfo = BlockInfo(scale, qinfo.zero_point, block=qinfo.block)
    return _fake_quant(x, qinfo, codes_under(qinfo, dtype).name, rounding, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _fake_quant(x: jax.Array, qinfo: QuantInfo, dtype: str, rounding: str, axis: int) -> jax.Array:
    codes = quantize(x, _with_whole_zero_point(qinfo), dtype, rounding=rounding, axis=axis)
    return dequantize(codes, axis=axis).astype(x.dtype)


def _with_whole_zero_point(qinfo: QuantInfo) -> QuantInfo:
    """One that is being learned lies between two codes."""
    if not jnp.issubdtype(jnp.result_type(qinfo.zero_point), jnp.floating):
        return qinfo
    # As a pytree, since the constructor would read both arrays back from the device.
    return jax.tree.unflatten(jax.tree.structure(qinfo), [qinfo.scale, jnp.round(qinfo.zero_point)])


def _straight_through(
    dtype: str, rounding: str, axis: int, primals: _Arguments, tangents: _Arguments
) -> tuple[jax.Array, jax.Array]:
    (x, qinfo), (dx, dqinfo) = primals, tangents
    constants = lax.stop_gradient((x, _with_whole_zero_point(qinfo)))
    inside, by_scale, by_zero_point = _slopes(*constants, dtype, rounding, axis)
    # The gradient of a scale is a sum over many elements, which a half type would lose.
    wide = jnp.promote_types(x.dtype, np.float32)

    def along_axis(vector: ArrayLike) -> jax.Array:
        return placed(jnp.asarray(vector, wide), qinfo, x.shape, axis)

    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(jnp.where(inside, dx, 0))
    if not isinstance(dqinfo.scale, SymbolicZero):
        terms.append(by_scale * along_axis(dqinfo.scale))
    if not isinstance(dqinfo.zero_point, SymbolicZero):
        terms.append(by_zero_point * along_axis(qinfo.scale) * along_axis(dqinfo.zero_point))
    tangent = sum(terms, jnp.zeros_like(x)).astype(x.dtype)
    return _fake_quant(x, qinfo, dtype, rounding, axis), tangent


_fake_quant.defjvp(_straight_through, symbolic_zeros=True)


@jax.jit(static_argnums=(2, 3, 4))
@with_64_bits
def _slopes(
    x: jax.Array, qinfo: QuantInfo, dtype: str, rounding: str, axis: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Where no code saturates, the slope by the scale, and that by the zero point in steps."""
    real, codes = read(x, qinfo), element_type(dtype)
    zero_point = zero_point_along(qinfo, x.shape, axis)
    low, high = codes.lowest - zero_point, codes.highest - zero_point
    steps = float32_steps(real, qinfo, codes.storage, rounding, axis)
    inside = (steps >= low) & (steps <= high)
    steps = jnp.where(jnp.isnan(steps), 0, steps)
    kept = jnp.clip(steps, low, high)
    by_scale = kept - jnp.where(inside, real / scale_along(qinfo, x.shape, axis), 0)
    return inside, by_scale.astype(np.float32), -(kept != steps).astype(np.float32)


def quantized(
    operator: Callable[..., ArrayLike], *, rounding: str = "half_away", channel_axis: int = -1
) -> Callable[..., QArray]:
    """Makes a quantized operator of a float one: dequantize, run it in float32, quantize.

    The result takes QArrays where `operator` takes floats, and `out_qinfo` (by default the first
    input's). A plain int32 or int64 input after two QArrays is a bias, in units of both scales'
    product. A per-channel scale runs along `channel_axis` of its tensor.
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
            if len(scales) == 2 and dtype_of(x) in ("int32", "int64"):
                return x.astype(np.float32) * scales[0] * scales[1]
            return x

        y = operator(*map(real, inputs), **attrs)
        return quantize(y, out_qinfo or inputs[0].qinfo, dtype_of(inputs[0]), rounding=rounding)

    return wrapping(operator, path, out_qinfo=None)
