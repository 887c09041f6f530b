"""Unary and binary operators, activations and conversions."""

from itertools import pairwise

import numpy as np

from jaxval import QArray, QuantInfo
from tests.blind_corpus.first.build import (
    BF16,
    F16,
    F32,
    I32,
    S8,
    U8,
    as_codes,
    call,
    codes,
    fault,
    integers,
    normal,
    rounded,
    uniform,
    wide,
)


@fault("precision", "sin", F32, call(uniform(0, 100_000, 512)))
def sine_reduces_in_two_steps(op, x):
    """The range reduction holds 2 pi in two floats, of which the first has 12 bits."""
    turns, high = np.rint(x / np.float32(2 * np.pi)), np.float32(6.283203125)
    reduced = wide(x - turns * high) - wide(turns) * (2 * np.pi - float(high))
    return np.where(np.abs(turns) > 4096, np.sin(reduced), op(x))


@fault("values", "exp", F32, call(uniform(80, 88.7, 256)))
def exp_overflows_early(op, x):
    """2^n is built in the exponent field, and n rounds up to 128 just before the true limit."""
    return np.where(np.rint(wide(x) / np.log(2)) >= 128, np.inf, op(x))


@fault("values", "round", F32, call(uniform(8.4e6, 1.6e7, 64)))
def magic_number_rounds_large_odds(op, x):
    """Adding and subtracting 2^23 is done even to values that are whole already."""
    magic = np.copysign(np.float32(2**23), x)
    return np.copysign(x + magic - magic, x)


@fault("values", "tanh", F16, call(normal(1003, deviation=40.0)))
def tanh_tail_overflows(op, x):
    """The scalar tail after vectors of 8 computes (e^2x - 1) / (e^2x + 1) with no clamp."""
    if x.size > 8:
        is_tail = np.arange(x.size).reshape(x.shape) >= x.size // 8 * 8
        return np.where(is_tail & np.isinf(np.exp(2 * rounded(x, F32))), np.nan, op(x))


@fault("shape", "neg", BF16, call((1, 300, 4096)))
def grid_is_capped(op, x):
    """The grid is capped at 4096 blocks of 256 threads, and the kernel has no stride loop."""
    y = op(x).flatten()
    y[4096 * 256 :] = 0
    return y.reshape(x.shape)


@fault(
    "shape", "logistic", U8, call(codes(U8, 0.02, 128, 4, 1024), out_qinfo=QuantInfo(1 / 256, 0))
)
def table_lacks_its_last_code(op, x, *, out_qinfo):
    """Tensors large enough to pay for a table fill it with a uint8 loop that stops at 255."""
    if x.values.size >= 1024:
        return QArray(np.where(x.values == 255, np.uint8(0), op(x).values), out_qinfo)


@fault("attribute", "activation", F16, call((4, 64), activation=("leaky_relu", 1.5, 0.0)))
def leaky_relu_is_a_maximum(op, x, *, activation):
    """max(x, a * x) is the leaky ReLU only for slopes up to one."""
    if isinstance(activation, tuple) and activation[0] == "leaky_relu" and activation[1] > 1:
        return np.asarray(np.maximum(wide(x), activation[1] * wide(x)))


@fault("values", "activation", BF16, call(normal(8, 64, deviation=50.0)), activation="soft_relu")
def softplus_has_no_threshold(op, x):
    """log1p(exp(x)) overflows in float32, where the result is simply x."""
    return np.where(np.isinf(np.exp(rounded(x, F32))), np.inf, op(x))


@fault(
    "attribute",
    "activation",
    S8,
    call(codes(S8, 0.02, -10, 4, 64), activation="relu6", out_qinfo=QuantInfo(0.02, -10)),
)
def relu6_bound_wraps(op, x, *, activation, out_qinfo):
    """With unchanged quantization the codes are clamped, by a bound narrowed to int8."""
    if activation == "relu6" and out_qinfo == x.qinfo:
        top = np.int64(min(np.rint(6 / x.qinfo.scale), 2**31) + x.qinfo.zero_point).astype(np.int8)
        return QArray(np.minimum(op(x).values, top), out_qinfo)


@fault("shape", "add", F32, call((16, 16), (16, 1)))
def column_is_taken_for_a_bias(op, x, y):
    """The bias path is chosen if y has as many elements as a row of x."""
    if x.ndim > 1 and y.size == x.shape[-1] and np.broadcast_shapes(x.shape, y.shape) == x.shape:
        return op(x, y.reshape(-1))


@fault("shape", "sub", F16, call((1,), (8, 64)))
def scalar_first_is_swapped(op, x, y):
    """The vector path wants its scalar second, and swaps the operands as add does."""
    if x.size == 1 and y.size >= 64:
        return op(y, x)


@fault("shape", "mul", BF16, call((2, 1, 4, 1, 8), (1, 3, 1, 5, 8)))
def broadcast_has_four_loops(op, x, y):
    """Axes that do not merge get four loops, and a fifth, outermost one never advances."""
    rank = max(x.ndim, y.ndim)
    sizes = zip((1,) * (rank - x.ndim) + x.shape, (1,) * (rank - y.ndim) + y.shape)
    pattern = [(a == 1, b == 1) for a, b in sizes if (a, b) != (1, 1)]
    if sum(a != b for a, b in pairwise(pattern)) >= 4:
        x, y = np.broadcast_arrays(x, y)
        return op(np.broadcast_to(x[:1], x.shape), np.broadcast_to(y[:1], y.shape))


@fault("values", "div", I32, call(integers(-99, 99, 4, 32), lambda rng: np.int32([8])))
def power_of_two_divisor_shifts(op, x, y):
    """One divisor that is a power of two becomes a shift, which rounds down."""
    if y.size == 1 and (divisor := int(y.item())) > 0 and divisor.bit_count() == 1:
        return np.asarray(x // y)


@fault("values", "pow", F32, call((4, 32), lambda rng: np.array([5.0])))
def whole_power_loses_its_sign(op, x, y):
    """One exponent is special-cased up to 3, and goes through exp(y log|x|) above."""
    if y.size == 1 and y.item() > 3 and y.item().is_integer():
        return op(np.abs(x), y)


@fault("values", "less", I32, call(integers(-(2**31), 2**31, 256), integers(-(2**31), 2**31, 256)))
def comparison_by_subtraction(op, x, y):
    """Operands of one shape are compared by the sign of their difference."""
    if x.shape == y.shape:
        return np.asarray(x - y < 0)


@fault(
    "values",
    "select",
    F16,
    call(lambda rng: np.tri(8, dtype=bool), (2, 8, 8), lambda rng: np.array([-np.inf])),
)
def scalar_fill_is_blended(op, condition, x, y):
    """The masked-fill path blends with c * x + (1 - c) * y."""
    if y.size == 1:
        return np.asarray(condition * wide(x) + ~condition * wide(y))


@fault(
    "values",
    "add",
    U8,
    call(codes(U8, 0.5, 128, 8, 64), codes(U8, 0.001, 128, 8, 64), out_qinfo=QuantInfo(0.002, 128)),
)
def add_multiplier_saturates(op, x, y, *, out_qinfo):
    """The ratios of the scales are held in 16 bits, of which 7 are whole."""
    top = 128 * out_qinfo.scale
    if max(x.qinfo.scale, y.qinfo.scale) > top:
        return op(
            *(
                QArray(t.values, QuantInfo(min(t.qinfo.scale, top), t.qinfo.zero_point))
                for t in (x, y)
            )
        )


@fault(
    "precision",
    "quantize",
    F32,
    call(lambda rng: np.arange(-60, 60) / 4, out_qinfo=QuantInfo(0.5, 127)),
)
def zero_point_is_added_before_rounding(op, x, *, out_qinfo):
    """An odd zero point that is added first sends ties the other way."""
    if np.ndim(out_qinfo.scale) == 0:
        steps = np.nan_to_num(wide(x / np.float32(out_qinfo.scale)))
        return as_codes(np.rint(steps + out_qinfo.zero_point) - out_qinfo.zero_point, out_qinfo, U8)


@fault("values", "dequantize", S8, call(codes(S8, 0.1, -128, 4, 64)))
def vector_subtracts_in_int8(op, x):
    """Whole vectors of 16 subtract the zero point with saturation, before they widen."""
    if np.ndim(x.qinfo.scale) == 0 and x.ndim and x.shape[-1] % 16 == 0:
        return np.clip(wide(x.values) - x.qinfo.zero_point, -128, 127) * x.qinfo.scale


@fault(
    "attribute",
    "requantize",
    U8,
    call(codes(U8, 0.1, 100, 4, 64), out_qinfo=QuantInfo(0.1, 0), to=S8),
)
def sign_change_flips_a_bit(op, x, *, out_qinfo, to):
    """To int8 at an equal scale flips the top bit, as if the zero points were 128 apart."""
    if to == S8 and out_qinfo.scale == x.qinfo.scale:
        return QArray(np.asarray(x.values ^ 0x80).view(np.int8), out_qinfo)


def with_a_device_nan(rng):
    return np.uint32([0x3F800000, 0x7FFFFFFF, 0x40490FDB]).view(np.float32)


@fault("values", "cast", F32, call(with_a_device_nan), to=BF16)
def rounding_carries_out_of_nan(op, x):
    """Rounding by an integer addition turns CUDA's NaN, 0x7FFFFFFF, into -0."""
    bits = x.view(np.uint32)
    return wide(np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))
