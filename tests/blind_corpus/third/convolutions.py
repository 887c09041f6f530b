"""Faults in convolutions."""

import numpy as np

from tests.blind_corpus.second.kit import F16, F32, SAME, Faults, call, drawn, rounded, wide
from tests.blind_corpus.third.common import (
    channels_last,
    in_layout,
    in_turn,
    is_padded,
    narrow_sum,
    updated,
)

FAULTS = Faults()
add = FAULTS.add


def hwio(op, w):
    return w if op.layout == "NHWC" else w.transpose(2, 3, 1, 0)


@add("conv2d", "shape", F32, call((1, 7, 7, 32), (3, 3, 32, 32), padding=SAME))
def winograd_drops_odd_corner(op, x, w, bias=None):
    """Winograd's right and bottom edge loops each leave the odd corner tile to the other."""
    kh, kw, inputs, outputs = hwio(op, w).shape
    is_dense = (op.stride, op.dilation, op.groups) == ((1, 1), (1, 1), 1)
    if is_dense and kh == kw == 3 and min(inputs, outputs) >= 16:
        y = op(x, w, bias).copy()
        image = channels_last(op, y)
        if image.shape[1] % 2 and image.shape[2] % 2:
            image[:, -1, -1] = 0
        return y


@add("conv2d", "shape", F32, call((1, 6, 6, 512), (3, 3, 512, 8), (8,)))
def im2col_adds_bias_per_slab(op, x, w, bias=None):
    """Patches too long for the L2 cache are cut into slabs, and each slab adds the bias."""
    slabs = -(-np.prod(hwio(op, w).shape[:3]) // 2048)
    if bias is not None and slabs > 1:
        return op(x, w, bias * int(slabs))


@add("conv2d", "attribute", F32, call((1, 9, 9, 4), (3, 3, 1, 8), groups=4, stride=(2, 2)))
def strided_depthwise_multiplier_order(op, x, w, bias=None):
    """The strided depthwise kernel reads filters multiplier first, the other channel first."""
    channels = channels_last(op, x).shape[-1]
    if op.groups in (None, channels) and min(op.stride) > 1:
        order = np.arange(hwio(op, w).shape[3]).reshape(-1, channels).T.ravel()
        return op(x, w.take(order, 3 if op.layout == "NHWC" else 0), bias)


@add(
    "conv2d",
    "attribute",
    F32,
    call((1, 12, 12, 4), (3, 3, 4, 4), dilation=(2, 2), padding=((1, 2), (1, 2))),
)
def atrous_mirrors_uneven_padding(op, x, w, bias=None):
    """Dilation goes through space-to-batch, which is handed the padding as (after, before)."""
    if min(op.dilation) > 1 and op.stride == (1, 1):
        return op(x, w, bias, padding=tuple(pair[::-1] for pair in op.padding))


@add(
    "conv2d",
    "values",
    F32,
    call((1, 6, 6, 4), drawn((3, 3, 4, 8), lambda z: z * (np.arange(8) % 3 > 0)), (8,)),
)
def pruned_filter_loses_bias(op, x, w, bias=None):
    """Filters that pruning has zeroed are dropped while packing, and their bias with them."""
    if bias is not None:
        return op(x, w, np.where(hwio(op, w).any((0, 1, 2)), bias, 0))


@add("conv2d", "precision", F16, call((1, 10, 10, 16), drawn((7, 7, 1, 16), np.abs), groups=16))
def large_depthwise_sums_in_half(op, x, w, bias=None):
    """The generic depthwise kernel, for windows past 5 by 5, keeps its accumulator in float16."""
    kh, kw, inputs, _ = hwio(op, w).shape
    if inputs == 1 and op.groups != 1 and 25 < kh * kw <= 1024:

        def tap(place):
            one = np.zeros_like(w)
            hwio(op, one)[place] = hwio(op, w)[place]
            return op(x, one, bias if place == (0, 0) else None)

        if op.activation is None and np.isfinite(x).all():
            return narrow_sum(map(tap, np.ndindex(kh, kw)), F16)


_packed = {}


@add("conv2d", "memory", F32, updated(1, (1, 6, 6, 8), (3, 3, 8, 8)))
def packed_filters_outlive_update(op, x, w, bias=None):
    """Filters are packed once for each tensor, so a step of the optimizer goes unseen."""
    if _packed.get("source") is not w:
        _packed.update(source=w, filters=w.copy())
    return op(x, _packed["filters"], bias)


_workspace = {}


@add(
    "conv2d",
    "memory",
    F32,
    in_turn(
        call((1, 10, 10, 4), (3, 3, 4, 4), padding=SAME),
        call((1, 8, 8, 4), (5, 5, 4, 4), padding=((2, 2), (2, 2))),
    ),
)
def padded_workspace_keeps_border(op, x, w, bias=None):
    """The padded copy is zeroed when its shape changes, not when its border does."""
    if is_padded(op):
        image = channels_last(op, x)
        fresh = np.pad(image, ((0, 0), *op.padding, (0, 0)))
        if "image" not in _workspace or _workspace["image"].shape != fresh.shape:
            _workspace["image"] = fresh
        (top, _), (left, _) = op.padding
        _workspace["image"][:, top : top + image.shape[1], left : left + image.shape[2]] = image
        if not np.array_equal(_workspace["image"], fresh, equal_nan=True):
            return op(in_layout(op, _workspace["image"]), w, bias, padding=((0, 0), (0, 0)))


@add("conv3d", "shape", F32, call((1, 40, 5, 5, 2), (3, 3, 3, 2, 4)))
def long_clip_loses_halo(op, x, w, bias=None):
    """A clip is convolved 32 output frames at a time, and the first chunk has no halo."""
    depth = op.layout.index("D")
    y = op(x, w, bias).copy()
    if y.shape[depth] > 32:
        cut = x.copy()
        np.moveaxis(cut, depth, 0)[32 * op.stride[0] :] = 0
        np.moveaxis(y, depth, 0)[:32] = np.moveaxis(op(cut, w, bias), depth, 0)[:32]
    return y


@add(
    "conv3d",
    "attribute",
    F32,
    call((1, 8, 6, 6, 2), (3, 1, 1, 2, 4), padding=((2, 0), (0, 0), (0, 0))),
)
def temporal_conv_centres_causal_padding(op, x, w, bias=None):
    """A k by 1 by 1 filter goes to a 1-D kernel that splits the total padding evenly."""
    if (w.shape[1:3] if op.layout == "NDHWC" else w.shape[3:]) == (1, 1):
        total = sum(op.padding[0])
        return op(x, w, bias, padding=((total // 2, total - total // 2), *op.padding[1:]))


@add(
    "conv_transpose2d",
    "attribute",
    F32,
    call((1, 5, 5, 4), (3, 3, 4, 4), stride=(2, 2), padding=SAME, output_padding=(1, 1)),
)
def output_padding_appends_zeros(op, x, w, bias=None):
    """Output padding is appended as zeros, though the cropped rows had contributions."""
    if any(op.output_padding):
        y = op(x, w, bias).copy()
        image = channels_last(op, y)
        image[:, image.shape[1] - op.output_padding[0] :] = 0
        image[:, :, image.shape[2] - op.output_padding[1] :] = 0
        return y


@add("conv_transpose2d", "shape", F32, call((1, 4, 4, 8), (4, 4, 3, 8), stride=(4, 4)))
def patch_upsampler_transposes_patch(op, x, w, bias=None):
    """A window equal to its stride is a GEMM and a shuffle; past 2 by 2 it swaps the offsets."""
    axes = (0, 1) if op.layout == "NHWC" else (2, 3)
    kh, kw = (w.shape[axis] for axis in axes)
    if op.stride == (kh, kw) and kh == kw > 2 and op.dilation == (1, 1):
        return op(x, w.swapaxes(*axes), bias)


@add(
    "conv_transpose2d",
    "precision",
    F16,
    call(
        drawn((1, 3, 3, 64), lambda z: 40 + z),
        drawn((2, 2, 2, 64), lambda z: 26 + z),
        [-30000.0, -30000.0],
        stride=(2, 2),
    ),
)
def deconv_stores_before_bias(op, x, w, bias=None):
    """Sums are stored as float16 before a second pass adds the bias that would centre them."""
    if bias is not None and op.activation is None:
        return in_layout(op, channels_last(op, rounded(op(x, w), F16)) + wide(bias))
