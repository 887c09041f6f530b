"""Inputs for sums of products: an input, weights and perhaps a bias."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.cases.code_fills import codes
from jaxval.cases.draw import Draw, Request
from jaxval.cases.float_fills import floats
from jaxval.cases.registry import Mix, declare_mix, find
from jaxval.core.quantized import HostTensor, QArray, QuantInfo
from jaxval.reference.quantization import centered

# Sums of about this size reach every bend of every activation.
_TYPICAL_SUM = 4.0
_INT32_MAX = 2**31 - 1
# Where the input has one of these, so does the bias, or one of them would hide the other.
_EXTREME_SIZES = ("large", "limits", "tiny", "subnormal")


declare_mix("sparse_weights", "weights that are mostly zeros", "normal", "sparse", "sparse")
declare_mix("large_weights", "weights as large as the sums can take", "normal", "large")
declare_mix("special_weights", "infinite weights times zero", "sparse", "infinite", "special")
declare_mix("skipped_nan", "NaN among the inputs, and mostly zero weights", "nan", "sparse")
declare_mix("cancelling_bias", "sums far past 2^24, which the bias cancels", "high", "high")
declare_mix("large_bias", "a bias near the limits of int32", "low", "high")


def product_inputs(
    request: Request,
    channel_axis: int,
    filters_of: Callable[[np.ndarray], np.ndarray],
    symmetric: bool = True,
) -> tuple[HostTensor, ...]:
    """The weights have their scales along `channel_axis`, and `filters_of` gives a row an output.

    `symmetric` makes per-channel weights what converters emit: int8, with no zero point.
    """
    draws = [replace(draw, factors=2) for draw in request.draws]
    if not request.draw.type.is_quantized:
        return _float_inputs(request.fill, draws)
    mix = find(request.fill).parts
    x, w = codes(mix.first, draws[0]), codes(mix.second, draws[1])
    if symmetric and request.per_channel:
        w = _symmetric(w)
    return _quantized(request, x, w, filters_of(centered(w)), w.shape[channel_axis])


def _float_inputs(fill: str, draws: list[Draw]) -> tuple[np.ndarray, ...]:
    (x, w, *bias), mix = draws, find(fill).parts
    x_scale, w_scale = _operand_scales(mix, x.terms)
    operands = floats(mix.first, x, x_scale), floats(mix.second, w, w_scale)
    bias_fill = mix.first if mix.first in _EXTREME_SIZES else mix.third
    # A bias is one of two terms: the other is the sum.
    return *operands, *(floats(bias_fill, replace(draw, terms=2)) for draw in bias)


def _operand_scales(mix: Mix, terms: int) -> tuple[float, float]:
    """Powers of two for the input and the weights, which bring a dense sum to a typical size."""
    spread = terms if mix.first == "positive" else math.sqrt(terms)
    scale = 2.0 ** round(math.log2(_TYPICAL_SUM / spread))
    match mix.first, mix.second:
        case ("sparse", "normal") | ("normal", "sparse"):
            return 1.0, 1.0
        # The sums of large operands need room, or a half type would hold none of them.
        case "large" | "limits", _:
            return 1.0, scale / 16
        case _, "large":
            return scale / 16, 1.0
        case "cancelling", _:
            return 1 / 16, scale / 16
    return 1.0, scale


def _symmetric(w: QArray) -> QArray:
    steps, highest = centered(w), np.iinfo(np.int8).max
    shrunk = np.rint(steps * (highest / np.abs(steps).max(initial=highest)))
    return QArray(shrunk.astype(np.int8), QuantInfo(w.qinfo.scale))


def _quantized(
    request: Request, x: QArray, w: QArray, filters: np.ndarray, channels: int
) -> tuple[HostTensor, ...]:
    """Scales are chosen so that the outputs span the codes even under the input's quantization."""
    fill, draw, rng = request.fill, request.draw, request.draw.rng
    if fill == "cancelling_bias":
        # The highest code with a few dips gives huge sums that differ by little.
        dips = rng.random(x.shape) < max(0.02, 4 / draw.terms)
        x = QArray((draw.type.highest - dips).astype(x.values.dtype), x.qinfo)
    # The sums of each filter have a mean, which a bias takes away, and a spread around it.
    steps = centered(x)
    means = filters.sum(axis=1) * (steps.mean() if steps.size else 0)
    spreads = (steps.std() if steps.size else 0) * np.linalg.norm(filters, axis=1)
    spread = max(spreads.max(initial=0), 1)
    bias = []
    if len(request.shapes) > 2:
        room = _INT32_MAX - np.abs(filters).sum(axis=1) * np.abs(steps).max(initial=0)
        spread = 2.0**30 if fill == "large_bias" else spread
        noise = rng.standard_normal(len(filters)) * spread / 2
        bias.append(np.clip(np.rint(noise - means), -room, room).astype(np.int32))
    else:
        spread += np.abs(means).max(initial=0)
    # Under such a scale, 8-bit codes span a few typical sums.
    x_scale = 2.0**-4 if fill == "ties" else 2 ** rng.uniform(-4.5, -3)
    w_scale = np.asarray(_TYPICAL_SUM / (x_scale * spread))
    if request.per_channel:
        w_scale = w_scale * 2 ** rng.uniform(-3, 1, channels)
    if fill == "ties":
        w_scale = np.exp2(np.round(np.log2(w_scale)))
    x = QArray(x.values, QuantInfo(x_scale, x.qinfo.zero_point))
    return x, QArray(w.values, QuantInfo(w_scale, w.qinfo.zero_point)), *bias
