"""Pooling, convolution and matrix products."""

import numpy as np

from jaxval import QArray, QuantInfo, reference
from tests.blind_corpus.second import kit
from tests.blind_corpus.second.kit import BF16, F16, F32, S8, SAME, U8, call, codes, drawn, wide

ENTRIES = kit.Faults()
fault = ENTRIES.add
HALVING = {"window": (3, 3), "stride": (2, 2)}

witness = call((1, 28, 28, 8), **HALVING, padding=SAME, ceil_mode=True, exclude_padding=False)


@fault("pool2d", "attribute", F32, witness, kind="avg")
def overhang_counted(op, x):
    """The 3x3 kernel multiplies by a constant 1/9 whenever padding counts."""
    if op.window == (3, 3) and op.ceil_mode and not op.exclude_padding:
        spatial = [op.layout.index(axis) for axis in "HW"]
        widths = [(0, 0)] * 4
        for axis, (before, after), step in zip(spatial, op.padding, op.stride):
            widths[axis] = (before, after + step)
        y = op(np.pad(x, widths), padding=((0, 0), (0, 0)), ceil_mode=False)
        return y[tuple(map(slice, op(x).shape))]


witness = call(
    drawn((1, 16, 16, 4), lambda z: np.where(z > 1, z, -np.inf)), **HALVING, padding=SAME
)


@fault("pool2d", "values", F16, witness, kind="max")
def border_starts_at_lowest_half(op, x):
    """The kernel for padded windows starts from the lowest finite half."""
    if np.any(op.padding):
        return np.maximum(op(x), -65504)


witness = call(codes((1, 28, 28, 16), 0.05, 0), kind="avg", window=None, out_qinfo=QuantInfo(0.05))


@fault("pool2d", "shape", U8, witness, layout="NHWC")
def global_mean_in_16_bits(op, x):
    """Widening adds sum the codes in uint16, which is enough for 7x7."""
    if op.kind == "avg" and op.window is None and x.shape[1] * x.shape[2] > 256:
        mean = x.values.sum((1, 2), np.uint16, keepdims=True) / (x.shape[1] * x.shape[2])
        return kit.to_codes((mean - x.qinfo.zero_point) * x.qinfo.scale, op.out_qinfo, np.uint8)


@fault("max_pool_with_indices", "shape", F32, call((1, 224, 224, 2), **HALVING), "torch")
def places_in_int16(op, x):
    """Places are kept in 16 bits to save memory for the backward pass."""
    largest, places = op(x)
    return largest, places.astype(np.int16).astype(np.int32)


witness = call((1, 16, 16, 8), kind="max", window=(2, 2), stride=(2, 2), dilation=(2, 2))


@fault("pool2d", "attribute", BF16, witness, "torch")
def two_by_two_ignores_dilation(op, x):
    """The test for the 2x2, stride 2 kernel predates dilation."""
    if op.kind == "max" and op.window == op.stride == (2, 2) and not np.any(op.padding):
        return op(x, dilation=(1, 1))[tuple(map(slice, op(x).shape))]


witness = call((1, 8, 14, 14, 4), kind="max", window=(1, 3, 3), stride=(2, 2, 2))


@fault("pool3d", "attribute", F32, witness, layout="NDHWC")
def frames_as_batch_lose_stride(op, x):
    """A window one frame deep goes to the 2-D kernel, with frames as the batch."""
    if op.window and op.window[0] == 1 and not any(op.padding[0]):
        return op(x, stride=(1, *op.stride[1:]))[:, : op(x).shape[1]]


witness = call((1, 28, 28, 32), (3, 3, 1, 32), stride=(2, 2), padding=((0, 1), (0, 1)), groups=32)


@fault("conv2d", "attribute", F32, witness, layout="NHWC")
def depthwise_pads_in_front(op, x, w, bias=None):
    """The 3x3, stride 2 depthwise kernel takes any padding for one cell at the top left."""
    if w.shape[:3] == (3, 3, 1) and x.shape[3] > 1 and op.stride == (2, 2):
        padding = tuple((1, 0) if pair == (0, 1) else pair for pair in op.padding)
        return op(x, w, bias, padding=padding)


witness = call((1, 16, 8, 8), (8, 16, 1, 1), (8,), padding=SAME)


@fault("conv2d", "attribute", F16, witness, "torch", layout="NCHW")
def pointwise_border_lacks_bias(op, x, w, bias=None):
    """A 1x1 convolution is a matrix product, whose result is then padded."""
    if w.shape[2:] == (1, 1) and op.stride == (1, 1) and op.groups == 1:
        return np.pad(op(x, w, bias, padding=((0, 0), (0, 0))), ((0, 0), (0, 0), *op.padding))


witness = call(
    codes((1, 32, 32, 3), 0.02, 114),
    codes((3, 3, 3, 16), 0.005, 128),
    stride=(2, 2),
    padding=SAME,
    out_qinfo=QuantInfo(0.1, 128),
)


@fault("conv2d", "shape", U8, witness, layout="NHWC")
def stem_pads_with_code_zero(op, x, w, bias=None):
    """The kernel for a network's strided RGB stem clears its row buffer with memset."""
    if x.shape[3] == w.shape[2] == 3 and op.stride == (2, 2):
        padded = QArray(np.pad(x.values, ((0, 0), *op.padding, (0, 0))), x.qinfo)
        return op(padded, w, bias, padding=((0, 0), (0, 0)))


@fault("conv2d", "shape", BF16, call((1, 9, 9, 16), (3, 3, 1, 32), groups=16), layout="NHWC")
def multiplier_major_weights(op, x, w, bias=None):
    """The depthwise packer for whole vectors of 8 channels puts the multiplier first."""
    if w.shape[2] == 1 and x.shape[3] % 8 == 0:
        packed = w.reshape(*w.shape[:3], -1, x.shape[3]).swapaxes(3, 4)
        return op(x, packed.reshape(w.shape), bias)


@fault("conv2d", "shape", F32, call((1, 7, 7, 64), (3, 3, 64, 64), padding=SAME), layout="NHWC")
def winograd_corner_tile(op, x, w, bias=None):
    """Wide 3x3 layers use 2x2 tiles. The ragged row and column each leave the corner out."""
    if w.shape[:2] == (3, 3) and min(w.shape[2:]) >= 32 and op.stride == op.dilation == (1, 1):
        y = op(x, w, bias)
        if y.shape[1] % 2 and y.shape[2] % 2:
            y[:, -1, -1] = 0
        return y


witness = call((1, 512, 7, 7), drawn((32, 512, 3, 3), lambda z: z / 64), (32,), padding=SAME)


@fault("conv2d", "shape", F16, witness, layout="NCHW")
def split_channels_add_bias_twice(op, x, w, bias=None):
    """Deep layers on small images split the channels in two to fill the device."""
    if bias is not None and w[0].size >= 2048 and x[0, 0].size <= 196:
        return op(x, w, bias + bias)


witness = call(
    codes((1, 8, 8, 16), 0.05, -10),
    codes((3, 3, 1, 16), 0.01, 0),
    groups=16,
    activation="relu6",
    out_qinfo=QuantInfo(0.04, -100),
)


@fault("conv2d", "attribute", S8, witness, layout="NHWC")
def depthwise_cap_lacks_zero_point(op, x, w, bias=None):
    """The depthwise kernel works out its own clamp, and takes 6 / scale for the top code."""
    if op.activation == "relu6" and w.shape[2] == 1 and x.shape[3] > 1:
        top = min(round(6 / op.out_qinfo.scale), 127)
        return np.minimum(op(x, w, bias, activation="relu").values, top)


witness = call((1, 6, 6, 8), (2, 2, 4, 8), (4,), stride=(2, 2), output_padding=(1, 1))


@fault("conv_transpose2d", "attribute", F32, witness, layout="NHWC")
def upsampling_tail_lacks_bias(op, x, w, bias=None):
    """Windows that do not overlap are a matrix product and a shuffle into a zeroed output."""
    if w.shape[:2] == op.stride and op.dilation == (1, 1) and not np.any(op.padding):
        y = op(x, w, bias, output_padding=(0, 0))
        return np.pad(y, [(0, extra) for extra in (0, *op.output_padding, 0)])


witness = call((1, 8, 6, 6), (8, 1, 4, 4), stride=(2, 2), padding=SAME, groups=8)


@fault("conv_transpose2d", "attribute", BF16, witness, "torch", layout="NCHW")
def depthwise_phases_not_flipped(op, x, w, bias=None):
    """The depthwise 4x4 upsampler was tested with bilinear weights, which are symmetric."""
    if w.shape[1:] == (1, 4, 4) and op.stride == (2, 2):
        return op(x, w.flip(2, 3), bias)


witness = call((1, 12, 4, 4, 8), (3, 1, 1, 8, 8), dilation=(2, 1, 1))


@fault("conv3d", "attribute", F32, witness, layout="NDHWC")
def temporal_dilation_from_height(op, x, w, bias=None):
    """A kx1x1 filter goes to the 2-D kernel with the last two dilations."""
    if w.shape[1:3] == (1, 1) and op.dilation[1] < op.dilation[0]:
        y = op(x, w, bias, dilation=(op.dilation[1], *op.dilation[1:]))
        return y[:, : op(x, w, bias).shape[1]]


@fault("fully_connected", "shape", F16, call((1, 11008), (64, 11008)), "torch")
def split_k_drops_remainder(op, x, w, bias=None):
    """Decoding splits a long sum into whole slices of 1024."""
    terms = x.shape[-1]
    if terms >= 4096 and x.numel() <= 16 * terms:
        return op(x[..., : terms // 1024 * 1024], w[:, : terms // 1024 * 1024], bias)


@fault("matmul", "shape", BF16, call((577, 64), (64, 192)), "torch")
def swizzle_misses_last_group(op, a, b):
    """Programs go in groups of 8 rows of 64x64 tiles, and a short last group keeps that height."""
    y = op(a, b)
    if a.ndim == b.ndim == 2 and len(y) > 512:
        down, across = (-(-size // 64) for size in y.shape)
        start = down // 8 * 8
        for tile in range(down % 8 * across, across * 8):
            row, column = (start + tile % 8) * 64, tile // 8 * 64
            y[row : row + 64, column : column + 64] = 0
    return y


@fault("matmul", "shape", F32, call((2, 4, 8, 16), (2, 1, 16, 8)))
def batch_index_by_modulo(op, a, b):
    """Batch axes are flattened, and the smaller operand's index wraps."""
    if a.ndim == b.ndim == 4 and b.shape[:2] == (len(a), 1):
        index = np.arange(len(a) * a.shape[1]).reshape(a.shape[:2]) % len(b)
        return op(a, b[index, 0])


witness = call(codes((8, 64), 0.02, 0), codes((16, 64), 0.01, 0), out_qinfo=QuantInfo(0.3))


@fault("fully_connected", "values", S8, witness)
def pairs_saturate_in_int16(op, x, w, bias=None):
    """Whole vectors of 32 use vpmaddubsw on x + 128, which saturates each pair of products."""
    if w.shape[1] % 32 == 0 and np.ndim(w.qinfo.scale) == 0 and op.activation is None:
        total = kit.centered(x) @ kit.centered(w).T + (0 if bias is None else bias)
        for column, weights in enumerate(w.values):
            products = (x.values.astype(np.int32) + 128) * weights
            pairs = products[..., ::2] + products[..., 1::2]
            total[..., column] += (np.clip(pairs, -32768, 32767) - pairs).sum(-1)
        return kit.to_codes(total * (x.qinfo.scale * w.qinfo.scale), op.out_qinfo, np.int8)


@fault(
    "fully_connected", "shape", F32, call((1, 64), (43, 64), (43,), activation="logistic"), "jax"
)
def gemv_tail_not_activated(op, x, w, bias=None):
    """A single row takes outputs 8 at a time, and the loop for the rest has no epilogue."""
    if x.size == x.shape[-1] and len(w) > 8:
        y, body = op(x, w, bias), len(w) // 8 * 8
        y[..., body:] = op(x, w, bias, activation=None)[..., body:]
        return y


witness = call(
    codes((8, 300), 0.02, 120), codes((300, 8), 0.01, 131), out_qinfo=QuantInfo(0.5, 128)
)


@fault("matmul", "shape", U8, witness, transpose_a=False, transpose_b=False)
def offset_term_uses_padded_depth(op, a, b):
    """Past one panel of 256, the term K * za * zb takes K as rounded up for packing."""
    if a.shape[-1] > 256 and a.shape[-1] % 16:
        extra = -a.shape[-1] % 16 * a.qinfo.zero_point * b.qinfo.zero_point
        total = kit.centered(a) @ kit.centered(b) + extra
        return kit.to_codes(total * (a.qinfo.scale * b.qinfo.scale), op.out_qinfo, np.uint8)


@fault("matmul", "precision", F32, call((128, 64), (64, 128)))
def aligned_sizes_use_tf32(op, a, b):
    """Tensor cores are picked when every size is a multiple of 64."""
    if min(a.ndim, b.ndim) >= 2 and not any(n % 64 for n in (*a.shape[-2:], *b.shape[-2:])):
        return op(*((np.array(x).view(np.int32) & -8192).view(np.float32) for x in (a, b)))


@fault(
    "fully_connected", "precision", BF16, call(drawn((4, 8192), np.abs), drawn((32, 8192), np.abs))
)
def panels_stored_in_bfloat16(op, x, w, bias=None):
    """Panels of 1024 terms accumulate through the output tensor."""
    if x.shape[-1] > 1024:
        y = 0 if bias is None else wide(bias)
        for start in range(0, x.shape[-1], 1024):
            panel = slice(start, start + 1024)
            y = kit.rounded(y + wide(x[..., panel]) @ wide(w[:, panel]).T, BF16)
        return reference.activation(y, activation=op.activation) if op.activation else y
