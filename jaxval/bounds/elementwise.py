"""Functions of one or two tensors, element by element."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.bounds.budgets import evaluation_error, expansion_error, fast_math_error, roundings
from jaxval.bounds.codes import REQUANTIZATION_ERROR, double_rounding_slack
from jaxval.bounds.enclosure import Enclosure, around, exactly, finite_only
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball, flushable, narrowed, operand, radius_of
from jaxval.bounds.selection import enclose_extreme
from jaxval.core.dtypes import FLOAT32, FloatFormat
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, dtype_of, type_of
from jaxval.reference.binary import FUNCTIONS, Function
from jaxval.reference.quantization import centered, real_values

# The fractional bits that fixed-point kernels keep when they bring two inputs to one scale.
_SUM_BITS, _SQUARED_DIFFERENCE_BITS = 20, 7
# In steps of that scale: 3/4 to round one input twice, and 1 for the first rounding of the sum.
_SUM_STEPS = 1.75


def function_error(name: str, model: Model, y: Array, exponent: Array = 0.0) -> Array:
    """The budget of a function whose result `y` is returned, and what the trades add to it."""
    error = evaluation_error(name, y)
    if "fast-math" in model.allow:
        error = error + fast_math_error(name, y, exponent)
    if model.steps and name == "exp":
        argument = np.abs(np.log(np.where(y > 0, y, 1.0)))
        return error + y * np.expm1(roundings("argument", model.steps) * argument)
    if not model.steps:
        return error
    # Any function may be a product or a quotient of two rounded factors, as log2(x) ln(2) is.
    return error + np.maximum(
        expansion_error(name, y, model.steps), 2 * model.steps.unit * np.abs(y)
    )


def enclose_function(
    function: Callable[[Array], Array],
    tensor: HostTensor,
    model: Model,
    error: Callable[[Array], Array] | None,
    domain_start: float | None = None,
    slope: float | None = None,
) -> Enclosure:
    """`function` of each element of `tensor`, evaluated with an `error` of the result.

    `function` is monotonic, unless `slope` gives the most that it changes by per unit.
    """
    if isinstance(tensor, QArray):
        x, flushed = operand(tensor, model), None
    else:
        x = narrowed(Ball(np.asarray(tensor, np.float64)), model)
        flushed = flushable(x.value, model)
    if x.radius is not None and slope is None:
        result = x.enclosure().image(function, domain_start=domain_start)
    elif x.radius is not None:
        result = around(function(x.value), slope * x.radius).also_nan(np.isinf(x.radius))
    else:
        result = Ball(np.asarray(function(x.value), np.float64)).enclosure()
    if flushed is not None:
        for zero in (0.0, -0.0):
            at_zero = function(np.array(zero))
            result = result.also(at_zero, at_zero, flushed & ((x.value < 0) | ~np.signbit(zero)))
    return result.widened(error) if error else replace(result, signed_zero=True)


def enclose_pair(function: Function, x: HostTensor, y: HostTensor, model: Model) -> Enclosure:
    """`function`, monotonic in each argument, of x and y as a kernel may read them."""
    if isinstance(x, QArray):
        return _over_box(function, operand(x, model), operand(y, model))
    readings = itertools.product(_readings(x, model), _readings(y, model))
    (a, _), (b, _) = next(readings)
    enclosure = _over_box(function, a, b)
    for ball in (a, b):
        if ball.radius is not None:
            # An operand that narrowing may take to zero or infinity leaves nothing known.
            lost = (ball.radius > 0) & (ball.radius >= np.abs(ball.value))
            enclosure = enclosure.also(-np.inf, np.inf, lost).also_nan(lost)
    for (a, a_at), (b, b_at) in readings:
        for span in _over_box(function, a, b).spans:
            enclosure = enclosure.also(span.low, span.high, a_at & b_at & span.where)
    return enclosure


def _readings(tensor: HostTensor, model: Model) -> list[tuple[Ball, Array]]:
    """The tensor itself, then each zero that its subnormals may be read as, and where."""
    ball = narrowed(Ball(np.asarray(tensor, np.float64)), model)
    flushed = flushable(ball.value, model)
    if flushed is None:
        return [(ball, True)]
    zeros = [(Ball(np.array(0.0)), flushed), (Ball(np.array(-0.0)), flushed & (ball.value < 0))]
    return [(ball, True), *zeros]


def _over_box(function: Function, x: Ball, y: Ball) -> Enclosure:
    value = function(x.value, y.value)
    if x.radius is None and y.radius is None:
        return exactly(value)
    corners = [value, *itertools.starmap(function, itertools.product(_ends(x), _ends(y)))]
    low, high = (functools.reduce(extreme, corners) for extreme in (np.fmin, np.fmax))
    return Enclosure(value, low, high).also_nan(np.isnan(functools.reduce(np.minimum, corners)))


def _ends(ball: Ball) -> list[Array]:
    if ball.radius is None:
        return [ball.value]
    # Adding a radius of zero would lose the sign of a zero.
    return [ball.value - ball.radius, -(-ball.value - ball.radius)]


def enclose_addition(
    name: str,
    x: HostTensor,
    y: HostTensor,
    model: Model,
    bits: int = _SUM_BITS,
    lost_steps: float = _SUM_STEPS,
) -> Enclosure:
    """A sum or a difference. Codes may be aligned in float32, or with so many fractional `bits`."""
    if not (isinstance(x, QArray) and isinstance(y, QArray)):
        return enclose_pair(FUNCTIONS[name], x, y, model)
    larger = max(x.qinfo.scale, y.qinfo.scale)
    # The shifted codes must fit int32.
    step = 2 * larger * 2.0 ** -min(bits, 31 - type_of(x).bits)

    def error(q: QArray) -> Array:
        steps = np.abs(centered(q))
        in_float32 = REQUANTIZATION_ERROR * q.qinfo.scale * (steps + 2 * abs(q.qinfo.zero_point))
        return in_float32 + larger * 2.0 ** -(_SUM_BITS + 1) * steps

    value = FUNCTIONS[name](real_values(x), real_values(y))
    return replace(around(value, lost_steps * step + error(x) + error(y)), multiplier=step)


def enclose_squared_difference(
    x: HostTensor, y: HostTensor, format: FloatFormat, model: Model
) -> Enclosure:
    """The difference is rounded to `format` before it is squared."""
    difference = enclose_addition("sub", x, y, model, _SQUARED_DIFFERENCE_BITS, lost_steps=1)
    rounded = difference.widened(lambda end: format.unit * np.abs(end))
    # A square that is stored in another type is rounded to float32 on the way.
    share = 0.0 if dtype_of(x) == FLOAT32.name else FLOAT32.unit
    squared = rounded.image(np.square, turning_point=0.0).widened(lambda square: share * square)
    step = difference.multiplier
    return squared if step is None else replace(squared, multiplier=step**2)


def enclose_mul(x: HostTensor, y: HostTensor, model: Model) -> Enclosure:
    product = enclose_pair(np.multiply, x, y, model)
    if not (isinstance(x, QArray) and isinstance(y, QArray)):
        return product
    return replace(product, multiplier=x.qinfo.scale * y.qinfo.scale)


def enclose_quotient(x: HostTensor, y: HostTensor, model: Model) -> Enclosure:
    """A division, or a product with the reciprocal, which may itself underflow or overflow."""
    quotient = enclose_pair(np.divide, x, y, model)
    quotient = quotient.widened(functools.partial(function_error, "div", model))
    if isinstance(x, QArray) and isinstance(y, QArray):
        return replace(quotient, multiplier=x.qinfo.scale / y.qinfo.scale)
    top, reciprocal = np.asarray(x, np.float64), 1 / np.asarray(y, np.float64)
    underflows = (np.abs(reciprocal) < FLOAT32.tiny) & (reciprocal != 0)
    overflows = (np.abs(reciprocal) > FLOAT32.max) & np.isfinite(reciprocal)
    if underflows.any():
        lost = finite_only(np.abs(top) * FLOAT32.smallest * underflows, top)
        quotient = quotient.widened(lambda _: lost)
        quotient = quotient.also(top * 0, top * 0, underflows & model.flushes(FLOAT32))
    if overflows.any():
        quotient = quotient.also(top * reciprocal * np.inf, top * reciprocal * np.inf, overflows)
    return quotient


def enclose_power(x: HostTensor, y: HostTensor, model: Model) -> Enclosure:
    power = enclose_pair(FUNCTIONS["pow"], x, y, model)
    if not isinstance(x, QArray):
        base, exponent = np.asarray(x, np.float64), np.asarray(y, np.float64)
        # An exponent of ±1/2 may be taken for a square root, which -inf does not have.
        power = power.also_nan((base == -np.inf) & (np.abs(exponent) == 0.5))
        # Narrowing may make an exponent whole, and so give a negative base a power.
        is_narrowed = radius_of(narrowed(Ball(exponent), model)) > 0
        power = power.also(-np.inf, np.inf, (base < 0) & is_narrowed)
        # If it makes it odd, the power of -0 changes its sign.
        is_signed = (base == 0) & np.signbit(base) & is_narrowed
        power = power.also(-power.value, -power.value, is_signed)
        # Narrowing may also make a base 1, whose every power is 1, even that to NaN.
        may_be_one = np.abs(base - 1) <= radius_of(narrowed(Ball(base), model))
        power = power.also(1.0, 1.0, may_be_one & np.isnan(exponent))
        flushed = flushable(base, model)
        if flushed is not None:
            # A flush inside the C library's powf leaves a base of 2^-150, not zero.
            result = FUNCTIONS["pow"](np.copysign(FLOAT32.smallest / 2, base), exponent)
            power = power.also(result, result, flushed)
        size = finite_only(np.abs(exponent), exponent)
        return power.widened(lambda end: function_error("pow", model, end, size))
    return power.widened(functools.partial(evaluation_error, "pow"))


def enclose_choice(
    name: str, x: HostTensor, y: HostTensor, out_qinfo: QuantInfo | None, model: Model
) -> Enclosure:
    """The minimum or maximum. Codes may each be requantized before they are compared."""
    if out_qinfo and isinstance(x, QArray) and isinstance(y, QArray):
        return _over_box(FUNCTIONS[name], _requantized(x, out_qinfo), _requantized(y, out_qinfo))
    chosen = enclose_pair(FUNCTIONS[name], x, y, model)
    for tensor in (x, y):
        for span in enclose_extreme(chosen.value, tensor, model).others:
            chosen = chosen.also(*span)
    return chosen


def _requantized(x: QArray, out_qinfo: QuantInfo) -> Ball:
    slack = double_rounding_slack(x.qinfo.scale / out_qinfo.scale)
    return Ball(real_values(x), slack * out_qinfo.scale)


def enclose_prelu(x: HostTensor, slope: HostTensor, model: Model) -> Enclosure:
    result = enclose_pair(FUNCTIONS["prelu"], x, slope, model)
    if isinstance(x, QArray) and isinstance(slope, QArray):
        scales = np.where(centered(x) < 0, slope.qinfo.scale, 1.0)
        return replace(result, multiplier=x.qinfo.scale * scales)
    values = np.asarray(x, np.float64)
    flushed = flushable(values, model)
    if flushed is not None:
        # The comparison may read a subnormal as zero, and pass it on as it is.
        result = result.also(values, values, flushed)
    # max(x, 0) + slope * min(x, 0) multiplies every slope.
    return result.also_nan(~np.isfinite(np.asarray(slope, np.float64)))


def enclose_comparison(function: Function, x: HostTensor, y: HostTensor, model: Model) -> Enclosure:
    """Rounding and flushing keep the order of two values, but may make them equal."""
    a, b = operand(x, model), operand(y, model)
    result = exactly(function(a.value, b.value))
    if a.radius is None and b.radius is None:
        return result
    when_equal = float(function(np.array(0), np.array(0)))
    may_meet = np.abs(a.value - b.value) <= radius_of(a) + radius_of(b)
    return result.also(when_equal, when_equal, may_meet)
