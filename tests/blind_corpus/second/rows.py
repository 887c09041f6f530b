"""Reductions, scans, norms, softmax and attention."""

import math

import numpy as np

from tests.blind_corpus.second import kit
from tests.blind_corpus.second.kit import BF16, F16, F32, I32, U8, call, drawn, given, is_last, wide

ENTRIES = kit.Faults()
fault = ENTRIES.add


def reduced(op, x):
    return math.prod(x.shape[axis] for axis in op.axes)


@fault("reduce_sum", "shape", F32, call(drawn((3, 512, 512), np.abs), axes=(0, 1, 2)), "torch")
def second_stage_is_one_block(op, x):
    """A full sum has blocks of 256, and one block of 1024 threads adds their results."""
    if len(op.axes) == x.ndim and x.numel() > 256 * 1024:
        return wide(x).ravel()[: 256 * 1024].sum().reshape(op(x).shape)


witness = call(drawn((1, 256, 256, 2), lambda z: z + np.array([1, -3])), axes=(1, 2))


@fault("reduce_mean", "precision", F16, witness)
def count_overflows_half(op, x):
    """The count is passed in the tensor's type."""
    if np.isinf(np.float16(reduced(op, x))):
        return op(x) * 0


witness = call(drawn((4, 256), lambda z: np.where(np.arange(256) == 7, np.nan, z)), axes=(1,))


@fault("reduce_max", "values", BF16, witness)
def vector_body_drops_nan(op, x):
    """Whole blocks of 64 along the last axis use fmax. The scalar tail tests for NaN."""
    if len(op.axes) == 1 and is_last(op.axes[0], x):
        in_body = np.arange(x.shape[-1]) < x.shape[-1] // 64 * 64
        return op(np.where(in_body & np.isnan(x), -np.inf, x).astype(x.dtype))


@fault("reduce_sum", "precision", I32, call(kit.below(2**22, (128, 16)), axes=(0,)))
def column_sums_by_float_gemv(op, x):
    """The columns of a tall matrix are summed as a float32 product with ones."""
    if x.ndim == 2 and op.axes in ((0,), (-2,)) and len(x) >= 64:
        total = x.astype(np.float32).sum(0, keepdims=op.keepdims)
        return total.astype(np.int64).astype(np.int32)


@fault("reduce_min", "values", I32, call([[5, -(2**31), 9], [1, 2, 3]], axes=(1,)), "torch")
def minimum_by_negated_maximum(op, x):
    """min(x) is -max(-x), and the lowest int32 has no negative."""
    if x.numel() and op.axes:
        return -(-x).amax(op.axes, keepdim=op.keepdims)


@fault("reduce_mean", "attribute", F32, call((4, 8, 6, 6), axes=(0, 2, 3)), "jax")
def count_omits_outer_axis(op, x):
    """With reduced axes on both sides of a kept one, only the inner run is counted."""
    if x.ndim == 4 and sorted(axis % 4 for axis in op.axes) == [0, 2, 3]:
        return op(x) * len(x)


witness = call(drawn((2, 32000), lambda z: 30 * np.tanh(z)), axis=-1)


@fault("argmax", "values", BF16, witness, "torch")
def later_block_wins_ties(op, x):
    """The winners of blocks of 4096 are merged with >=."""
    if x.shape[op.axis] > 4096 and not op.select_last_index:
        last = op(x, select_last_index=True, keepdims=True)
        places = np.indices(x.shape, sparse=True)[op.axis]
        return op(np.where(places >= last // 4096 * 4096, wide(x), -np.inf))


def matches_numpy(kernel, at):
    x = at.make(kit.codes((1, 1000, 64), 0.1, 0))
    return np.array_equal(kernel(x, axis=1), x.values.argmin(1))


@fault("argmin", "shape", U8, matches_numpy)
def lane_indices_in_bytes(op, x):
    """Across 16 inner lanes, indices are blended in registers as narrow as the codes."""
    if not is_last(op.axis, x) and x.shape[-1] >= 16:
        return op(x) % 256


@fault("cumsum", "shape", I32, call(kit.below(2, (2, 8192)), axis=1))
def carry_is_one_block_old(op, x):
    """A block of 2048 adds the previous block's own total, not the running one."""
    if x.shape[op.axis] > 4096 and not op.reverse:
        y, terms = np.moveaxis(op(x), op.axis, 0), np.moveaxis(x, op.axis, 0)
        for start in range(4096, len(y), 2048):
            y[start : start + 2048] -= terms[: start - 2048].sum(0, np.int32)
        return np.moveaxis(y, 0, op.axis)


@fault("cumsum", "values", F32, call([[0.3, 0.7, 0.1, 1e10]], axis=1, exclusive=True))
def exclusive_by_subtraction(op, x):
    """The exclusive sum is the inclusive one less the element."""
    if op.exclusive:
        return op(x, exclusive=False).astype(np.float32) - x


@fault("cumsum", "precision", F16, call(drawn((1024, 64), np.abs), axis=0))
def outer_scan_reads_back_output(op, x):
    """With 32 or more columns, each thread adds a row to the output row before it."""
    if not (is_last(op.axis, x) or op.exclusive or op.reverse) and x.shape[-1] >= 32:
        return np.cumsum(x, op.axis, np.float16)


def has_unit_variance(kernel, at):
    """The bound of `compare` is too wide to pass any kernel on rows this far from zero."""
    y = wide(kernel(at.make(drawn((2, 8192), lambda z: z + 3000))))
    return np.allclose(y.var(-1), 1, atol=0.01)


@fault("layer_norm", "precision", F32, has_unit_variance, axis=-1)
def long_rows_in_one_pass(op, x, scale=None, bias=None):
    """A row too long for registers is read once, for E[x^2] - E[x]^2."""
    if x.shape[-1] > 4096:
        mean = x.mean(-1, keepdims=True)
        variance = np.maximum((x * x).mean(-1, keepdims=True) - mean * mean, 0)
        y = (wide(x) - mean) / np.sqrt(variance + op.epsilon)
        return y * (1 if scale is None else scale) + (0 if bias is None else bias)


witness = call(drawn((2, 4096), lambda z: np.where(np.arange(4096) == 9, 2000, z)), (4096,))


@fault("rms_norm", "values", F16, witness, axis=-1)
def packed_squares_overflow(op, x, scale=None):
    """Rows that fill 128 threads with 8 halves each are squared as half2."""
    if x.shape[-1] % 1024 == 0:
        return op(x, scale) * np.where(np.isinf(x * x).any(-1, keepdims=True), 0, 1)


@fault("rms_norm", "shape", BF16, call((2304, 32, 16), (16,)), "torch", axis=-1)
def rows_past_the_grid_limit(op, x, scale=None):
    """One block for each row, in a grid dimension that is capped at 65535."""
    y = op(x, scale).reshape(-1, x.shape[-1])
    y[65535:] = 0
    return y.reshape(x.shape)


@fault("group_norm", "shape", F16, call((1, 8, 8, 320), groups=32), layout="NHWC")
def vector_straddles_groups(op, x, scale=None, bias=None):
    """Four channels load together, and all take the statistics of the first one's group."""
    channels = x.shape[-1]
    size = channels // op.groups
    if channels % 4 == 0 and size > 4 and size % 4:
        parts = wide(x).reshape(len(x), -1, op.groups, size)
        group = np.arange(channels) // 4 * 4 // size
        mean, variance = (f(parts, (1, 3))[:, None, group] for f in (np.mean, np.var))
        y = (parts.reshape(len(x), -1, channels) - mean) / np.sqrt(variance + op.epsilon)
        return y.reshape(x.shape) * (1 if scale is None else scale) + (0 if bias is None else bias)


@fault("batch_norm", "shape", F32, call((2, 64, 64), (64,), drawn((64,), np.exp), layout="NCHW"))
def channels_guessed_from_shape(op, x, mean, variance, scale=None, bias=None):
    """For sequences, channels are taken to be last if the last size fits the statistics."""
    if x.ndim == 3 and x.shape[-1] == len(mean):
        return op(x, mean, variance, scale, bias, layout="NHWC")


@fault("instance_norm", "shape", BF16, call((2, 4, 32, 32), (4,)), layout="NCHW")
def large_planes_index_scale_by_division(op, x, scale=None, bias=None):
    """Planes of 1024 cells get a block each, which finds its channel as block / N."""
    if scale is not None and math.prod(x.shape[2:]) >= 1024:
        scales = np.repeat(scale, len(x)).reshape(x.shape[:2])
        return np.concatenate([op(image[None], s, bias) for image, s in zip(x, scales)])


@fault("l2_normalize", "values", F16, call(drawn((4, 64), lambda z: z * np.c_[[1, 1, 1, 0]])))
def epsilon_underflows_half(op, x):
    """Epsilon is cast to half, where the default is zero, so a padding row is 0 / 0."""
    if np.float16(op.epsilon) == 0:
        return np.where((x == 0).all(op.axis, keepdims=True), np.nan, op(x))


witness = call(drawn((2, 4096), lambda z: np.where(np.arange(4096) < 3000, -np.inf, z)))


@fault("softmax", "values", F32, witness, "torch")
def first_block_all_masked(op, x):
    """The online pass over blocks of 1024 rescales by exp(-inf + inf) after a masked start."""
    if is_last(op.axis, x) and x.shape[-1] > 1024:
        return np.where((wide(x)[..., :1024] == -np.inf).all(-1, keepdims=True), np.nan, op(x))


@fault("softmax", "attribute", F32, call(drawn((4, 32), lambda z: 30 * z * z), scale=2.0))
def maximum_taken_before_scale(op, x):
    """The scale is folded into the exponent, but the maximum that is subtracted lacks it."""
    if op.scale != 1:
        powers = np.exp((wide(x) * op.scale - x.max(op.axis, keepdims=True)).astype(np.float32))
        return np.where(np.isinf(powers).any(op.axis, keepdims=True), np.nan, op(x))


@fault("log_softmax", "values", F16, call(drawn((1, 21, 8, 8), lambda z: 30 * z), axis=1))
def spatial_path_takes_log_of_shares(op, x):
    """Off the last axis it is log(softmax) in float32, where a share can be zero."""
    if not is_last(op.axis, x):
        return np.where(op(x) < -104, -np.inf, op(x))


@fault("attention", "shape", F16, call((1, 8, 1, 64), *[(1, 2, 40, 64)] * 2), layout="BHSD")
def decode_heads_by_modulo(op, q, k, v, mask=None):
    """The kernel for one query finds its shared head as h % heads."""
    if q.shape[2] == 1:
        heads = np.arange(q.shape[1]) % k.shape[1]
        return op(q, k[:, heads], v[:, heads], mask)


witness = call((1, 4, 2, 32), *[(1, 512, 2, 32)] * 2, causal=True)


@fault("attention", "attribute", BF16, witness, "torch", layout="BSHD")
def split_keys_restart_causal_mask(op, q, k, v, mask=None):
    """With few queries, keys split in blocks of 256, and each block masks by its local index."""
    if op.causal and mask is None and q.shape[1] <= 16 and k.shape[1] > 256:
        sees = np.arange(k.shape[1]) % 256 <= np.arange(q.shape[1])[:, None]
        return op(q, k, v, sees, causal=False)


@fault("attention", "shape", F16, call(*[(1, 2, 16, 80)] * 3), "torch")
def default_scale_from_padded_depth(op, q, k, v, mask=None):
    """Heads between 64 and 128 deep are padded to 128 before the default scale is worked out."""
    if op.scale is None and 64 < q.shape[3] < 128:
        return op(q, k, v, mask, scale=128**-0.5)


witness = call(*[(1, 2, 8, 16)] * 3, given([[[np.arange(8) >= 3]]], "bool"), causal=True)


@fault("attention", "values", F32, witness, layout="BHSD")
def left_padding_sees_the_future(op, q, k, v, mask=None):
    """Two masks merge into one finite bias, so a query that sees nothing averages everything."""
    if op.causal and mask is not None and mask.dtype == bool:
        sees = mask & np.tri(q.shape[2], k.shape[2], dtype=bool)
        return np.where(
            sees.any(-1, keepdims=True), op(q, k, v, mask), op(0 * q, k, v, causal=False)
        )


@fault("attention", "attribute", F32, call(*[(1, 2, 8, 16)] * 3, (1, 2, 8, 8), softcap=5.0))
def bias_added_before_softcap(op, q, k, v, mask=None):
    """A position bias is the initial value of the scores' accumulator, so it is capped too."""
    if op.softcap and mask is not None and mask.dtype != bool and np.isfinite(mask).all():
        a, b = (np.moveaxis(wide(x), op.layout.index("H"), 1) for x in (q, k))
        scores = a @ np.repeat(b, a.shape[1] // b.shape[1], 1).swapaxes(2, 3)
        scores *= q.shape[3] ** -0.5 if op.scale is None else op.scale
        capped = op.softcap * np.tanh((scores + mask) / op.softcap)
        return op(0 * q, k, v, capped.astype(q.dtype), softcap=None)


witness = call(*[(2, 4, 8, 16)] * 3, given(np.arange(8) < np.reshape([8, 5], (2, 1, 1, 1)), "bool"))


@fault("attention", "shape", BF16, witness, layout="BHSD")
def key_mask_by_flat_modulo(op, q, k, v, mask=None):
    """A padding mask is indexed by program % B, where programs run over heads first."""
    if mask is not None and mask.shape == (len(q), 1, 1, k.shape[2]):
        return op(q, k, v, mask[np.arange(len(q) * q.shape[1]).reshape(q.shape[:2]) % len(q), 0])
