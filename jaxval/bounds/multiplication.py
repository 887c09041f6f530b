"""Products of many factors, multiplied in any order."""

import math

import numpy as np

from jaxval.bounds.enclosure import Enclosure, around
from jaxval.bounds.grid import Array, binade
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball, radius_of
from jaxval.bounds.sums import Combine
from jaxval.core.dtypes import FloatFormat


def rounding_drift(factors: Ball, combine: Combine, accumulator: FloatFormat) -> Array:
    """How far rounding may move the logarithm of each product. A power of two rounds nothing."""
    size = np.abs(factors.value)
    rounds = (np.isfinite(size) & (size != binade(size))) | (radius_of(factors) > 0)
    return accumulator.unit * np.maximum(combine(rounds.astype(np.float64)) - 1, 0)


def enclose_product(
    product: Array, factors: Ball, combine: Combine, accumulator: FloatFormat, model: Model
) -> Enclosure:
    """The exact `product`. `combine` adds up one number for each of a product's `factors`."""

    def count(mask: Array) -> Array:
        return combine(np.asarray(mask, np.float64))

    size = np.abs(factors.value)
    has_zero, has_infinity = count(size == 0) > 0, count(size == np.inf) > 0
    size = np.where((size > 0) & (size < np.inf), size, 1.0)
    drift = rounding_drift(factors, combine, accumulator)
    if factors.radius is not None:
        drift = drift + combine(factors.radius / size)
    logs = np.log(size)
    # Every partial product lies between these two.
    highest = np.exp(combine(np.maximum(logs, 0)) + drift)
    lowest = np.exp(combine(np.minimum(logs, 0)) - 2 * drift)
    overflows, underflows = highest >= accumulator.max, lowest <= accumulator.tiny
    lost = np.where(underflows & ~has_zero, model.underflow(accumulator) * count(size != 1), 0.0)
    radius = np.abs(product) * np.expm1(drift) + np.where(lost > 0, lost * highest, 0.0)
    infinity = np.copysign(math.inf, product)
    is_nonzero = ~has_zero & ~np.isnan(product)
    return (
        around(product, radius)
        .also(infinity, infinity, overflows & is_nonzero)
        .also(-np.inf, np.inf, underflows & np.isinf(product) & ~has_infinity)
        .also_nan((overflows | has_infinity) & (underflows | has_zero))
    )
