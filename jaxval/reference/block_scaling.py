"""Formats with a scale for each block, and the products that take those scales as inputs."""

import math

import numpy as np

from jaxval.core.block_formats import Block, block_format, extents, operand_formats
from jaxval.core.dtypes import FLOAT32, float_format
from jaxval.core.quantized import BlockInfo, QArray
from jaxval.reference.arrays import quietly, widened
from jaxval.reference.linear import multiply
from jaxval.reference.narrow import magnitudes, nearest
from jaxval.reference.quantization import of_each_element, real_values


@quietly
def quantize_blocks(
    x: np.ndarray,
    *,
    format: str,
    axis: int = -1,
    rule: str = "floor",
    tensor_scale: float | None = None,
) -> QArray:
    """`x` as narrow floats, with a scale for each block along `axis`. The last may be short.

    `rule` chooses an MX scale: "floor" as OCP does, or "rceil" so that nothing saturates.
    `tensor_scale` is nvfp4's second level. Elements round to even and saturate.
    """
    named, real = block_format(format), widened(x)
    block, top = named.block(x.shape, axis), named.elements.max
    largest = largest_of_blocks(real, block)
    if named.has_rules:
        scale = power_scales(largest, top, rule, named.scale)
        quotients = real / of_each_element(scale, block, x.shape)
    elif named.takes_tensor_scale:
        outer, least = np.float32(tensor_scale or 1), float_format(named.scale).tiny
        wanted = largest.astype(np.float32) / np.float32(top) / outer
        scale = nearest(np.maximum(wanted, least), named.scale).astype(np.float32)
        quotients = real.astype(np.float32) * of_each_element(1 / outer / scale, block, x.shape)
    else:
        scale = np.maximum(largest.astype(np.float32) / np.float32(top), FLOAT32.tiny)
        quotients = real.astype(np.float32) / of_each_element(scale, block, x.shape)
    values = nearest(np.where(np.isnan(quotients), 0, quotients), named.element)
    qinfo = BlockInfo(scale.astype(named.scale), block=block, tensor_scale=tensor_scale)
    return QArray(values, qinfo)


def scaled_matmul(
    a: np.ndarray,
    b: np.ndarray,
    a_scale: np.ndarray,
    b_scale: np.ndarray,
    *,
    format: str,
    to: str = "float32",
    alpha: float = 1.0,
) -> np.ndarray:
    """alpha * a @ b.T, for the elements and the scales of (M, K) and (N, K) in a block `format`.

    The blocks run along K. With fp8_128x128, `a` is in fp8_1x128. The result has the dtype `to`.
    """
    left, right = map(real_values, scaled_operands(a, b, a_scale, b_scale, format))
    return multiply(left, right, transpose_a=False, transpose_b=True) * np.float32(alpha)


def weight_only_matmul(
    x: np.ndarray,
    w: np.ndarray,
    scale: np.ndarray,
    zero_point: np.ndarray | None = None,
    *,
    bits: int = 4,
    group_size: int = 128,
    mixed_precision: bool = True,
) -> np.ndarray:
    """x @ (scale * (code - zero_point)).T, for `x` of (..., K) and N rows of K unsigned codes.

    The bytes of `w` hold the codes, the first in the lowest `bits`. `scale` and `zero_point` are
    (N, groups along K). The zero point is uint8, by default 2^(bits - 1).
    """
    weights = grouped_weights(x.shape[-1], w, scale, zero_point, bits=bits, group_size=group_size)
    return multiply(widened(x), real_values(weights), transpose_a=False, transpose_b=True)


def scaled_operands(
    a: np.ndarray, b: np.ndarray, a_scale: np.ndarray, b_scale: np.ndarray, format: str
) -> tuple[QArray, ...]:
    triples = zip((a, b), (a_scale, b_scale), operand_formats(format))
    return tuple(
        QArray(values, BlockInfo(scale, block=named.block(values.shape, -1)))
        for values, scale, named in triples
    )


def grouped_weights(
    length: int,
    w: np.ndarray,
    scale: np.ndarray,
    zero_point: np.ndarray | None = None,
    *,
    bits: int,
    group_size: int,
) -> QArray:
    byte, shift = np.divmod(np.arange(length) * bits, 8)
    codes = (w[:, byte] // 2**shift % 2**bits).astype(np.uint8)
    zero = 2 ** (bits - 1) if zero_point is None else zero_point
    return QArray(codes, BlockInfo(scale, zero, block=(group_size,)))


def largest_of_blocks(real: np.ndarray, block: Block) -> np.ndarray:
    """The largest magnitude in each, or NaN."""
    sizes = np.where(np.isnan(real), np.nan, np.abs(real))
    for axis, extent in enumerate(extents(block, real.ndim)):
        if extent > 1:
            sizes = np.maximum.reduceat(sizes, np.arange(0, real.shape[axis], extent), axis)
    return sizes


def power_scales(largest: np.ndarray, top: float, rule: str, dtype: str) -> np.ndarray:
    """The powers of two of `dtype` that `rule` chooses, for elements that reach up to `top`."""
    powers = magnitudes(dtype)[:-1]
    if rule == "rceil":
        places = np.searchsorted(powers * top, largest)
    else:
        # An infinity counts as 2^128, which is what the exponent bits of a float32 say.
        finite = np.where(np.isinf(largest), 2.0**128, largest)
        places = np.searchsorted(powers * 2 ** math.floor(math.log2(top)), finite, "right") - 1
    return np.where(np.isnan(largest), np.nan, powers.take(places, mode="clip"))
