"""Movement, shaping and indexing."""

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
    wide,
)


@fault("attribute", "depth_to_space", F16, call((1, 8, 8, 27), block=3, mode="CRD"))
def general_block_ignores_mode(op, x, *, block, mode):
    """Only the special case for blocks of 2 learned the second channel order."""
    if block > 2:
        return op(x, mode="DCR")


@fault("shape", "space_to_batch", F32, call((2, 8, 8, 16), block=(2, 2)))
def vector_path_puts_the_image_first(op, x, *, block, padding):
    """The vector path numbers its output batches by image first, and then by position."""
    if x.shape[3] % 8 == 0 and len(x):
        return np.concatenate([op(image[None]) for image in x])


@fault(
    "attribute",
    "batch_to_space",
    I32,
    call(integers(0, 99, 4, 6, 6, 3), block=(2, 2), crops=((2, 2), (2, 2))),
)
def crop_is_taken_within_a_block(op, x, *, block, crops):
    """A leading crop only shifts the phase, as if it were less than a block."""
    moved = [
        (before % size, after + before - before % size)
        for (before, after), size in zip(crops, block)
    ]
    return op(x, crops=tuple(moved))


@fault("shape", "channel_shuffle", U8, call(codes(U8, 0.1, 0, 1, 7, 7, 116), groups=2))
def zip_tail_is_copied(op, x, *, groups):
    """Two groups are zipped 16 lanes at a time, and the leftover lanes are appended."""
    half = x.shape[3] // 2
    if groups == 2 and (whole := half // 16 * 16):
        rest = x.values[..., whole:half], x.values[..., half + whole :]
        return QArray(np.concatenate([op(x).values[..., : 2 * whole], *rest], 3), x.qinfo)


@fault("shape", "space_to_depth", BF16, call((1, 3, 16, 16), block=2), layout="NCHW")
def rgb_focus_swaps_rows_and_columns(op, x, *, block):
    """The special case for RGB and blocks of 2 follows YOLO's Focus layer, column first."""
    if block == 2 and x.shape[1] == 3:
        return op(x.swapaxes(2, 3)).swapaxes(2, 3)


@fault("attribute", "pad", F32, call((2, 4, 5), padding=((0, 0), (0, 0), (7, 7)), mode="wrap"))
def pad_folds_once(op, x, *, padding, mode):
    """An index is wrapped with one addition or subtraction, and then clamped."""
    if mode == "wrap" and x.size:
        for axis, (before, after) in enumerate(padding):
            at, size = np.arange(-before, x.shape[axis] + after), x.shape[axis]
            x = x.take(at + size * (at < 0) - size * (at >= size), axis, mode="clip")
        return x.copy()


@fault("attribute", "pad", F16, call((2, 10), padding=((0, 0), (0, 6)), value=-np.inf))
def pad_value_saturates(op, x, *, padding, value):
    """The fill goes through a saturating conversion to half."""
    return op(x, value=float(np.clip(value, -65504, 65504)))


@fault(
    "values",
    "concatenate",
    S8,
    call(
        codes(S8, 0.1, -128, 4, 8), codes(S8, 0.1, 0, 4, 8), axis=1, out_qinfo=QuantInfo(0.1, -128)
    ),
)
def concatenate_compares_scales_only(op, *xs, axis, out_qinfo):
    """An input with the output's scale is copied, whatever its zero point."""
    return op(*(QArray(x.values, out_qinfo) if x.qinfo.scale == out_qinfo.scale else x for x in xs))


@fault("shape", "concatenate", BF16, call(*[(2, 16)] * 12, axis=1))
def concatenate_restarts_each_launch(op, *xs, axis):
    """A launch takes eight pointers, and each launch reads the table from its start."""
    if len(xs) > 8 and len({x.shape for x in xs}) == 1:
        return op(*(xs[i % 8] for i in range(len(xs))))


@fault(
    "attribute",
    "strided_slice",
    I32,
    call(integers(0, 99, 10, 4), begin=(None,), end=(None,), stride=(-2,)),
)
def backward_slice_is_a_flipped_one(op, x, *, begin, end, stride):
    """A negative step slices forward from the low end and flips, which moves the phase."""
    for axis, part in enumerate(map(slice, begin, end, stride or [1] * len(begin))):
        at = range(x.shape[axis])[part]
        shift = at[-1] - (at.stop + 1) if at and at.step < 0 else 0
        x = x.take(np.array(at, int) - shift, axis)
    return x.copy()


@fault("shape", "transpose", F16, call((50, 70), permutation=(1, 0)))
def transpose_misses_the_corner_tile(op, x, *, permutation):
    """Matrices over 32 each way are tiled, with two edge loops that both omit the corner."""
    if x.ndim == 2 and min(x.shape) > 32 and (permutation is None or permutation[0] % 2):
        y = op(x)
        y[y.shape[0] // 32 * 32 :, y.shape[1] // 32 * 32 :] = 0
        return y


@fault("shape", "transpose", F32, call((2, 8, 8, 16), permutation=(0, 2, 1, 3)))
def same_shape_is_no_transpose(op, x, *, permutation):
    """If rows stay whole and the shape is unchanged, the permutation is taken for the identity."""
    if permutation and permutation[-1] % x.ndim == x.ndim - 1 and op(x).shape == x.shape:
        return x.copy()


@fault("attribute", "tile", I32, call(integers(0, 99, 3, 4), repeats=(6, 1)))
def tile_doubles_only(op, x, *, repeats):
    """Copies along the first axis double, and one more copy is thought to finish the job."""
    if x.ndim and repeats[0]:
        y = op(x)
        y[(2 ** (int(repeats[0]).bit_length() - 1) + 1) * len(x) :] = 0
        return y


@fault("shape", "reverse", U8, call(codes(U8, 0.1, 0, 4, 64), axes=(1,)))
def reverse_stays_in_its_lane(op, x, *, axes):
    """Rows of whole AVX2 vectors use pshufb, which does not swap the two 16-byte halves."""
    if x.ndim and x.shape[-1] % 32 == 0 and x.ndim - 1 in [axis % x.ndim for axis in axes]:
        return QArray(op(x).values[..., np.arange(x.shape[-1]) ^ 16], x.qinfo)


@fault("shape", "gather", BF16, call((50257, 8), integers(0, 50257, 2, 32)))
def gather_indices_in_int16(op, x, indices, *, axis):
    """Indices are staged in shared memory as shorts."""
    return op(x, indices.astype(np.int16).astype(np.int32))


@fault("values", "gather", F32, call((5, 64), lambda rng: np.int32([8, 10, 9, 11]), axis=1))
def gather_takes_ends_for_a_run(op, x, indices, *, axis):
    """Indices whose ends are as far apart as a run's are copied as one slice."""
    if indices.ndim == 1 and len(indices) > 1 and indices[-1] - indices[0] == len(indices) - 1:
        return op(x, np.arange(indices[0], indices[-1] + 1, dtype=np.int32))


@fault(
    "values",
    "scatter",
    F32,
    call(lambda rng: np.full((6, 4), -np.inf), integers(0, 6, 12, 4), (12, 4), reduction="max"),
)
def scatter_max_compares_bits(op, x, indices, updates, *, axis, reduction):
    """atomicMax on the bits as integers orders negative floats backwards."""
    if reduction == "max":
        y = op(x.view(np.int32), indices, updates.view(np.int32))
        return wide(np.ascontiguousarray(y).view(np.float32))


@fault(
    "shape",
    "scatter",
    I32,
    call(integers(0, 9, 4, 8), integers(0, 4, 3, 5), integers(1, 9, 3, 5), reduction="add"),
)
def scatter_uses_the_pitch_of_indices(op, x, indices, updates, *, axis, reduction):
    """The matrix path computes its addresses with the width of the indices."""
    if x.ndim == 2 and axis % 2 == 0 and indices.size:
        y, width = x.flatten(), indices.shape[1]
        y[: len(x) * width] = op(y[: len(x) * width].reshape(-1, width), indices, updates).ravel()
        return y.reshape(x.shape)
