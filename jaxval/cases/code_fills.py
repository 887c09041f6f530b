"""Integer and quantized inputs, and output quantizations that make the outputs span the codes."""

import math

import numpy as np

from jaxval.cases.draw import Draw
from jaxval.core.call import storage_of
from jaxval.core.dtypes import code_range
from jaxval.core.quantized import QArray, QuantInfo

_SCALE_LIMITS = (2.0**-100, 2.0**100)
# The share of the results' range that the codes cover. The second takes them past 16 bits.
_STRETCHES = {"saturating": 0.3, "overflowing": 2.0**-10}


def integers(fill: str, draw: Draw) -> np.ndarray:
    """`uniform` over the whole type, `small`, or at the `limits` of it and of narrower ones."""
    storage = storage_of(draw.dtype)
    low, high = (-9, 9) if fill == "small" else code_range(storage)
    if fill != "limits":
        return np.asarray(draw.rng.integers(low, high, draw.shape, storage, endpoint=True))
    edges = [low, low + 1, high, 0, -1, 2**24 + 1, -(2**24) - 1, 2**15, -(2**15) - 1, 2**16 + 1]
    return np.resize(edges, draw.shape).astype(storage)


def codes(fill: str, draw: Draw) -> QArray:
    """Codes and quantization for `fill`. Some fills differ only in `fitted_qinfo`."""
    rng, storage = draw.rng, storage_of(draw.dtype)
    low, high = code_range(storage)
    middle = (low + high + 1) // 2
    zero = int(rng.integers(low + 32, high - 31))
    first, last = low, high
    if fill == "high":
        zero, first = low + int(rng.integers(4)), high - 40
    elif fill == "low":
        zero, last = high - int(rng.integers(4)), low + 40
    elif fill == "narrow":
        first, last = zero - 3, zero + 3
    elif fill == "outside":
        zero = int(
            rng.choice([low - rng.integers(1, 40), high + rng.integers(1, 40)], p=[0.8, 0.2])
        )
    elif fill == "centered":
        zero = middle + int(rng.integers(-3, 4))
        first, last = zero - 120, zero + 120
    values = np.asarray(rng.integers(first, last + 1, draw.shape, np.int16))
    if draw.size:
        values = _arranged(fill, draw, values, zero)
    scale = max(map(abs, draw.span)) / 128 * 2 ** rng.uniform(-4, 0.5)
    if fill in ("centered", "ties"):
        # A power of two makes sums exact and lands results on ties.
        scale = 2.0 ** round(math.log2(scale))
    return QArray(values.astype(storage), QuantInfo(scale, zero))


def _arranged(fill: str, draw: Draw, values: np.ndarray, zero: int) -> np.ndarray:
    low, high = code_range(storage_of(draw.dtype))
    if fill == "sparse":
        sparse = np.full(draw.shape, zero)
        at = draw.scattered(2)
        sparse.flat[at] = values.flat[at]
        sparse.flat[[0, -1]] = high - 1
        return sparse
    if fill == "extremes":
        return np.where(draw.signs() > 0, high, low)
    if fill == "low" and draw.terms > 1:
        values.reshape(-1)[: draw.size // 3] = low
    if fill == "centered" and draw.axes and draw.terms > 256:
        return zero + draw.balanced(values - zero, draw.terms // 32)
    return values


def fitted_qinfo(fill: str, real: np.ndarray, x: QuantInfo, draw: Draw) -> QuantInfo:
    """An output quantization for the `real` results of an operator whose input has `x`."""
    rng = draw.rng
    low, high = code_range(storage_of(draw.dtype))
    finite = real[np.isfinite(real)]
    if fill == "same" or not finite.any():
        return x
    if fill == "shifted":
        return QuantInfo(x.scale, x.zero_point + int(rng.choice([-1, 1]) * rng.integers(1, 30)))
    # A few huge results must not squeeze all the others into one code.
    sample = np.sort(np.abs(finite[:: finite.size // 256 + 1]))
    reach = 8 * sample[len(sample) * 9 // 10] or np.inf
    bottom, top = max(min(finite.min(), 0), -reach), min(max(finite.max(), 0), reach)
    stretch = _STRETCHES.get(fill) or 2 ** rng.uniform(0.05, 0.5)
    scale = float(np.clip((top - bottom) * stretch / (high - low), *_SCALE_LIMITS))
    if fill == "coarse":
        scale *= 2 ** rng.uniform(1, 4)
    if fill == "ties":
        scale = 2.0 ** (math.ceil(math.log2(scale)) + int(rng.integers(2)))
    zero = round((low + high) / 2 - (top + bottom) / 2 / scale + rng.uniform(-3, 3))
    return QuantInfo(scale, min(max(zero, low), high))
