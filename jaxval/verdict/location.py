"""Where the wrong elements of an output lie: in words, and as a picture that fits in a result."""

import math

import numpy as np

from jaxval.core.attributes import spatial_axes
from jaxval.core.result import Picture

_NOUNS = {
    "N": ("batch", "batches"),
    "C": ("channel", "channels"),
    "D": ("depth slice", "depth slices"),
    "H": ("row", "rows"),
    "W": ("column", "columns"),
}
# A pattern is named only if errors strewn at random would show it less often than this.
_CHANCE = 0.02
_DEEPEST_BORDER = 3
_BINS, _ROWS = 32, 16
# The mask is read in pieces, since the indices of its wrong elements take far more memory than it.
_CHUNK = 2**20


def describe_location(wrong: np.ndarray, layout: str | None, names: tuple[str, ...] = ()) -> str:
    """`names` has one for each axis, if any axis has a name."""
    count = int(np.count_nonzero(wrong))
    if count == wrong.size:
        return "everywhere"
    is_image = layout and layout.startswith("N") and len(layout) == wrong.ndim
    axes = layout if is_image else None

    def is_telling(share: float) -> bool:
        """Whether it is unlikely that every error lies in this `share` of the elements."""
        return share < 1 and (count * math.log(share) < math.log(_CHANCE))

    places = []
    for axis, size in enumerate(wrong.shape):
        others = tuple(i for i in range(wrong.ndim) if i != axis)
        hit = np.flatnonzero(wrong.any(others)).tolist()
        if is_telling((hit[-1] - hit[0] + 1) / size):
            nouns = _NOUNS.get(axes[axis]) if axes else None
            name = names[axis] if names else ""
            places.append(_stretch(hit[0], hit[-1], size, nouns, name or f"axis {axis}"))
    border = axes and _border(wrong, spatial_axes(axes))
    if border and is_telling(border[1]):
        return " and ".join([f"all on the border, {border[0]} deep", *(f"in {p}" for p in places)])
    if places:
        return "all in " + " and ".join(places)
    first = int(np.argmax(wrong))
    if is_telling(1 - first / wrong.size) and count > (wrong.size - first) / 2:
        return f"all in the last {wrong.size - first} elements"
    return "scattered"


def _stretch(first: int, last: int, size: int, nouns: tuple[str, str] | None, name: str) -> str:
    """The indices from `first` to `last` of an axis, in words."""
    one, many = nouns or ("index", "indices")
    suffix = "" if nouns else f" of {name}"
    if first == 0 or last == size - 1:
        amount = one if first == last else f"{last - first + 1} {many}"
        return f"the {'first' if first == 0 else 'last'} {amount}{suffix}"
    return f"{one} {first}{suffix}" if first == last else f"{many} {first} to {last}{suffix}"


def _border(wrong: np.ndarray, axes: tuple[int, ...]) -> tuple[int, float] | None:
    """The depth of the thinnest border that holds every error, and its share of the elements."""
    for depth in range(1, _DEEPEST_BORDER + 1):
        inner = [
            slice(depth, -depth) if i in axes and n > 1 else slice(None)
            for i, n in enumerate(wrong.shape)
        ]
        interior = wrong[tuple(inner)]
        if interior.size and not interior.any():
            return (depth, 1 - interior.size / wrong.size) if interior.size < wrong.size else None
    return None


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
