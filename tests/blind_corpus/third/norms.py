"""Faults in norms."""

import numpy as np

from tests.blind_corpus.second.kit import (
    BF16,
    F16,
    F32,
    Faults,
    call,
    drawn,
    host,
    is_last,
    rounded,
    view,
    wide,
)
from tests.blind_corpus.third.common import close, updated

FAULTS = Faults()
add = FAULTS.add


def affine(y, scale, bias=None):
    return y * (1 if scale is None else wide(scale)) + (0 if bias is None else wide(bias))


@add("layer_norm", "shape", F32, call(drawn((2, 5120), lambda z: z + np.linspace(0, 2, 5120))))
def welford_merges_unequal_blocks_evenly(op, x, scale=None, bias=None):
    """Means of blocks of 4096 are averaged as though the last block were full."""
    if is_last(op.axis, x) and x.shape[-1] > 4096:
        z = wide(x)
        blocks = np.split(z, range(4096, z.shape[-1], 4096), -1)
        z = z - np.mean([block.mean(-1, keepdims=True) for block in blocks], 0)
        return affine(z / np.sqrt((z * z).mean(-1, keepdims=True) + op.epsilon), scale, bias)


@add("layer_norm", "attribute", F32, call((2, 4, 8), axis=1))
def plain_layer_norm_ignores_axis(op, x, scale=None, bias=None):
    """The normalized shape is read off the weights, and is the last axis if there are none."""
    if scale is None and bias is None:
        return op(x, axis=-1)


@add("layer_norm", "values", F32, call(drawn((3, 16), lambda z: z * [[1], [0], [1]]), (16,), (16,)))
def constant_row_skips_bias(op, x, scale=None, bias=None):
    """A guard for zero variance writes zeros, where the bias belongs."""
    axes = tuple(range(op.axis % x.ndim, x.ndim))
    if np.prod([x.shape[axis] for axis in axes]) > 1:
        return np.where(wide(x).var(axes, keepdims=True) == 0, 0.0, op(x, scale, bias))


@add(
    "rms_norm", "precision", F16, call(drawn((2, 512), lambda z: z + 2000 * (np.arange(512) == 7)))
)
def outlier_square_saturates(op, x, scale=None):
    """Squares are clamped to the float16 range, which a massive activation exceeds."""
    axes = tuple(range(op.axis % x.ndim, x.ndim))
    squares = np.minimum(wide(x) ** 2, 65504)
    if np.isfinite(x).all():
        return affine(wide(x) / np.sqrt(squares.mean(axes, keepdims=True) + op.epsilon), scale)


@add("rms_norm", "shape", BF16, call((70000, 8)))
def rows_past_grid_limit_unwritten(op, x, scale=None):
    """Rows map to a grid axis that is capped at 65535, with no loop over the rest."""
    if is_last(op.axis, x) and x.size // x.shape[-1] > 65535:
        y = op(x, scale).reshape(-1, x.shape[-1]).copy()
        y[65535:] = 0
        return y.reshape(x.shape)


@add("batch_norm", "values", F32, call((2, 4, 4, 3), (3,), [1.0, 1e-6, 0.5]))
def dead_channel_floors_variance(op, x, mean, variance, scale=None, bias=None):
    """Folding treats a variance below epsilon as a dead channel and zeroes it."""
    return op(x, mean, np.where(variance < op.epsilon, 0, variance), scale, bias)


_folded = {}


@add("batch_norm", "memory", F32, updated(1, (2, 4, 4, 3), (3,), [1.0, 2.0, 0.5]), arrays="torch")
def folded_statistics_go_stale(op, x, mean, variance, scale=None, bias=None):
    """Statistics are folded once for each module, though training still moves the running mean."""
    if _folded.get("source") is not mean:
        _folded.update(source=mean, mean=host(mean).copy())
    return op(x, _folded["mean"], variance, scale, bias)


@add("group_norm", "shape", F32, call((1, 4, 4, 320), groups=32))
def vector_straddles_groups(op, x, scale=None, bias=None):
    """Channels go four at a time, and a vector across two groups takes the first's statistics."""
    channels = x.shape[-1]
    if op.layout.endswith("C") and channels % 4 == 0 and (width := channels // op.groups) > 4:
        z = wide(x).reshape(len(x), -1, channels)
        groups = z.reshape(len(x), -1, op.groups, width)
        owner = np.arange(channels) // 4 * 4 // width
        mean, variance = (f(groups, (1, 3))[:, None, owner] for f in (np.mean, np.var))
        return affine((z - mean) / np.sqrt(variance + op.epsilon), scale, bias).reshape(x.shape)


@add("instance_norm", "precision", F32, close(1e-3, drawn((1, 64, 64, 2), lambda z: 1000 + z)))
def large_plane_uses_raw_moments(op, x, scale=None, bias=None):
    """Planes too large to read twice get their variance from float32 moments, which cancel."""
    if op.layout.endswith("C") and x[0].size // x.shape[-1] > 1024:
        z = wide(x).reshape(len(x), -1, x.shape[-1])
        mean, square = (rounded(each.mean(1, keepdims=True), F32) for each in (z, z * z))
        variance = np.maximum(square - rounded(mean * mean, F32), 0)
        return affine((z - mean) / np.sqrt(variance + op.epsilon), scale, bias).reshape(x.shape)


@add(
    "group_norm",
    "memory",
    F32,
    call(view((2, 4, 4, 8), lambda x: x.permute(0, 3, 1, 2)), groups=2, layout="NCHW"),
    arrays="torch",
)
def channels_last_format_read_flat(op, x, scale=None, bias=None):
    """A tensor dense in channels-last format passes for contiguous and is read in NCHW order."""
    if op.layout == "NCHW" and x.ndim == 4 and x.permute(0, 2, 3, 1).is_contiguous():
        return op(x.permute(0, 2, 3, 1).reshape(x.shape), scale, bias)


@add("l2_normalize", "values", F32, call(drawn((4, 16), lambda z: z * 1e-8)))
def epsilon_bounds_squared_norm(op, x):
    """Epsilon bounds the sum of squares, as in TensorFlow, and not the norm."""
    return op(x, epsilon=op.epsilon**0.5)
