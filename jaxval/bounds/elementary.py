"""Functions of one tensor, element by element."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.bounds.budgets import evaluation_error
from jaxval.bounds.enclosure import Enclosure, around
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball, flushable, narrowed, operand
from jaxval.core.quantized import HostTensor, QArray

__all__ = ["enclose_function", "evaluation_error"]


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
