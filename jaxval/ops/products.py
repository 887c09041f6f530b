"""What convolutions and matrix products share: their operands, and all that follows the sums."""

from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.quantized import (
    DeviceTensor,
    QArray,
    QuantInfo,
    has_64_bit_sums,
    require_8_bits,
    type_of,
)
from jaxval.ops.unary import activate
from jaxval.ops.values import map_codes, stored_like
from jaxval.quant import litert
from jaxval.quant.affine import scale_along, spread
from jaxval.quant.fixed_point import requantize
from jaxval.quant.wide import round32, widen

EXACT_SUM = 2**24
"""float32 holds every integer up to this one."""
LARGEST_CODE = 128
"""The greatest magnitude that `signed_codes` gives."""
_LARGEST_PRODUCT = 255**2


def sum_type(terms: int) -> DTypeLike:
    """Holds a sum of so many products, if the zero points are codes. The count may be symbolic."""
    fits = isinstance(terms, int) and terms * _LARGEST_PRODUCT < 2**31
    return np.int32 if fits else np.int64


def full_precision(dtype: np.dtype) -> lax.Precision:
    # TF32 holds half operands exactly, so only float32 ones need the slower full precision.
    return lax.Precision.HIGHEST if dtype == np.float32 else lax.Precision.DEFAULT


def signed_codes(x: QArray) -> tuple[jax.Array, jax.Array]:
    """int8 codes and an int32 zero point that stand for the same values as `x`."""
    require_8_bits("an exact sum of products", [x])
    zero_point = lax.convert_element_type(x.qinfo.zero_point, np.int32)
    if type_of(x).lowest < 0:
        return x.values, zero_point
    # Flipping the top bit of a uint8 gives the int8 that is 128 less.
    return lax.bitcast_convert_type(x.values ^ np.uint8(128), np.int8), zero_point - 128


def by_bytes(sums: Callable[[QArray, QArray], jax.Array], x: QArray, w: QArray) -> jax.Array:
    """Extends the exact `sums` of products of 8-bit codes to 16-bit ones, in int64."""
    for is_first, wide in ((True, x), (False, w)):
        if type_of(wide).bits == 16:
            pairs = ((part, w) if is_first else (x, part) for part in _bytes(wide))
            high, low = (by_bytes(sums, *pair).astype(np.int64) for pair in pairs)
            return 256 * high + low
    return sums(x, w)


def _bytes(x: QArray) -> tuple[QArray, QArray]:
    """The high and the low byte of each code, under those of the zero point."""
    scale, zero_point = x.qinfo.scale, x.qinfo.zero_point
    high = (x.values >> 8).astype(np.int8 if type_of(x).lowest else np.uint8)
    return (
        QArray(high, QuantInfo(scale, zero_point >> 8)),
        QArray((x.values & 255).astype(np.uint8), QuantInfo(scale, zero_point & 255)),
    )


def finish(
    total: jax.Array,
    inputs: tuple[DeviceTensor, DeviceTensor, jax.Array | None],
    channel_axis: int,
    activation: Activation,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
    is_fully_connected: bool = False,
) -> jax.Array:
    """activation(total + bias), as the dtype of x. On codes, `total` is the exact sum."""
    x, w, bias = inputs
    # A named arithmetic wraps around in its accumulator. Otherwise a bias may carry the sum past.
    is_wide = has_64_bit_sums(x, bias)
    of_codes = np.float64 if arithmetic is None else np.int64 if is_wide else np.int32
    total = lax.convert_element_type(total, of_codes if isinstance(x, QArray) else np.float32)
    if bias is not None:
        bias = lax.convert_element_type(bias, total.dtype)
        total = lax.add(total, spread(bias, total.shape, channel_axis))
    if not (isinstance(x, QArray) and isinstance(w, QArray)):
        return stored_like(x, activate(total, activation), None)
    out_qinfo = out_qinfo or x.qinfo
    if arithmetic in litert.ARITHMETICS:
        multiplier = litert.multiplier(x.qinfo.scale, w.qinfo.scale, out_qinfo)
        multiplier = spread(multiplier, total.shape, channel_axis)
        arguments = total, multiplier, out_qinfo, x.values.dtype
        if arithmetic == "litert" and is_fully_connected:
            codes = litert.rescale_once(*arguments)
        elif is_wide:
            codes = litert.rescale_wide(*arguments)
        else:
            codes = litert.rescale(*arguments, arithmetic)
        return litert.activated(codes, activation, out_qinfo)
    scale = widen(x.qinfo.scale) * scale_along(w.qinfo, total.shape, channel_axis)
    if arithmetic is None:
        return stored_like(x, activate(total * scale, activation), out_qinfo)
    multiplier = round32(round32(scale) / widen(out_qinfo.scale))
    dtype = type_of(x).name
    codes = requantize(total, multiplier, out_qinfo.zero_point, dtype, arithmetic=arithmetic)
    name, a, b = resolve_activation(activation)
    if name == "identity":
        return codes
    # ACL activates the codes that it has already rounded, with float32 parameters.
    activation = name, float(np.float32(a)), float(np.float32(b))
    return map_codes(lambda y: activate(y, activation), QArray(codes, out_qinfo), None, arithmetic)
