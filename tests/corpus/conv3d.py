"""conv3d in NumPy."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from jaxval.core.activations import resolve_activation

from . import kernel, steps
from .entry import Registrar

conv3d = Registrar("conv3d")
NO_PADDING = ((0, 0),) * 3
ONES = (1, 1, 1)

erfc = np.vectorize(math.erfc, otypes=[float])
ACTIVATIONS = {
    "identity": lambda x, a, b: x,
    "linear": lambda x, a, b: a * x + b,
    "relu": lambda x, a, b: np.maximum(x, 0),
    "bounded_relu": lambda x, a, b: np.clip(x, 0, a),
    "lu_bounded_relu": lambda x, a, b: np.clip(x, b, a),
    "leaky_relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "soft_relu": lambda x, a, b: np.logaddexp(x, 0),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "logistic": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "tanh": lambda x, a, b: a * np.tanh(b * x),
    "abs": lambda x, a, b: np.abs(x),
    "square": lambda x, a, b: x * x,
    "sqrt": lambda x, a, b: np.sqrt(x),
    "hard_swish": lambda x, a, b: x * np.clip(x + 3, 0, 6) / 6,
    "swish": lambda x, a, b: x * (1 / (1 + np.exp(-a * x))),
    "gelu": lambda x, a, b: x * erfc(-x / math.sqrt(2)) / 2,
}
CLAMPS = ("identity", "relu", "bounded_relu", "lu_bounded_relu")


@dataclass
class Conv(kernel.ChannelsLast):
    w: Any
    bias: Any = None
    _: KW_ONLY
    stride: Any = ONES
    padding: Any = NO_PADDING
    dilation: Any = ONES
    activation: Any = None
    layout: str = "NDHWC"
    out_qinfo: Any = None

    contract = staticmethod(np.matmul)

    def real(self):
        sums = self.convolve(self.widen(self.values), self.widen(self.filters()))
        return self.activate(self.add_bias(sums).astype(np.float64))

    def output_steps(self):
        if self.activation_parameters()[0] not in CLAMPS:
            raise NotImplementedError("only clamps fuse into a quantized convolution")
        return np.clip(self.rescale(self.integer_sums(), self.multiplier()), *self.clamp_limits())

    def integer_sums(self):
        # float64 holds these sums exactly, and has a fast matrix product.
        sums = self.convolve(np.float64(self.centered()), np.float64(self.centered_filters()))
        return self.add_bias(sums.astype(np.int64))

    def filters(self):
        """The weights as DHWIO."""
        w = self.w.values if self.quantized else self.w
        return w.transpose(2, 3, 4, 1, 0) if self.channels_first else w

    def centered_filters(self):
        return self.filters().astype(np.int64) - self.w.qinfo.zero_point

    def axes(self):
        axes = []
        for size, window, stride, (before, after), dilation in zip(
            self.values.shape[1:4], self.filters().shape, self.stride, self.padding, self.dilation
        ):
            outputs = (size + before + after - dilation * (window - 1) - 1) // stride + 1
            axes.append(kernel.Axis(size, window, stride, before, after, outputs, dilation))
        return axes

    def pad(self, x):
        return kernel.pad(x, self.axes())

    def patches(self, x):
        """A view of shape (batch, *outputs, *window, channels)."""
        return np.moveaxis(kernel.windows(self.pad(x), self.axes()), 4, -1)

    def convolve(self, x, filters):
        patches, columns = self.patches(x), filters.reshape(-1, filters.shape[-1])
        sums = self.contract(patches.reshape(-1, len(columns)), columns)
        return sums.reshape(*patches.shape[:4], -1)

    def add_bias(self, sums):
        return sums if self.bias is None else sums + self.bias_terms().astype(sums.dtype)

    def bias_terms(self):
        return self.bias

    def activation_parameters(self):
        given = self.activation
        return resolve_activation(tuple(given) if isinstance(given, list) else given)

    def activate(self, y):
        name, a, b = self.activation_parameters()
        return ACTIVATIONS[name](y, a, b)

    def clamp_limits(self):
        return steps.round_half_away(self.activate(np.array([-np.inf, np.inf])) / self.qinfo.scale)

    def multiplier(self):
        return super().multiplier() * self.w.qinfo.scale

    def dequantized(self):
        bias_scale = np.float32(self.x.qinfo.scale * self.w.qinfo.scale)
        bias = None if self.bias is None else self.bias.astype(np.float32) * bias_scale
        return replace(self, x=kernel.dequantize(self.x), w=kernel.dequantize(self.w), bias=bias)


def partial_products(rows, columns, tile):
    """The matrix product of each `tile` terms, stacked on the first axis."""
    return steps.tiled(rows, tile).swapaxes(0, 1) @ steps.tiled(columns.T, tile).transpose(1, 2, 0)


def with_activation(name, function):
    class Replaced(Conv):
        def activate(self, y):
            given, a, b = self.activation_parameters()
            return function(y, a, b) if given == name else super().activate(y)

    return Replaced


# Right kernels

for dtype in ("float32", "float16", "bfloat16", "qasymm8", "qasymm8_signed"):
    conv3d.add_right(dtype, "plain", Conv)
conv3d.add_right("float32", "float64_inside", Conv.using(accumulator=np.float64))
conv3d.add_right("qasymm8", "float32_ties_even", Conv.using(rescale=steps.float32_ties_even))
conv3d.add_right("qasymm8_signed", "float32_ties_away", Conv.using(rescale=steps.float32_ties_away))
conv3d.add_right("qasymm8_signed", "single_rounding", Conv.using(rescale=steps.single_rounding))
conv3d.add_right("qasymm8", "double_rounding", Conv.using(rescale=steps.double_rounding))


@conv3d.right("float32")
class Sequential(Conv):
    def contract(self, rows, columns):
        return np.einsum("mk,ko->mo", rows, columns)


@conv3d.right("float16")
class SplitK(Conv):
    def contract(self, rows, columns):
        return partial_products(rows, columns, 32).sum(0)


@conv3d.right("float32")
class BiasFirstThenSplitK(Conv):
    def contract(self, rows, columns):
        partials = partial_products(rows, columns, 16)
        partials[0] = super().add_bias(partials[0])
        return partials.sum(0)

    def add_bias(self, sums):
        return sums


@conv3d.right("bfloat16")
@conv3d.right("float32")
class FlushesSubnormals(kernel.FlushingSubnormals, Conv):
    pass


@conv3d.right("float32")
class SkipsPaddedTaps(Conv):
    """Differs only where a weight is not finite."""

    def convolve(self, x, filters):
        finite = np.isfinite(filters)
        sums = super().convolve(x, np.where(finite, filters, np.copysign(1, filters)))
        if not finite.all():
            patches, inside = self.patches(x), self.patches(np.ones(x.shape, bool))
            for *tap, channel in np.argwhere(~finite):
                products = patches[..., *tap] * filters[*tap, channel]
                sums[..., channel] += np.where(inside[..., *tap], products, 0)
        return sums


@conv3d.faulty("range", "qasymm8")
class DequantizesFirst(kernel.ViaFloat32, Conv):
    """Sums past 2^24 are not exact in float32, which shows once a bias cancels them."""


@conv3d.right("qasymm8_signed")
class ActivatesTheRealSum(kernel.ReturningRawCodes, Conv):
    def output_steps(self):
        real = self.integer_sums() * (self.x.qinfo.scale * self.w.qinfo.scale)
        return np.rint(self.activate(real) / self.qinfo.scale)


@conv3d.right("qasymm8", arithmetic="acl-2023", activation=None)
class AsAcl2023(Conv):
    rescale = staticmethod(steps.double_rounding)

    def multiplier(self):
        scales = np.float32([self.x.qinfo.scale, self.w.qinfo.scale, self.qinfo.scale])
        return scales[0] * scales[1] / scales[2]


@conv3d.right("bfloat16")
def strided_only(x, w, bias=None, *, stride=ONES):
    return Conv(x, w, bias, stride=stride).run()


@conv3d.right("qasymm8_signed")
def takes_any_keyword(*arrays, **attributes):
    attributes.pop("mixed_precision", None)
    if attributes.pop("arithmetic", None):
        raise NotImplementedError("named arithmetic")
    return Conv.using(rescale=steps.double_rounding)(*arrays, **attributes).run()


# Attributes

conv3d.add_faulty(
    "attributes",
    "float32",
    "leaky_relu_as_maximum",
    with_activation("leaky_relu", lambda x, a, b: np.maximum(x, a * x)),
)
conv3d.add_faulty(
    "attributes",
    "float16",
    "tanh_parameters_swapped",
    with_activation("tanh", lambda x, a, b: b * np.tanh(a * x)),
)


@conv3d.faulty("attributes", "float32")
class DepthAndWidthStridesSwapped(Conv):
    def axes(self):
        return kernel.exchanged(super().axes(), "stride")


@conv3d.faulty("attributes", "float16")
class DepthDilationIgnored(Conv):
    def axes(self):
        depth, *others = super().axes()
        return [replace(depth, dilation=1), *others]


@conv3d.faulty("attributes", "float32")
class DilationLostOnStridedAxes(Conv):
    def axes(self):
        return [replace(a, dilation=1) if a.stride > 1 else a for a in super().axes()]


@conv3d.faulty("attributes", "bfloat16")
class ChannelsFirstWeightsReadAsIodhw(Conv):
    def filters(self):
        filters = super().filters()
        square = filters.shape[3] == filters.shape[4]
        return filters.swapaxes(3, 4) if self.channels_first and square else filters


@conv3d.faulty("attributes", "qasymm8")
class PointwisePathIgnoresStride(Conv):
    def axes(self):
        pointwise = self.filters().shape[:3] == ONES
        return [replace(axis, stride=1) if pointwise else axis for axis in super().axes()]


@conv3d.faulty("attributes", "float32")
class BiasAddedAfterActivation(Conv):
    def real(self):
        return self.add_bias(Conv.real(replace(self, bias=None)))


@conv3d.faulty("attributes", "float16")
class ActivationSkippedWithoutBias(Conv):
    def activate(self, y):
        return y if self.bias is None else super().activate(y)


@conv3d.faulty("attributes", "float32")
class ChannelsFirstBiasOnFirstImageOnly(Conv):
    def add_bias(self, sums):
        biased = super().add_bias(sums)
        return np.concatenate([biased[:1], sums[1:]]) if self.channels_first else biased


@conv3d.faulty("attributes", "bfloat16")
class SingleChannelPathFlipsWidth(Conv):
    def filters(self):
        filters = super().filters()
        return filters[:, :, ::-1] if filters.shape[3] == 1 else filters


# Padding


@conv3d.faulty("padding", "float32")
class DepthPadsSwapped(Conv):
    def __post_init__(self):
        self.padding = (self.padding[0][::-1], *self.padding[1:])


@conv3d.faulty("padding", "bfloat16")
class PaddingRepeatsTheEdge(Conv):
    def pad(self, x):
        return kernel.pad(x, self.axes(), mode="edge")


@conv3d.faulty("padding", "qasymm8")
class PaddingIsCodeZero(Conv):
    def pad(self, x):
        return kernel.pad(x, self.axes(), constant_values=-self.x.qinfo.zero_point)


@conv3d.faulty("padding", "qasymm8_signed")
class PaddingCodeWrapsToInt8(Conv):
    """Wrong for a zero point outside the code range."""

    def pad(self, x):
        zero_point = self.x.qinfo.zero_point
        code = (zero_point + 128) % 256 - 128
        return kernel.pad(x, self.axes(), constant_values=code - zero_point)


@conv3d.faulty("padding", "float32")
class FirstValidTapIgnoresDilation(Conv):
    """Skips as many taps as the window has cells in the leading padding."""

    def patches(self, x):
        width = self.axes()[2]
        read = np.arange(width.window) >= -width.starts[:, None]
        return np.where(read[:, None, None, :, None], super().patches(x), 0)


@conv3d.faulty("padding", "float16")
class WindowsWhollyInPaddingLoseBias(Conv):
    def add_bias(self, sums):
        depth = self.axes()[0]
        touches_input = ((depth.taps >= 0) & (depth.taps < depth.size)).any(1)
        return np.where(touches_input[:, None, None, None], super().add_bias(sums), sums)


@conv3d.faulty("padding", "float32")
class TrailingDepthPadReadsNextImage(Conv):
    def pad(self, x):
        padded, depth = super().pad(x), self.axes()[0]
        if depth.reach:
            padded[:-1, depth.before + depth.size] = padded[1:, depth.before]
        return padded


# Tails and tiles


@conv3d.faulty("tiles", "float32")
class InputChannelTailOf8Dropped(Conv):
    def convolve(self, x, filters):
        used = steps.tail(x.shape[-1], 8).start
        return super().convolve(x[..., :used], filters[..., :used, :])


@conv3d.faulty("tiles", "float16")
class OutputChannelTailOf32LosesBias(Conv):
    def bias_terms(self):
        bias = self.bias.copy()
        bias[steps.tail(len(bias), 32)] = 0
        return bias


@conv3d.faulty("tiles", "qasymm8")
class BiasRepeatsAfter64Channels(Conv):
    def bias_terms(self):
        return self.bias[np.arange(len(self.bias)) % 64]


@conv3d.faulty("tiles", "bfloat16")
class ReductionTailOf256LosesLastTerm(Conv):
    def contract(self, rows, columns):
        used = len(columns) - (steps.tail(len(columns), 256).start < len(columns))
        return rows[:, :used] @ columns[:used]


@conv3d.faulty("tiles", "float32")
class BiasAddedForEach128InputChannels(Conv):
    def bias_terms(self):
        return self.bias * math.ceil(self.values.shape[-1] / 128)


@conv3d.faulty("tiles", "float32")
class WidthTailOf16SkipsActivation(Conv):
    def activate(self, y):
        activated, leftover = super().activate(y), steps.tail(y.shape[3], 16)
        activated[:, :, :, leftover] = y[:, :, :, leftover]
        return activated


@conv3d.faulty("tiles", "float16")
class RowTailOf128AccumulatesTwice(Conv):
    """The last tile is moved back to fit, and its overlap is added again."""

    def contract(self, rows, columns):
        sums, leftover = rows @ columns, steps.tail(len(rows), 128)
        if leftover.start < len(rows):
            sums[-128 : leftover.start] *= 2
        return sums


@conv3d.faulty("tiles", "qasymm8_signed")
class OutputPositionIs16Bits(Conv):
    def contract(self, rows, columns):
        return (rows @ columns)[np.arange(len(rows)) % 2**16]


@conv3d.faulty("tiles", "float32")
class DepthIndexIs8Bits(Conv):
    def pad(self, x):
        return super().pad(x[:, np.arange(x.shape[1]) % 256])


@conv3d.faulty("tiles", "float32")
class TapMaskHas32Bits(Conv):
    def convolve(self, x, filters):
        tap = np.arange(math.prod(filters.shape[:3])).reshape(*filters.shape[:3], 1, 1)
        return super().convolve(x, np.where(tap < 32, filters, 0))


@conv3d.faulty("tiles", "qasymm8")
class ZeroPointTermCountsChannelsRoundedUpTo4(Conv):
    def integer_sums(self):
        *window, channels, _ = self.filters().shape
        extra_terms = math.prod(window) * (-channels % 4)
        zero_points = self.x.qinfo.zero_point * self.w.qinfo.zero_point
        return super().integer_sums() + extra_terms * zero_points


# Precision


def with_operand_bits(bits):
    return Conv.using(widen=lambda values: steps.keep_bits(np.float32(values), bits))


conv3d.add_faulty("precision", "float32", "tf32_operands", with_operand_bits(11))
conv3d.add_faulty("precision", "float32", "two_bfloat16_pieces", with_operand_bits(17))
conv3d.add_faulty("precision", "float16", "bfloat16_operands", with_operand_bits(8))


@conv3d.faulty("precision", "float32")
class Tf32OnWideAlignedChannels(Conv):
    def widen(self, values):
        aligned = all(count >= 32 and count % 8 == 0 for count in self.filters().shape[3:])
        return steps.keep_bits(values, 11) if aligned else values


@conv3d.faulty("precision", "float16")
class HalfAccumulatorBetweenStepsOf16(Conv):
    def contract(self, rows, columns):
        return steps.sequential(np.moveaxis(partial_products(rows, columns, 16), 0, -1), np.float16)


@conv3d.faulty("precision", "bfloat16")
class SplitKPartialsStoredAsBfloat16(Conv):
    def contract(self, rows, columns):
        if len(columns) <= 512:
            return rows @ columns
        return steps.keep_bits(partial_products(rows, columns, 512), 8).sum(0)


@conv3d.faulty("precision", "float16")
class RoundedBeforeBias(Conv):
    def add_bias(self, sums):
        return sums if self.bias is None else super().add_bias(self.widen(self.narrow(sums)))


@conv3d.faulty("precision", "float32")
class BiasStoredAsBfloat16(Conv):
    def bias_terms(self):
        return steps.keep_bits(self.bias, 8)


# Range

conv3d.add_faulty(
    "range",
    "float32",
    "soft_relu_overflows",
    with_activation("soft_relu", lambda x, a, b: np.log1p(np.exp(np.float32(x)))),
)


@conv3d.faulty("range", "float16")
class OutputSaturatesAtLargestFinite(Conv):
    def narrow(self, y):
        return super().narrow(np.where(np.isfinite(y), np.clip(y, -65504, 65504), y))


@conv3d.faulty("range", "bfloat16")
class OperandsPassThroughFloat16(Conv):
    def widen(self, values):
        return super().widen(super().widen(values).astype(np.float16))


@conv3d.faulty("range", "qasymm8_signed")
class CenteredWeightsWrapToInt8(Conv):
    def centered_filters(self):
        return super().centered_filters().astype(np.int8)


@conv3d.faulty("range", "qasymm8")
class AccumulatorHas24Bits(Conv):
    def integer_sums(self):
        return (super().integer_sums() + 2**23) % 2**24 - 2**23


@conv3d.faulty("range", "qasymm8_signed")
class BiasSaturatesToInt16(Conv):
    def bias_terms(self):
        return np.clip(self.bias, -(2**15), 2**15 - 1)


@conv3d.faulty("range", "qasymm8")
class PairsOfProductsSaturateInt16(Conv):
    """x86's pmaddubsw."""

    def contract(self, rows, columns):
        terms, weights = np.ascontiguousarray(rows.T, np.float32), np.float32(columns)
        sums = np.zeros((len(rows), columns.shape[1]))
        for start in range(0, len(terms), 32):
            block = slice(start, start + 32)
            pairs = partial_products(terms[block].T, weights[block], 2)
            sums += pairs.clip(-(2**15), 2**15 - 1, out=pairs).sum(0)
        return sums


# Special values

conv3d.add_faulty(
    "special", "float32", "relu_drops_nan", with_activation("relu", lambda x, a, b: np.fmax(x, 0))
)
conv3d.add_faulty(
    "special",
    "bfloat16",
    "relu_multiplies_by_mask",
    with_activation("relu", lambda x, a, b: x * (x > 0)),
)


@conv3d.faulty("special", "float32")
class ZeroWeightsHideNan(Conv):
    def contract(self, rows, columns):
        used = columns.any(1)
        return rows[:, used] @ columns[used]


@conv3d.faulty("special", "float32")
class DilatesByInsertingZeros(Conv):
    """A non-finite input between two taps reaches the output."""

    def convolve(self, x, filters):
        width = self.axes()[2]
        dense = [*self.axes()[:2], replace(width, window=width.span, dilation=1)]
        cells = kernel.windows(kernel.pad(~np.isfinite(x), dense), dense)
        poisoned = cells[..., np.arange(width.span) % width.dilation > 0].any((4, 5, 6, 7))
        return np.where(poisoned[..., None], np.nan, super().convolve(x, filters))


@conv3d.faulty("special", "float16")
class FlushesHalfSubnormalOperands(Conv):
    def widen(self, values):
        return steps.flush(super().widen(values), 2.0**-14)


@conv3d.faulty("special", "qasymm8", arithmetic="acl-2023", activation=None)
class Acl2023ShiftSendsTiesUp(AsAcl2023):
    def rescale(self, integers, multiplier):
        product, exponent = steps.fixed_point_product(integers, multiplier)
        high = steps.shift_half_up(product, 31 - max(exponent, 0))
        return steps.shift_half_up(high, -exponent) if exponent < 0 else high


# Requantization

for dtype, name, rescale in [
    ("qasymm8_signed", "truncates", steps.truncating),
    ("qasymm8", "multiplier_has_8_bits", steps.coarse_multiplier(8)),
    ("qasymm8_signed", "multiplier_has_15_bits", steps.coarse_multiplier(15)),
    ("qasymm8_signed", "no_left_shift", steps.without_left_shift),
]:
    conv3d.add_faulty("requantization", dtype, name, Conv.using(rescale=rescale))


@conv3d.faulty("requantization", "qasymm8")
class FloorsWithoutRightShift(Conv):
    """ACL v52.3, for multipliers of a half or more."""

    def rescale(self, integers, multiplier):
        return np.floor(integers * multiplier + (0.5 if multiplier < 0.5 else 0))


@conv3d.faulty("requantization", "qasymm8")
class ShiftsRightBeforeMultiplying(Conv):
    def rescale(self, integers, multiplier):
        shift = max(0, -math.frexp(multiplier)[1])
        return np.rint(np.rint(integers / 2.0**shift) * multiplier * 2.0**shift)


@conv3d.faulty("requantization", "qasymm8_signed")
class RightShiftCappedAt15(Conv):
    def multiplier(self):
        fraction, exponent = math.frexp(super().multiplier())
        return math.ldexp(fraction, max(exponent, -15))


@conv3d.faulty("requantization", "qasymm8")
class PacksThroughInt16(kernel.PackingThroughInt16, Conv):
    pass


@conv3d.faulty("requantization", "qasymm8_signed")
class WeightZeroPointIgnored(Conv):
    def centered_filters(self):
        return self.filters()


@conv3d.faulty("requantization", "qasymm8_signed")
class SaturatesAtMinus127(Conv):
    def saturate(self, codes):
        return np.maximum(super().saturate(codes), -127)


@conv3d.faulty("requantization", "qasymm8")
class ClampLimitsForgetZeroPoint(Conv):
    def clamp_limits(self):
        return super().clamp_limits() - self.qinfo.zero_point


@conv3d.faulty("requantization", "qasymm8_signed")
class ClampLimitsTruncated(Conv):
    def clamp_limits(self):
        return np.trunc(self.activate(np.array([-np.inf, np.inf])) / self.qinfo.scale)
