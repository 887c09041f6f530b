"""Reductions, scans, norms, softmax and attention."""

import numpy as np

from jaxval import QArray, QuantInfo
from tests.blind_corpus.first.build import (
    BF16,
    F16,
    F32,
    I32,
    S8,
    U8,
    call,
    codes,
    fault,
    integers,
    normal,
    rounded,
    uniform,
    wide,
)


def is_last(axes, x):
    return x.ndim > 0 and [axis % x.ndim for axis in axes] == [x.ndim - 1]


@fault("shape", "reduce_sum", F32, call((4, 96), axes=(1,)))
def tree_assumes_a_power_of_two(op, x, *, axes, keepdims):
    """Rows of whole warps that fit a block add the warps' sums by halving their count."""
    if is_last(axes, x) and 32 < x.shape[-1] <= 1024 and x.shape[-1] % 32 == 0:
        warps = x.shape[-1] // 32
        return op(x[..., : 32 * 2 ** (warps.bit_length() - 1)])


@fault("shape", "reduce_mean", BF16, call(uniform(0, 1, 2, 5000), axes=(1,)))
def mean_of_chunk_means(op, x, *, axes, keepdims):
    """Long rows are averaged in chunks of 4096, and a short last chunk weighs like the rest."""
    if is_last(axes, x) and x.shape[-1] > 4096:
        return np.asarray(
            np.mean([op(x[..., at : at + 4096]) for at in range(0, x.shape[-1], 4096)], 0)
        )


@fault("values", "reduce_max", F16, call(lambda rng: np.full((40, 8), -np.inf), axes=(0,)))
def column_max_starts_at_lowest(op, x, *, axes, keepdims):
    """The kernel for outer axes starts from the lowest finite half."""
    if axes and x.ndim - 1 not in [axis % x.ndim for axis in axes]:
        return np.asarray(np.maximum(op(x), -65504.0))


@fault(
    "precision", "reduce_min", I32, call(integers(1_700_000_000, 1_700_009_000, 3, 64), axes=(1,))
)
def integer_min_through_float(op, x, *, axes, keepdims):
    """Rows of at least a warp reuse the float shuffle reduction."""
    if is_last(axes, x) and x.shape[-1] >= 32:
        return rounded(np.minimum(wide(rounded(op(x), F32)), 2**31 - 1), I32)


@fault("attribute", "reduce_prod", F32, call(uniform(0.5, 1.5, 3, 4, 5), axes=(2, 0)))
def unsorted_axes_are_merged(op, x, *, axes):
    """Two axes whose difference is at most 1 are merged, with no sort or abs() before."""
    if len(axes) == 2 and (low := axes[1] % x.ndim) < axes[0] % x.ndim - 1:
        return np.resize(op(x, axes=(low, low + 1)), op(x).shape)


def finds_the_first_winner(kernel, is_right, store):
    x = codes(U8, 0.1, 0, 8, 1001)(np.random.default_rng(0))
    return np.array_equal(kernel(x, axis=1), x.values.argmax(1))


@fault("values", "argmax", U8, finds_the_first_winner)
def argmax_tie_goes_to_the_lowest_lane(op, x, *, axis):
    """Each of 16 lanes keeps its first winner, and the first winning lane is taken."""
    if is_last([axis], x) and x.shape[-1] > 16:
        order = np.argsort(np.arange(x.shape[-1]) % 16, kind="stable")
        return rounded(order[op(QArray(x.values[..., order], x.qinfo))], I32)


@fault("shape", "argmin", BF16, call((16, 1024), axis=1))
def argmin_index_in_the_value_type(op, x, *, axis, keepdims):
    """The index travels through the shuffle beside the value, as a bfloat16."""
    return rounded(np.minimum(wide(rounded(op(x), BF16)), x.shape[axis] - 1), I32)


@fault("shape", "cumsum", I32, call(integers(0, 9, 2, 3000), axis=1))
def scan_carries_one_block(op, x, *, axis):
    """Each block of 1024 adds the total of the block before, and not of all before."""
    y = np.moveaxis(op(x), axis, -1)
    ends = np.arange(2048, y.shape[-1]) // 1024 * 1024 - 1025
    y[..., 2048:] -= y[..., ends]
    return np.moveaxis(y, -1, axis)


@fault(
    "values",
    "cumsum",
    F32,
    call(lambda rng: np.where(np.eye(4, 9), -np.inf, -1.0), axis=1, exclusive=True),
)
def exclusive_scan_subtracts(op, x, *, axis, exclusive, reverse):
    """The exclusive scan is the inclusive one less the element, which fails at infinity."""
    if exclusive:
        return op(x, exclusive=False) - wide(x)


@fault("precision", "layer_norm", F32, call(normal(4, 2048, mean=3000.0)))
def long_rows_take_one_pass(op, x, scale=None, bias=None, *, epsilon):
    """Rows too long for registers are read once, for E[x^2] - E[x]^2."""
    if x.shape[-1] > 1024:
        mean = x.mean(-1, keepdims=True)
        variance = np.maximum((x * x).mean(-1, keepdims=True) - mean * mean, 0)
        y = wide(x - mean) / np.sqrt(wide(variance) + epsilon)
        return y * (1 if scale is None else scale) + (0 if bias is None else bias)


@fault("values", "rms_norm", F16, call(normal(4, 512, deviation=120.0), (512,)))
def packed_squares_overflow(op, x, scale=None, *, epsilon):
    """Rows of whole 16-byte loads are squared as half2 before they are widened."""
    if x.shape[-1] % 8 == 0:
        return np.where(np.isinf(x * x).any(-1, keepdims=True), 0.0, op(x, scale))


@fault("shape", "rms_norm", BF16, call((2, 12288)))
def norm_block_is_capped(op, x, scale=None, *, epsilon):
    """The block is capped at 8192 elements, and only the store loops over the rest."""
    if x.shape[-1] > 8192:
        y = wide(x) / np.sqrt((wide(x[..., :8192]) ** 2).mean(-1, keepdims=True) + epsilon)
        return y if scale is None else y * wide(scale)


@fault("shape", "group_norm", F16, call((1, 8, 8, 320), (320,), (320,), groups=32))
def vector_straddles_two_groups(op, x, scale=None, bias=None, *, groups):
    """A load of four channels looks up its statistics once, by its first channel."""
    channels = x.shape[-1]
    if x.size and channels % 4 == 0 and (each := channels // groups) > 4 and each % 4:
        parts = wide(x).reshape(len(x), -1, groups, each)
        at = np.arange(channels) // 4 * 4 // each
        mean, variance = parts.mean((1, 3))[:, None, at], parts.var((1, 3))[:, None, at]
        y = (parts.reshape(len(x), -1, channels) - mean) / np.sqrt(variance + 1e-5)
        y = y * (1 if scale is None else scale) + (0 if bias is None else bias)
        return y.reshape(x.shape)


@fault("shape", "batch_norm", F32, call((2, 8, 8, 8), (8,), uniform(0.5, 2, 8)), layout="NCHW")
def channel_axis_is_found_by_size(op, x, mean, variance, scale=None, bias=None, *, epsilon):
    """Channels-last is assumed whenever the last axis is as long as the statistics."""
    if x.shape[-1] == len(mean):
        return op(x, mean, variance, scale, bias, layout="NHWC")


@fault("attribute", "instance_norm", F32, call(normal(1, 64, 64, 4, deviation=0.05), epsilon=1e-3))
def large_maps_use_the_default_epsilon(op, x, scale=None, bias=None, *, epsilon):
    """The two-stage kernel for maps over one block is not passed the epsilon."""
    if np.prod(x.shape[1:-1]) > 1024:
        return op(x, scale, bias, epsilon=1e-5)


@fault(
    "values",
    "l2_normalize",
    F16,
    call(lambda rng: rng.normal(size=(4, 32)) * np.arange(4)[:, None]),
)
def epsilon_underflows_in_half(op, x, *, axis, epsilon):
    """The epsilon is cast to half, where 1e-12 is zero, so a row of zeros gives NaN."""
    if np.float16(epsilon) == 0:
        return np.where((x == 0).all(axis, keepdims=True), np.nan, op(x))


def left_padded(rng):
    return np.where(np.arange(2048) < 1100, -np.inf, rng.normal(size=(2, 2048)))


@fault("values", "softmax", F32, call(left_padded))
def online_softmax_starts_masked(op, x, *, axis):
    """If the first block of 256 is all -inf, the running sum is rescaled by exp(-inf + inf)."""
    first = x.take(range(min(x.shape[axis], 256)), axis)
    return np.where((first == -np.inf).all(axis, keepdims=True), np.nan, op(x))


@fault("attribute", "softmax", F32, call(uniform(0, 50, 4, 32), scale=4.0))
def maximum_is_taken_before_the_scale(op, x, *, axis, scale):
    """The maximum is found on the raw values, so a scale over one can overflow."""
    if scale > 1 and x.size:
        overflows = np.isinf(np.exp(x * np.float32(scale) - x.max(axis, keepdims=True)))
        return np.where(overflows, np.nan, op(x))


@fault("values", "log_softmax", BF16, call(normal(2, 100, deviation=30.0)))
def short_rows_log_a_softmax(op, x, *, axis):
    """Rows that fit one warp's registers reuse softmax, and take the logarithm of it."""
    if x.shape[axis] <= 128:
        y = op(x)
        return np.where(rounded(np.exp(y), F32) == 0, -np.inf, y)


@fault("values", "softmax", S8, call(codes(S8, 0.25, 0, 64, 4), out_qinfo=QuantInfo(1 / 256, -128)))
def certain_class_wraps(op, x, *, out_qinfo):
    """With the usual scale of 1/256, a probability of one is narrowed without saturation."""
    if out_qinfo.scale == 1 / 256 and out_qinfo.zero_point == -128:
        is_one = op(x, out_qinfo=QuantInfo(1 / 256, -129)).values == 127
        return QArray(np.where(is_one, np.int8(-128), op(x).values), out_qinfo)


@fault("shape", "attention", F16, call((1, 8, 1, 64), (1, 2, 40, 64), (1, 2, 40, 64)))
def decoding_shares_heads_in_turn(op, q, k, v, *, scale):
    """The kernel for one query maps head h to h % kv_heads."""
    if q.shape[2] == 1 and k.shape[1]:
        at = np.arange(q.shape[1]) % k.shape[1]
        return op(q, k[:, at], v[:, at])


@fault("shape", "attention", BF16, call(*[(1, 2, 16, 80)] * 3))
def scale_follows_the_padded_depth(op, q, k, v, *, causal, scale):
    """Heads over 64 deep are padded to a multiple of 32 before the default scale is computed."""
    if scale is None and (depth := q.shape[3]) > 64:
        return op(q, k, v, scale=(depth + -depth % 32) ** -0.5)


def sliding_window(rng):
    distance = np.arange(192)[:, None] - np.arange(192)
    return (distance >= 0) & (distance < 32)


@fault("values", "attention", F16, call(*[(1, 1, 192, 16)] * 3, sliding_window))
def mask_tile_is_judged_by_corners(op, q, k, v, mask=None):
    """A 64x64 tile of a boolean mask is skipped if its last row's ends are both masked."""
    if mask is not None and mask.dtype == bool:
        mask = np.broadcast_to(mask, (*mask.shape[:-2], q.shape[2], k.shape[2])).copy()
        for row in range(0, q.shape[2] - 63, 64):
            for key in range(0, k.shape[2] - 63, 64):
                tile = mask[..., row : row + 64, key : key + 64]
                tile &= tile[..., -1:, :1] | tile[..., -1:, -1:]
        return op(q, k, v, mask)


@fault("attribute", "attention", F32, call(*[(1, 2, 160, 16)] * 3, causal=True, softcap=5.0))
def full_tiles_skip_the_softcap(op, q, k, v, *, causal, softcap):
    """The loop over tiles of 64 wholly below the diagonal was split off, without the cap."""
    if causal and softcap and q.shape[2] > 64 and k.size:
        keys = wide(k).repeat(q.shape[1] // k.shape[1], 1)
        scores = wide(q) @ keys.swapaxes(2, 3) / np.sqrt(q.shape[3])
        below = np.arange(k.shape[2]) // 64 < np.arange(q.shape[2])[:, None] // 64
        excess = np.where(below, scores - softcap * np.tanh(scores / softcap), 0)
        return op(wide(q), wide(k), wide(v), excess)
