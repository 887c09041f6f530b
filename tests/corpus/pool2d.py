"""pool2d in NumPy."""

import functools
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from . import kernel, steps
from .entry import Registrar

pool2d = Registrar("pool2d")
NO_PADDING = ((0, 0), (0, 0))


@dataclass
class Pool(kernel.ChannelsLast):
    _: KW_ONLY
    kind: str
    window: Any
    stride: Any = (1, 1)
    padding: Any = NO_PADDING
    exclude_padding: bool = True
    ceil_mode: bool = False
    layout: str = "NHWC"
    out_qinfo: Any = None

    square = staticmethod(np.square)
    root = staticmethod(np.sqrt)

    def real(self):
        x = self.widen(self.values)
        if self.kind == "max":
            return self.largest(self.pad(x, self.lowest()))
        if self.kind == "avg":
            return self.average(x)
        return self.root(self.average(self.square(x)))

    def output_steps(self):
        if self.kind == "l2":
            raise NotImplementedError("quantized l2 pooling")
        x = self.centered()
        if self.kind == "max":
            return self.rescale(self.largest(self.pad(x, self.lowest())), self.multiplier())
        return self.rescale_average(self.total(self.pad(x, 0)), self.divisor())

    def rescale_average(self, total, divisor):
        return self.rescale(total, self.multiplier() / divisor)

    def average(self, x):
        return self.divide(self.total(self.pad(x, 0)), self.divisor())

    def axes(self):
        sizes = self.values.shape[1:3]
        geometry = zip(sizes, self.window or sizes, self.stride, *zip(*self.padding))
        return [kernel.Axis(*axis, self.outputs(*axis)) for axis in geometry]

    def outputs(self, size, window, stride, before, after):
        room = size + before + after - window
        if not self.ceil_mode:
            return room // stride + 1
        last = -(-room // stride)
        return last if self.starts_past_input(last * stride, size, before) else last + 1

    def starts_past_input(self, start, size, before):
        return start >= size + before

    def lowest(self):
        return -(2**24) if self.quantized else -np.inf

    def pad(self, x, fill):
        return kernel.pad(x, self.axes(), constant_values=fill)

    def cells(self, padded):
        return kernel.windows(padded, self.axes())

    def largest(self, padded):
        return fold(np.maximum, padded, self.axes())

    def total(self, padded):
        return fold(np.add, padded, self.axes())

    def extent(self, axis):
        ends = axis.starts + axis.window
        if self.exclude_padding:
            return np.minimum(ends, axis.size) - np.maximum(axis.starts, 0)
        return np.minimum(ends, axis.size + axis.after) - axis.starts

    def divisor(self):
        return np.outer(*map(self.extent, self.axes()))[..., None]


def fold(ufunc, x, axes):
    """Reduces the windows of a padded `x`, one axis at a time."""
    for dimension, axis in enumerate(axes, 1):
        view = sliding_window_view(x, axis.window, dimension).swapaxes(0, dimension)
        cells = view[:: axis.stride][: axis.outputs].swapaxes(0, dimension)
        # NumPy's own reduction is slow over many short windows.
        if cells[..., 0].size > 100 * axis.window:
            x = functools.reduce(ufunc, np.moveaxis(cells, -1, 0))
        else:
            x = ufunc.reduce(cells, -1)
    return x


def single_cells(size):
    """An axis that `fold` leaves as it is."""
    return kernel.Axis(size, window=1, stride=1, before=0, after=0, outputs=size)


def summing(order):
    class Summing(Pool):
        def total(self, padded):
            cells = self.cells(padded)
            return order(cells.reshape(*cells.shape[:-2], -1))

    return Summing


# Right kernels

for dtype in ("float32", "float16", "bfloat16", "qasymm8", "qasymm8_signed"):
    pool2d.add_right(dtype, "separable", Pool)
pool2d.add_right("float32", "sequential", summing(steps.sequential))
pool2d.add_right("float16", "backwards", summing(steps.backwards))
pool2d.add_right("bfloat16", "eight_lanes", summing(steps.in_eight_lanes))
pool2d.add_right("float32", "pairwise", summing(steps.pairwise))
pool2d.add_right("float32", "reciprocal", Pool.using(divide=steps.by_reciprocal))
pool2d.add_right("float32", "float64_inside", Pool.using(accumulator=np.float64))
pool2d.add_right("qasymm8", "single_rounding", Pool.using(rescale=steps.single_rounding))
pool2d.add_right("qasymm8_signed", "double_rounding", Pool.using(rescale=steps.double_rounding))
pool2d.add_right("qasymm8", "float32_multiply", Pool.using(rescale=steps.float32_ties_away))


@pool2d.right("float32")
class FlushesSubnormals(kernel.FlushingSubnormals, Pool):
    pass


@pool2d.right("float32", kind="avg")
class PrescaledTerms(Pool):
    def average(self, x):
        terms = steps.by_reciprocal(self.cells(self.pad(x, 0)), self.divisor()[..., None, None])
        return terms.sum((-2, -1))


@pool2d.right("qasymm8_signed")
class DequantizesFirst(kernel.ViaFloat32, summing(steps.pairwise)):
    pass


@pool2d.right("float32", kind="max")
def unpadded_max(x, *, window, stride=(1, 1)):
    return Pool(x, kind="max", window=window, stride=stride).run()


@pool2d.right("float16")
def half_accumulator_on_request(x, *, mixed_precision=True, arithmetic=None, **attributes):
    accumulator = np.float32 if mixed_precision or attributes["kind"] == "l2" else np.float16
    return summing(lambda terms: steps.sequential(terms, accumulator))(x, **attributes).run()


# Attributes


@pool2d.faulty("attributes", "float32")
class StridesSwapped(Pool):
    def axes(self):
        return kernel.exchanged(super().axes(), "stride")


@pool2d.faulty("attributes", "bfloat16")
class ExcludePaddingIgnored(Pool):
    def __post_init__(self):
        self.exclude_padding = True


@pool2d.faulty("attributes", "float16")
class L2AlwaysCountsPadding(Pool):
    def __post_init__(self):
        self.exclude_padding &= self.kind != "l2"


@pool2d.faulty("attributes", "float32")
class ChannelsFirstSwapsLeadingPads(Pool):
    def axes(self):
        return kernel.exchanged(super().axes(), "before") if self.channels_first else super().axes()


@pool2d.faulty("attributes", "qasymm8")
class GlobalDivisorAssumesSquare(Pool):
    def divisor(self):
        return super().divisor() if self.window else self.values.shape[1] ** 2


@pool2d.faulty("attributes", "float32")
class Window3Stride2AlwaysCountsPadding(Pool):
    def __post_init__(self):
        self.exclude_padding &= (*(self.window or ()), *self.stride) != (3, 3, 2, 2)


@pool2d.faulty("attributes", "float16")
class InputSizedWindowLosesPadding(Pool):
    def axes(self):
        axes = super().axes()
        looks_global = all(axis.window == axis.size for axis in axes)
        return [replace(axis, before=0) for axis in axes] if looks_global else axes


@pool2d.faulty("attributes", "qasymm8_signed")
class StrideCappedAtWindow(Pool):
    def axes(self):
        return [replace(axis, stride=min(axis.stride, axis.window)) for axis in super().axes()]


@pool2d.faulty("attributes", "float32")
class UnitWindowIsCopiedEvenForL2(Pool):
    def __post_init__(self):
        if tuple(self.window or ()) == (1, 1):
            self.kind = "max"


@pool2d.faulty("attributes", "qasymm8")
class ChannelsFirstMaxIgnoresCeilMode(Pool):
    def __post_init__(self):
        self.ceil_mode &= not (self.channels_first and self.kind == "max")


# Padding

pool2d.add_faulty("padding", "float32", "max_pads_with_zero", Pool.using(lowest=lambda: 0))
pool2d.add_faulty("padding", "qasymm8", "max_pads_with_zero_point", Pool.using(lowest=lambda: 0))


@pool2d.faulty("padding", "float16")
class DivisorAssumesSymmetricPadding(Pool):
    def extent(self, axis):
        return super().extent(replace(axis, after=axis.before))


@pool2d.faulty("padding", "float32")
class DivisorCountsCeilOverhang(Pool):
    def extent(self, axis):
        return super().extent(replace(axis, after=axis.reach))


@pool2d.faulty("padding", "float32")
class CeilKeepsWindowPastInput(Pool):
    def starts_past_input(self, start, size, before):
        return False


@pool2d.faulty("padding", "bfloat16")
class CeilCheckForgetsLeadingPad(Pool):
    def starts_past_input(self, start, size, before):
        return start >= size


@pool2d.faulty("padding", "qasymm8")
class CountedPaddingIsCodeZero(Pool):
    def pad(self, x, fill):
        counted = self.kind == "avg" and not self.exclude_padding
        return super().pad(x, -self.x.qinfo.zero_point if counted else fill)


@pool2d.faulty("padding", "float16")
class CeilOverhangIsLeftZero(Pool):
    def pad(self, x, fill):
        padded, width = super().pad(x, fill), self.axes()[1]
        padded[:, :, width.before + width.size + width.after :] = 0
        return padded


@pool2d.faulty("padding", "float32")
class WindowClippedOnOneSideOnly(Pool):
    """Wrong where a window overhangs both ends of the input."""

    def extent(self, axis):
        clipped_at_start = self.exclude_padding & (axis.starts < 0)
        return np.where(clipped_at_start, axis.starts + axis.window, super().extent(axis))


# Tails and tiles


@pool2d.faulty("tiles", "float32")
class ChannelTailOf16DividesByWholeWindow(Pool):
    def divisor(self):
        channels, (height, width) = self.values.shape[-1], self.axes()
        divisor = np.repeat(super().divisor(), channels, -1)
        divisor[..., steps.tail(channels, 16)] = height.window * width.window
        return divisor


@pool2d.faulty("tiles", "float16")
class ColumnTailOf32RepeatsItsFirst(Pool):
    def compute(self):
        y = super().compute()
        leftover = y[:, :, steps.tail(y.shape[2], 32)]
        leftover[:] = leftover[:, :, :1]
        return y


@pool2d.faulty("tiles", "qasymm8")
class DivisorSaturatesAt255(Pool):
    def divisor(self):
        return np.minimum(super().divisor(), 255)


@pool2d.faulty("tiles", "float32")
class RowTilesOf64LackHalo(Pool):
    def total(self, padded):
        height, width = self.axes()
        rows = np.maximum(height.taps, 0)
        loaded = rows // 64 == rows[:, :1] // 64
        cells = padded[:, height.taps + height.before]
        columns = np.where(loaded[..., None, None], cells, 0).sum(2)
        return fold(np.add, columns, [single_cells(height.outputs), width])


@pool2d.faulty("tiles", "qasymm8_signed")
class ChannelIndexIs8Bits(Pool):
    def centered(self):
        return super().centered()[..., np.arange(self.values.shape[-1]) % 256]


@pool2d.faulty("tiles", "float32")
class PlaneOffsetIs16Bits(Pool):
    def widen(self, values):
        batch, height, width, channels = values.shape
        plane = super().widen(values).reshape(batch, -1, channels)
        return plane[:, np.arange(height * width) % 2**16].reshape(values.shape)


@pool2d.faulty("tiles", "bfloat16")
class BatchTailOf4IsUnwritten(Pool):
    def compute(self):
        y = super().compute()
        y[steps.tail(len(y), 4)] = 0
        return y


@pool2d.faulty("tiles", "float32")
class MaxSkipsWindowTailOf8(Pool):
    def largest(self, padded):
        height, width = self.axes()
        shortened = replace(width, window=steps.tail(width.window, 8).start)
        return fold(np.maximum, padded, [height, shortened])


pool2d.add_faulty(
    "tiles", "float16", "sum_stops_at_1024_cells", summing(lambda terms: terms[..., :1024].sum(-1))
)


# Precision

pool2d.add_faulty(
    "precision", "float16", "half_accumulator", summing(lambda x: steps.sequential(x, np.float16))
)


@pool2d.faulty("precision", "bfloat16")
class RowSumsStoredAsBfloat16(Pool):
    def total(self, padded):
        height, width = self.axes()
        rows = fold(np.add, padded, [single_cells(padded.shape[1]), width])
        return fold(np.add, steps.keep_bits(rows, 8), [height])


@pool2d.faulty("precision", "bfloat16")
class OutputTruncated(kernel.TruncatingToBfloat16, Pool):
    pass


@pool2d.faulty("precision", "float32")
class ReciprocalHas16Bits(Pool):
    def divide(self, total, count):
        return total * steps.keep_bits(1 / np.float32(count), 16)


@pool2d.faulty("precision", "float32")
class RootHas18Bits(Pool):
    def root(self, x):
        return steps.keep_bits(np.sqrt(x), 18)


@pool2d.faulty("precision", "float32", kind="avg")
class DifferencesOfRunningSums(Pool):
    """A large cell spoils every later window in its row."""

    def total(self, padded):
        height, width = self.axes()
        running = np.cumsum(np.pad(padded, [(0, 0), (0, 0), (1, 0), (0, 0)]), 2)
        rows = running[:, :, width.window :] - running[:, :, : -width.window]
        return fold(np.add, rows, [height, replace(width, window=1)])


# Range

pool2d.add_faulty("range", "qasymm8", "int16_sum", summing(lambda x: x.sum(-1).astype(np.int16)))


@pool2d.faulty("range", "float16")
class SquaresOverflowFloat16(Pool):
    def square(self, x):
        return np.where(x * x > 65504, np.inf, x * x)


@pool2d.faulty("range", "float32")
class MaxStartsAtLargeNegativeConstant(Pool):
    def largest(self, padded):
        return np.maximum(super().largest(padded), -1e30)


@pool2d.faulty("range", "qasymm8_signed")
class MaxComparesCodesAsUnsigned(Pool):
    def largest(self, padded):
        zero_point = self.x.qinfo.zero_point
        unsigned = np.where(padded == self.lowest(), 0, padded + zero_point).astype(np.uint8)
        return super().largest(unsigned).view(np.int8).astype(int) - zero_point


# Special values


@pool2d.faulty("special", "float32")
class MaxSkipsNan(Pool):
    def largest(self, padded):
        return fold(np.fmax, padded, self.axes())


@pool2d.faulty("special", "bfloat16")
class MaxSkipsNanInChannelTailOf8(Pool):
    def largest(self, padded):
        y, leftover = super().largest(padded).copy(), steps.tail(padded.shape[-1], 8)
        y[..., leftover] = fold(np.fmax, padded[..., leftover], self.axes())
        return y


@pool2d.faulty("special", "float16")
class MaxPadsWithLowestFinite(Pool):
    def lowest(self):
        return -65504


@pool2d.faulty("special", "float32", kind="avg")
class PaddingMaskedByMultiplying(Pool):
    """An infinity on the border, times zero, is NaN."""

    def pad(self, x, fill):
        return kernel.pad(x, self.axes(), mode="edge") * super().pad(np.ones_like(x), 0)


@pool2d.faulty("special", "float32")
class RootOfZeroIsNan(Pool):
    def root(self, x):
        return np.where(np.isinf(x), x, x / np.sqrt(x))


@pool2d.faulty("special", "float16")
class FlushesHalfSubnormals(kernel.FlushingFloat16, Pool):
    pass


# Requantization

pool2d.add_faulty("requantization", "qasymm8", "truncates", Pool.using(rescale=steps.truncating))
pool2d.add_faulty(
    "requantization", "qasymm8", "no_left_shift", Pool.using(rescale=steps.without_left_shift)
)


@pool2d.faulty("requantization", "qasymm8_signed")
class WrapsInsteadOfSaturating(kernel.Wrapping, Pool):
    pass


@pool2d.faulty("requantization", "qasymm8_signed")
class MaxIgnoresOutputScale(Pool):
    def multiplier(self):
        return 1.0 if self.kind == "max" else super().multiplier()


@pool2d.faulty("requantization", "qasymm8")
class AverageRoundedBeforeRescaling(Pool):
    def rescale_average(self, total, divisor):
        return self.rescale(np.rint(total / divisor), self.multiplier())


@pool2d.faulty("requantization", "qasymm8_signed")
class NegativeSumsRoundTheWrongWay(Pool):
    """C's `(sum + n / 2) / n`."""

    def rescale(self, integers, multiplier):
        return np.trunc(integers * multiplier + 0.5)


@pool2d.faulty("requantization", "qasymm8")
class ReciprocalInQ16(Pool):
    def rescale_average(self, total, divisor):
        return self.rescale(total * np.rint(2**16 / divisor), self.multiplier() / 2**16)


@pool2d.faulty("requantization", "qasymm8")
class EqualScalesSkipRequantization(Pool):
    def encode(self, output_steps):
        if self.multiplier() == 1:
            return self.saturate(output_steps + self.x.qinfo.zero_point)
        return super().encode(output_steps)
