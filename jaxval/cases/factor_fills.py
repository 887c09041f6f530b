"""Inputs whose products stay in range, however many factors they have."""

import math
from typing import Any

import numpy as np

from jaxval.cases.code_fills import integers
from jaxval.cases.draw import Draw
from jaxval.core.call import storage_of
from jaxval.core.dtypes import QUANTIZED, code_range
from jaxval.core.quantized import QArray, QuantInfo

# What is strewn among the factors, and about how often in each product.
_PLANTED = {
    "integers": ([2, 3, 0.5, -0.75], 4),
    "sparse": ([math.pi, 1 / math.e, math.sqrt(3), -math.log(2)], 3),
    "zeros": ([0.0, -0.0], 0.3),
    "nan": ([np.nan], 0.3),
    "infinite": ([np.inf, -np.inf, np.inf, 0], 0.6),
    "wide": ([6e4, 5e4, 1 / 6e4, 1 / 5e4], 4),
}
FILLS = (("normal", *_PLANTED, "positive"), ("uniform", "sparse", "same", "saturating", "zeros"))
"""For floats, and for codes."""


def factors(fill: str, draw: Draw) -> Any:
    if draw.dtype == "int32":
        # Even factors soon wrap a product to zero.
        return integers(fill, draw) | np.int32(fill != "small" or draw.terms > 8)
    spread = min(0.7, 3 / math.sqrt(draw.terms), 100 / draw.terms)
    sizes = np.exp2(spread * draw.rng.standard_normal(draw.shape) * (fill not in _PLANTED))
    values = np.asarray(sizes if fill == "positive" else sizes * draw.signs())
    if fill in _PLANTED and draw.size:
        values = draw.planted(values, *_PLANTED[fill])
    storage = storage_of(draw.dtype)
    if draw.dtype not in QUANTIZED:
        return values.astype(storage)
    low, high = code_range(storage)
    zero, one = (low + high) // 2 + int(draw.rng.integers(-9, 10)), int(draw.rng.integers(30, 60))
    codes = np.clip(np.rint(values * one) + zero, low, high)
    return QArray(np.asarray(codes, storage), QuantInfo(1 / one, zero))
