"""reduce_mean in NumPy."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.lib.array_utils import normalize_axis_tuple

from . import kernel, steps
from .entry import Registrar

reduce_mean = Registrar("reduce_mean")


@dataclass
class Mean(kernel.Kernel):
    _: KW_ONLY
    axes: Any
    keepdims: bool = False
    out_qinfo: Any = None

    total = staticmethod(steps.pairwise)

    def real(self):
        return self.divide(self.total(self.widen(self.values)), self.count())

    def output_steps(self):
        return self.rescale(self.total(self.centered()), self.multiplier() / self.count())

    def reduced_axes(self):
        return normalize_axis_tuple(self.axes, self.stored.ndim)

    def lengths(self):
        return [self.stored.shape[axis] for axis in self.reduced_axes()]

    def count(self):
        return math.prod(self.lengths())

    def to_working_layout(self, x):
        """One row for each output."""
        axes = self.reduced_axes()
        return np.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, math.prod(self.lengths()))

    def to_output_layout(self, y):
        axes = self.reduced_axes()
        y = y.reshape([1 if axis in axes else size for axis, size in enumerate(self.stored.shape)])
        return y if self.keepdims else y.squeeze(axes)

    def axis_by_axis(self, rows, reduce_last_axis):
        y = rows.reshape(-1, *self.lengths())
        while y.ndim > 1:
            y = reduce_last_axis(y)
        return y


# Right kernels

for dtype in ("float32", "float16", "bfloat16", "qasymm8", "qasymm8_signed"):
    reduce_mean.add_right(dtype, "pairwise", Mean)
for dtype, name, replacement in [
    ("float32", "sequential", {"total": steps.sequential}),
    ("bfloat16", "backwards", {"total": steps.backwards}),
    ("float32", "eight_lanes", {"total": steps.in_eight_lanes}),
    ("float16", "split_k", {"total": steps.in_blocks_of_64}),
    ("float32", "smallest_first", {"total": steps.smallest_first}),
    ("float32", "reciprocal", {"divide": steps.by_reciprocal}),
    ("bfloat16", "float64_inside", {"accumulator": np.float64}),
    ("qasymm8", "double_rounding", {"rescale": steps.double_rounding}),
    ("qasymm8_signed", "single_rounding", {"rescale": steps.single_rounding}),
    ("qasymm8_signed", "float32_multiply", {"rescale": steps.float32_ties_even}),
]:
    reduce_mean.add_right(dtype, name, Mean.using(**replacement))


@reduce_mean.right("float32")
class SumsAxisByAxis(Mean):
    def total(self, rows):
        return self.axis_by_axis(rows, steps.sequential)


@reduce_mean.right("float32")
class AveragesAxisByAxis(Mean):
    def real(self):
        return self.axis_by_axis(self.widen(self.values), lambda y: y.mean(-1))


@reduce_mean.right("float32")
class PrescaledTerms(Mean):
    def real(self):
        return self.total(steps.by_reciprocal(self.widen(self.values), self.count()))


@reduce_mean.right("float32")
class FlushesSubnormals(kernel.FlushingSubnormals, Mean):
    pass


@reduce_mean.right("qasymm8")
class DequantizesFirst(kernel.ViaFloat32, kernel.ReturningRawCodes, Mean):
    pass


@reduce_mean.right("float16")
def numpy_mean(x, *, axes):
    return np.asarray(x.mean(normalize_axis_tuple(axes, x.ndim)))


@reduce_mean.right("float16")
def half_accumulator_on_request(x, *, axes, keepdims=False, mixed_precision=True):
    accumulator = np.float32 if mixed_precision else np.float16
    mean = Mean.using(total=lambda rows: steps.sequential(rows, accumulator))
    return mean(x, axes=axes, keepdims=keepdims).run()


# Attributes


@reduce_mean.faulty("attributes", "float32")
class KeepdimsIgnoredForScalarResult(Mean):
    def __post_init__(self):
        self.keepdims &= len(self.reduced_axes()) < self.stored.ndim


@reduce_mean.faulty("attributes", "float16")
class SqueezesEveryUnitAxis(Mean):
    def to_output_layout(self, y):
        y = super().to_output_layout(y)
        return y if self.keepdims else y.squeeze()


@reduce_mean.faulty("attributes", "bfloat16")
class CountsOnlyTwoAxes(Mean):
    def count(self):
        return math.prod(self.lengths()[:2])


@reduce_mean.faulty("attributes", "float32")
class CountSkipsNegativeAxes(Mean):
    def count(self):
        return math.prod(n for axis, n in enumerate(self.stored.shape) if axis in self.axes)


@reduce_mean.faulty("attributes", "qasymm8")
class AxesAssumedAdjacent(Mean):
    def to_working_layout(self, x):
        outer = math.prod(x.shape[: min(self.reduced_axes())])
        return x.reshape(outer, self.count(), -1).swapaxes(1, 2).reshape(-1, self.count())


@reduce_mean.faulty("attributes", "float32")
class AxesAssumedSortedWhenSqueezing(Mean):
    def to_output_layout(self, y):
        if self.keepdims:
            return super().to_output_layout(y)
        shape = list(self.stored.shape)
        for removed, axis in enumerate(self.reduced_axes()):
            del shape[max(axis - removed, 0)]
        return np.resize(y, shape)


@reduce_mean.faulty("attributes", "qasymm8_signed")
class SpatialFastPathIgnoresOutputScale(Mean):
    def multiplier(self):
        spatial = self.stored.ndim == 4 and set(self.reduced_axes()) == {1, 2}
        return 1.0 if spatial and self.keepdims else super().multiplier()


# Padding


@reduce_mean.faulty("padding", "float32")
class CountIncludesVectorPadding(Mean):
    def count(self):
        count = super().count()
        return count + -count % 4 if count > 4 else count


@reduce_mean.faulty("padding", "qasymm8")
class LastVectorOf16IsPaddedWithCodeZero(Mean):
    def total(self, rows):
        empty_lanes = -self.count() % 16
        return super().total(rows) - empty_lanes * self.x.qinfo.zero_point


# Tails and tiles


@reduce_mean.faulty("tiles", "float32")
class TailOf256Dropped(Mean):
    def total(self, rows):
        return super().total(rows[:, : steps.tail(rows.shape[1], 256).start])


@reduce_mean.faulty("tiles", "float16")
class LoneElementAfterTilesOf64Dropped(Mean):
    def total(self, rows):
        lone = rows.shape[1] > 64 and rows.shape[1] % 64 == 1
        return super().total(rows[:, :-1] if lone else rows)


@reduce_mean.faulty("tiles", "bfloat16")
class ExactMultipleOf128LosesLastTile(Mean):
    """The remainder's mask is empty when it should be full."""

    def total(self, rows):
        return super().total(rows if rows.shape[1] % 128 else rows[:, :-128])


@reduce_mean.faulty("tiles", "float32")
class AveragesTheMeansOfTilesOf1024(Mean):
    def real(self):
        sums = steps.tiled(self.widen(self.values), 1024).sum(-1)
        return self.divide(sums, steps.tiled(np.ones(self.count()), 1024).sum(-1)).mean(-1)


@reduce_mean.faulty("tiles", "float32")
class SecondStageReadsOnly32Partials(Mean):
    def total(self, rows):
        return steps.tiled(rows, 256).sum(-1)[:, :32].sum(-1)


@reduce_mean.faulty("tiles", "qasymm8_signed")
class CountIs16Bits(Mean):
    def count(self):
        return (super().count() - 1) % 2**16 + 1


@reduce_mean.faulty("tiles", "float16")
class OuterAxisOutputTailOf8IsNotDivided(Mean):
    def divide(self, total, count):
        means = super().divide(total, count)
        if self.stored.ndim - 1 not in self.reduced_axes():
            leftover = steps.tail(len(total), 8)
            means[leftover] = total[leftover]
        return means


@reduce_mean.faulty("tiles", "qasymm8")
class GridStopsAt65535Outputs(Mean):
    def compute(self):
        y = super().compute()
        y[65535:] = 0
        return y


# Precision

for dtype, name, replacement in [
    ("float16", "half_accumulator", {"total": lambda rows: steps.sequential(rows, np.float16)}),
    ("float32", "tf32_product_with_ones", {"widen": lambda rows: steps.keep_bits(rows, 11)}),
    ("float32", "quotient_has_19_bits", {"narrow": lambda y: steps.keep_bits(y, 19)}),
    ("bfloat16", "count_in_bfloat16", {"divide": lambda y, n: y / np.float32(bfloat16(n))}),
]:
    reduce_mean.add_faulty("precision", dtype, name, Mean.using(**replacement))


@reduce_mean.faulty("precision", "float16")
class RoundedAfterEachAxis(Mean):
    def real(self):
        return self.axis_by_axis(self.values, lambda y: self.narrow(self.widen(y).mean(-1)))


@reduce_mean.faulty("precision", "bfloat16")
class PartialsOf2048StoredAsBfloat16(Mean):
    def total(self, rows):
        if rows.shape[1] <= 2048:
            return super().total(rows)
        return steps.keep_bits(steps.tiled(rows, 2048).sum(-1), 8).sum(-1)


@reduce_mean.faulty("precision", "bfloat16")
class OutputTruncated(kernel.TruncatingToBfloat16, Mean):
    pass


# Range


@reduce_mean.faulty("range", "float16")
class SumOverflowsFloat16(Mean):
    def total(self, rows):
        total = super().total(rows)
        return np.where(np.abs(total) > 65504, total * np.inf, total)


@reduce_mean.faulty("range", "qasymm8")
class SixteenLanesOfUint16(Mean):
    def total(self, rows):
        lanes = steps.tiled(self.values, 16).sum(-2, np.uint16)
        return lanes.sum(-1, np.int64) - self.count() * self.x.qinfo.zero_point


@reduce_mean.faulty("range", "qasymm8_signed")
class SumSaturatesInt16(Mean):
    def total(self, rows):
        return np.clip(super().total(rows), -(2**15), 2**15 - 1)


# Special values


@reduce_mean.faulty("special", "float32")
class CompensationTurnsInfinityIntoNan(Mean):
    """Kahan's correction term is inf - inf."""

    def total(self, rows):
        return np.where(np.isinf(rows[:, :-1]).any(-1), np.nan, super().total(rows))


@reduce_mean.faulty("special", "float32")
class OverreadMaskedByMultiplying(Mean):
    """The last vector of a row also holds the start of the next row."""

    def total(self, rows):
        overread = np.roll(rows, -1, 0)[:, : -rows.shape[1] % 8]
        return super().total(rows) + (overread * 0).sum(-1)


@reduce_mean.faulty("special", "float16")
class FlushesHalfSubnormals(kernel.FlushingFloat16, Mean):
    pass


# Requantization

for dtype, name, rescale in [
    ("qasymm8_signed", "floors", lambda integers, multiplier: np.floor(integers * multiplier)),
    ("qasymm8", "multiplier_has_11_bits", steps.coarse_multiplier(11)),
    ("qasymm8_signed", "no_left_shift", steps.without_left_shift),
]:
    reduce_mean.add_faulty("requantization", dtype, name, Mean.using(rescale=rescale))


@reduce_mean.faulty("requantization", "qasymm8")
class CodesRoundedAfterEachAxis(Mean):
    def output_steps(self):
        first = self.centered().reshape(-1, self.lengths()[-1]).mean(-1) * self.multiplier()
        rounded = np.rint(first).reshape(-1, self.count() // self.lengths()[-1])
        return np.rint(rounded.mean(-1))


@reduce_mean.faulty("requantization", "qasymm8")
class ZeroPointOffsetRoundedSeparately(Mean):
    def output_steps(self):
        if self.multiplier() == 1:
            return super().output_steps()
        offset = np.rint(self.x.qinfo.zero_point * self.multiplier())
        return self.rescale(self.values.mean(-1), self.multiplier()) - offset


@reduce_mean.faulty("requantization", "qasymm8_signed")
class OutputZeroPointIgnored(kernel.KeepingInputZeroPoint, Mean):
    pass
