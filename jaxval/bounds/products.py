"""Sums of products plus a bias, as in a convolution or a matrix product."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.bounds.codes import REQUANTIZATION_ERROR
from jaxval.bounds.enclosure import Enclosure, around
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model
from jaxval.bounds.operands import operand
from jaxval.bounds.sums import Combine, enclose_sum, terms_of
from jaxval.core.dtypes import FLOAT32, FloatFormat
from jaxval.reference.quantization import centered

Spread = Callable[[Array], Array]
"""Shapes a vector over the output channels to broadcast against the output."""


def enclose_products(
    inputs: tuple[Any, ...],
    total: Array,
    combine: Combine,
    spread: Spread,
    count: int,
    accumulator: FloatFormat,
    model: Model,
    extra: Array = 0.0,
) -> Enclosure:
    """`combine(x, w)` plus the bias, whose exact value is `total`, with `count` products each."""
    x, w, *bias = inputs
    terms = terms_of(combine, [operand(x, model), operand(w, model)], count)
    for vector in bias:
        terms = terms.merged(terms_of(spread, [operand(vector, model)], 1))
    return enclose_sum(total, terms, accumulator, model, extra)


def enclose_code_products(inputs: tuple[Any, ...], combine: Combine, spread: Spread) -> Enclosure:
    """The sum is an exact integer. Parts of it that float32 holds may be scaled one by one."""
    x, w, *bias = inputs
    x_steps, w_steps = centered(x), centered(w)
    total, magnitude = combine(x_steps, w_steps), combine(np.abs(x_steps), np.abs(w_steps))
    for vector in bias:
        steps = spread(vector.astype(np.float64))
        total, magnitude = total + steps, magnitude + np.abs(steps)
    parts = np.maximum(np.minimum(magnitude, 2.0**FLOAT32.precision), np.abs(total))
    scale = x.qinfo.scale * spread(np.asarray(w.qinfo.scale, np.float64))
    return replace(around(total * scale, REQUANTIZATION_ERROR * scale * parts), multiplier=scale)
