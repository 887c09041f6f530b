"""Boils the mask of wrong elements down to a picture that fits in a result."""

import numpy as np

from jaxval.core.result import Picture

_BINS, _ROWS = 32, 16
# The mask is read in pieces, since the indices of its wrong elements take far more memory than it.
_CHUNK = 2**20


def picture_of(wrong: np.ndarray, layout: str | None, axis_names: tuple[str, ...] = ()) -> Picture:
    # A scalar or a vector gets leading axes of size 1, which the picture leaves out again.
    shape = (1,) * (2 - wrong.ndim) + wrong.shape
    names = tuple(layout) if layout and len(layout) == len(shape) else ()
    given, numbers = dict(enumerate(axis_names)), range(wrong.ndim - len(shape), wrong.ndim)
    names = names or tuple(given.get(i) or f"axis {i}" for i in numbers)
    # An image's own axes if it has them, and otherwise the last two that are longer than 1.
    ranked = sorted(range(len(shape)), key=lambda i: (shape[i] > 1, names[i] in ("H", "W"), i))
    down, across = sorted(ranked[-2:])
    bins = [min(size, _ROWS if axis == down else _BINS) for axis, size in enumerate(shape)]
    counts = [np.zeros(n) for n in bins]
    plane = np.zeros(bins[down] * bins[across])
    for start in range(0, wrong.size, _CHUNK):
        index = np.unravel_index(start + np.flatnonzero(wrong.flat[start : start + _CHUNK]), shape)
        binned = [i * n // size for i, n, size in zip(index, bins, shape)]
        for count, each in zip(counts, binned):
            count += np.bincount(each, minlength=count.size)
        plane += np.bincount(binned[down] * bins[across] + binned[across], minlength=plane.size)
    # The share of its axis that each bin covers.
    spans = [np.diff(-(-np.arange(n + 1) * size // n)) / size for n, size in zip(bins, shape)]
    density = plane.reshape(bins[down], -1) / np.outer(spans[down], spans[across]) / wrong.size
    strips = [_digits(count / span / wrong.size) for count, span in zip(counts, spans)]
    axes = tuple(zip(names, shape, strips))[len(shape) - wrong.ndim :]
    if min(shape[down], shape[across]) == 1:
        return Picture(axes, "", ())
    return Picture(axes, f"{names[down]} by {names[across]}", tuple(map(_digits, density)))


def _digits(density: np.ndarray) -> str:
    """0 only where nothing is wrong, so that a single element still shows."""
    return "".join(map(str, np.minimum(np.ceil(density * 9), 9).astype(int)))
