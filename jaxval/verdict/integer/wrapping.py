"""Integers that wrap around in int32."""

from dataclasses import replace

import numpy as np

from jaxval.reference.arrays import in_int32
from jaxval.verdict.integer.sums import Sums


def sum_wraps(sums: Sums) -> bool:
    return _fit(sums, in_int32(sums.total))


def shifted_sum_wraps(sums: Sums) -> bool:
    """A multiplier of 1 or more is applied as a left shift, and then a fraction."""
    shift = np.maximum(np.frexp(sums.multiplier)[1], 0)
    return _fit(sums, np.ldexp(in_int32(np.ldexp(sums.total, shift)), -shift))


def _fit(sums: Sums, wrapped: np.ndarray) -> bool:
    # The slack is in proportion to the sum before it wrapped, which may be millions of codes.
    slack = np.where(wrapped == sums.total, sums.slack, 0.0)
    return (wrapped != sums.total).any() and replace(sums, total=wrapped, slack=slack).fit()
