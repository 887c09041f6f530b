"""Faults in quantized operators."""

import numpy as np

from jaxval import QArray, QuantInfo
from tests.blind_corpus.second.kit import (
    F32,
    I32,
    S8,
    U8,
    Faults,
    call,
    centered,
    codes,
    given,
    to_codes,
)
from tests.blind_corpus.third.common import channels_last, in_layout, in_turn, is_padded

FAULTS = Faults()
add = FAULTS.add


def filled(shape, code, scale, zero_point):
    return lambda at: QArray(
        np.full(shape, code, np.uint8 if at.dtype == U8 else np.int8), QuantInfo(scale, zero_point)
    )


def stored(op, real, x):
    return to_codes(real, op.out_qinfo or x.qinfo, x.values.dtype)


@add(
    "conv2d",
    "attribute",
    U8,
    call(
        codes((1, 8, 8, 4), 0.02, 120),
        codes((3, 3, 4, 4), 0.01, 128),
        dilation=(2, 2),
        padding=((2, 2), (2, 2)),
        out_qinfo=QuantInfo(0.1, 128),
    ),
)
def dilated_im2col_pads_with_code_zero(op, x, w, bias=None):
    """The dilated im2col clears its buffer to zero, and not to the zero point."""
    if max(op.dilation) > 1 and is_padded(op):
        image = in_layout(op, np.pad(channels_last(op, x.values), ((0, 0), *op.padding, (0, 0))))
        return op(QArray(image, x.qinfo), w, bias, padding=((0, 0), (0, 0)))


@add(
    "fully_connected",
    "shape",
    U8,
    call(codes((2, 1024), 0.02, 128), codes((4, 1024), 0.01, 125), out_qinfo=QuantInfo(0.5, 128)),
)
def row_sums_wrap_in_uint16(op, x, w, bias=None):
    """Sums of weights for the zero-point correction are kept in 16 bits."""
    lost = w.values.sum(-1, dtype=np.int64) // 65536 * 65536 * x.qinfo.zero_point
    if lost.any():
        return op(x, w, (lost + (0 if bias is None else bias)).astype(np.int32))


@add(
    "matmul",
    "values",
    S8,
    call(
        filled((2, 16), -128, 0.02, 0), filled((16, 2), -128, 0.01, 0), out_qinfo=QuantInfo(1.0, 0)
    ),
)
def paired_products_wrap_at_lowest_code(op, a, b):
    """Products are added in pairs in int16, which two of -128 times -128 overflow."""
    if a.ndim == b.ndim == 2:
        left = a.values.T if op.transpose_a else a.values
        right = b.values.T if op.transpose_b else b.values
        even = len(right) // 2 * 2
        rows = (left[:, :even].reshape(len(left), even // 2, 2) == -128).all(2)
        columns = (right[:even].reshape(even // 2, 2, right.shape[1]) == -128).all(1)
        wraps = rows.astype(float) @ columns
        if wraps.any():
            x, y = centered(a), centered(b)
            total = (x.T if op.transpose_a else x) @ (y.T if op.transpose_b else y) - 65536 * wraps
            return stored(op, total * a.qinfo.scale * b.qinfo.scale, a)


@add(
    "fully_connected",
    "precision",
    S8,
    call(
        codes((2, 8), 1e-3, 0),
        codes((3, 8), 1e-4, 0),
        given([9000000, -9500000, 10], I32),
        out_qinfo=QuantInfo(0.01, 0),
    ),
)
def bias_packed_in_24_bits(op, x, w, bias=None):
    """The bias shares a word with the shift, and tiny scales make it outgrow its 24 bits."""
    if bias is not None:
        return op(x, w, bias << 8 >> 8)


@add(
    "add",
    "precision",
    U8,
    call(filled((64,), 128, 1.0, 128), codes((64,), 0.011, 0), out_qinfo=QuantInfo(0.02, 0)),
)
def add_multipliers_share_a_shift(op, x, y):
    """Both multipliers share the larger one's shift, which leaves a much finer input few bits."""
    step = 2.0 ** (np.floor(np.log2(max(x.qinfo.scale, y.qinfo.scale))) - 7)
    if min(x.qinfo.scale, y.qinfo.scale) < 8 * step:
        return stored(
            op,
            sum(
                centered(z)
                * (z.qinfo.scale if z.qinfo.scale >= 8 * step else z.qinfo.scale // step * step)
                for z in (x, y)
            ),
            x,
        )


@add(
    "concatenate",
    "attribute",
    U8,
    call(codes((2, 4), 0.1, 100), codes((2, 4), 0.1, 128), axis=1, out_qinfo=QuantInfo(0.1, 100)),
)
def concat_compares_scales_only(op, *xs):
    """An input is copied as it is when its scale is the output's, whatever its zero point."""
    out = op.out_qinfo or xs[0].qinfo
    return op(
        *(QArray(x.values, out) if x.qinfo.scale == out.scale else x for x in xs), out_qinfo=out
    )


@add("pool2d", "shape", U8, call(codes((1, 28, 28, 4), 0.1, 0), kind="avg", window=None))
def global_pool_sums_codes_in_uint16(op, x):
    """A global mean adds codes in 16-bit lanes, which is safe up to 257 pixels."""
    if op.kind == "avg" and op.window is None and not is_padded(op):
        image = channels_last(op, x.values)
        total = image.sum((1, 2), dtype=np.int64, keepdims=True)
        if total.max() > 65535:
            mean = total % 65536 / np.prod(image.shape[1:3]) - x.qinfo.zero_point
            return stored(op, in_layout(op, mean) * x.qinfo.scale, x)


@add("quantize", "values", F32, call([1e9, 0.5, 1.25, np.inf], out_qinfo=QuantInfo(0.01, 10)))
def quantize_converts_before_clamp(op, x):
    """The quotient becomes an int32 before the clamp, and overflow gives the lowest one."""
    return op(np.where(x >= 2.0**31 * np.max(op.out_qinfo.scale), np.float32(-np.inf), x))


@add(
    "requantize", "attribute", U8, call(codes((64,), 0.1, 100), out_qinfo=QuantInfo(0.1, 0), to=S8)
)
def sign_change_only_flips_top_bit(op, x):
    """Unsigned to signed at one scale is an exclusive or, whatever the two zero points are."""
    if op.to == S8 and op.out_qinfo.scale == x.qinfo.scale:
        return QArray((x.values ^ 128).view(np.int8), op.out_qinfo)


_tables = {}


@add(
    "logistic",
    "memory",
    U8,
    in_turn(
        *(
            call(codes((64,), 0.05, zero_point), out_qinfo=QuantInfo(1 / 256, 0))
            for zero_point in (128, 90)
        )
    ),
)
def lookup_table_keyed_by_scale(op, x):
    """Lookup tables are shared between layers by a key that leaves out the input's zero point."""
    out = op.out_qinfo or x.qinfo
    qinfo = _tables.setdefault((x.qinfo.scale, out.scale, out.zero_point), x.qinfo)
    return op(QArray(x.values, qinfo), out_qinfo=out)
