"""Convolutions, pools, resampling and padding."""

import torch.nn.functional as F
from torch import nn

from .entry import NO_HALF, between, distinct, fn, mod

LINE, IMAGE, VOLUME = (2, 4, 13), (2, 4, 7, 9), (1, 2, 5, 6, 7)
GRID = between(-1.3, 1.3, 2, 3, 5, 2)


def unpooled(x):
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(values, indices, 2, output_size=x.shape[-2:])


def warped(x, theta):
    grid = F.affine_grid(theta, [2, 4, 5, 6], align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)


SPECS = {
    "conv1d_dilated": mod(lambda: nn.Conv1d(4, 3, 3, stride=2, padding=3, dilation=2), LINE),
    "conv1d_causal": fn(
        lambda x, w: F.conv1d(x, w, padding=3, groups=4)[..., :13], LINE, (4, 1, 4)
    ),
    "conv2d_groups": mod(lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2), IMAGE),
    "conv2d_multiplier": mod(lambda: nn.Conv2d(4, 8, 3, groups=4, bias=False), IMAGE),
    "conv2d_same_even": mod(
        lambda: nn.Conv2d(4, 3, (2, 4), padding="same", dilation=(3, 1)), IMAGE
    ),
    "conv2d_reflect": mod(
        lambda: nn.Conv2d(4, 3, 3, padding=(1, 2), padding_mode="reflect"), IMAGE
    ),
    "conv1d_circular": mod(lambda: nn.Conv1d(4, 3, 5, padding=2, padding_mode="circular"), LINE),
    "conv2d_unbatched": fn(lambda x, w: F.conv2d(x, w, padding="valid"), IMAGE[1:], (3, 4, 1, 2)),
    "conv3d": mod(lambda: nn.Conv3d(2, 3, (2, 3, 1), (1, 2, 3), 1), VOLUME),
    "transposed1d": mod(lambda: nn.ConvTranspose1d(4, 3, 2, 3, padding=2, dilation=2), LINE),
    "transposed2d": mod(lambda: nn.ConvTranspose2d(4, 6, 3, (2, 3), 1, (1, 2), groups=2), IMAGE),
    "transposed3d": mod(lambda: nn.ConvTranspose3d(2, 1, (1, 2, 3), 2, output_padding=1), VOLUME),
    "max_pool1d": mod(lambda: nn.MaxPool1d(3, 2, 1, dilation=2), distinct(*LINE)),
    "max_pool2d_ceil": mod(lambda: nn.MaxPool2d(2, (2, 3), 1, ceil_mode=True), distinct(*IMAGE)),
    "max_pool2d_indices": mod(lambda: nn.MaxPool2d(3, 2, 1, return_indices=True), distinct(*IMAGE)),
    "max_pool3d": fn(lambda x: F.max_pool3d(x, (2, 3, 2), ceil_mode=True), distinct(*VOLUME)),
    "max_unpool": fn(unpooled, distinct(*IMAGE)),
    "avg_pool1d": fn(lambda x: F.avg_pool1d(x, 4, 3, 2), LINE),
    "avg_pool2d_ceil": mod(lambda: nn.AvgPool2d((3, 4), (4, 2), 1, ceil_mode=True), IMAGE),
    "avg_pool2d_no_pad": mod(lambda: nn.AvgPool2d(4, 2, 1, True, count_include_pad=False), IMAGE),
    "avg_pool2d_divisor": fn(lambda x: F.avg_pool2d(x, (2, 3), divisor_override=5), IMAGE),
    "avg_pool3d": mod(lambda: nn.AvgPool3d(3, 2, 1), VOLUME, dtypes=NO_HALF),
    "adaptive_avg": fn(
        lambda x: tuple(F.adaptive_avg_pool2d(x, s) for s in (1, (3, 4), (9, None))), IMAGE
    ),
    "adaptive_avg3d": mod(lambda: nn.AdaptiveAvgPool3d((2, 4, 3)), VOLUME),
    "adaptive_max": mod(lambda: nn.AdaptiveMaxPool2d((3, 4), True), distinct(*IMAGE)),
    "lp_pool": mod(lambda: nn.LPPool2d(2, 3, 2), IMAGE),
    "nearest": fn(lambda x: (F.interpolate(x, scale_factor=1.7), F.interpolate(x, (4, 11))), IMAGE),
    "nearest_exact": fn(lambda x: F.interpolate(x, 8, mode="nearest-exact"), LINE),
    "linear": fn(lambda x: F.interpolate(x, scale_factor=2.5, mode="linear"), LINE),
    "bilinear": fn(lambda x: F.interpolate(x, (10, 5), mode="bilinear"), IMAGE),
    "bilinear_corners": mod(lambda: nn.UpsamplingBilinear2d(scale_factor=2), IMAGE),
    "bilinear_antialias": fn(
        lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True), IMAGE, dtypes=NO_HALF
    ),
    "bicubic": fn(lambda x: F.interpolate(x, (9, 12), mode="bicubic"), IMAGE),
    "trilinear": fn(lambda x: F.interpolate(x, (7, 4, 9), mode="trilinear"), VOLUME),
    "grid_border": fn(lambda x, g: F.grid_sample(x, g, "bilinear", "border", True), IMAGE, GRID),
    "grid_reflection": fn(
        lambda x, g: F.grid_sample(x, g, "nearest", "reflection", False), IMAGE, GRID
    ),
    "affine_grid": fn(warped, IMAGE, (2, 2, 3)),
    "pad_and_crop": fn(lambda x: F.pad(x, (2, -1, -2, 3), value=1.5), IMAGE),
    "pad_modes": fn(
        lambda x: tuple(F.pad(x, (1, 3, 2, 0), m) for m in ("reflect", "replicate", "circular")),
        IMAGE,
    ),
    "im2col": fn(lambda x: F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=2), IMAGE),
    "col2im": fn(lambda x: F.fold(x, (4, 5), (2, 3)), (2, 12, 9)),
    "pixel_shuffles": fn(lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3)), (1, 8, 3, 6)),
}
