"""Inputs for operators that measure a row and then scale it: softmax, norms and attention."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.cases.code_fills import codes
from jaxval.cases.draw import Draw
from jaxval.cases.float_fills import floats
from jaxval.core.call import Shape, storage_of
from jaxval.core.dtypes import FORMATS, QUANTIZED

CODE_FILLS = ("uniform", "sparse", "centered", "narrow", "high", "saturating", "ties")
SCORE_FILLS = ("normal", "peaks", "negative", "offset", "masked", "flat", "wide", "nan", "distant")
SPREAD_FILLS = ("normal", "offset", "faint", "sparse", "positive", "large", "rows", "nan", "zeros")
ATTENTION_FILLS = (
    "normal",
    "peaks",
    "flat",
    "negative",
    "offset",
    "sparse",
    "rising",
    "large",
    "nan",
)

# The middle and the spread of the scores. exp overflows float32 at 89, and underflows at -104.
_SCORES = {
    "negative": (-200, 2),
    "offset": (200, 2),
    "flat": (0, 0.1),
    "wide": (0, 30),
    "distant": (-2e4, 20),
    "peaks": (-150, 2),
}


def scores(fill: str, draw: Draw) -> Any:
    """For a softmax along `draw.axes`."""
    if draw.dtype in QUANTIZED:
        return codes(fill, draw)
    middle, spread = _SCORES.get(fill, (0, 2))
    values = middle + spread * draw.rng.standard_normal(draw.shape)
    rows = np.moveaxis(values, draw.axes[0], -1)
    if fill == "peaks" and draw.size:
        # A sum of a few terms has a tight bound. One of them is at an end of the row.
        values.flat[draw.scattered(2)] -= middle
        ends = np.resize([-1, -1, 0], (*rows.shape[:-1], 1))
        np.put_along_axis(rows, ends, draw.rng.standard_normal(ends.shape), -1)
    elif fill == "masked":
        first_seen = draw.rng.integers(0, max(draw.terms, 1), (*rows.shape[:-1], 1))
        rows[np.arange(rows.shape[-1]) < first_seen] = -np.inf
    elif fill == "nan" and draw.size:
        draw.planted(values, [np.nan], 0.3)
    return values.astype(storage_of(draw.dtype))


def spread(fill: str, draw: Draw, epsilon_level: float) -> Any:
    """For a norm over `draw.axes`, in which epsilon matters to values of about `epsilon_level`."""
    if draw.dtype in QUANTIZED:
        return codes(fill, draw)
    if fill in ("sparse", "positive", "nan"):
        return floats(fill, draw)
    format, noise = FORMATS[draw.dtype], draw.rng.standard_normal(draw.shape)
    each_row = [1 if axis in draw.axes else size for axis, size in enumerate(draw.shape)]
    if fill == "offset":
        # E[x²] - E[x]² loses the square of this ratio, and the bound only the ratio itself.
        ratio = min(3000, 2 ** (format.precision + 1), 2**19 / draw.terms)
        values = draw.rng.uniform(1.5, 1.9, each_row) * 64 * (1 + noise / ratio)
    elif fill == "rows":
        values = (noise + draw.rng.uniform(-3, 3, each_row)) * 4 ** draw.rng.uniform(
            -3, 3, each_row
        )
    elif fill == "zeros":
        values = noise * draw.rng.integers(0, 2, each_row)
    else:
        faint = max(epsilon_level, 16 * format.tiny, 2.0**-45)
        values = noise * {"faint": faint, "large": min(format.max / 8, 2.0**40)}.get(fill, 1)
    return values.astype(storage_of(draw.dtype))


def attended(fill: str, draw: Draw, shapes: tuple[Shape, ...], scale: float) -> list[np.ndarray]:
    """Queries, keys and values in BHSD, for scores that are multiplied by `scale`."""
    q, k, v = (draw.rng.standard_normal(shape) for shape in shapes)
    keys = k.shape[2]
    if fill in ("negative", "offset", "peaks", "rising"):
        # One feature that all queries share sets the level of each key's score.
        levels = np.linspace(-20, 20, keys) if fill == "rising" else _SCORES[fill][0]
        if fill == "peaks":
            is_peak = draw.rng.random(k.shape[:3]) < 2 / max(keys, 1)
            is_peak[..., [0, -1]] = True
            levels = np.where(is_peak, 0, levels)
        q[..., -1], k[..., -1] = 16, levels / (16 * scale)
    elif fill == "flat":
        # A narrow accumulator rounds like terms the same way. Tied scores keep the bound tight.
        q[:, :, ::2] = 0
        q, v = q / 16, draw.rng.uniform(1, 2, v.shape[3]) + v / 64
    elif fill == "sparse":
        q *= draw.rng.random(q.shape) < 2 / q.shape[3]
    elif fill == "large":
        # Scores past float16's range until they are scaled, and values near its end.
        q[..., -1], k[..., -1], v = 300, 300, v * 2**13
    elif fill == "nan" and q.size:
        replace(draw, shape=q.shape, terms=q.shape[3]).planted(q, [np.nan], 0.2)
    return [x.astype(storage_of(draw.dtype)) for x in (q, k, v)]


def visibility(draw: Draw, shape: Shape, causal: bool) -> np.ndarray:
    """A mask that hides keys at random and in a leading run, but leaves every query one."""
    queries, keys = shape[-2:]
    seen = (draw.rng.random(shape) < 0.7) & (
        np.arange(keys) >= math.ceil(keys * draw.rng.random() ** 2) - 1
    )
    if causal and queries > 1:
        seen[..., np.arange(queries), np.minimum(np.arange(queries), keys - 1)] = True
    else:
        seen[..., 0 if causal else -1] = True
    return seen
