"""space_to_batch in NumPy."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from . import kernel, steps
from .entry import Registrar

space_to_batch = Registrar("space_to_batch")
NO_PADDING = ((0, 0), (0, 0))


@dataclass
class SpaceToBatch(kernel.ChannelsLast):
    _: KW_ONLY
    block: Any
    padding: Any = NO_PADDING
    layout: str = "NHWC"

    def compute(self):
        blocks = self.split(self.pad(self.load()))
        return blocks.reshape(-1, *blocks.shape[3:])

    def load(self):
        return self.values

    def fill(self):
        return self.saturate(self.qinfo.zero_point) if self.quantized else 0

    def pad(self, x):
        return np.pad(x, [(0, 0), *self.padding, (0, 0)], constant_values=self.fill())

    def split(self, padded):
        """Returns (block row, block column, batch, height, width, channels)."""
        (batch, height, width, channels), (rows, columns) = padded.shape, self.block
        shape = batch, height // rows, rows, width // columns, columns, channels
        return padded.reshape(shape).transpose(2, 4, 0, 1, 3, 5)


# Right kernels

for dtype in ("float32", "float16", "bfloat16", "int32", "qasymm8"):
    space_to_batch.add_right(dtype, "plain", SpaceToBatch)


@space_to_batch.right("qasymm8_signed")
class StridedSlices(kernel.ReturningRawCodes, SpaceToBatch):
    def split(self, padded):
        rows, columns = self.block
        return np.array(
            [[padded[:, i::rows, j::columns] for j in range(columns)] for i in range(rows)]
        )


@space_to_batch.right("int32")
def unpadded(x, *, block):
    return SpaceToBatch(x, block=block).run()


@space_to_batch.right("float16")
def takes_any_keyword(x, **attributes):
    return SpaceToBatch(x, **attributes).run()


# Attributes


@space_to_batch.faulty("attributes", "float32")
class BatchIsOutermost(SpaceToBatch):
    def split(self, padded):
        return np.moveaxis(super().split(padded), 2, 0)


@space_to_batch.faulty("attributes", "int32")
class ChannelsFirstBlocksAreColumnMajor(SpaceToBatch):
    def split(self, padded):
        blocks = super().split(padded)
        return blocks.swapaxes(0, 1) if self.channels_first else blocks


@space_to_batch.faulty("attributes", "qasymm8")
class BlockOffsetDividedByBlockHeight(SpaceToBatch):
    """Right for square blocks."""

    def split(self, padded):
        rows, columns = self.block
        offsets = np.arange(rows * columns).reshape(rows, columns)
        return super().split(padded)[offsets // rows % rows, offsets % columns]


@space_to_batch.faulty("attributes", "float16")
class UnitBlockSkipsPadding(SpaceToBatch):
    def pad(self, x):
        return x.copy() if tuple(self.block) == (1, 1) else super().pad(x)


# Padding

space_to_batch.add_faulty(
    "padding", "qasymm8", "pads_with_code_zero", SpaceToBatch.using(fill=lambda: 0)
)


@space_to_batch.faulty("padding", "bfloat16")
class WidthPadsSwapped(SpaceToBatch):
    def __post_init__(self):
        self.padding = self.padding[0], self.padding[1][::-1]


@space_to_batch.faulty("padding", "qasymm8_signed")
class NegativeZeroPointPadsWithZero(SpaceToBatch):
    def fill(self):
        return max(super().fill(), 0)


@space_to_batch.faulty("padding", "float32")
class OnlyOneBlockOfPaddingIsCleared(SpaceToBatch):
    def pad(self, x):
        padded, stale_rows = super().pad(x), max(0, self.padding[0][0] - self.block[0])
        padded[:, :stale_rows] = padded[:, self.padding[0][0], None]
        return padded


@space_to_batch.faulty("padding", "qasymm8_signed")
class TrailingOnlyPaddingIsCodeZero(SpaceToBatch):
    def fill(self):
        return super().fill() if any(before for before, _ in self.padding) else 0


# Tails and tiles


@space_to_batch.faulty("tiles", "qasymm8")
class ChannelTailOf64IsUnwritten(SpaceToBatch):
    def compute(self):
        y = super().compute()
        y[..., steps.tail(y.shape[-1], 64)] = self.fill()
        return y


@space_to_batch.faulty("tiles", "float16")
class OutputBatchIndexIs8Bits(SpaceToBatch):
    def compute(self):
        y = super().compute()
        return y[np.arange(len(y)) % 256]


@space_to_batch.faulty("tiles", "int32")
class ColumnIndexIsInt16(SpaceToBatch):
    def load(self):
        x = self.values.copy()
        x[:, :, 2**15 :] = 0  # A wrapped column is negative, so it is taken for padding.
        return x


@space_to_batch.faulty("tiles", "bfloat16")
class LastOddRowRepeatsItsNeighbour(SpaceToBatch):
    def compute(self):
        y = super().compute()
        rows = np.arange(y.shape[1])
        rows[steps.tail(len(rows), 2)] -= 1
        return y[:, rows]


# Precision, range and special values

for kind, dtype, name, change in [
    ("precision", "float32", "one_hot_tf32_product", lambda x: steps.keep_bits(x, 11)),
    ("range", "int32", "moved_as_float32", lambda x: x.astype(np.float32)),
    ("range", "bfloat16", "moved_as_float16", lambda x: np.float32(x).astype(np.float16)),
    ("special", "float32", "added_to_zeroed_output", lambda x: x + 0),
    ("special", "float16", "flushes_half_subnormals", lambda x: steps.flush(x, 2.0**-14)),
]:

    class Altering(SpaceToBatch):
        alter = staticmethod(change)

        def load(self):
            return self.narrow(self.alter(self.values))

    space_to_batch.add_faulty(kind, dtype, name, Altering)


@space_to_batch.faulty("special", "float32")
class PaddingMaskedByMultiplying(SpaceToBatch):
    def pad(self, x):
        clamped = np.pad(x, [(0, 0), *self.padding, (0, 0)], mode="edge")
        inside = super().pad(np.ones_like(x))
        return np.where(inside, clamped, np.abs(clamped) * inside)
