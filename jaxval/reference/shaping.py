"""Operators that rearrange a tensor of any rank. Each finds the source of every output element."""

import numpy as np

from jaxval.core.attributes import Ends, Padding, Sizes
from jaxval.core.quantized import HostTensor
from jaxval.reference.arrays import picked
from jaxval.reference.quantization import on_real_values, padded_with


def pad_shape(x_shape: Sizes, *, padding: Padding, **unused: object) -> Sizes:
    return tuple(size + sum(pair) for size, pair in zip(x_shape, padding))


def pad(
    x: HostTensor, *, padding: Padding, mode: str = "constant", value: float = 0.0
) -> HostTensor:
    """Adds (before, after) cells to every axis, as `numpy.pad` does in the same `mode`.

    `value` is a real number, even if `x` is quantized.
    """
    if mode != "constant":
        sources = [
            _folded(np.arange(-before, size + after), size, mode)
            for size, (before, after) in zip(x.shape, padding)
        ]
        return picked(x, np.ix_(*sources))
    return padded_with(x, dict(enumerate(padding)), value)


def _folded(at: np.ndarray, size: int, mode: str) -> np.ndarray:
    """The cells of an axis that the positions `at` repeat."""
    if mode == "edge" or size <= 1:
        return np.clip(at, 0, max(size - 1, 0))
    if mode == "wrap":
        return at % size
    if mode == "reflect":
        return size - 1 - np.abs(at % (2 * size - 2) - (size - 1))
    return np.minimum(at % (2 * size), (-1 - at) % (2 * size))


def concatenate_shape(*shapes: Sizes, axis: int, **unused: object) -> Sizes:
    shape = list(shapes[0])
    shape[axis] = sum(each[axis] for each in shapes)
    return tuple(shape)


@on_real_values()
def concatenate(*xs: np.ndarray, axis: int) -> np.ndarray:
    """Joins tensors along `axis`. Quantized ones are requantized to `out_qinfo`."""
    return np.concatenate(xs, axis)


def _ranges(x_shape: Sizes, begin: Ends, end: Ends, stride: Sizes | None) -> list[range]:
    parts = list(map(slice, begin, end, stride or [1] * len(begin)))
    parts += [slice(None)] * (len(x_shape) - len(parts))
    return [range(size)[part] for size, part in zip(x_shape, parts)]


def strided_slice_shape(x_shape: Sizes, *, begin: Ends, end: Ends, stride: Sizes | None) -> Sizes:
    return tuple(map(len, _ranges(x_shape, begin, end, stride)))


def strided_slice(
    x: HostTensor, *, begin: Ends, end: Ends, stride: Sizes | None = None
) -> HostTensor:
    """x[begin:end:stride] on each of the leading axes, as Python reads it, None included."""
    ranges = _ranges(x.shape, begin, end, stride)
    return picked(x, np.ix_(*(np.arange(len(r)) * r.step + r.start for r in ranges)))


def axis_order(rank: int, permutation: Sizes | None) -> list[int]:
    return list(range(rank))[::-1] if permutation is None else [i % rank for i in permutation]


def transpose_shape(x_shape: Sizes, *, permutation: Sizes | None) -> Sizes:
    return tuple(x_shape[axis] for axis in axis_order(len(x_shape), permutation))


def transpose(x: HostTensor, *, permutation: Sizes | None = None) -> HostTensor:
    """Axis i of the output is axis permutation[i] of `x`. None reverses the axes."""
    shape = transpose_shape(x.shape, permutation=permutation)
    at = dict(zip(axis_order(x.ndim, permutation), np.indices(shape, sparse=True)))
    return picked(x, [at[axis] for axis in range(x.ndim)])


def tile_shape(x_shape: Sizes, *, repeats: Sizes) -> Sizes:
    return tuple(size * count for size, count in zip(x_shape, repeats))


def tile(x: HostTensor, *, repeats: Sizes) -> HostTensor:
    """Lays `repeats[i]` copies of `x` side by side along each axis i."""
    at = np.indices(tile_shape(x.shape, repeats=repeats), sparse=True)
    return picked(x, [each % size for each, size in zip(at, x.shape)])


def reverse(x: HostTensor, *, axes: Sizes) -> HostTensor:
    """Reverses the order of the elements along `axes`."""
    at = list(np.indices(x.shape, sparse=True))
    for axis in axes:
        at[axis] = x.shape[axis] - 1 - at[axis]
    return picked(x, at)
