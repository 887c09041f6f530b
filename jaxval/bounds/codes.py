"""From real results to codes, under any scheme that rounds to nearest."""

from dataclasses import replace

import numpy as np

from jaxval.bounds.budgets import roundings
from jaxval.bounds.enclosure import Enclosure, Span, finite_only
from jaxval.bounds.grid import Array, binade
from jaxval.core.quantized import Affine, QArray, QuantInfo

REQUANTIZATION_ERROR = roundings("requantization")


def in_codes(real: Enclosure, qinfo: QuantInfo | Affine) -> Enclosure:
    """`real` in units of codes, not yet rounded or saturated. A NaN may become any code."""
    steps = real.scaled(1 / qinfo.scale).widened(
        lambda end: REQUANTIZATION_ERROR * (np.abs(end) + abs(qinfo.zero_point))
    )
    if real.multiplier is not None:
        slack = double_rounding_slack(real.multiplier / qinfo.scale)
        slack = finite_only(slack + REQUANTIZATION_ERROR * np.abs(steps.value), steps.value)
        low, high = steps.value - slack, steps.value + slack
        steps = replace(steps, low=np.minimum(steps.low, low), high=np.maximum(steps.high, high))

    def shifted(span: Span) -> Span:
        nan = np.isnan(span.low)
        low, high = np.where(nan, -np.inf, span.low), np.where(nan, np.inf, span.high)
        return Span(low + qinfo.zero_point, high + qinfo.zero_point, span.where)

    main, *others = map(shifted, steps.spans)
    return Enclosure(steps.value + qinfo.zero_point, main.low, main.high, tuple(others))


def double_rounding_slack(multiplier: Array) -> Array:
    """2^-(R+1), for the right shift R >= 1 that goes with `multiplier`, and otherwise zero.

    A multiplier at a power of two may be split either way once it has been rounded.
    """
    upper, lower = (binade(multiplier * (1 + s * REQUANTIZATION_ERROR)) for s in (1, -1))
    return np.where(upper < 0.5, upper, np.where(lower < 0.5, lower, 0.0))


def averaged_codes(mean: Enclosure, x: QArray, divisor: Array, copies: Array = 1) -> Enclosure:
    """`mean` of the values of `x`, for a kernel that may as well add up the raw codes.

    It then takes off `copies` of the zero point: one from a mean, one for each term from a sum.
    """
    offset = REQUANTIZATION_ERROR * copies * abs(x.qinfo.zero_point) * x.qinfo.scale
    return replace(mean.widened(lambda _: offset), multiplier=x.qinfo.scale / divisor)
