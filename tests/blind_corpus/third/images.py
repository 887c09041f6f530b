"""Faults in pools and resizing."""

import numpy as np

from tests.blind_corpus.second.kit import (
    BF16,
    F16,
    F32,
    SAME,
    Faults,
    call,
    drawn,
    rounded,
    view,
    wide,
)
from tests.blind_corpus.third.common import channels_last, in_layout, is_padded

FAULTS = Faults()
add = FAULTS.add


@add(
    "pool2d",
    "attribute",
    F32,
    call(
        (1, 8, 8, 4),
        kind="avg",
        window=(3, 3),
        stride=(2, 2),
        padding=SAME,
        ceil_mode=True,
        exclude_padding=False,
    ),
)
def ceil_mode_counts_overhang(op, x):
    """A mean that counts its padding divides by the whole window, even past the padding."""
    if op.kind == "avg" and op.ceil_mode and not op.exclude_padding and is_padded(op) and op.window:
        y = channels_last(op, op(x))
        padding = [(before, after + s) for (before, after), s in zip(op.padding, op.stride)]
        if all(after < k for (_, after), k in zip(op.padding, op.window)):
            image = in_layout(op, np.pad(channels_last(op, x), ((0, 0), *padding, (0, 0))))
            whole = channels_last(op, op(image, padding=((0, 0), (0, 0))))
            return in_layout(op, whole[:, : y.shape[1], : y.shape[2]])


@add(
    "pool2d",
    "shape",
    F32,
    call((1, 20, 20, 8), kind="max", window=(13, 13), padding=((6, 6), (6, 6))),
)
def pyramid_pool_skips_first_pass(op, x):
    """Wide unit-stride maxima go in passes of eight columns, and a short first pass is lost."""
    if op.kind == "max" and op.window and op.stride == op.dilation == (1, 1) and op.window[1] > 9:
        (left, right), width = op.padding[1], op.window[1]
        image = np.pad(
            channels_last(op, wide(x)),
            ((0, 0), (0, 0), (left, right), (0, 0)),
            constant_values=-np.inf,
        )
        skipped = width % 8
        return op(
            in_layout(op, image[:, :, skipped:]),
            window=(op.window[0], width - skipped),
            padding=(op.padding[0], (0, 0)),
        )


@add(
    "pool2d",
    "precision",
    F16,
    call(drawn((1, 112, 112, 4), lambda z: 6 + z), kind="avg", window=None),
)
def global_pool_stores_sum_in_half(op, x):
    """The global mean is a sum kernel, whose output is float16, and then a scaling."""
    if op.kind == "avg" and op.window is None and not is_padded(op):
        cells = np.prod(channels_last(op, x).shape[1:3])
        y = op(x)
        return np.where(np.isinf(rounded(y * cells, F16)), y * np.inf, y)


@add(
    "pool2d",
    "memory",
    F32,
    call(view((2, 8, 8, 16), lambda x: x[..., :8]), kind="max", window=(2, 2), stride=(2, 2)),
)
def pool_takes_pixel_pitch_from_channels(op, x):
    """Half of a channel split is pooled as though its pixels were as far apart as its channels."""
    dense = x.shape[3] * x.itemsize
    if op.layout == "NHWC" and x.strides[3] == x.itemsize and x.strides[2] > dense:
        return op(np.lib.stride_tricks.as_strided(x, strides=(*x.strides[:2], dense, x.itemsize)))


@add(
    "pool3d",
    "attribute",
    F32,
    call((1, 6, 6, 6, 2), kind="avg", window=(3, 3, 3), padding=((1, 1), (1, 1), (1, 1))),
)
def pool3d_counts_padded_frames(op, x):
    """Frames are pooled in 2-D and then averaged, which counts the padded ones."""
    if (
        op.kind == "avg"
        and op.exclude_padding
        and any(op.padding[0])
        and not op.ceil_mode
        and op.window
    ):
        widths = [(0, 0)] * 5
        widths[op.layout.index("D")] = op.padding[0]
        return op(np.pad(x, widths), padding=((0, 0), *op.padding[1:]))


@add("max_pool_with_indices", "shape", F32, call((1, 224, 224, 1), window=(2, 2), stride=(2, 2)))
def pool_indices_in_int16(op, x):
    """Indices ride in 16-bit lanes, which a 224 by 224 plane outgrows."""
    y, indices = op(x)
    return y, indices.astype(np.int16).astype(np.int32)


@add(
    "max_pool_with_indices",
    "values",
    F32,
    call(drawn((1, 8, 8, 2), lambda z: np.where(z > 1, z, -np.inf)), window=(2, 2), stride=(2, 2)),
)
def masked_window_keeps_initial_index(op, x):
    """The index starts at zero and moves on a strict comparison, which -inf never wins."""
    y, indices = op(x)
    return y, np.where(y == -np.inf, 0, indices).astype(np.int32)


@add(
    "resize",
    "shape",
    F32,
    call(
        (1, 4, 640, 1), size=(4, 1333), method="nearest", coordinates="asymmetric", rounding="floor"
    ),
)
def nearest_steps_in_fixed_point(op, x):
    """The source column advances by a step with 16 fraction bits, which drifts on wide images."""
    if (
        op.method == "nearest"
        and op.size
        and (op.coordinates, op.rounding) == ("asymmetric", "floor")
    ):
        axis = op.layout.index("W")
        step = (x.shape[axis] << 16) // op.size[1] + 1
        columns = np.arange(op.size[1]) * step >> 16
        return op(x.take(columns, axis, mode="clip"))


@add("resize", "attribute", F32, call((1, 7, 7, 2), scale=(1.5, 1.5)))
def resize_recomputes_scale(op, x):
    """The factor is turned into a size, and coordinates come from the ratio of the sizes."""
    if op.scale:
        return op(x, scale=None, size=channels_last(op, op(x)).shape[1:3])


@add("resize", "attribute", F32, call((1, 16, 16, 2), size=(8, 8), coordinates="align_corners"))
def halving_is_mean_pool(op, x):
    """An exact bilinear halving runs as a 2 by 2 mean, whatever the coordinate mode."""
    height, width = channels_last(op, x).shape[1:3]
    if op.method == "bilinear" and channels_last(op, op(x)).shape[1:3] == (height / 2, width / 2):
        return op(x, coordinates="half_pixel")


@add("resize", "precision", BF16, call((1, 2, 400, 1), size=(2, 800), method="nearest"))
def nearest_grid_in_bfloat16(op, x):
    """The grid of source columns is built in the image's dtype, exact only up to 256."""
    if op.method == "nearest":
        axis = op.layout.index("W")
        return op(x.take(rounded(np.arange(x.shape[axis]), BF16).astype(int), axis, mode="clip"))
