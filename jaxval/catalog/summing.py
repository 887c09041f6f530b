"""The bounds of operators that add up elements of their first input."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxval.bounds.codes import averaged_codes
from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.operands import operand
from jaxval.bounds.sums import Combine, Terms, enclose_mean, enclose_sum, terms_of
from jaxval.catalog.blocks import reduced_parts
from jaxval.core.call import Call, Shape
from jaxval.core.quantized import QArray


def enclose_total(call: Call, model: Model, add_up: Combine, whole_axes: Shape = ()) -> Enclosure:
    """Sums of elements of the first input. A tensor is cut along `whole_axes` if it is large."""
    x = call.inputs[0]
    if call.dtype == "int32":
        return exactly(add_up(x))
    total, count, all_terms = 0.0, 0.0, []
    for part in reduced_parts(x, whole_axes):
        ball = operand(part, model)
        total = total + add_up(ball.value)
        counted = add_up(np.ones(part.shape))
        count = count + counted
        all_terms.append(terms_of(add_up, [ball], counted))
    format = accumulator(call.dtype, call.attrs["mixed_precision"])
    terms = functools.reduce(Terms.merged, all_terms)
    enclosure = enclose_sum(np.asarray(total), terms, format, model)
    return averaged_codes(enclosure, x, 1, count) if isinstance(x, QArray) else enclosure


def enclose_average(
    call: Call,
    model: Model,
    average: Callable[[Any], Any],
    combine: Combine,
    divisor: Any,
    whole_axes: Shape = (),
    factors: int = 1,
) -> Enclosure:
    """The mean of the first input, or of its squares if `factors` is 2.

    `average` is the reference for that. A tensor is cut along `whole_axes` if it is large.
    """
    x = call.inputs[0]
    mean, all_terms = 0.0, []
    for part in reduced_parts(x, whole_axes):
        ball = operand(part, model)
        weight = math.prod(part.shape[axis] / x.shape[axis] for axis in whole_axes)
        mean = mean + weight * average(ball.value)
        all_terms.append(terms_of(combine, [ball] * factors, divisor * weight))
    format = accumulator(call.dtype, call.attrs.get("mixed_precision", True))
    terms = functools.reduce(Terms.merged, all_terms)
    enclosure = enclose_mean(np.asarray(mean), terms, divisor, format, model)
    is_linear_in_codes = isinstance(x, QArray) and factors == 1
    return averaged_codes(enclosure, x, divisor) if is_linear_in_codes else enclosure
