"""Inputs for finding the largest or the smallest element along whole axes."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.cases.generate import Request, tensor
from jaxval.core.call import Shape
from jaxval.core.dtypes import QUANTIZED, code_range, is_float
from jaxval.core.quantized import values_of, with_values

FILLS = (
    ("normal", "last", "tied", "nan", "negative", "close", "infinite", "limits", "subnormal"),
    ("uniform", "last", "tied", "low", "same", "saturating", "ties", "shifted"),
    ("uniform", "last", "tied", "close", "limits"),
)
"""For floats, for codes and for integers."""


def rivals(request: Request, axes: Shape, largest: bool) -> Any:
    """Fills are made for the maximum, and mirrored for the minimum."""
    draw, fill = replace(request.draw, axes=axes), request.fill
    if fill in ("last", "tied", "close"):
        x = tensor("normal" if "float" in draw.dtype else "uniform", draw)
        values = _contested(request, values_of(x).dtype, axes) if draw.size else values_of(x)
    else:
        x = tensor(fill, draw)
        values = values_of(x)
    if not largest:
        values = -values if is_float(values.dtype) else ~values
    return with_values(x, np.asarray(values))


def _contested(request: Request, storage: np.dtype[Any], axes: Shape) -> np.ndarray:
    """Negative values, which lose to a zero from a masked lane, with winners set among them."""
    draw = request.draw
    ranks = np.asarray(draw.rng.integers(-60, -4, draw.shape))
    if request.fill == "last":
        # A tail that is dropped, or an index kept in a narrow type, shows only if the end wins.
        ends = np.moveaxis(ranks, axes, range(len(axes)))
        ends[(-1,) * len(axes)] = draw.rng.integers(-4, 0, ends.shape[len(axes) :])
    else:
        ranks = draw.planted(ranks, [-2, -2, -3], 5)
    if request.fill == "close" and storage.itemsize == 4:
        # Neighbours, which any narrower comparison takes for equal.
        return (1 + ranks * 2.0**-24 if is_float(storage) else ranks + 2**30).astype(storage)
    if draw.dtype in QUANTIZED:
        return (ranks + code_range(storage)[0] + 100).astype(storage)
    return ranks.astype(storage)
