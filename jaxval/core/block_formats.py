"""The named formats in which each block of elements has a scale of its own."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxval.core.dtypes import E8M0, FLOAT32, FloatFormat, float_format
from jaxval.core.errors import UsageError, choose, require

RULES = ("floor", "rceil")
TENSOR_SCALES = (2.0**-100, 2.0**100)
"""Within these, a reciprocal over any block's scale is a normal float32."""
Block = tuple[int, ...]
"""Its extent along each of a tensor's last axes."""


@dataclass(frozen=True)
class BlockFormat:
    """Blocks of `length` elements of the dtype `element`, under a scale of the dtype `scale`."""

    name: str
    element: str
    scale: str
    length: int
    is_square: bool = False
    """Whether a block spans so many rows too."""

    @property
    def elements(self) -> FloatFormat:
        return float_format(self.element)

    @property
    def has_rules(self) -> bool:
        """Whether the scale is a power of two, which one of the `RULES` chooses."""
        return self.scale == E8M0

    @property
    def takes_tensor_scale(self) -> bool:
        """Whether the scales have so short a range that the tensor may need one of its own."""
        return self.scale not in (E8M0, FLOAT32.name)

    def block(self, shape: tuple[int, ...], axis: int) -> Block:
        rank = len(shape)
        require(-rank <= axis < rank, f"axis has {axis}, out of range for shape {shape}")
        if not self.is_square:
            return (self.length, *(1,) * (rank - 1 - axis % rank))
        require(
            rank > 1 and axis % rank >= rank - 2,
            f"the blocks of {self.name} span the last two axes, not axis {axis} of shape {shape}",
        )
        return self.length, self.length

    def check(self, rule: str, has_tensor_scale: bool) -> None:
        is_usual = choose("rule", rule, RULES) == RULES[0]
        require(is_usual or self.has_rules, f"rule {rule} is for MX formats, not {self.name}")
        is_possible = self.takes_tensor_scale or not has_tensor_scale
        require(is_possible, f"tensor_scale is for nvfp4, not {self.name}")


BLOCK_FORMATS = {
    each.name: each
    for each in (
        BlockFormat("mxfp8_e4m3", "float8_e4m3fn", E8M0, 32),
        BlockFormat("mxfp8_e5m2", "float8_e5m2", E8M0, 32),
        BlockFormat("mxfp4", "float4_e2m1fn", E8M0, 32),
        BlockFormat("nvfp4", "float4_e2m1fn", "float8_e4m3fn", 16),
        BlockFormat("fp8_1x128", "float8_e4m3fn", "float32", 128),
        BlockFormat("fp8_128x128", "float8_e4m3fn", "float32", 128, is_square=True),
    )
}


def block_format(name: str) -> BlockFormat:
    return BLOCK_FORMATS[choose("format", name, BLOCK_FORMATS)]


def operand_formats(name: str) -> tuple[BlockFormat, BlockFormat]:
    """Those of a product's two operands. Activations have no square blocks."""
    weights = block_format(name)
    return BLOCK_FORMATS["fp8_1x128"] if weights.is_square else weights, weights


def extents(block: Block, rank: int) -> Block:
    """`block`, with an entry for each of `rank` axes."""
    return (*(1,) * (rank - len(block)), *block)


def scale_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """How many blocks there are along each axis. The last of them may be short."""
    return tuple(-(-size // extent) for size, extent in zip(shape, extents(block, len(shape))))


def parse_tensor_scale(argument: str, value: Any) -> float:
    """A number, or an array of any library that holds one, rounded to float32."""
    try:
        number = float(value) if not isinstance(value, str | bool) else np.nan
    except (TypeError, ValueError):
        hint = "quant.quantize_blocks takes a traced one"
        raise UsageError(f"{argument} must be one known number, got {value!r}. {hint}") from None
    low, high = TENSOR_SCALES
    require(low <= number <= high, f"{argument} must be from 2^-100 to 2^100, got {value!r}")
    return float(np.float32(number))
