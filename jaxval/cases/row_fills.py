"""Fills for operators that measure a row and then scale it: softmax, attention and the norms."""

import math
from dataclasses import replace

import numpy as np

from jaxval.cases.draw import Draw
from jaxval.cases.float_fills import floats
from jaxval.cases.registry import FillRule, Mix, declare, find, float_fill
from jaxval.core.call import Shape

SCORE_SPREAD = 2.0
"""The deviation of ordinary scores, at which a few in each row have most of the weight."""
# float32's exp overflows at 89 and underflows at -104, so these need the maximum taken off.
_RAISED, _DEEP, _BELOW_PEAKS = 200, -200, -150
# The feature that all queries share, and by which a key sets the level of its scores.
_ANCHOR = 16
# Kernels stand in for minus infinity with -10^4 to -10^6. Further down, float32 blurs the scores.
_ABYSS, _ONE_ROW_DEEPER = -1.3e5, 16
TOWERING = 2.0**15
"""The products of a few such features pass 10^9, which is what many kernels take off to mask."""


def attended(fill: str, draw: Draw, shapes: list[Shape], scale: float) -> list[np.ndarray]:
    """Queries, keys and values in BHSD, for scores that are multiplied by `scale`."""
    rule = find(fill)
    if rule.attention is None:
        draws = (replace(draw, shape=shape, terms=shapes[0][3]) for shape in shapes)
        return list(map(floats, rule.parts, draws))
    q, k, v = (draw.rng.standard_normal(shape) for shape in shapes)
    rule.attention(draw, q, k, v, scale)
    return [x.astype(draw.type.storage) for x in (q, k, v)]


def raise_hidden(q: np.ndarray, k: np.ndarray, sees_last: np.ndarray) -> None:
    """Gives the last key a towering score, for each query (BHS) that does not see it."""
    half = q.shape[3] // 2
    q[..., half:] = np.where(sees_last, 0, TOWERING)[..., None]
    k[..., half:] = 0
    k[:, :, -1, half:] = TOWERING


def visibility(draw: Draw, causal: bool) -> np.ndarray:
    """Keys are hidden at random and in a leading run, or outside a band. Every query sees one."""
    queries, keys = draw.shape[-2:]
    seen = draw.rng.random(draw.shape) < 0.7
    seen &= np.arange(keys) >= math.ceil(keys * draw.rng.random() ** 2) - 1
    if queries > 1 and draw.rng.random() < 1 / 3:  # a sliding window
        behind = np.arange(queries)[:, None] - np.arange(keys)
        seen[...] = np.abs(behind) <= draw.rng.integers(1, 2 + keys // 4)
    if causal and queries > 1:
        seen[..., np.arange(queries), np.minimum(np.arange(queries), keys - 1)] = True
    else:
        seen[..., 0 if causal else -1] = True
    return seen


def additive(seen: np.ndarray, draw: Draw) -> np.ndarray:
    """A mask of floats: a bias for each key that is `seen`, and -inf for the others."""
    bias = SCORE_SPREAD * draw.rng.standard_normal(seen.shape)
    return np.where(seen, bias, -np.inf).astype(draw.type.storage)


def _rows(draw: Draw, values: np.ndarray) -> np.ndarray:
    """A view of `values` with the axis of a softmax last."""
    return np.moveaxis(values, draw.axes[0], -1) if draw.axes else values


def _set_levels(q: np.ndarray, k: np.ndarray, levels: np.ndarray | float, scale: float) -> None:
    """Moves the scores of each key to its level."""
    q[..., -1], k[..., -1] = _ANCHOR, levels / (_ANCHOR * scale)


def _peaks(draw: Draw) -> np.ndarray:
    """A sum of a few terms has a tight bound. One of them is at an end of the row."""
    values = _BELOW_PEAKS + SCORE_SPREAD * draw.normal()
    values.flat[draw.scattered(2)] -= _BELOW_PEAKS
    rows = _rows(draw, values)
    ends = np.resize([-1, -1, 0], (*rows.shape[:-1], 1))
    np.put_along_axis(rows, ends, draw.rng.standard_normal(ends.shape), -1)
    return values


def _peaked_keys(draw: Draw, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> None:
    is_peak = draw.rng.random(k.shape[:3]) < 2 / max(k.shape[2], 1)
    is_peak[..., [0, -1]] = True
    _set_levels(q, k, np.where(is_peak, 0, _BELOW_PEAKS), scale)


def _idle_queries(draw: Draw, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> None:
    """A narrow accumulator rounds like terms the same way. Tied scores keep the bound tight."""
    q[:, :, ::2] = 0
    q /= 16
    v[...] = draw.rng.uniform(1, 2, v.shape[3]) + v / 64


def _rising_keys(draw: Draw, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> None:
    """The running maximum of an online softmax keeps moving."""
    _set_levels(q, k, np.linspace(-20, 20, k.shape[2]), scale)


def _abyss(draw: Draw) -> np.ndarray:
    values = _ABYSS + SCORE_SPREAD * draw.normal()
    has_rows = math.prod(draw.whole_shape) > _ONE_ROW_DEEPER * _rows(draw, values).shape[-1]
    if has_rows and -1 in draw.ends:
        _rows(draw, values)[(-1,) * (values.ndim - 1)] *= _ONE_ROW_DEEPER
    return np.maximum(values, -0.95 * draw.format.max)


def _sunken_keys(draw: Draw, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> None:
    anchor = 32 * _ANCHOR
    q[..., -1], k[..., -1] = anchor, max(_ABYSS / (anchor * scale), -TOWERING)
    if math.prod(q.shape[:3]) > _ONE_ROW_DEEPER:
        q[0, 0, 0, -1] *= _ONE_ROW_DEEPER


def _large_scores(draw: Draw, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> None:
    # float16 ends at 65,504: below 300², and at 8 times 2^13.
    q[..., -1] = k[..., -1] = 300
    v *= 2**13


declare(
    FillRule(
        "peaks",
        "scores near -150, with a few near zero in each row",
        _peaks,
        attention=_peaked_keys,
    ),
    FillRule(
        "flat",
        "scores that are nearly equal",
        lambda draw: 0.1 * draw.normal(),
        attention=_idle_queries,
    ),
    FillRule(
        "deep",
        "scores near -200",
        lambda draw: _DEEP + SCORE_SPREAD * draw.normal(),
        mix=Mix("deep", "positive"),
        attention=lambda draw, q, k, v, scale: _set_levels(q, k, _DEEP, scale),
    ),
    FillRule(
        "raised",
        "scores near 200",
        lambda draw: _RAISED + SCORE_SPREAD * draw.normal(),
        attention=lambda draw, q, k, v, scale: _set_levels(q, k, _RAISED, scale),
    ),
    FillRule("wide", "scores that differ widely within a row", lambda draw: 30 * draw.normal()),
    FillRule("distant", "scores near -20,000", lambda draw: -2e4 + 20 * draw.normal()),
    FillRule(
        "abyss",
        "scores below -100,000, or as low as the dtype goes",
        _abyss,
        attention=_sunken_keys,
    ),
    FillRule(
        "towering",
        "scores past 10^9 where they are masked",
        mix=Mix("high_columns", "one_high_row"),
    ),
    FillRule("rising", "scores that rise along each row", attention=_rising_keys),
    FillRule(
        "large_scores",
        "scores past float16's range until they are scaled, and values near its end",
        attention=_large_scores,
    ),
)


@float_fill("masked", "scores with a run of -inf at the start of each row")
def _masked(draw: Draw) -> np.ndarray:
    values = SCORE_SPREAD * draw.normal()
    rows = _rows(draw, values)
    first_seen = draw.rng.integers(0, rows.shape[-1], (*rows.shape[:-1], 1))
    rows[np.arange(rows.shape[-1]) < first_seen] = -np.inf
    return values


def _each_row(draw: Draw) -> list[int]:
    """The shape of one number for each row of a norm."""
    over = draw.axes or (len(draw.shape) - 1,)
    return [1 if axis in over else size for axis, size in enumerate(draw.shape)]


@float_fill("offset_rows", "rows that each vary very little around a mean of about 100")
def _offset_rows(draw: Draw) -> np.ndarray:
    # The ratio of the mean to the deviation. E[x²] - E[x]² loses its square, and the bound only
    # the ratio itself. The dtype must still hold the deviation, and a long sum must not blur it.
    ratio = min(3000, 2 ** (draw.format.precision + 1), 2**19 / draw.terms)
    noise = draw.normal()
    return draw.rng.uniform(1.5, 1.9, _each_row(draw)) * 64 * (1 + noise / ratio)


@float_fill("rows", "rows that each have a scale and a mean of their own")
def _own_rows(draw: Draw) -> np.ndarray:
    shifted = draw.normal() + draw.rng.uniform(-3, 3, _each_row(draw))
    return shifted * 4 ** draw.rng.uniform(-3, 3, _each_row(draw))


@float_fill("zeros", "normal values, with about half of the rows all zeros")
def _zeros(draw: Draw) -> np.ndarray:
    return draw.normal() * draw.rng.integers(0, 2, _each_row(draw))


@float_fill("faint", "values so small that epsilon matters")
def _faint(draw: Draw) -> np.ndarray:
    # The values stay normal in their dtype, and their squares in float32.
    return draw.normal() * max(draw.epsilon_level, 16 * draw.format.tiny, 2.0**-45)


@float_fill("large_squares", "values whose squares overflow float16, but not float32")
def _large_squares(draw: Draw) -> np.ndarray:
    return draw.normal() * min(draw.format.max / 8, 2.0**40)
