"""The bounds of operators that add up elements of their first input."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxval.bounds import sums
from jaxval.bounds.codes import averaged_codes
from jaxval.bounds.enclosure import DRAWS, Drawn, Enclosure, exactly
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.noise import Noise
from jaxval.bounds.operands import Ball, operand
from jaxval.bounds.sums import Combine, Terms, terms_along, terms_of
from jaxval.catalog.blocks import reduced_parts
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import FORMATS, FloatFormat, element_type
from jaxval.core.memory import fits_in_memory
from jaxval.core.quantized import QArray

_BYTES_TO_DRAW = 16 * DRAWS


def enclose_total(call: Call, model: Model, add_up: Combine, whole_axes: Shape = ()) -> Enclosure:
    """`add_up` of the first input. `whole_axes` are those that it sums from end to end, if any."""
    x = call.inputs[0]
    if not (isinstance(x, QArray) or element_type(call.dtype).is_float):
        return exactly(add_up(x))
    format = accumulator(call.dtype, call.attrs["mixed_precision"])
    if not whole_axes:  # a running sum stores each partial result
        format = model.coarsened(format)
    count = math.prod(x.shape[i] for i in whole_axes) if whole_axes else add_up(np.ones(x.shape))
    total, all_terms = 0.0, []
    for part, share in _parts(x, whole_axes, model):
        total = total + add_up(part.value)
        if whole_axes and share == 1:
            all_terms.append(_shaped(terms_along(part, whole_axes, format), np.shape(total)))
        else:
            all_terms.append(terms_of(add_up, [part], count * share))
    terms = functools.reduce(Terms.merged, all_terms)
    enclosure = sums.enclose_sum(np.asarray(total), terms, format, model)
    if isinstance(x, QArray):
        return averaged_codes(enclosure, x, 1, count)
    return replace(
        enclosure, drawn=functools.partial(_drawn, call, model, add_up, count, format, 1)
    )


def enclose_average(
    call: Call,
    model: Model,
    average: Combine,
    combine: Combine,
    divisor: Array,
    whole_axes: Shape = (),
    factors: int = 1,
) -> Enclosure:
    """The mean of the first input, or of its squares if `factors` is 2.

    `average` is the reference for that, and `combine` for the sums.
    """
    x = call.inputs[0]
    format = accumulator(call.dtype, call.attrs.get("mixed_precision", True))
    scaling = sums.scaling_by(divisor, format)
    mean, all_terms = 0.0, []
    for part, share in _parts(x, whole_axes, model):
        mean = mean + share * average(part.value)
        if whole_axes and share == 1 and factors == 1:
            terms = _shaped(terms_along(part, whole_axes, format, scaling), np.shape(mean))
        else:
            terms = terms_of(combine, [part] * factors, divisor * share).scaled(scaling, format)
        all_terms.append(terms)
    terms = functools.reduce(Terms.merged, all_terms)
    if whole_axes and factors == 1 and len(all_terms) > 1:
        terms = terms._replace(running_error=sums.running_error(terms.magnitude, divisor))
    enclosure = sums.enclose_mean(np.asarray(mean), terms, divisor, format, model)
    if factors > 1:
        return enclosure
    if isinstance(x, QArray):
        return averaged_codes(enclosure, x, divisor)
    return replace(
        enclosure, drawn=functools.partial(_drawn, call, model, combine, divisor, format, divisor)
    )


def _drawn(
    call: Call,
    model: Model,
    add_up: Combine,
    count: Array,
    format: FloatFormat,
    divisor: Array,
    seed: int,
) -> Drawn | None:
    if not fits_in_memory(_BYTES_TO_DRAW * call.elements):
        return None
    noise = Noise(seed)
    terms = noise.operand(call.inputs[0], model)
    sums = noise.summed(add_up, [terms], np.maximum(count, 1), format, format, model)
    return noise.rounded(sums.map(lambda each: each / divisor), FORMATS[call.dtype], model)


def _parts(x: np.ndarray | QArray, axes: Shape, model: Model) -> Iterator[tuple[Ball, float]]:
    """`x`, cut along `axes` if it is large. Each piece comes with its share of every sum."""
    size = math.prod(x.shape)
    for part in reduced_parts(x, axes):
        yield operand(part, model), math.prod(part.shape) / size if size else 1


def _shaped(terms: Terms, shape: Shape) -> Terms:
    """Without the axes of size 1 that `shape` lacks."""
    return Terms._make(np.reshape(part, shape) if np.ndim(part) else part for part in terms)
