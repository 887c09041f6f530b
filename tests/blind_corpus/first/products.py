"""Convolutions and matrix products."""

import numpy as np

from jaxval import QArray, QuantInfo
from tests.blind_corpus.first.build import (
    BF16,
    F16,
    F32,
    NO_PADDING,
    S8,
    SAME,
    U8,
    as_codes,
    call,
    codes,
    fault,
    integers,
    rounded,
    uniform,
    wide,
)


@fault(
    "shape",
    "conv2d",
    F32,
    call((1, 28, 28, 32), (3, 3, 1, 32), stride=(2, 2), padding=((0, 1), (0, 1))),
    groups=None,
)
def depthwise_takes_one_padding(op, x, w, bias=None, *, stride, padding):
    """The 3x3, stride 2 assembly takes one padding for each axis, and is given the larger."""
    if w.shape[:2] == (3, 3) and stride == (2, 2) and x.shape[3] % 16 == 0:
        _, height, width, _ = op(x, w, bias).shape
        return op(x, w, bias, padding=tuple((max(p), max(p)) for p in padding))[:, :height, :width]


@fault("attribute", "conv2d", F16, call((1, 14, 14, 16), (1, 1, 16, 24), (24,), padding=SAME))
def pointwise_border_has_no_bias(op, x, w, bias=None, *, stride, padding):
    """A 1x1 filter at stride 1 is a matrix product, whose result is padded afterwards."""
    if w.shape[:2] == (1, 1) and stride == (1, 1) and x.size:
        return np.pad(op(x, w, bias, padding=NO_PADDING), ((0, 0), *padding, (0, 0)))


@fault("shape", "conv2d", F32, call((1, 64, 7, 7), (64, 64, 3, 3), padding=SAME), layout="NCHW")
def winograd_skips_the_corner(op, x, w, bias=None, *, stride, padding, dilation):
    """Tiles of 2x2 outputs have a pass for an odd row and an odd column, but none for both."""
    if w.shape[2:] == (3, 3) and stride == dilation == (1, 1) and min(w.shape[:2]) >= 16:
        y = op(x, w, bias)
        if y.shape[2] % 2 and y.shape[3] % 2:
            y[:, :, -1, -1] = 0
        return y


@fault(
    "shape",
    "conv2d",
    BF16,
    call((1, 32, 32, 3), (7, 7, 3, 64), stride=(2, 2), padding=((3, 3), (3, 3))),
)
def stem_packs_one_vector_a_row(op, x, w, bias=None, *, stride, padding):
    """The strided RGB path packs a filter row into 16 lanes, which holds five taps."""
    if x.shape[3] == 3 and stride == (2, 2):
        w = w.copy()
        w[:, 5:] = 0
        return op(x, w, bias)


@fault("shape", "conv2d", F16, call((1, 12, 12, 8), (3, 3, 1, 16)), groups=None)
def multiplier_reads_channels_in_turn(op, x, w, *, stride, padding):
    """With whole vectors, output o reads input o % C in place of o // multiplier."""
    channels = x.shape[3]
    if channels and channels % 8 == 0:
        return op(np.tile(x, w.shape[3] // channels), w)


@fault(
    "attribute",
    "conv2d",
    U8,
    call(
        codes(U8, 0.05, 120, 1, 17, 17, 8),
        codes(U8, 0.01, 128, 3, 3, 8, 8),
        padding=((2, 2), (2, 2)),
        dilation=(2, 2),
        out_qinfo=QuantInfo(0.3, 128),
    ),
)
def dilated_im2col_pads_with_code_zero(op, x, w, bias=None, *, padding, dilation, out_qinfo):
    """The dilated im2col clears its buffer with memset, and not with the zero point."""
    if dilation != (1, 1):
        padded = QArray(np.pad(x.values, ((0, 0), *padding, (0, 0))), x.qinfo)
        return op(padded, w, bias, padding=NO_PADDING)


@fault("shape", "conv2d", F32, call((1, 8, 8, 32), (3, 3, 8, 48), (48,), groups=4))
def group_bias_has_a_padded_pitch(op, x, w, bias, *, stride, groups):
    """Groups of more than a vector are packed to multiples of 8, but the bias is not."""
    outputs = w.shape[3]
    if groups and groups > 1 and (each := outputs // groups) > 8:
        group, member = np.divmod(np.arange(outputs), each)
        return op(x, w, bias.take(group * (each + -each % 8) + member, mode="clip"))


@fault("shape", "conv2d", F16, call((1, 7, 7, 512), (1, 1, 512, 32), activation="relu"))
def split_channels_activate_twice(op, x, w, *, padding, activation):
    """Deep inputs on small maps are split in two, and each half runs the epilogue."""
    if x.shape[3] >= 256 and x.shape[1] * x.shape[2] <= 64:
        half = x.shape[3] // 2
        return op(x[..., :half], w[:, :, :half]) + op(x[..., half:], w[:, :, half:])


@fault(
    "attribute",
    "conv_transpose2d",
    F32,
    call((1, 8, 8, 4), (3, 3, 6, 4), (6,), stride=(2, 2), output_padding=(1, 1)),
)
def output_padding_has_no_bias(op, x, w, bias=None, *, stride, padding, output_padding):
    """The bias is added in col2im, which visits only cells that a window reaches."""
    y = op(x, w, bias)
    rows, columns = (max(extra - after, 0) for extra, (_, after) in zip(output_padding, padding))
    y[:, max(y.shape[1] - rows, 0) :] = y[:, :, max(y.shape[2] - columns, 0) :] = 0
    return y


@fault("shape", "conv_transpose2d", BF16, call((1, 8, 8, 16), (2, 2, 16, 16), stride=(2, 2)))
def upsampling_guesses_the_weight_order(op, x, w, bias=None, *, stride):
    """The path for windows that do not overlap finds the input axis by its size."""
    if w.shape[:2] == stride and min(stride) > 1 and w.shape[2] == w.shape[3]:
        return op(x, w.swapaxes(2, 3), bias)


@fault(
    "shape", "conv3d", F32, call((2, 8, 6, 6, 4), (3, 1, 1, 4, 4), padding=((1, 1), (0, 0), (0, 0)))
)
def temporal_filter_runs_across_clips(op, x, w, bias=None, *, padding):
    """A filter along time alone folds the batch into the depth."""
    if w.shape[1:3] == (1, 1) and sum(padding[0]) == w.shape[0] - 1 and x.size:
        y = op(x.reshape(1, -1, *x.shape[2:]), w, bias)
        return y.reshape(*x.shape[:2], *y.shape[2:])


@fault("shape", "matmul", F16, call((4, 1500), (1500, 64)))
def split_k_drops_the_remainder(op, a, b):
    """Few rows and a long sum take eight splits of K // 8 terms each."""
    if a.ndim == b.ndim == 2 and len(a) <= 16 and len(b) >= 1024:
        kept = len(b) // 8 * 8
        return op(a[:, :kept], b[:kept])


@fault("shape", "matmul", F32, call((2, 4, 9, 16), (2, 1, 16, 9)))
def batch_broadcast_by_modulo(op, a, b):
    """The flat batch index modulo b's count is right only if b lacks leading axes."""
    if min(a.ndim, b.ndim) > 2 and a.size and b.size:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        flat = b.reshape(-1, *b.shape[-2:])
        return op(a, flat[np.arange(np.prod(batch)).reshape(batch) % len(flat)])


@fault("attribute", "matmul", BF16, call((1, 64), (64, 64), transpose_b=True))
def gemv_infers_the_transpose(op, a, b, *, transpose_a, transpose_b):
    """The path for one row tells from the shapes whether b is transposed."""
    if a.ndim == b.ndim == 2 and not transpose_a and a.shape == (1, len(b)):
        return op(a, b, transpose_b=False)


@fault("shape", "matmul", F16, call((640, 32), (32, 128)))
def last_group_of_tiles_is_short(op, a, b):
    """Tiles of 64 are launched in groups of 8 rows, without min() for a short last group."""
    if a.ndim == b.ndim == 2 and len(a) > 512:
        y = op(a, b)
        tile_rows, tile_columns = -(-len(a) // 64), -(-b.shape[1] // 64)
        row, column = np.ogrid[: len(a), : b.shape[1]]
        program = row // 512 * 8 * tile_columns + column // 64 * 8 + row // 64 % 8
        return np.where(program < tile_rows * tile_columns, y, 0.0)


@fault("precision", "matmul", BF16, call(uniform(0, 1, 8, 8192), uniform(0, 1, 8192, 32)))
def split_k_adds_in_bfloat16(op, a, b):
    """Long sums are split, and the parts are added atomically into the bfloat16 output."""
    if a.ndim == b.ndim == 2 and len(b) >= 2048:
        y = 0.0
        for at in range(0, len(b), 256):
            y = wide(rounded(y + op(a[:, at : at + 256], b[at : at + 256]), BF16))
        return y


@fault(
    "values",
    "fully_connected",
    S8,
    call(codes(S8, 0.05, 0, 4, 64), codes(S8, 0.01, 0, 16, 64), out_qinfo=QuantInfo(0.5, 0)),
)
def pairs_saturate_in_int16(op, x, w, *, out_qinfo):
    """Whole vectors against symmetric weights use pmaddubsw, which saturates each pair."""
    depth = w.shape[1]
    if depth and depth % 32 == 0 and not np.any(w.qinfo.zero_point):
        shifted, weights = x.values.astype(np.int64) + 128, w.values.astype(np.int64)
        total = -(128 + x.qinfo.zero_point) * weights.sum(1)
        for at in range(0, depth, 2):
            pair = shifted[..., at : at + 2] @ weights[:, at : at + 2].T
            total = total + np.clip(pair, -32768, 32767)
        return as_codes(total * x.qinfo.scale * w.qinfo.scale / out_qinfo.scale, out_qinfo, S8)


@fault(
    "values",
    "fully_connected",
    U8,
    call(
        codes(U8, 0.02, 128, 2, 40),
        codes(U8, 0.002, 128, 10, 40),
        integers(-90000, 90000, 10),
        out_qinfo=QuantInfo(0.05, 128),
    ),
)
def bias_is_packed_to_int16(op, x, w, bias, *, out_qinfo):
    """The bias is packed beside the widened weights, in their type."""
    return op(x, w, np.clip(bias, -32768, 32767))


@fault("shape", "fully_connected", F32, call((3, 48), (100, 48), (100,), activation="relu"))
def leftover_outputs_skip_activation(op, x, w, bias=None, *, activation):
    """With several rows, outputs after the last panel of 32 go to a loop with no epilogue."""
    if len(w) > 32 and x.size > x.shape[-1]:
        return np.where(
            np.arange(len(w)) < len(w) // 32 * 32, op(x, w, bias), op(x, w, bias, activation=None)
        )
