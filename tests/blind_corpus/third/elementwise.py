"""Faults in elementwise operators."""

import numpy as np

from tests.blind_corpus.second.kit import (
    BF16,
    F16,
    F32,
    I32,
    Faults,
    call,
    given,
    rounded,
    view,
    wide,
)
from tests.blind_corpus.third.common import chopped

FAULTS = Faults()
add = FAULTS.add


@add("sin", "precision", F32, call([10000.0, 65537.0, 131071.0]))
def two_term_range_reduction(op, x):
    """Angles are reduced with too few bits of pi for the positions of a long context."""
    z = wide(x)
    return np.sin(z - np.rint(z / (2 * np.pi)) * 6.28318530)


@add("exp", "values", F32, call([88.5, 88.7, 1.0]))
def exp_scale_overflows_early(op, x):
    """The power of two is built in one piece, and is infinite while the result still fits."""
    return np.where(np.rint(wide(x) / np.log(2)) > 127, np.inf, op(x))


@add("round", "values", F32, call([0.49999997, 8388609.0, 2.5]))
def round_adds_half_in_float32(op, x):
    """It floors x + 0.5 and mends exact ties, but the sum itself rounds."""
    is_tie = np.abs(wide(x)) % 1 == 0.5
    return np.where(is_tie, op(x), np.copysign(wide(np.floor(np.abs(x) + np.float32(0.5))), x))


@add("expm1", "precision", F32, call([0.002, -0.003, 0.0011]))
def expm1_series_ends_early(op, x):
    """The series is used only below 1e-3, and exp(x) - 1 still cancels just above that."""
    return np.where(np.abs(x) < 1e-3, op(x), rounded(np.exp(wide(x)), F32) - 1)


@add("activation", "values", F32, call([-60.0, 60.0, 1.0], activation="gelu_tanh"))
def gelu_tanh_divides_infinities(op, x):
    """GELU's tanh is a ratio of exponentials, which both overflow from about ten on."""
    if (op.activation[0] if isinstance(op.activation, tuple) else op.activation) == "gelu_tanh":
        inner = 2 * np.sqrt(2 / np.pi) * (wide(x) + 0.044715 * wide(x) ** 3)
        return np.where(np.isinf(rounded(np.exp(inner), F32)), np.nan, op(x))


@add("activation", "attribute", F32, call((32,), activation=("leaky_relu", 1.5, 0)))
def leaky_relu_as_maximum(op, x):
    """It computes max(x, a x), which holds only for slopes up to one."""
    if (
        isinstance(op.activation, tuple)
        and op.activation[0] == "leaky_relu"
        and op.activation[1] > 1
    ):
        return np.maximum(wide(x), op.activation[1] * wide(x))


@add("pow", "values", F32, call([-2.0, -1.5, 2.0], [5.0, 7.0, 5.0]))
def pow_sign_only_for_small_exponents(op, x, y):
    """Whole exponents up to four are multiplied out, and the rest use the base's magnitude."""
    return np.where((np.abs(y) > 4) & (y % 1 == 0), np.abs(op(x, y)), op(x, y))


@add("div", "values", I32, call([-7, -9, 7, 13], [4]))
def scalar_division_by_shift(op, x, y):
    """A scalar divisor that is a power of two becomes a shift, which rounds down."""
    if y.size == 1 and y.item() > 1 and y.item().bit_count() == 1:
        return x // y


@add("add", "shape", F32, call((2, 3, 4, 5, 6), (2, 1, 4, 1, 6)))
def broadcast_merges_leading_axes(op, x, y):
    """Broadcasting has four loops, and a fifth axis is merged as though it were not broadcast."""
    if x.ndim == y.ndim == 5 and len(x) == len(y) and y.shape[1] == 1:
        order = np.arange(len(x) * x.shape[1]).reshape(x.shape[:2]) % len(y)
        return op(x, y[order, 0])


@add("mul", "shape", F16, call((1025, 1027), (1025, 1027)))
def threads_drop_remainder(op, x, y):
    """Past a million elements the work is shared by eight threads, with the share rounded down."""
    z = np.array(op(x, y), order="C")
    if z.size > 2**20:
        z.reshape(-1)[z.size // 8 * 8 :] = 0
    return z


@add("sub", "memory", F32, lambda kernel, at: at.judge(kernel, (x := at.make((6, 6))), x.T))
def same_pointer_means_same_tensor(op, x, y):
    """Operands with one address and shape are loaded once, though one may be transposed."""
    if x.shape == y.shape and x.ctypes.data == y.ctypes.data:
        return op(x, x)


@add("neg", "memory", F16, call(view((67,), lambda x: x[3:])))
def peeled_head_is_copied(op, x):
    """Elements before the first 16-byte boundary are peeled off, and copied as they are."""
    if x.flags.c_contiguous and x.size >= 32:
        y = np.array(op(x))
        head = -x.ctypes.data % 16 // x.itemsize
        y.reshape(-1)[:head] = x.reshape(-1)[:head]
        return y


@add("select", "values", F32, call(given([True, False, True], "bool"), [1.0, 2.0, 3.0], [-np.inf]))
def scalar_fill_blends_arithmetically(op, condition, x, y):
    """A scalar fill is blended in by multiplying with the mask, and zero times -inf is NaN."""
    if y.size == 1:
        return np.where(condition, wide(x), 0) + ~condition * wide(y)


@add("cast", "precision", I32, call([257 * 2**10, 259, 1027, 70000] * 4, to=BF16))
def integer_to_bfloat16_truncates(op, x):
    """Integers go to bfloat16 by way of float32 and a shift, with no rounding."""
    if op.to == BF16:
        return chopped(x, 16)
