"""Pooling and resizing."""

import numpy as np

from jaxval import QArray
from tests.blind_corpus.first.build import (
    BF16,
    F16,
    F32,
    S8,
    SAME,
    U8,
    as_codes,
    call,
    codes,
    fault,
    wide,
)


@fault(
    "shape",
    "pool2d",
    F16,
    call((1, 56, 56, 64), window=(3, 3), stride=(2, 2), padding=SAME),
    kind="max",
)
def stem_pool_pads_with_zero(op, x, *, window, stride, padding):
    """The 3x3, stride 2 path for whole vectors was written for inputs that follow a ReLU."""
    if window == (3, 3) and stride == (2, 2) and x.shape[3] % 8 == 0:
        return op(np.pad(x, ((0, 0), *padding, (0, 0))), padding=((0, 0), (0, 0)))


@fault(
    "attribute",
    "pool2d",
    F32,
    call(
        (1, 28, 28, 8),
        window=(3, 3),
        stride=(2, 2),
        padding=SAME,
        exclude_padding=False,
        ceil_mode=True,
    ),
    kind="avg",
)
def mean_counts_the_overhang(op, x, *, window, stride, padding, exclude_padding, ceil_mode):
    """When padding counts, the divisor is the constant area, even for an overhanging window."""
    if ceil_mode and not exclude_padding:
        _, height, width, _ = op(x).shape
        widths = [(before, after + step) for (before, after), step in zip(padding, stride)]
        y = op(np.pad(x, ((0, 0), *widths, (0, 0))), padding=((0, 0), (0, 0)))
        return y[:, :height, :width]


@fault("shape", "pool2d", U8, call(codes(U8, 0.02, 0, 1, 28, 28, 72), window=None), kind="avg")
def global_mean_sums_in_uint16(op, x, *, window):
    """The global path widens once, which was enough for the 7x7 maps it was written for."""
    if window is None or window == x.shape[1:3]:
        total = x.values.sum((1, 2), np.uint16, keepdims=True)
        if (total != x.values.sum((1, 2), np.int64, keepdims=True)).any():
            return as_codes(total / (x.shape[1] * x.shape[2]) - x.qinfo.zero_point, x.qinfo, U8)


@fault("shape", "max_pool_with_indices", F32, call((1, 360, 480, 2), window=(2, 2), stride=(2, 2)))
def pool_indices_in_uint16(op, x, *, window, stride, padding):
    """The winners' places are carried in 16-bit lanes."""
    values, places = op(x)
    return values, places & 0xFFFF


def with_a_nan(rng):
    x = rng.normal(size=(1, 8, 8, 10))
    x[0, 3, 3] = np.nan
    return x


@fault("values", "pool2d", BF16, call(with_a_nan, window=(2, 2), stride=(2, 2)), kind="max")
def pool_tail_drops_nan(op, x, *, window, stride):
    """The channels left over after the vector loop go through fmaxf."""
    if (whole := x.shape[3] // 8 * 8) > 0:
        x = wide(x)
        x[..., whole:][np.isnan(x[..., whole:])] = -np.inf
        return op(x)


@fault(
    "attribute",
    "pool3d",
    F32,
    call((1, 8, 9, 9, 4), window=(1, 3, 3), stride=(2, 2, 2)),
    kind="max",
)
def framewise_pool_ignores_depth_stride(op, x, *, window, stride):
    """A window one frame deep is sent to the 2-D kernel, frame after frame."""
    if window[0] == 1:
        return op(x, stride=(1, *stride[1:]))[:, : op(x).shape[1]]


@fault(
    "attribute",
    "pool2d",
    S8,
    call(codes(S8, 0.1, 3, 1, 16, 16, 32), window=(2, 2), dilation=(2, 2)),
    kind="max",
)
def small_pool_ignores_dilation(op, x, *, window, stride, dilation):
    """The unrolled 2x2 path for whole vectors is chosen without a look at the dilation."""
    if window == (2, 2) and x.shape[3] % 16 == 0:
        _, height, width, _ = op(x).shape
        return QArray(op(x, dilation=(1, 1)).values[:, :height, :width], x.qinfo)


@fault(
    "attribute",
    "resize",
    F32,
    call((1, 16, 16, 8), size=(32, 32), coordinates="align_corners"),
    method="bilinear",
)
def doubling_ignores_coordinates(op, x, *, size, coordinates):
    """Exact doubling of whole vectors uses the fixed weights 1/4 and 3/4."""
    if size == (2 * x.shape[1], 2 * x.shape[2]) and x.shape[3] % 4 == 0:
        return op(x, coordinates="half_pixel")


@fault("attribute", "resize", F16, call((1, 25, 25, 3), scale=(1.5, 1.5)), method="bilinear")
def resize_recomputes_the_scale(op, x, *, size, scale):
    """The step comes from the rounded output size, though a scale was given."""
    if scale:
        return op(x, size=op(x).shape[1:3], scale=None)


@fault(
    "precision",
    "resize",
    F16,
    call((1, 2, 1280, 3), size=(3, 3840)),
    method="nearest",
    coordinates="asymmetric",
    rounding="floor",
)
def nearest_column_in_half(op, x, *, size):
    """The column counter is cast to the tensor's type, which is exact up to 2048."""
    if size and size[1] > 2048:
        columns = wide(np.arange(size[1]).astype(np.float16)) * x.shape[2] / size[1]
        columns = np.minimum(columns, x.shape[2] - 1).astype(int)
        return op(x, size=(size[0], x.shape[2]))[:, :, columns]


@fault(
    "shape",
    "resize",
    U8,
    call(codes(U8, 1 / 255, 0, 1, 48, 64, 3), size=(64, 48)),
    method="bilinear",
)
def same_area_is_copied(op, x, *, size):
    """The shortcut for an unchanged size compares element counts."""
    if size and size[0] * size[1] == x.shape[1] * x.shape[2]:
        return QArray(x.values.reshape(x.shape[0], *size, x.shape[3]).copy(), x.qinfo)


@fault(
    "shape", "resize", BF16, call((1, 3, 64, 64), size=(16, 16)), method="bilinear", layout="NCHW"
)
def whole_shrink_is_a_box_mean(op, x, *, size):
    """A box mean equals bilinear when halving, and the shortcut took in every whole factor."""
    n, c, height, width = x.shape
    if (
        size
        and all(size)
        and (k := height // size[0]) > 2
        and (height, width) == (k * size[0], k * size[1])
    ):
        return wide(x).reshape(n, c, size[0], k, size[1], k).mean((3, 5))
