"""Resizing, movement, shaping and indexing."""

import numpy as np

from jaxval import QArray, QuantInfo
from tests.blind_corpus.second import kit
from tests.blind_corpus.second.kit import BF16, F16, F32, I32, S8, U8, below, call, codes, given

ENTRIES = kit.Faults()
fault = ENTRIES.add
NEAREST = {"method": "nearest", "coordinates": "asymmetric", "rounding": "floor", "layout": "NHWC"}

witness = call((1, 8, 8, 16), size=(16, 16), coordinates="align_corners")


@fault("resize", "attribute", F32, witness, layout="NHWC")
def doubling_assumes_half_pixel(op, x):
    """The vector kernel for doubling has the weights 1/4 and 3/4 built in."""
    doubles = op(x).shape[1:3] == (2 * x.shape[1], 2 * x.shape[2])
    if doubles and op.method == "bilinear" and x.shape[3] % 4 == 0:
        return op(x, coordinates="half_pixel")


@fault("resize", "attribute", F16, call((1, 3, 25, 25), scale=(0.7, 0.7)), "torch", layout="NCHW")
def shrinking_recomputes_scale(op, x):
    """The kernel for shrinking takes only sizes, and derives the scale from them."""
    if op.scale and max(op.scale) < 1:
        return op(x, scale=None, size=op(x).shape[2:])


witness = call(codes((1, 4, 640, 3), 0.02, 0), size=(4, 300), out_qinfo=QuantInfo(0.02))


@fault("resize", "shape", U8, witness, **NEAREST)
def column_table_in_8_bits(op, x):
    """Shrinking rows looks columns up with a byte shuffle, whose indices wrap at 256."""
    if op(x).shape[2] < x.shape[2]:
        return op(QArray(x.values[:, :, np.arange(x.shape[2]) % 256], x.qinfo))


witness = call(codes((1, 8, 8, 4), 0.05, 0), size=(8, 8), out_qinfo=QuantInfo(0.1, -20))


@fault("resize", "attribute", S8, witness)
def same_size_skips_requantizing(op, x):
    """A resize to the same size is a copy."""
    if op(x).shape == x.shape:
        return x.values.copy()


@fault("resize", "precision", BF16, call((1, 2, 320, 2), scale=(2.0, 2.0)), **NEAREST)
def source_column_in_bfloat16(op, x):
    """The source column is held in the tensor's own type, which is exact up to 256."""
    columns = kit.rounded(np.arange(x.shape[2]), BF16).astype(int)
    return op(x.take(columns, 2, mode="clip"))


@fault(
    "depth_to_space",
    "attribute",
    F16,
    call((1, 48, 6, 6), block=4, mode="CRD", layout="NCHW"),
    "torch",
)
def block_of_four_as_two_twos(op, x):
    """Fourfold upscaling runs the tuned twofold shuffle twice."""
    if op.block == 4 and op.mode == "CRD":
        return op(op(x, block=2), block=2)


witness = call(codes((1, 33, 33, 8), 0.1, -128), block=(2, 2), padding=((2, 3), (2, 3)))


@fault("space_to_batch", "attribute", S8, witness, layout="NHWC")
def extra_row_cleared_with_zero(op, x):
    """Rows that only round the height up to a block are cleared apart, with memset."""
    (top, bottom), across = op.padding
    if 0 < top < bottom:
        zero = np.clip(x.qinfo.zero_point, -128, 127)
        values = np.pad(x.values, ((0, 0), (top, top), across, (0, 0)), constant_values=zero)
        values = np.pad(values, ((0, 0), (0, bottom - top), (0, 0), (0, 0)))
        return op(QArray(values, x.qinfo), padding=((0, 0), (0, 0)))


@fault("batch_to_space", "shape", I32, call((8, 5, 5, 3), block=(2, 2), crops=((0, 1), (0, 1))))
def cropping_takes_images_first(op, x):
    """The kernel that crops splits the batch as (image, position). It was tested on one image."""
    if np.any(op.crops):
        return op(x.reshape(-1, np.prod(op.block), *x.shape[1:]).swapaxes(0, 1).reshape(x.shape))


@fault("channel_shuffle", "shape", F32, call((1, 7, 7, 116), groups=2), layout="NHWC")
def zip_tail_not_interleaved(op, x):
    """Two groups are zipped 16 lanes at a time, and what remains of each is copied."""
    half = x.shape[3] // 2
    if op.groups == 2 and half > 16:
        y, body = op(x), half // 16 * 16
        y[..., 2 * body :] = np.concatenate([x[..., body:half], x[..., half + body :]], -1)
        return y


witness = call((1, 2, 6, 6, 6), padding=((0, 0), (0, 0), (1, 1), (1, 1), (1, 1)), mode="reflect")


@fault("pad", "attribute", F32, witness, "torch")
def third_axis_repeats_the_edge(op, x):
    """The kernel mirrors two axes. An outer loop for any third one clamps its index."""
    padded = [axis for axis, pair in enumerate(op.padding) if any(pair)]
    if op.mode == "reflect" and len(padded) >= 3:
        outer = [pair if axis == padded[0] else (0, 0) for axis, pair in enumerate(op.padding)]
        inner = tuple((0, 0) if axis == padded[0] else pair for axis, pair in enumerate(op.padding))
        return op(np.pad(kit.host(x), outer, "edge"), padding=inner)


@fault("concatenate", "shape", F16, call(*[(1, 8, 4, 4)] * 12, axis=1), "torch")
def second_launch_restarts_offset(op, *xs):
    """A launch takes 8 pointers, and each launch counts its offset from zero."""
    if len(xs) > 8:
        y = np.zeros_like(op(*xs))
        for start in range(0, len(xs), 8):
            part = op(*xs[start : start + 8])
            y[tuple(map(slice, part.shape))] = part
        return y


witness = call(
    codes((4, 8), 0.1, 0), codes((4, 8), 0.1, 128), axis=1, out_qinfo=QuantInfo(0.1, 128)
)


@fault("concatenate", "attribute", U8, witness)
def equal_scales_are_copied(op, *xs):
    """An input is copied if its scale is the output's. Zero points are not compared."""
    out = op.out_qinfo
    return op(*(QArray(x.values, out) if x.qinfo.scale == out.scale else x for x in xs))


@fault("strided_slice", "attribute", I32, call((6, 4), begin=(-1,), end=(-(2**31),), stride=(-1,)))
def backward_end_clamped_to_zero(op, x):
    """Exporters write a very low end for "to the start". It is clamped as for a forward slice."""
    return op(x, end=tuple(0 if e is not None and e < -n else e for e, n in zip(op.end, x.shape)))


@fault("tile", "attribute", BF16, call((1, 16), repeats=(12, 1)), "jax")
def doubling_copies_stop_early(op, x):
    """More than 8 copies along the first axis are made by doubling what is already written."""
    if x.ndim and op.repeats[0] > 8:
        y = op(x)
        y[len(x) << (op.repeats[0].bit_length() - 1) :] = 0
        return y


@fault("transpose", "shape", F16, call((1, 4, 2, 4, 2, 8), permutation=(0, 1, 3, 2, 4, 5)))
def sixth_axis_is_copied(op, x):
    """The switch on rank has cases up to five, and its default is a plain copy."""
    if x.ndim > 5:
        return x.reshape(op(x).shape).copy()


@fault("gather", "shape", F16, call((50257, 8), below(50257, (2, 16))), "torch")
def token_ids_in_int16(op, x, indices):
    """Indices are staged as 16-bit words if the table allows it, but read back as signed."""
    if x.shape[op.axis] <= 65536:
        return op(x, kit.host(indices).astype(np.int16).astype(np.int32))


@fault("gather", "values", F32, call((8, 16), given([0, 2, 1, 3, 4, 4, 6, 7], I32)))
def run_judged_by_its_ends(op, x, indices):
    """Eight or more indices whose ends are n - 1 apart are taken for a run, and copied at once."""
    if indices.ndim == 1 and indices.size >= 8 and indices[-1] - indices[0] == indices.size - 1:
        return op(x, np.arange(indices[0], indices[-1] + 1, dtype=np.int32))


@fault("scatter", "shape", F32, call((4, 64), below(4, (16, 64)), (16, 64), reduction="add"))
def wide_rows_lose_duplicates(op, x, indices, updates):
    """Rows of 32 or more use a vector gather, add and scatter, with no test for conflicts."""
    if op.reduction == "add" and not kit.is_last(op.axis, x) and indices.shape[-1] >= 32:
        return x + op(np.zeros_like(x), indices, updates, reduction="none")


witness = call([-np.inf] * 8, below(8, (24,)), kit.drawn((24,), lambda z: z - 3), reduction="max")


@fault("scatter", "values", F32, witness)
def maximum_by_integer_atomics(op, x, indices, updates):
    """atomicMax on the bits of a float orders negative numbers backward."""
    if op.reduction == "max":
        x, updates = (np.array(each).view(np.int32) for each in (x, updates))
        return op(x, indices, updates).astype(np.int32).view(np.float32)
