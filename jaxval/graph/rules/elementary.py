"""Functions of one operand, within their budgets, and the powers and angles of two."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxval.bounds import balls
from jaxval.bounds.budgets import (
    evaluation_error,
    expansion_error,
    fast_math_error,
    inner_share,
    roundings,
)
from jaxval.bounds.enclosure import finite_only
from jaxval.bounds.grid import Array, is_finite_everywhere
from jaxval.bounds.operands import radius_of
from jaxval.core.dtypes import FLOAT32
from jaxval.graph.context import Context, Leeway
from jaxval.graph.program import Step
from jaxval.graph.rules.arithmetic import magnitude
from jaxval.graph.rules.common import Rule, by_kind, elementwise, integer_rule
from jaxval.graph.values import Ends, Value, between, corners, ends, is_wide, unknown, widened
from jaxval.reference.error_function import erf, erfc

_LN2 = math.log(2)
# Over a radius of 2^-6, no slope in `UNARY` grows by more than 4%.
_NARROW, _MARGIN = 2.0**-6, 1.04
# Past every format's range, yet finite: float64's own overflow says nothing about a kernel.
_HUGE = 1e300
# Past this argument a gate that is closing has shut: any formula gives the true value or zero.
_GATE_REACH = 40.0
# Keeps a slope above zero where float64 has rounded the function to its limit.
_LEAST_SLOPE = 2.0**-50
OfOperandAndResult = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Elementary:
    """Monotonic, or even and monotonic in |x|, unless it has a `slope` that holds `everywhere`."""

    evaluate: Callable[[Array], Array]
    slope: OfOperandAndResult | None = None
    everywhere: bool = False
    even: bool = False
    is_gate: bool = False
    """As an inner step it may be found by adding to or taking from 1, with an absolute error."""
    exponent: float = 0.0
    """It grows as exp(exponent * |x|), which may be computed as a power of two."""
    is_direct: bool = False
    """As the only step, it gets no room for a rounded argument."""
    is_gaussian: bool = False
    """It decays as exp(-x * x), which rounds the square."""
    domain: tuple[float, float] = (-np.inf, np.inf)

    def __call__(self, step: Step, context: Context, x: Value) -> Value:
        x = magnitude(x) if self.even else x
        error = functools.partial(self._error, step, context)
        value = self.evaluate(x.value)
        if x.is_exact and not self.exponent:
            return Value(value, error(x.value, value))
        if self.slope and (self.everywhere or np.max(x.radius, initial=0) <= _NARROW):
            moved = _MARGIN * self.slope(x.value, value) * x.radius
            return Value(*balls.mended(value, error(x.value, value) + moved, x.ball))
        low, high = ends(x)
        low = np.maximum(low, 0.0) if self.even else low
        first, second = self._reach(low, error), self._reach(high, error)
        lowest, highest = np.minimum(first[0], second[0]), np.maximum(first[1], second[1])
        # One end outside the domain and one inside leaves NaN and a number both possible.
        doubt = unknown(0.0, (low <= self.domain[1]) & (high >= self.domain[0]))
        return between(value, lowest, highest, x, doubt)

    def _error(self, step: Step, context: Context, x: Array, y: Array) -> Array:
        size, leeway = np.abs(y), context.leeway(step)
        error = _budget(step, leeway, y)
        if self.is_gate and not leeway.is_last:
            is_shut = (np.abs(x) > _GATE_REACH) & (size < 1 / 2)
            error = np.where(is_shut, size, np.maximum(error, inner_share(step.name)))
        elif self.is_gate and self.slope and not _is_only_step(step, leeway):
            error = error + np.nan_to_num(roundings("argument") * np.abs(x) * self.slope(x, y))
        if step.format.unit > FLOAT32.unit:
            error = error + expansion_error(step.name, y, step.format)
        if context.is_fast_math:
            error = error + fast_math_error(step.name, y)
        if step.name == "logistic":
            # exp(-x) may overflow this step's own format, which gives zero.
            error = np.where(y * step.format.max < 2, np.maximum(error, y), error)
        if self.exponent and not (self.is_direct and _is_only_step(step, leeway)):
            error = error + size * np.nan_to_num(roundings("argument") * self.exponent * np.abs(x))
        if self.is_gaussian:
            error = error + size * np.nan_to_num(roundings("argument") * np.maximum(x, 0.0) ** 2)
        return finite_only(error, y)

    def _reach(self, x: Array, error: OfOperandAndResult) -> Ends:
        y = self.evaluate(x)
        low, high = widened((y, y), 0.0, error(x, y))
        if not self.exponent:
            return low, high
        limit = np.where(np.isfinite(x), _HUGE, np.inf)
        return np.minimum(low, limit), np.maximum(high, -limit)


def _budget(step: Step, leeway: Leeway, y: Array) -> Array:
    return evaluation_error(step.name, y) if leeway.is_last else inner_share(step.name) * np.abs(y)


def _is_only_step(step: Step, leeway: Leeway) -> bool:
    """No other step can take in a factor such as log2(e), and no half type excuses rounding one."""
    return leeway.is_first and leeway.is_last and step.format.unit <= FLOAT32.unit


def exp(step: Step, context: Context, x: Value) -> Value:
    if step.name == "exp2":
        x = x.map(lambda array: array * _LN2)
    elif step.name == "exp" and _is_only_step(step, context.leeway(step)):
        return Elementary(np.exp, exponent=1, is_direct=True)(step, context, x)
    if x.limits is None:
        ball = balls.exp(x.ball, step.format)
        is_narrow = np.max(radius_of(x.ball), initial=0) <= _NARROW and step.format == FLOAT32
        if is_finite_everywhere(ball.radius) and (is_narrow or not np.any(is_wide(ball))):
            return Value(*ball)
    low, high = widened(ends(x), roundings("argument", step.format), inner_share("exp"))
    lowest = np.where(low < np.inf, np.minimum(np.exp(low), _HUGE), low)
    return between(np.exp(x.value), lowest, np.exp(high), x)


def _logistic(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _tan(step: Step, context: Context, x: Value) -> Value:
    result = Elementary(np.tan)(step, context, x)
    if x.is_exact:
        return result
    low, high = (np.floor(end / np.pi + 0.5) for end in ends(x))
    return Value(result.value, np.where(low == high, radius_of(result.ball), np.inf))


def _pow(step: Step, context: Context, x: Value, y: Value) -> Value:
    y, leeway = y._replace(value=y.value.astype(np.float64)), context.leeway(step)
    value = np.power(x.value, y.value)
    exponent = np.nan_to_num(np.abs(y.value * np.log(np.abs(x.value))), nan=0.0, posinf=0.0)
    if _is_only_step(step, leeway):
        share, error = 0.0, evaluation_error("pow", np.where(np.isfinite(value), value, 0.0))
    else:
        # As exp(y * log(x)), which magnifies the error of the logarithm and of the product.
        magnified = inner_share("log") + FLOAT32.unit + roundings("argument")
        share, error = inner_share("pow") + exponent * magnified, 0.0
    if context.is_fast_math:
        error = error + finite_only(fast_math_error("pow", value, y.value), value * y.value)
    if not step.inputs[1].shape and y.value == 3:
        # XLA makes x * x * x of a cube, and rounds the square.
        share, error = share + step.format.unit, error + step.format.smallest * np.abs(x.value)
    low, high = corners(np.power, [x, y])
    least, most = ends(x)
    crossing = (least < 0) & (most > 0)
    low = np.where(crossing, np.where(y.value > 0, np.minimum(low, 0.0), np.nan), low)
    # An exponent of ±1/2 may be taken for a square root, which -inf does not have.
    is_root = (least == -np.inf) & (np.abs(y.value) == 0.5)
    low = np.where(is_root, np.nan, low)
    # A power that underflows even float64 is still no exact zero.
    underflows = (value == 0) & (exponent > 0)
    interval = widened((low, high), share, error + FLOAT32.smallest * underflows)
    return between(value, *interval, x, y, unknown(0.0, crossing | is_root))


def _atan2(step: Step, context: Context, y: Value, x: Value) -> Value:
    value = np.arctan2(y.value, x.value)
    moved, distance = radius_of(x.ball) + radius_of(y.ball), np.hypot(x.value, y.value)
    # The angle jumps across the negative axis.
    jumps = (moved >= distance) | ((x.value < 0) & (radius_of(y.ball) > np.abs(y.value)))
    turned = np.where(moved > 0, np.where(jumps, 2 * np.pi, moved / (distance - moved)), 0.0)
    radius = np.where(moved < np.inf, turned, np.inf) + _budget(step, context.leeway(step), value)
    return Value(*balls.mended(value, radius, x.ball, y.ball))


def _staircase(function: Callable[[Array], Array]) -> Rule:
    """Exact, so an operand near a jump gives both neighbours and any other just one."""

    def rule(step: Step, context: Context, x: Value) -> Value:
        value = function(x.value)
        return (
            Value(value) if x.is_exact else between(value, *corners(function, [x]), x, jumps=True)
        )

    return elementwise(rule, rounds=False)


def _round(step: Step, context: Context, x: Value) -> Value | list[Value]:
    def away(array: Array) -> Array:
        return np.trunc(array + np.copysign(0.5, array))

    return _staircase(np.rint if step.params["ties_to_even"] else away)(step, context, x)


def _sign(x: Array) -> Array:
    """A zero keeps its sign."""
    return np.where(x == 0, x, np.sign(x))


def _one(x: Array, y: Array) -> Array:
    return 1.0 + 0 * y


def _erf_slope(x: Array, y: Array) -> Array:
    return 2 / math.sqrt(math.pi) * np.exp(-(np.maximum(np.abs(x) - _NARROW, 0.0) ** 2))


_POSITIVE, _UNIT = (0.0, np.inf), (-1.0, 1.0)
UNARY = {
    "log": Elementary(np.log, domain=_POSITIVE),
    "log2": Elementary(np.log2, domain=_POSITIVE),
    "log1p": Elementary(np.log1p, domain=(-1.0, np.inf)),
    "log2p1": Elementary(lambda x: np.log1p(x) / _LN2, domain=(-1.0, np.inf)),
    "expm1": Elementary(np.expm1, exponent=1, is_direct=True),
    "exp2m1": Elementary(lambda x: np.expm1(x * _LN2), exponent=_LN2),
    "sqrt": Elementary(np.sqrt, domain=_POSITIVE),
    "rsqrt": Elementary(lambda x: 1 / np.sqrt(x), domain=_POSITIVE),
    "cbrt": Elementary(np.cbrt),
    "tanh": Elementary(np.tanh, lambda x, y: 1 - y * y + _LEAST_SLOPE),
    # The gates are also written as (1 + tanh(x / 2)) / 2 and 1 - erf(x).
    "logistic": Elementary(_logistic, lambda x, y: y * (1 - y) + _LEAST_SLOPE * y, is_gate=True),
    "erfc": Elementary(erfc, _erf_slope, is_gate=True, is_gaussian=True),
    "erf": Elementary(erf, _erf_slope),
    "sin": Elementary(np.sin, _one, everywhere=True),
    "cos": Elementary(np.cos, _one, everywhere=True),
    "asin": Elementary(np.arcsin, domain=_UNIT),
    "acos": Elementary(np.arccos, domain=_UNIT),
    "atan": Elementary(np.arctan),
    "sinh": Elementary(np.sinh, exponent=1),
    "cosh": Elementary(np.cosh, even=True, exponent=1),
    "asinh": Elementary(np.arcsinh),
    "acosh": Elementary(np.arccosh, domain=(1.0, np.inf)),
    "atanh": Elementary(np.arctanh, domain=_UNIT),
}
FUNCTIONS: dict[str, Rule] = {
    **{name: elementwise(function) for name, function in UNARY.items()},
    "exp": elementwise(exp),
    "exp2": elementwise(exp),
    "tan": elementwise(_tan),
    "pow": elementwise(_pow),
    "atan2": elementwise(_atan2),
}
RULES: dict[str, Rule] = FUNCTIONS | {
    "floor": _staircase(np.floor),
    "ceil": _staircase(np.ceil),
    "round": _round,
    "sign": by_kind(_staircase(_sign), integer_rule(np.sign, np.sign)),
}
