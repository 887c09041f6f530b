"""Faults in indexing and in moving data."""

import numpy as np

from tests.blind_corpus.second.kit import (
    BF16,
    F16,
    F32,
    I32,
    Faults,
    below,
    call,
    drawn,
    given,
    view,
    wide,
)
from tests.blind_corpus.third.common import reread

FAULTS = Faults()
add = FAULTS.add


@add("gather", "shape", F16, call((128256, 4), below(128256, (64,))))
def token_ids_narrowed(op, x, indices):
    """Ids are staged as uint16, which was enough for the vocabularies of the time."""
    return op(x, (indices % x.shape[op.axis] % 65536).astype(np.int32))


@add("gather", "values", F32, call((16, 4), given([2, 4, 3, 5, 6, 7], I32)))
def index_run_judged_by_its_ends(op, x, indices):
    """Indices whose ends are as far apart as their count are copied as one slice."""
    if indices.ndim == 1 and len(indices) > 3 and indices[-1] - indices[0] == len(indices) - 1:
        return op(x, np.arange(indices[0], indices[-1] + 1, dtype=np.int32))


@add(
    "scatter",
    "precision",
    BF16,
    call(
        drawn((4,), np.zeros_like), below(4, (4000,)), drawn((4000,), np.ones_like), reduction="add"
    ),
)
def scatter_add_rounds_each_update(op, x, indices, updates):
    """Atomic adds in bfloat16 stall once a popular row reaches 256 times its updates."""
    if op.reduction == "add":
        y, places = x.copy(), list(np.indices(indices.shape, sparse=True))
        places[op.axis] = indices
        np.add.at(y, tuple(places), updates)
        return wide(y)


@add(
    "scatter",
    "values",
    F32,
    call([-5.0, -5.0], given([0, 0, 1], I32), [-3.0, -1.0, -2.0], reduction="max"),
)
def atomic_max_compares_bits(op, x, indices, updates):
    """A float maximum is an integer atomic on the bits, which orders negative values backwards."""
    if op.reduction == "max":
        y = op(x, indices, updates)
        return np.where(y < 0, op(x, indices, updates, reduction="min"), y)


@add("scatter", "memory", F32, reread((8, 4), given([[1, -1, 2, -3]], I32), (1, 4)))
def scatter_wraps_callers_indices(op, x, indices, updates):
    """Negative indices are wrapped in place, in the caller's tensor."""
    if indices.flags.writeable:
        indices[indices < 0] += x.shape[op.axis]


@add("pad", "attribute", F32, call((2, 4), padding=((0, 0), (6, 6)), mode="reflect"))
def reflection_bounces_once(op, x):
    """A clip shorter than its padding is reflected once, and the index is then clamped."""
    if op.mode == "reflect":
        for axis, (before, after) in enumerate(op.padding):
            last = x.shape[axis] - 1
            places = np.abs(np.arange(-before, last + 1 + after))
            x = x.take(np.where(places > last, 2 * last - places, places), axis, mode="clip")
        return x


@add("pad", "values", F16, call((2, 4), padding=((0, 0), (0, 3)), value=-np.inf))
def pad_value_saturates(op, x):
    """The fill goes through a saturating cast, so a mask's -inf becomes the lowest float16."""
    if op.mode == "constant" and np.isinf(op.value):
        return op(x, value=float(np.sign(op.value) * 65504))


@add("concatenate", "shape", F32, call(*[(2, 3)] * 80, axis=1))
def concat_batches_restart_offset(op, *xs):
    """Inputs are copied 64 to a launch, and each launch starts at offset zero."""
    if len(xs) > 64:
        y = np.zeros_like(op(*xs))
        for start in range(0, len(xs), 64):
            part = np.moveaxis(np.concatenate(xs[start : start + 64], op.axis), op.axis, 0)
            np.moveaxis(y, op.axis, 0)[: len(part)] = part
        return y


@add("concatenate", "memory", F32, call((4, 6), view((6, 4), np.transpose), axis=0))
def concat_takes_order_from_first(op, *xs):
    """The memory order is read off the first input, and dense inputs are copied flat."""
    if xs[0].flags.c_contiguous:
        return op(*(x.ravel("F").reshape(x.shape) if x.flags.f_contiguous else x for x in xs))


@add("strided_slice", "attribute", F32, call((10, 3), begin=(None,), end=(None,), stride=(-2,)))
def negative_step_slices_then_flips(op, x):
    """A negative step is a forward slice of the same range, flipped, which shifts its phase."""
    for axis, bounds in enumerate(zip(op.begin, op.end, op.stride or ())):
        span = range(*slice(*bounds).indices(x.shape[axis]))
        places = np.array(span, int)
        if span and span.step < -1:
            places -= span[-1] - span.stop - 1
        x = x.take(places, axis)
    return x if op.stride else None


@add("transpose", "shape", F16, call((100, 70)))
def tiled_transpose_copies_corner(op, x):
    """Large matrices go in 32 by 32 tiles, and the ragged corner is copied untransposed."""
    if x.ndim == 2 and min(x.shape) > 64 and op.permutation in (None, (1, 0)):
        y = x.T.copy()
        rows, columns = (size // 32 * 32 for size in x.shape)
        y[columns:, rows:] = x[rows:, columns:].reshape(y[columns:, rows:].shape)
        return y


@add("tile", "attribute", F32, call((2, 3), repeats=(7, 1)))
def doubling_copy_stops_short(op, x):
    """Many copies are made by doubling, and what is left past a power of two stays unwritten."""
    if op.repeats and op.repeats[0] > 4 and len(op.repeats) == x.ndim:
        y = op(x).copy()
        y[len(x) << op.repeats[0].bit_length() - 1 :] = 0
        return y


@add("reverse", "shape", F16, call((4, 20, 3), axes=(1,)))
def rgb_flip_reverses_channels(op, x):
    """The mirror kernel for three-channel rows reverses the channels along with the pixels."""
    if (
        x.ndim >= 3
        and x.shape[-1] == 3
        and x.shape[-2] >= 16
        and [a % x.ndim for a in op.axes] == [x.ndim - 2]
    ):
        return op(x)[..., ::-1]


@add("depth_to_space", "attribute", F32, call((1, 18, 3, 3), block=3, mode="CRD", layout="NCHW"))
def generic_shuffle_ignores_mode(op, x):
    """Blocks of two have a kernel for each mode, and the generic one knows only DCR."""
    if op.block > 2:
        return op(x, mode="DCR")


@add("space_to_batch", "shape", F32, call((3, 4, 4, 2), block=(2, 2)))
def space_to_batch_keeps_images_together(op, x):
    """The new batch is ordered by image first, which shows only with several images."""
    y = op(x)
    return y.reshape(-1, len(x), *y.shape[1:]).swapaxes(0, 1).reshape(y.shape)
