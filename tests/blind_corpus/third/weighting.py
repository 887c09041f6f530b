"""Faults in softmax and attention."""

import numpy as np

from tests.blind_corpus.second.kit import (
    BF16,
    F16,
    F32,
    Faults,
    call,
    drawn,
    given,
    is_last,
    rounded,
    view,
    wide,
)
from tests.blind_corpus.third.common import close, in_turn, reread

FAULTS = Faults()
add = FAULTS.add


def size(op, x, axis):
    return x.shape[op.layout.index(axis)]


def bias_of(op, q, k, mask):
    """What the mask adds to the scores, with an entry for each of them."""
    shape = (len(q), size(op, q, "H"), size(op, q, "S"), size(op, k, "S"))
    if mask is None:
        return np.zeros(shape)
    return np.broadcast_to(
        np.where(mask, 0, -np.inf) if mask.dtype == bool else wide(mask), shape
    ).copy()


@add("softmax", "shape", F32, call((2, 50257)))
def vocabulary_softmax_merges_unscaled(op, x):
    """Rows too long for shared memory go in chunks, whose sums are merged without rescaling."""
    if is_last(op.axis, x) and x.shape[-1] > 16384:
        z = wide(x) * op.scale
        chunks = np.split(z, range(16384, x.shape[-1], 16384), -1)
        total = sum(np.exp(c - c.max(-1, keepdims=True)).sum(-1, keepdims=True) for c in chunks)
        return np.exp(z - z.max(-1, keepdims=True)) / total


@add(
    "softmax",
    "values",
    F32,
    call(drawn((2, 300), lambda z: np.where(np.arange(300) < 200, -np.inf, z))),
)
def online_softmax_meets_masked_block(op, x):
    """Left padding fills the first block with -inf, and the running maximum cancels to NaN."""
    if is_last(op.axis, x) and x.shape[-1] > 128:
        return np.where((x[..., :128] == -np.inf).all(-1, keepdims=True), np.nan, op(x))


@add("log_softmax", "attribute", F32, call((2, 5, 4, 4), axis=1, scale=0.5))
def channel_log_softmax_scales_sum_only(op, x):
    """The kernel for inner axes applies the temperature inside the sum but not outside it."""
    if not is_last(op.axis, x) and op.scale != 1:
        return op(x) + (1 - op.scale) * (wide(x) - wide(x).max(op.axis, keepdims=True))


@add("log_softmax", "precision", F32, close(1e-5, drawn((4, 10), lambda z: z + 30000)))
def log_softmax_adds_maximum_back(op, x):
    """It subtracts a float32 logsumexp, which rounds at the size of the logits."""
    z = wide(x) * op.scale
    top = z.max(op.axis, keepdims=True)
    return z - rounded(top + np.log(np.exp(z - top).sum(op.axis, keepdims=True)), F32)


@add("softmax", "memory", F32, reread((4, 32), scale=0.5))
def temperature_is_applied_in_place(op, x):
    """The logits are scaled in place, on a contiguous copy that is often no copy."""
    if op.scale != 1 and x.flags.c_contiguous and x.flags.writeable:
        y = op(x)
        x *= op.scale
        return y


@add("attention", "shape", F16, call((1, 2, 8, 80), (1, 2, 8, 80), (1, 2, 8, 80)))
def default_scale_from_padded_depth(op, q, k, v, mask=None):
    """Heads past 64 wide are padded to a multiple of 32 before the default scale is computed."""
    if op.scale is None and q.shape[3] > 64:
        return op(q, k, v, mask, scale=(-(-q.shape[3] // 32) * 32) ** -0.5)


@add("attention", "shape", F16, call((1, 2, 1, 32), (1, 2, 700, 32), (1, 2, 700, 32)))
def decode_splits_weighted_equally(op, q, k, v, mask=None):
    """One query's keys are split by 512, and the partial outputs are averaged with no weights."""
    keys, axis = size(op, k, "S"), op.layout.index("S")
    if size(op, q, "S") == 1 and keys > 512 and mask is None and not op.causal:
        cuts = range(512, keys, 512)
        return np.mean(
            [op(q, *kv) for kv in zip(np.split(k, cuts, axis), np.split(v, cuts, axis))], 0
        )


@add("attention", "shape", F32, call((1, 28, 2, 16), (1, 4, 9, 16), (1, 4, 9, 16)))
def query_group_found_by_shift(op, q, k, v, mask=None):
    """A head finds its keys by a shift, which is right only for groups of a power of two."""
    heads, shared = size(op, q, "H"), size(op, k, "H")
    order = np.minimum(np.arange(heads) >> (heads // shared).bit_length() - 1, shared - 1)
    axis = op.layout.index("H")
    return op(q, k.take(order, axis), v.take(order, axis), mask)


@add(
    "attention",
    "attribute",
    F32,
    call((1, 2, 6, 8), (1, 2, 6, 8), (1, 2, 6, 8), softcap=2.0, scale=0.5),
)
def softcap_with_own_scale_caps_first(op, q, k, v, mask=None):
    """A scale given by the caller is folded into the exponent, so the cap comes before it."""
    if op.softcap and op.scale:
        return op(q, k, v, mask, softcap=op.softcap * abs(op.scale))


@add(
    "attention",
    "attribute",
    F32,
    call((2, 6, 4, 8), (2, 6, 2, 8), (2, 6, 2, 8), (1, 4, 6, 6), layout="BSHD"),
)
def bias_indexed_by_key_head(op, q, k, v, mask=None):
    """With grouped queries, a bias for each head is read at the head of the keys."""
    heads, shared = size(op, q, "H"), size(op, k, "H")
    if mask is not None and mask.ndim >= 3 and mask.shape[-3] == heads > shared:
        return op(q, k, v, mask.take(np.arange(heads) * shared // heads, -3))


@add(
    "attention",
    "values",
    F32,
    call(
        (1, 1, 4, 8),
        (1, 1, 96, 8),
        (1, 1, 96, 8),
        given([[i < 4 or i >= 64 for i in range(96)]] * 4, "bool"),
    ),
)
def block_skip_probes_corners(op, q, k, v, mask=None):
    """A block of 32 keys is skipped if its last key is masked, which loses attention sinks."""
    if mask is not None and mask.dtype == bool and size(op, k, "S") > 64:
        bias = bias_of(op, q, k, mask)
        for start in range(0, bias.shape[3] - 31, 32):
            block = bias[..., start : start + 32]
            block[(block[..., -1] == -np.inf).all(-1)] = -np.inf
        return op(q, k, v, bias == 0)


@add(
    "attention",
    "precision",
    F16,
    call(
        drawn((1, 1, 4, 128), lambda z: 24 + z),
        drawn((1, 1, 4, 128), lambda z: 24 + z),
        (1, 1, 4, 128),
    ),
)
def scores_overflow_before_scale(op, q, k, v, mask=None):
    """The product of queries and keys passes through float16 before it is scaled down."""
    heads = op.layout.index("H")
    a, b = (np.moveaxis(wide(x), heads, 1) for x in (q, k))
    scores = a @ b.repeat(a.shape[1] // b.shape[1], 1).mT
    if not op.softcap and not op.causal and mask is None:
        return np.where(
            np.moveaxis((scores > 65520).any(-1, keepdims=True), 1, heads), np.nan, op(q, k, v)
        )


@add(
    "attention",
    "precision",
    BF16,
    call((1, 1, 600, 8), (1, 1, 600, 8), drawn((1, 1, 600, 8), lambda z: z**5), causal=True),
)
def causal_positions_in_bfloat16(op, q, k, v, mask=None):
    """The causal mask compares positions held in bfloat16, so late queries peek ahead."""
    if op.causal and mask is None:
        rows, columns = (rounded(np.arange(size(op, x, "S")), BF16) for x in (q, k))
        return op(q, k, v, columns <= rows[:, None], causal=False)


@add(
    "attention",
    "memory",
    F32,
    call((1, 2, 1, 8), *[view((1, 2, 32, 8), lambda x: x[:, :, :10])] * 2),
)
def cache_prefix_read_as_dense(op, q, k, v, mask=None):
    """The filled part of a key cache is read with a head stride of its length, not its capacity."""
    dense = k.shape[2] * k.shape[3] * k.itemsize
    if op.layout == "BHSD" and k[0, 0].flags.c_contiguous and k.strides[1] > dense:
        return op(
            q,
            np.lib.stride_tricks.as_strided(k, strides=(k.strides[0], dense, *k.strides[2:])),
            v,
            mask,
        )


_plans = {}


@add(
    "attention",
    "memory",
    F32,
    in_turn(call(*[(1, 2, 6, 8)] * 3), call(*[(1, 2, 6, 8)] * 3, scale=1.0)),
)
def plan_cache_omits_scale(op, q, k, v, mask=None):
    """Plans are cached by shapes and flags, and the scale is baked into them."""
    key = (q.shape, k.shape, v.shape, op.layout, op.causal, op.softcap, mask is None)
    return op(q, k, v, mask, scale=_plans.setdefault(key, op.scale))
