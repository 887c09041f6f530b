"""Operators that divide a tensor by its spread."""

import math
from typing import Any

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.core.quantized import QuantInfo
from jaxval.reference.arrays import Tensor, along, quietly, widened
from jaxval.reference.quantization import real, stored_like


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


@quietly
def layer_norm(
    x: Tensor,
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis` on."""
    y = _standardized(real(x), trailing_axes(axis, x.ndim), epsilon)
    return stored_like(x, _affine(y, scale, bias), out_qinfo)


@quietly
def rms_norm(
    x: Tensor,
    scale: np.ndarray | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + epsilon) * scale, over the axes from `axis` on."""
    y = _over_root_mean_square(real(x), trailing_axes(axis, x.ndim), epsilon)
    return stored_like(x, _affine(y, scale, None), out_qinfo)


@quietly
def batch_norm(
    x: Tensor,
    mean: np.ndarray,
    variance: np.ndarray,
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    epsilon: float = 1e-5,
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """Normalizes each channel by the given statistics. `layout` places the channels in any rank."""
    mean_, variance_, *affine = _per_channel(x, layout, mean, variance, scale, bias)
    y = (real(x) - mean_) / np.sqrt(variance_ + epsilon)
    return stored_like(x, _affine(y, *affine), out_qinfo)


@quietly
def instance_norm(
    x: Tensor,
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    epsilon: float = 1e-5,
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """`group_norm` with a group for each channel."""
    return stored_like(x, _by_group(x, scale, bias, None, epsilon, layout), out_qinfo)


@quietly
def group_norm(
    x: Tensor,
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """Normalizes each group of consecutive channels of each image. `scale` is for each channel."""
    return stored_like(x, _by_group(x, scale, bias, groups, epsilon, layout), out_qinfo)


@quietly
def l2_normalize(
    x: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-12,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """x / max(its Euclidean norm along `axis`, epsilon)."""
    values = real(x)
    norm = np.linalg.norm(values, axis=axis, keepdims=True)
    return stored_like(x, values / np.maximum(norm, epsilon), out_qinfo)


def _mean(x: np.ndarray, axes: Sizes) -> np.ndarray:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _over_root_mean_square(x: np.ndarray, axes: Sizes, epsilon: float) -> np.ndarray:
    return x / np.sqrt(_mean(x * x, axes) + epsilon)


def _standardized(x: np.ndarray, axes: Sizes, epsilon: float) -> np.ndarray:
    return _over_root_mean_square(x - _mean(x, axes), axes, epsilon)


def _by_group(
    x: Tensor, scale: Any, bias: Any, groups: int | None, epsilon: float, layout: str
) -> np.ndarray:
    shape, axes = grouped(x.shape, groups, layout)
    y = _standardized(real(x).reshape(shape), axes, epsilon).reshape(x.shape)
    return _affine(y, *_per_channel(x, layout, scale, bias))


def _per_channel(x: Tensor, layout: str, *vectors: Any) -> list[Any]:
    axis = channel_axis(layout, x.ndim)
    return [None if each is None else along(axis, widened(each), x.ndim) for each in vectors]


def _affine(y: np.ndarray, scale: Any, bias: Any) -> np.ndarray:
    y = y if scale is None else y * widened(scale)
    return y if bias is None else y + widened(bias)
