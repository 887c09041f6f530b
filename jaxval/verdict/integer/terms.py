"""The factors of every term of a convolution or a matrix product, laid out alike for both."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxval.core.attributes import Attrs, spatial_axes, weight_layout
from jaxval.core.call import Shape
from jaxval.reference.windows import slides_over, window_view


class Terms(NamedTuple):
    """A batch of products. In each, every filter is summed against every row."""

    rows: np.ndarray
    """(batch, *terms, *rows). A view, since the windows of a convolution overlap."""
    filters: np.ndarray
    """(batch, filters, *terms), where the terms are any taps and then the channels."""
    places: np.ndarray
    """For each element of the flattened output, its flat index in (batch, filters, *rows)."""

    @property
    def shape(self) -> Shape:
        """Of the terms of one sum."""
        return self.filters.shape[2:]

    @property
    def sums_shape(self) -> Shape:
        return *self.filters.shape[:2], *self.rows.shape[1 + len(self.shape) :]

    def of_element(self, element: int) -> "Terms":
        """Those of one element of the flattened output."""
        indices = np.unravel_index(self.places[element], self.sums_shape)
        batch, filter, *row = (slice(i, i + 1) for i in indices)
        whole = [slice(None)] * len(self.shape)
        return Terms(self.rows[batch, *whole, *row], self.filters[batch, filter], np.zeros(1, int))


def of_convolution(x: np.ndarray, w: np.ndarray, attrs: Attrs) -> Terms:
    """The groups are the batch. Padding reads as 0."""
    layout, order = attrs["layout"], weight_layout(attrs["layout"])
    channel, tap_axes = layout.index("C"), spatial_axes(order)
    w = w.transpose(order.index("O"), *tap_axes, order.index("I"))
    groups = x.shape[channel] // w.shape[-1]
    windows = window_view(x, slides_over(x.shape, w.shape[1:-1], **attrs))
    windows = np.moveaxis(windows, [channel, *range(x.ndim, windows.ndim)], range(w.ndim - 1))
    grouped = windows.reshape(groups, -1, *windows.shape[1:])
    cells = windows.shape[w.ndim - 1 :]
    places = np.moveaxis(_numbered((len(w), *cells)), 0, channel).ravel()
    rows = np.moveaxis(grouped, 1, w.ndim - 1)
    return Terms(rows, w.reshape(groups, -1, *w.shape[1:]), places)


def of_matmul(a: np.ndarray, b: np.ndarray, attrs: Attrs) -> Terms:
    a = a.swapaxes(-1, -2) if attrs["transpose_a"] else a
    b = b[None] if b.ndim == 1 else b if attrs["transpose_b"] else b.swapaxes(-1, -2)
    # Where one matrix serves every row, it need not be repeated.
    a = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else np.atleast_2d(a)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(x, batch + x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (a, b))
    places = _numbered((*b.shape[:2], a.shape[1])).swapaxes(1, 2).ravel()
    return Terms(a.swapaxes(1, 2), b, places)


def of_layer(x: np.ndarray, w: np.ndarray, attrs: Attrs) -> Terms:
    return of_matmul(x, w, {"transpose_a": False, "transpose_b": True})


def orders(shape: Shape) -> Iterator[np.ndarray]:
    """The flat indices of the terms, as runs that kernels take two at a time."""
    indices = _numbered(shape)
    yield indices.reshape(1, -1)  # a row of im2col, with the channels last
    if shape[-1] not in (1, indices.size):
        yield np.moveaxis(indices, -1, 0).reshape(1, -1)  # the same with the channels first
        if shape[-1] % 2:
            yield indices.reshape(-1, shape[-1])  # one tap at a time
    if len(shape) > 1 and shape[0] < math.prod(shape[:-1]) and math.prod(shape[-2:]) % 2:
        yield indices.reshape(-1, math.prod(shape[-2:]))  # one row of the window at a time


def _numbered(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)
