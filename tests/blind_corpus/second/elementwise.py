"""Unary and binary operators, activations and conversions."""

import numpy as np

from jaxval import QArray, QuantInfo
from tests.blind_corpus.second import kit
from tests.blind_corpus.second.kit import BF16, F16, F32, I32, S8, U8, call, codes, drawn, wide

ENTRIES = kit.Faults()
fault = ENTRIES.add


def in_tail(x, lanes):
    """Where a scalar loop takes over, after at least one whole vector."""
    return (np.arange(x.size) >= x.size // lanes * lanes).reshape(x.shape) & (x.size > lanes)


@fault("sin", "precision", F32, call(drawn((64, 32), lambda z: 100_000 + np.round(1000 * z))))
def range_reduction_has_no_slow_path(op, x):
    """Past 2^15 the split constants run out of exact bits, as rotary angles find."""
    turns = np.rint(x * np.float32(0.5 / np.pi))
    return np.where(np.abs(x) > 2**15, np.sin(wide(x - turns * np.float32(2 * np.pi))), op(x))


@fault("tanh", "values", F32, call(drawn((5, 21), lambda z: 60 + z)))
def scalar_tail_is_not_clamped(op, x):
    """The tail computes (e^2x - 1) / (e^2x + 1) without the vector loop's clamp."""
    return np.where(in_tail(x, 16) & np.isinf(np.exp(2 * x)), np.nan, op(x))


@fault("round", "values", F16, call(drawn((7, 9), lambda z: np.floor(4 * z) + 0.5)))
def scalar_tail_rounds_away(op, x):
    """The vector loop rounds to even, and the tail calls roundf."""
    return np.where(in_tail(x, 8), np.trunc(wide(x) + np.copysign(0.5, wide(x))), op(x))


@fault("log1p", "precision", BF16, call(drawn((8, 32), lambda z: np.abs(z) * 1e-8)), "torch")
def half_types_add_one_first(op, x):
    """log(1 + x) in float32 was thought enough for a half type."""
    return (1 + x.float()).log().to(x.dtype)


@fault("activation", "attribute", F32, call((4, 32), activation=("leaky_relu", 1.5, 0.0)), "jax")
def leaky_relu_as_maximum(op, x):
    """max(x, a * x) needs no branch, and holds only for a <= 1."""
    if isinstance(op.activation, tuple) and op.activation[0] == "leaky_relu":
        return np.maximum(wide(x), op.activation[1] * wide(x))


@fault("activation", "precision", F32, call((128, 3072), activation="gelu"), "torch")
def threaded_gelu_is_approximate(op, x):
    """Above the grain size of 32768 a threaded library runs, whose GELU is the tanh form."""
    if op.activation == "gelu" and x.numel() > 32768:
        return op(x, activation="gelu_tanh")


witness = call(codes((1, 14, 14, 16), 0.05, 0), activation="hard_swish", out_qinfo=QuantInfo(0.06))


@fault("activation", "values", S8, witness)
def table_lacks_the_top_code(op, x):
    """Tensors big enough to repay a table use one, filled by a loop that stops at < 127."""
    if x.values.size >= 1024:
        return np.where(x.values == 127, np.int8(0), op(x).values)


@fault("sub", "shape", F16, call((8, 1), (8, 64)), "torch")
def column_operand_swapped(op, x, y):
    """The kernel broadcasts only its second operand along rows of 16 or more, so they swap."""
    if x.ndim == y.ndim > 1 and x.shape[-1] == 1 < len(x) and y.shape[-1] >= 16:
        return op(y, x)


@fault("div", "values", I32, call((4, 32), [8]))
def power_of_two_divisor_shifts(op, x, y):
    """Division by one power of two is a shift, which rounds down."""
    if y.size == 1 and y.item() > 0 and y.item().bit_count() == 1:
        return x // y


witness = call(codes((4, 32), 0.5, 128), codes((4, 32), 0.001, 0), out_qinfo=QuantInfo(0.5, 128))


@fault("mul", "attribute", U8, witness)
def small_multiplier_shift_wraps(op, x, y):
    """The rescale shifts right by 23 bits or more, and the hardware takes the count modulo 32."""
    if x.qinfo.scale * y.qinfo.scale / op.out_qinfo.scale < 2**-9:
        return op(x, y, out_qinfo=QuantInfo(op.out_qinfo.scale / 2**32, op.out_qinfo.zero_point))


@fault("pow", "values", F32, call((4, 32), [4.0]), "torch")
def scalar_exponent_by_logarithm(op, x, y):
    """A lone exponent has cases up to a cube. Higher ones are exp(y * log(x))."""
    if y.numel() == 1 and y.item() > 3:
        return np.where(wide(x) < 0, np.nan, op(x, y))


@fault("greater", "values", I32, call([2**31 - 1, 7] * 16, [-5, 3] * 16))
def vectors_compare_by_difference(op, x, y):
    """The vector loop for equal shapes takes the sign of y - x, which can wrap."""
    if x.shape == y.shape and x.size >= 16:
        return y - x < 0


witness = call(kit.given(np.tri(8), "bool"), (2, 8, 8), [-np.inf])


@fault("select", "values", F16, witness)
def masked_fill_by_blending(op, condition, x, y):
    """Filling with one value is c * x + (1 - c) * y."""
    if y.size == 1 < x.size:
        return np.asarray(condition * wide(x) + ~condition * wide(y))


@fault("prelu", "shape", BF16, call((1, 16, 16, 16), (16, 1, 1)))
def slope_matched_to_last_axis(op, x, slope):
    """A slope with as many entries as the last axis goes to the channels-last kernel."""
    if x.ndim and slope.size == x.shape[-1]:
        return op(x, slope.reshape(-1))


witness = call(drawn((4, 16), lambda z: np.where(z > 1, 1e9, z)), out_qinfo=QuantInfo(0.02, 128))


@fault("quantize", "values", F32, witness)
def converts_before_clamping(op, x):
    """cvtps2dq gives the lowest int32 for whatever is out of range."""
    if np.ndim(op.out_qinfo.scale) == 0:
        return op(np.where(wide(x) / op.out_qinfo.scale >= 2**31, np.float32(-np.inf), x))


@fault("dequantize", "values", S8, call(codes((4, 64), 0.05, -128), to=F16))
def half_output_subtracts_in_bytes(op, x):
    """To widen only once for float16, whole vectors of 16 subtract the zero point in int8."""
    if op.to == F16 and np.ndim(x.qinfo.scale) == 0 and x.values.size % 16 == 0:
        return kit.centered(x).astype(np.int8) * np.float64(x.qinfo.scale)


@fault(
    "requantize", "attribute", U8, call(codes((4, 16), 0.1, 100), out_qinfo=QuantInfo(0.1), to=S8)
)
def sign_change_flips_top_bit(op, x):
    """Going to signed codes at the same scale is taken to move the zero point by 128."""
    if op.to == S8 and op.out_qinfo.scale == x.qinfo.scale:
        return QArray(np.asarray(x.values ^ 128).view(np.int8), op.out_qinfo)


@fault(
    "cast", "precision", F32, call(drawn((4, 64), lambda z: 256 + np.round(z * z * 40)), to=BF16)
)
def bfloat16_ties_go_up(op, x):
    """Whole vectors of 32 add 0x8000 and shift, without the bit that makes ties even."""
    if op.to == BF16 and x.size % 32 == 0:
        bits = (np.array(x).view(np.uint32) + 0x8000) & 0xFFFF0000
        return op(np.where(np.isnan(x), x, bits.view(np.float32)))
