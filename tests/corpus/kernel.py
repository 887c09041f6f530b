"""What the families' right implementations share, and the variations that suit several."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxval import QArray

from . import steps


@dataclass
class Kernel:
    """One call of an operator. The fields are its signature and the methods are its steps.

    A family supplies `real()`, the unrounded float result, and `output_steps()`, the quantized
    result in whole output scales before the zero point is added.
    """

    x: Any

    accumulator = np.float32
    rescale = staticmethod(steps.in_float64)

    def __post_init__(self):
        """Where a subclass may misread its attributes."""

    @classmethod
    def using(cls, **replacements):
        """A subclass with these steps replaced by functions that take no `self`."""
        methods = {name: staticmethod(step) for name, step in replacements.items()}
        assert all(hasattr(cls, name) for name in methods)
        return type(cls.__name__, (cls,), methods)

    @property
    def quantized(self):
        return isinstance(self.x, QArray)

    @property
    def stored(self):
        return self.x.values if self.quantized else self.x

    @property
    def values(self):
        return self.to_working_layout(self.stored)

    @property
    def qinfo(self):
        return getattr(self, "out_qinfo", None) or self.x.qinfo

    def run(self):
        y = np.asarray(self.to_output_layout(self.compute()), order="C")
        return QArray(y, self.qinfo) if self.quantized else y

    def compute(self):
        return self.encode(self.output_steps()) if self.quantized else self.narrow(self.real())

    def widen(self, values):
        return values.astype(self.accumulator)

    def narrow(self, y):
        return y.astype(self.stored.dtype)

    def divide(self, total, count):
        return total / np.asarray(count, total.dtype)

    def centered(self):
        return self.values.astype(np.int64) - self.x.qinfo.zero_point

    def multiplier(self):
        return self.x.qinfo.scale / self.qinfo.scale

    def encode(self, output_steps):
        return self.saturate(np.nan_to_num(np.float64(output_steps)) + self.qinfo.zero_point)

    def saturate(self, codes):
        limits = np.iinfo(self.stored.dtype)
        return np.clip(codes, limits.min, limits.max).astype(limits.dtype)

    def dequantized(self):
        return replace(self, x=dequantize(self.x))


class ChannelsLast(Kernel):
    """Works with channels last, whatever `layout` says."""

    @property
    def channels_first(self):
        return self.layout.startswith("NC")

    def to_working_layout(self, x):
        return np.moveaxis(x, 1, -1) if self.channels_first else x

    def to_output_layout(self, y):
        return np.moveaxis(y, -1, 1) if self.channels_first else y


def dequantize(x):
    return (x.values.astype(np.float32) - x.qinfo.zero_point) * np.float32(x.qinfo.scale)


@dataclass(frozen=True)
class Axis:
    """Where the windows lie along one axis. `outputs` stays put when a fault alters the rest."""

    size: int
    window: int
    stride: int
    before: int
    after: int
    outputs: int
    dilation: int = 1

    @property
    def span(self):
        return self.dilation * (self.window - 1) + 1

    @property
    def starts(self):
        return np.arange(self.outputs) * self.stride - self.before

    @property
    def taps(self):
        """The input index of each (output, tap)."""
        return self.starts[:, None] + np.arange(self.window) * self.dilation

    @property
    def reach(self):
        """How many cells past the input's end the last window reads."""
        return max(0, int(self.starts[-1]) + self.span - self.size)


def exchanged(axes, field):
    """`axes` with one field in reverse order."""
    return [
        replace(axis, **{field: getattr(other, field)}) for axis, other in zip(axes, axes[::-1])
    ]


def pad(x, axes, **how):
    return np.pad(x, [(0, 0), *((axis.before, axis.reach) for axis in axes), (0, 0)], **how)


def windows(padded, axes):
    """A view of shape (batch, *outputs, channels, *window)."""
    view = sliding_window_view(padded, [axis.span for axis in axes], range(1, len(axes) + 1))
    outputs = [slice(0, axis.outputs * axis.stride, axis.stride) for axis in axes]
    taps = [slice(None, None, axis.dilation) for axis in axes]
    return view[:, *outputs, :, *taps]


# Right variations


class FlushingSubnormals(Kernel):
    """Right for float32 and bfloat16."""

    def widen(self, values):
        return steps.flush(super().widen(values))

    def narrow(self, y):
        return super().narrow(steps.flush(y))


class ViaFloat32(Kernel):
    def output_steps(self):
        real = self.dequantized().real().astype(np.float32)
        return self.quantize(real, np.float32(self.qinfo.scale))

    def quantize(self, real, scale):
        return steps.round_half_away(real / scale)


class ReturningRawCodes(Kernel):
    def run(self):
        return super().run().values


# Faulty variations


class FlushingFloat16(Kernel):
    def narrow(self, y):
        return super().narrow(steps.flush(y, 2.0**-14))


class TruncatingToBfloat16(Kernel):
    def narrow(self, y):
        return super().narrow(steps.keep_bits(y.astype(np.float32), 8, np.trunc))


class Wrapping(Kernel):
    def saturate(self, codes):
        return np.clip(codes, -(2**31), 2**31 - 1).astype(np.int32).astype(self.stored.dtype)


class PackingThroughInt16(Kernel):
    """The first of two narrowing steps wraps, so only results far out of range are wrong."""

    def saturate(self, codes):
        return super().saturate(np.clip(codes, -(2**31), 2**31 - 1).astype(int).astype(np.int16))


class IgnoringInputZeroPoint(Kernel):
    def centered(self):
        return self.values.astype(np.int64)


class KeepingInputZeroPoint(Kernel):
    def encode(self, output_steps):
        return super().encode(output_steps + self.x.qinfo.zero_point - self.qinfo.zero_point)
