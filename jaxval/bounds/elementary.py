"""Elementary functions: a budget in float32 ULP for each."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.bounds.enclosure import Enclosure, around
from jaxval.bounds.grid import Array, ulp
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball, flushable, narrowed, operand
from jaxval.core.dtypes import FLOAT32, FloatFormat
from jaxval.core.quantized import QArray

DEFAULT_BUDGET = 4
_WIDER_BUDGETS = {"tanh": 8, "logistic": 8, "expm1": 8, "erf": 16, "erfc": 16, "pow": 16}


def budget(name: str) -> int:
    return _WIDER_BUDGETS.get(name, DEFAULT_BUDGET)


def evaluation_error(name: str, y: Array, format: FloatFormat = FLOAT32) -> Array:
    """The budget of function `name` at the result `y`.

    The ULP is the one at the far end of the budget, which may lie in the next binade.
    """
    ulps: Array = budget(name)
    if name == "exp":
        # Up here the 2^n of exp(x) = 2^n exp(r) overflows, so a kernel may square exp(x / 2).
        ulps = np.where(np.abs(y) > format.max / math.sqrt(2), 2 * ulps, ulps)
    error = ulps * ulp(y * (1 + 2 * ulps * format.unit), format)
    if name == "logistic":
        # Down here the exp of 1 / (1 + exp(-x)) overflows, which gives zero.
        return np.where(y - error < 1 / format.max, np.maximum(y, error), error)
    return error


def enclose_function(
    function: Callable[[Array], Array],
    tensor: Any,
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
