"""Faults in reductions and scans."""

import numpy as np

from tests.blind_corpus.second.kit import (
    BF16,
    F16,
    F32,
    I32,
    Faults,
    call,
    drawn,
    is_last,
    rounded,
    view,
    wide,
)
from tests.blind_corpus.third.common import close, narrow_sum

FAULTS = Faults()
add = FAULTS.add


def axes_of(op, x):
    return sorted(axis % x.ndim for axis in op.axes)


@add("reduce_sum", "attribute", F32, call((2, 3, 4, 5, 6), axes=(0, 2, 4)))
def third_run_of_axes_left_unsummed(op, x):
    """Axes are merged into at most two reduced runs, and a third is read at index zero only."""
    axes = axes_of(op, x)
    starts = [axis for axis in axes if axis - 1 not in axes]
    if len(starts) > 2:
        return op(x.take([0], starts[0]))


@add("reduce_sum", "precision", BF16, call(drawn((4096, 8), lambda z: 1 + z / 4), axes=(0,)))
def column_sum_spills_to_bfloat16(op, x):
    """A sum down columns, as for a bias gradient, spills to its output every 64 rows."""
    if x.ndim > 1 and axes_of(op, x) == [0] and len(x) > 64:
        return narrow_sum((op(x[i : i + 64]) for i in range(0, len(x), 64)), BF16)


@add("reduce_mean", "shape", F32, close(1e-3, drawn((3, 100000), lambda z: z + 1), axes=(1,)))
def mean_count_in_uint16(op, x):
    """The count of elements is a 16-bit field of the kernel's parameters."""
    count = np.prod([x.shape[axis] for axis in op.axes], dtype=int)
    if count > 65535:
        return op(x) * count / (count % 65536)


@add(
    "reduce_max",
    "values",
    F32,
    call(drawn((2, 100), lambda z: np.where(np.arange(100) == 98, np.nan, z)), axes=(1,)),
)
def scalar_tail_drops_nan(op, x):
    """The vector loop propagates NaN, and the scalar loop after it calls fmax."""
    if axes_of(op, x) == [x.ndim - 1] and x.shape[-1] > 16:
        z = x.copy()
        tail = z[..., x.shape[-1] // 16 * 16 :]
        tail[np.isnan(tail)] = -np.inf
        return op(z)


@add("reduce_min", "precision", I32, call([[1700000003, 1700000001, 1700000002] * 11], axes=(1,)))
def integer_minimum_in_float_lanes(op, x):
    """Long integer rows borrow the float32 kernel, which rounds timestamps and ids."""
    if x.shape[-1] >= 32:
        return op(np.clip(rounded(x, F32), -(2**31), 2**31 - 1).astype(np.int32))


@add("reduce_prod", "values", F32, call([[2.0, 0.0, np.inf], [1.0, 0.0, np.nan]], axes=(1,)))
def product_stops_at_zero(op, x):
    """The loop exits at a zero, which hides a NaN or an infinity after it."""
    if len(op.axes) == 1:
        is_past = np.cumsum(x == 0, op.axes[0]) > 0
        return op(np.where(is_past & ~np.isfinite(x), np.float32(1), x))


@add(
    "argmax",
    "values",
    F16,
    call(drawn((2, 4096), lambda z: np.where(np.isin(np.arange(4096), (900, 1100)), 9, z)), axis=1),
)
def later_block_wins_tie(op, x):
    """Within a block of 1024 the first maximum wins, but between blocks the last does."""
    if not op.select_last_index and x.shape[op.axis] > 1024:
        last = op(x, keepdims=True, select_last_index=True)
        places = np.indices(x.shape, sparse=True)[op.axis]
        z = np.where(places >= last // 1024 * 1024, wide(x), -np.inf)
        return op(z)


@add("argmin", "attribute", F32, call(drawn((2, 9, 4), np.sign), axis=1, select_last_index=True))
def strided_argmin_ignores_last_index(op, x):
    """Only the kernel for the innermost axis was taught select_last_index."""
    if not is_last(op.axis, x):
        return op(x, select_last_index=False)


@add("argmax", "memory", F32, call(view((4, 9), lambda x: x[:, ::-1]), axis=1))
def flipped_axis_walked_forward(op, x):
    """The iterator turns negative strides round, and the index is not turned back."""
    if x.strides[op.axis] < 0:
        return op(np.flip(x, op.axis))


@add("cumsum", "shape", F32, call(drawn((1, 5000), np.abs), axis=1))
def scan_carries_one_block(op, x):
    """Each block of 2048 adds the previous block's own total, and not the running one."""
    if x.shape[op.axis] > 4096 and not op.reverse:
        y = np.moveaxis(op(x), op.axis, -1).copy()
        totals = np.moveaxis(wide(x), op.axis, -1).cumsum(-1)
        for start in range(4096, y.shape[-1], 2048):
            y[..., start : start + 2048] -= totals[..., start - 2049, None]
        return np.moveaxis(y, -1, op.axis)


@add("cumsum", "values", F32, call([[-0.5, -1.0, -np.inf, -2.0]], axis=1, exclusive=True))
def exclusive_scan_subtracts_self(op, x):
    """The exclusive scan is the inclusive one minus the input, which fails at log(0)."""
    if op.exclusive:
        return op(x, exclusive=False) - wide(x)


@add("cumsum", "attribute", F32, call((5, 4), axis=0, exclusive=True, reverse=True))
def outer_reverse_scan_shifts_wrong_way(op, x):
    """On an outer axis the exclusive shift is applied after the result has been flipped back."""
    if op.exclusive and op.reverse and not is_last(op.axis, x):
        y = np.roll(op(x, exclusive=False), 1, op.axis)
        np.moveaxis(y, op.axis, 0)[0] = 0
        return y
