"""Fills that set inputs against each other: in a sum of products, or in a pair that broadcasts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from jaxval.cases.code_fills import codes, integers
from jaxval.cases.draw import Draw, Request
from jaxval.cases.float_fills import floats
from jaxval.cases.registry import FillRule, Mix, alike, declare, declare_mix, find
from jaxval.core.call import Shape
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, type_of
from jaxval.reference.quantization import centered

MIXED_SIGNS, PER_ROW = "mixed_signs", "per_row"
"""The variants that `accumulator_inputs` knows."""
INT32_BIAS = "int32_bias"
"""The variant in which 16-bit codes have such a bias, and sums that fit it."""
# Sums of about this size reach every bend of every activation.
_TYPICAL_SUM = 4.0
_INT32_MAX = 2**31 - 1
# LiteRT and TOSA use no more of an int64 accumulator.
_INT48_MAX = 2**47 - 1
# Kernels add in int32, so the weights of a longer sum are made smaller.
_ROOM_FOR_SUMS = 0.9 * _INT32_MAX
# Where the input has one of these, so does the bias, or one of them would hide the other.
_EXTREME_SIZES = ("large", "limits", "tiny", "subnormal")
# 46341 is the first integer whose square overflows int32, and 31 the last shift that does not.
_SPECIAL_INTEGERS = (1, 2, 3, 31, 2**15, 46341, 2**16 + 1, 2**24 + 1, 2**31 - 1)


declare_mix("sparse_weights", "weights that are mostly zeros", "normal", "sparse", "sparse")
declare_mix("large_weights", "weights as large as the sums can take", "normal", "large")
declare_mix("special_weights", "infinite weights times zero", "sparse", "infinite", "special")
declare_mix("skipped_nan", "NaN among the inputs, and mostly zero weights", "nan", "sparse")
declare_mix("cancelling_bias", "sums far past 2^24, which the bias cancels", "high", "high")
declare_mix(
    "large_bias", "a bias near the limits of int32, or an int64 one far past them", "low", "high"
)


def product_inputs(
    request: Request,
    channel_axis: int,
    filters_of: Callable[[np.ndarray], np.ndarray],
    symmetric: bool = True,
) -> tuple[HostTensor, ...]:
    """The weights have their scales along `channel_axis`, and `filters_of` gives a row an output.

    `symmetric` makes per-channel weights what converters emit: int8, with no zero point. Under
    16-bit inputs they always are.
    """
    draws = [replace(draw, factors=2) for draw in request.draws]
    if not request.draw.type.is_quantized:
        return _float_inputs(request.fill, draws)
    mix = find(request.fill).parts
    is_16x8 = request.draw.type.bits > 8
    of_w = replace(draws[1], dtype="qasymm8_signed") if is_16x8 else draws[1]
    x, w = codes(mix.first, draws[0]), codes(mix.second, of_w)
    if is_16x8 or (symmetric and request.per_channel):
        w = _symmetric(w)
    if _sum_type(request) == np.int32:
        w = _with_room_for_sums(x, w, channel_axis, filters_of)
    return _quantized(request, x, w, filters_of(centered(w)), w.shape[channel_axis])


def _sum_type(request: Request) -> type[np.signedinteger]:
    is_narrow = request.draw.type.bits <= 8 or INT32_BIAS in request.variants
    return np.int32 if is_narrow else np.int64


def accumulator_inputs(
    request: Request, axes: Mapping[int, int], filters_of: Callable[[np.ndarray], np.ndarray]
) -> tuple[QArray, QArray]:
    """Two tensors of codes. By position, `axes` has the one along which zero points may vary."""
    (of_x, of_w), mix = request.draws, find(request.fill).mix or alike(request.fill)
    if MIXED_SIGNS in request.variants:
        of_w = replace(of_w, dtype="qasymm8" if of_x.type.lowest else "qasymm8_signed")
    x, w = codes(mix.first, of_x), codes(mix.second, of_w)
    if request.per_channel:
        w = _with_zero_points(w, of_w, axes[1])
    if PER_ROW in request.variants and x.ndim > 1:
        x = _with_zero_points(x, of_x, axes[0])
    return x, _with_room_for_sums(x, w, axes[1], filters_of)


def _with_zero_points(x: QArray, draw: Draw, axis: int) -> QArray:
    zero_points = draw.rng.integers(*draw.type.integer_range, x.shape[axis], endpoint=True)
    if not zero_points.size:
        return x
    return QArray(x.values, QuantInfo(np.full(zero_points.shape, x.qinfo.scale), zero_points))


def _with_room_for_sums(
    x: QArray, w: QArray, channel_axis: int, filters_of: Callable[[np.ndarray], np.ndarray]
) -> QArray:
    """`w`, closer to its zero points if any codes in place of `x` could take a sum past int32."""
    steps = centered(w, channel_axis)
    reach = max(np.abs(end - x.qinfo.zero_point).max() for end in type_of(x).integer_range)
    largest = np.abs(filters_of(steps)).sum(axis=1).max(initial=0) * reach
    if largest <= _ROOM_FOR_SUMS:
        return w
    zero_point = w.qinfo.along(channel_axis, w.ndim).zero_point
    smaller = np.trunc(steps * (_ROOM_FOR_SUMS / largest)) + zero_point
    return QArray(smaller.astype(w.values.dtype), w.qinfo)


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
    finer = 2 ** (draw.type.bits - 8)  # wider codes stand for the same real values
    if fill == "cancelling_bias":
        # The highest code with a few dips gives huge sums that differ by little.
        dips = rng.random(x.shape) < max(0.02, 4 / draw.terms)
        x = QArray((draw.type.highest - dips * finer).astype(x.values.dtype), x.qinfo)
    # The sums of each filter have a mean, which a bias takes away, and a spread around it.
    steps = centered(x)
    means = filters.sum(axis=1) * (steps.mean() if steps.size else 0)
    spreads = (steps.std() if steps.size else 0) * np.linalg.norm(filters, axis=1)
    spread = max(spreads.max(initial=0), 1)
    bias = []
    if len(request.shapes) > 2:
        storage = _sum_type(request)
        room = (_INT32_MAX if storage == np.int32 else _INT48_MAX) - np.abs(filters).sum(
            axis=1
        ) * np.abs(steps).max(initial=0)
        large = 2.0**30 if storage == np.int32 else 2.0**40
        spread = large if fill == "large_bias" else spread
        noise = rng.standard_normal(len(filters)) * spread / 2
        bias.append(np.clip(np.rint(noise - means), -room, room).astype(storage))
        if fill == "overflowing":  # with the zeros of the input, this keeps some results in range
            bias[0][0] = 0
    else:
        spread += np.abs(means).max(initial=0)
    # Under such a scale, the codes span a few typical sums.
    x_scale = 2.0**-4 if fill == "ties" else 2 ** rng.uniform(-4.5, -3)
    x_scale /= finer
    w_scale = np.asarray(_TYPICAL_SUM / (x_scale * spread))
    if request.per_channel:
        w_scale = w_scale * 2 ** rng.uniform(-3, 1, channels)
    if fill == "ties":
        w_scale = np.exp2(np.round(np.log2(w_scale)))
    x = QArray(x.values, QuantInfo(x_scale, x.qinfo.zero_point))
    return x, QArray(w.values, QuantInfo(w_scale, w.qinfo.zero_point)), *bias


def facing(x: np.ndarray, shape: Shape) -> np.ndarray:
    """An array of `shape` in which each element is one that it meets in `x`."""
    whole = np.broadcast_to(x, np.broadcast_shapes(x.shape, shape))
    if not whole.size:
        return np.zeros(shape, x.dtype)
    first = whole[(0,) * (whole.ndim - len(shape))]
    return np.array(first[tuple(map(slice, shape))])


def _special_values(draw: Draw) -> np.ndarray:
    if not draw.type.is_float:
        values = [0, draw.type.lowest, *_SPECIAL_INTEGERS, *np.negative(_SPECIAL_INTEGERS)]
        return np.array(values).astype(draw.type.storage)
    format = draw.format
    reals = [0.0, format.smallest, format.tiny, 0.5, 1.0, 2.0, 3.0, format.max, np.inf]
    return np.array([np.nan, *reals, *np.negative(reals)], draw.type.storage)


def _pairs(first: Draw, second: Draw) -> tuple[np.ndarray, np.ndarray]:
    values = _special_values(first)
    others = np.repeat(values, len(values)) if first.shape == second.shape else values
    others = np.roll(others, first.rng.integers(len(others)))
    return np.resize(values, first.shape), np.resize(others, second.shape)


def _close(first: Draw, second: Draw) -> tuple[np.ndarray, np.ndarray]:
    x = floats("moderate", first) if first.type.is_float else integers("uniform", first)
    met = facing(x, second.shape)
    signed = np.asarray(np.where(second.rng.random(second.shape) < 0.7, met, -met))
    bits = signed.view(f"i{signed.itemsize}")
    steps = second.rng.choice([0, 0, 1, -1, 2], second.shape).astype(bits.dtype)
    return x, np.asarray(bits + steps * (signed != 0)).view(x.dtype)


declare(
    FillRule("pairs", "special values and limits, each paired with every other", pair=_pairs),
    FillRule("close", "a second input that is ± the first, but for its last bits", pair=_close),
)
