"""Operators that divide a tensor by its spread."""

import math
from typing import Any

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.reference.arrays import along
from jaxval.reference.quantization import on_real_values


def channel_axis(layout: str, rank: int) -> int:
    return rank - 1 if layout.endswith("C") else 1


def trailing_axes(axis: int, rank: int) -> Sizes:
    return tuple(range(axis % rank, rank))


def grouped(shape: Sizes, groups: int | None, layout: str) -> tuple[Sizes, Sizes]:
    """`shape` with its channels as (group, member), and the axes that one group then covers."""
    axis = channel_axis(layout, len(shape))
    pair = (groups, shape[axis] // groups) if groups else (shape[axis], 1)
    axes = tuple(i for i in range(1, len(shape) + 1) if i != axis)
    return (*shape[:axis], *pair, *shape[axis + 1 :]), axes


@on_real_values(takes_mixed_precision=True)
def layer_norm(
    x: np.ndarray,
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> np.ndarray:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis` on."""
    return _affine(_standardized(x, trailing_axes(axis, x.ndim), epsilon), scale, bias)


@on_real_values(takes_mixed_precision=True)
def rms_norm(
    x: np.ndarray, scale: np.ndarray | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> np.ndarray:
    """x / sqrt(mean(x^2) + epsilon) * scale, over the axes from `axis` on."""
    return _affine(_over_root_mean_square(x, trailing_axes(axis, x.ndim), epsilon), scale, None)


@on_real_values(takes_mixed_precision=True)
def batch_norm(
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    epsilon: float = 1e-5,
    layout: str = "NHWC",
) -> np.ndarray:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, with one of each for each channel.

    `x` may have any rank: `layout` only says whether its channels come second or last.
    """
    mean, variance, scale, bias = _per_channel(x, layout, mean, variance, scale, bias)
    return _affine((x - mean) / np.sqrt(variance + epsilon), scale, bias)


@on_real_values(takes_mixed_precision=True)
def instance_norm(
    x: np.ndarray,
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    epsilon: float = 1e-5,
    layout: str = "NHWC",
) -> np.ndarray:
    """`group_norm` with a group for each channel."""
    return _affine(_by_group(x, None, epsilon, layout), *_per_channel(x, layout, scale, bias))


@on_real_values(takes_mixed_precision=True)
def group_norm(
    x: np.ndarray,
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    layout: str = "NHWC",
) -> np.ndarray:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, by groups of channels.

    The statistics are over each of `groups` runs of consecutive channels, in each image. `scale`
    and `bias` have an entry for each channel.
    """
    return _affine(_by_group(x, groups, epsilon, layout), *_per_channel(x, layout, scale, bias))


@on_real_values(takes_mixed_precision=True)
def l2_normalize(x: np.ndarray, *, axis: int = -1, epsilon: float = 1e-12) -> np.ndarray:
    """x / max(its Euclidean norm along `axis`, epsilon)."""
    return x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), epsilon)


def _mean(x: np.ndarray, axes: Sizes) -> np.ndarray:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _over_root_mean_square(x: np.ndarray, axes: Sizes, epsilon: float) -> np.ndarray:
    return x / np.sqrt(_mean(x * x, axes) + epsilon)


def _standardized(x: np.ndarray, axes: Sizes, epsilon: float) -> np.ndarray:
    return _over_root_mean_square(x - _mean(x, axes), axes, epsilon)


def _by_group(x: np.ndarray, groups: int | None, epsilon: float, layout: str) -> np.ndarray:
    shape, axes = grouped(x.shape, groups, layout)
    return _standardized(x.reshape(shape), axes, epsilon).reshape(x.shape)


def _per_channel(x: np.ndarray, layout: str, *vectors: np.ndarray | None) -> list[Any]:
    """Each of `vectors`, shaped to broadcast along the channels of `x`. None stays None."""
    axis = channel_axis(layout, x.ndim)
    return [None if each is None else along(axis, each, x.ndim) for each in vectors]


def _affine(y: np.ndarray, scale: np.ndarray | None, bias: np.ndarray | None) -> np.ndarray:
    y = y if scale is None else y * scale
    return y if bias is None else y + bias
