"""Inputs for sums of products: an input, weights and perhaps a bias."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.cases.code_fills import codes
from jaxval.cases.float_fills import floats
from jaxval.cases.generate import Request
from jaxval.core.call import storage_of
from jaxval.core.dtypes import QUANTIZED, code_range
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference.quantization import centered

# The fills of the input, the weights and the bias.
_FLOATS = {
    "normal": ("normal", "normal", "normal"),
    "integers": ("integers", "integers", "integers"),
    "sparse": ("sparse", "normal", "normal"),
    "positive": ("positive", "positive", "positive"),
    "large": ("large", "normal", "large"),
    "nan": ("nan", "normal", "normal"),
    "infinite": ("infinite", "normal", "normal"),
    "tiny": ("tiny", "normal", "tiny"),
    "sparse_weights": ("normal", "sparse", "sparse"),
    "cancelling": ("cancelling", "cancelling", "cancelling"),
    "large_weights": ("normal", "large", "normal"),
    "special_weights": ("sparse", "infinite", "special"),
    "skipped_nan": ("nan", "sparse", "normal"),
    "subnormal": ("subnormal", "normal", "subnormal"),
    "limits": ("limits", "normal", "limits"),
}
# The fills of the input and the weights.
_CODES = {
    "uniform": ("uniform", "uniform"),
    "centered": ("centered", "centered"),
    "cancelling": ("high", "high"),
    "narrow": ("sparse", "narrow"),
    "saturating": ("centered", "uniform"),
    "ties": ("sparse", "narrow"),
    "same": ("uniform", "centered"),
    "extremes": ("extremes", "extremes"),
    "large_bias": ("low", "high"),
    "coarse": ("narrow", "narrow"),
    "outside": ("outside", "centered"),
    "overflowing": ("uniform", "centered"),
}
FLOAT_FILLS, CODE_FILLS = tuple(_FLOATS), tuple(_CODES)
# Sums of about this size reach every bend of every activation.
_TYPICAL_SUM = 4.0


def product_inputs(
    request: Request,
    channel_axis: int,
    filters_of: Callable[[np.ndarray], np.ndarray],
    symmetric: bool = True,
) -> tuple[Any, ...]:
    """The weights have their scales along `channel_axis`, and `filters_of` gives a row an output.

    `symmetric` makes per-channel weights what converters emit: int8, with no zero point.
    """
    draws = [replace(request.draw, shape=shape, factors=2) for shape in request.shapes]
    if request.draw.dtype in QUANTIZED:
        x, w = map(codes, _CODES[request.fill], draws)
        w = _symmetric(w) if symmetric and request.per_channel else w
        return _quantized(request, x, w, filters_of(centered(w)), w.shape[channel_axis])
    fills, terms = _FLOATS[request.fill], request.draw.terms
    spread = terms if request.fill == "positive" else math.sqrt(terms)
    scale = 2.0 ** round(math.log2(_TYPICAL_SUM / spread))
    if request.fill == "large_weights":
        scales = (scale / 16, 1.0, 1.0)
    elif request.fill in ("sparse", "sparse_weights", "cancelling"):
        scales = (1.0, 1.0, 1.0) if request.fill != "cancelling" else (2.0**-4, scale / 16, 1.0)
    else:
        scales = (1.0, scale / 16 if request.fill in ("large", "limits") else scale, 1.0)
    draws[2:] = [replace(draw, terms=2) for draw in draws[2:]]
    return tuple(map(floats, fills, draws, scales))


def _symmetric(w: QArray) -> QArray:
    steps = centered(w)
    shrunk = np.rint(steps * (127 / np.abs(steps).max(initial=127)))
    return QArray(shrunk.astype(np.int8), QuantInfo(w.qinfo.scale))


def _quantized(
    request: Request, x: QArray, w: QArray, filters: np.ndarray, channels: int
) -> tuple[Any, ...]:
    """Scales are chosen so that the outputs span the codes even under the input's quantization."""
    fill, rng, terms = request.fill, request.draw.rng, request.draw.terms
    if fill == "cancelling":
        # Sums far past 2^24 that differ by little, for the bias to cancel.
        top = code_range(storage_of(request.draw.dtype))[1]
        dips = rng.random(x.shape) < max(0.02, 4 / terms)
        x = QArray((top - dips).astype(x.values.dtype), x.qinfo)
    steps = centered(x)
    offsets = filters.sum(axis=1) * (steps.mean() if steps.size else 0)
    variation = (steps.std() if steps.size else 0) * np.linalg.norm(filters, axis=1)
    spread = max(variation.max(initial=0), 1)
    bias = []
    if len(request.shapes) > 2:
        room = 2**31 - 1 - np.abs(filters).sum(axis=1) * np.abs(steps).max(initial=0)
        spread = 2.0**30 if fill == "large_bias" else spread
        noise = rng.standard_normal(len(filters)) * spread / 2
        bias.append(np.clip(np.rint(noise - offsets), -room, room).astype(np.int32))
    else:
        spread += np.abs(offsets).max(initial=0)
    x_scale = 2.0**-4 if fill == "ties" else 2 ** rng.uniform(-4.5, -3)
    w_scale: Any = _TYPICAL_SUM / (x_scale * spread)
    if request.per_channel:
        w_scale = w_scale * 2 ** rng.uniform(-3, 1, channels)
    if fill == "ties":
        w_scale = 2 ** np.round(np.log2(w_scale))
    x = QArray(x.values, QuantInfo(x_scale, x.qinfo.zero_point))
    return x, QArray(w.values, QuantInfo(w_scale, w.qinfo.zero_point)), *bias
