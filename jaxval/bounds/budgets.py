"""How far each function and step of a right kernel may be off, with where that figure comes from.

The catalogue's bounds and the rules for specs both read this table, as does docs/budgets.md.
"""

from typing import Literal, NamedTuple

import numpy as np

from jaxval.bounds.grid import Array, ulp
from jaxval.core.dtypes import FLOAT32, FloatFormat


class Budget(NamedTuple):
    amount: float
    basis: Literal["derived", "source", "measured"]
    reason: str


def _opencl(ulps: int) -> Budget:
    return Budget(ulps, "source", "the limit of OpenCL's embedded profile")


FUNCTIONS = {
    **dict.fromkeys(("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "cbrt"), _opencl(4)),
    **dict.fromkeys(("sin", "cos", "asin", "acos", "cosh", "asinh", "acosh"), _opencl(4)),
    **dict.fromkeys(("tan", "atan", "atanh"), _opencl(5)),
    "atan2": _opencl(6),
    **dict.fromkeys(("erf", "erfc", "pow"), _opencl(16)),
    **dict.fromkeys(
        ("div", "reciprocal"),
        Budget(4, "derived", "OpenCL allows a reciprocal 3, and a product with it rounds again"),
    ),
    "exp2m1": Budget(8, "derived", "as expm1, whose argument takes the factor"),
    "log2p1": Budget(8, "derived", "log1p's 4, and 4 for the division by log(2)"),
    "logistic": Budget(8, "derived", "exp's 4, and 4 for the sum and the division"),
    "tanh": Budget(8, "measured", "OpenCL allows 5, but XLA reaches 5.4 on an H100"),
    "sinh": Budget(8, "measured", "OpenCL allows 4, but XLA reaches 6.4 on a CPU"),
    "expm1": Budget(8, "measured", "OpenCL allows 4, but XLA reaches 5.5 on a CPU"),
}
"""In float32 ULP, before the result is rounded."""

EXPANSIONS = {
    name: Budget(steps, "derived", "one for each step of the formula that XLA expands it into")
    for steps, names in (
        (2, ("log2", "log2p1", "logistic", "erfc", "atanh")),
        (4, ("expm1", "asin", "acos")),
        (5, ("exp2m1", "asinh", "acosh")),
    )
    for name in names
}
"""The further roundings of a function that is written in a half type."""

STEPS = {
    "addition": Budget(2, "derived", "truncation loses twice what rounding to nearest does"),
    "folding": Budget(2, "derived", "each operand of a sum may be scaled, and then added to"),
    "argument": Budget(2, "derived", "exp2(x * log2(e)) rounds the constant and the product"),
    "rescaling": Budget(2, "derived", "an online softmax multiplies a term by a new exponential"),
    "logsumexp": Budget(4, "derived", "exp(x - log(sum)) rounds twice, and its argument takes 2"),
    "running mean": Budget(8, "derived", "increments of twice the terms' weight, each off by 4"),
    "requantization": Budget(
        6, "derived", "three to make the multiplier; the conversion, the product, the zero point"
    ),
    "16-bit multiplier": Budget(
        512, "derived", "a 48-bit sum leaves room in int64 for 15 bits, as in LiteRT's 16x8 mode"
    ),
    "range": Budget(2, "derived", "the two ends may be divided apart, and their difference rounds"),
    "dequantization": Budget(2, "derived", "scale * code, scale * zero point and their difference"),
    "block scaling": Budget(
        4, "derived", "each of two operands has its block's scale and its tensor's multiplied in"
    ),
    "position": Budget(
        8, "derived", "the step 1, a GPU's division by it 4, the offset 1, adding a half 2"
    ),
    "blending": Budget(
        12, "derived", "for each of two axes: a weight 1, a difference 2, two products and a sum 3"
    ),
    "fft level": Budget(16, "derived", "2 + √5 for each of three transforms, rounded up"),
    "winograd axis": Budget(16, "derived", "up to 5 for each of three transforms, and a product"),
}
"""In units u of the format that the step works in. One rounding to nearest costs 1."""

FAST_MATH = {
    "exp": Budget(2.35 * 2.0**-24, "source", "of |x exp(x)|: CUDA's `__expf` adds 1.173|x| ULP"),
    "log": Budget(2.0**-21.41, "source", "absolute, as for CUDA's `__logf`"),
    "log2": Budget(2.0**-22, "source", "absolute, as for CUDA's `__log2f`"),
    "tanh": Budget(2.0**-10.987, "source", "of the result, as for PTX's `tanh.approx`"),
}
"""What `allow="fast-math"` adds. logistic goes through exp, and pow through log and exp."""


def fast_math_error(function: str, y: Array, exponent: Array = 0.0) -> Array:
    """What the GPU's approximations add to the budget of a function whose result is `y`."""
    size = np.abs(y)
    if function in ("log", "log2"):
        return FAST_MATH[function].amount
    if function == "tanh":
        return FAST_MATH["tanh"].amount * size
    if function not in ("exp", "logistic", "pow"):
        return 0.0
    # For logistic, 1 - y of exp's error comes through, and that times |x| is below |log y| + 1.
    argument = np.abs(np.log(np.where(size > 0, size, 1.0))) + (function == "logistic")
    share = FAST_MATH["exp"].amount + (inner_share("log") if function == "pow" else 0.0)
    return size * (share * argument + FAST_MATH["log"].amount * np.abs(exponent))


def expansion_error(function: str, y: Array, format: FloatFormat) -> Array:
    """What it costs to do the steps of a function in a half `format`."""
    if function not in EXPANSIONS or format.unit <= FLOAT32.unit:
        return 0.0
    return EXPANSIONS[function].amount * (format.unit * np.abs(y) + format.smallest)


def roundings(step: str, format: FloatFormat = FLOAT32) -> float:
    """The budget of a step, as a share of the value that it rounds."""
    return STEPS[step].amount * format.unit


def inner_share(function: str) -> float:
    """The budget of a function whose result is used again, as a share of that result.

    A kernel may hold such a result at another scale, where one ULP is up to 2u of it.
    """
    return 2 * FUNCTIONS[function].amount * FLOAT32.unit


def evaluation_error(function: str, y: Array, format: FloatFormat = FLOAT32) -> Array:
    """The budget of a function whose result `y` is returned.

    The ULP is the one at the far end of the budget, which may lie in the next binade.
    """
    ulps: Array = FUNCTIONS[function].amount
    if function == "exp":
        # Up here the 2^n of exp(x) = 2^n exp(r) overflows, so a kernel may square exp(x / 2).
        ulps = np.where(np.abs(y) > format.max / 2**0.5, 2 * ulps, ulps)
    error = ulps * ulp(y * (1 + 2 * ulps * format.unit), format)
    if function == "logistic":
        # Down here the exp of 1 / (1 + exp(-x)) overflows, which gives zero.
        return np.where(y - error < 1 / format.max, np.maximum(y, error), error)
    return error
