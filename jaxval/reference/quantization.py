"""Between codes and real numbers.

To keep a tie exact, callers multiply by the input scales first and divide last: the real value at
a tie, (k + 1/2) * scale, is a float64, and so is its quotient.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxval.core.attributes import AttrValue
from jaxval.core.block_formats import Block, extents
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import Affine, BlockInfo, HostTensor, QArray, QuantInfo
from jaxval.core.signatures import wrapping
from jaxval.reference.arrays import padded, quietly, round_half_away, widened


def centered(x: QArray, axis: int = -1) -> np.ndarray:
    """The codes minus the zero point, as float64. Per-channel zero points run along `axis`."""
    zero_point = x.qinfo.along(axis, x.ndim).zero_point
    return np.asarray(np.subtract(x.values, zero_point, dtype=np.float64))


def real_values(x: QArray, axis: int = -1) -> np.ndarray:
    """The exact values, as float64. Per-channel scales run along `axis`."""
    if isinstance(x.qinfo, BlockInfo):
        with np.errstate(all="ignore"):
            scale, zero_point = block_affine(x.qinfo, x.shape)
            return np.asarray((x.values.astype(np.float64) - zero_point) * scale)
    scale, zero_point = x.qinfo.along(axis, x.ndim)
    return np.asarray(np.subtract(x.values, zero_point, dtype=np.float64) * scale)


@quietly
def block_affine(qinfo: BlockInfo, shape: tuple[int, ...]) -> Affine:
    """The scale and the zero point in float64, shaped to broadcast against `shape`."""
    scale = np.asarray(qinfo.scale).astype(np.float32) * np.float32(qinfo.tensor_scale or 1)
    both = (np.asarray(x).astype(np.float64) for x in (scale, qinfo.zero_point))
    return Affine(*(of_each_element(x, qinfo.block, shape) for x in both))


def of_each_element(part: np.ndarray, block: Block, shape: tuple[int, ...]) -> np.ndarray:
    """From a value for each block to one for each element, wherever it would not broadcast."""
    for axis, extent in zip(range(-len(shape), 0), extents(block, len(shape))):
        if extent > 1 and part.ndim >= -axis:
            part = part.take(np.arange(shape[axis]) // extent, axis)
    return part


def real(x: HostTensor) -> np.ndarray:
    """What any tensor stands for: float64, or integers as they are."""
    return real_values(x) if isinstance(x, QArray) else widened(x)


def stored_like(x: HostTensor, result: np.ndarray, out_qinfo: QuantInfo | None) -> HostTensor:
    """A real `result`, as the nearest codes if `x` is quantized."""
    if not isinstance(x, QArray):
        return np.asarray(result)
    qinfo = out_qinfo or x.qinfo
    return QArray(to_codes(result, qinfo, x.values.dtype), qinfo)


def padded_with(x: HostTensor, widths: dict[int, tuple[int, int]], value: float) -> HostTensor:
    """`padded` with a real `value`, or with the code nearest to it."""
    if not isinstance(x, QArray):
        return padded(widened(x), widths, value)
    code = int(to_codes(value, x.qinfo, x.values.dtype))
    return QArray(padded(x.values, widths, code), x.qinfo)


def on_real_values(
    takes_mixed_precision: bool = False,
) -> Callable[[Callable[..., np.ndarray]], Callable[..., HostTensor]]:
    """Makes an operator on floats, integers and codes from a formula on what they stand for.

    The operator also takes `out_qinfo` and `arithmetic`. It ignores `mixed_precision`, which only
    says how a kernel may round.
    """

    def decorate(formula: Callable[..., np.ndarray]) -> Callable[..., HostTensor]:
        @quietly
        def operator(
            *inputs: HostTensor | None,
            mixed_precision: bool = True,
            out_qinfo: QuantInfo | None = None,
            arithmetic: None = None,
            **attrs: AttrValue,
        ) -> HostTensor:
            result = formula(*(None if x is None else real(x) for x in inputs), **attrs)
            codes = [x for x in inputs if isinstance(x, QArray)]
            return stored_like(codes[0], result, out_qinfo) if codes else np.asarray(result)

        precision = {"mixed_precision": True} if takes_mixed_precision else {}
        return wrapping(formula, operator, **precision, out_qinfo=None, arithmetic=None)

    return decorate


def offset_codes(steps: np.ndarray, qinfo: QuantInfo | Affine, storage: DTypeLike) -> np.ndarray:
    """The codes a whole number of `steps` from the zero point, clamped. NaN is no steps."""
    lowest, highest = element_type(np.dtype(storage)).integer_range
    codes = np.where(np.isnan(steps), 0.0, steps) + qinfo.zero_point
    return np.asarray(np.minimum(np.maximum(codes, lowest), highest), storage)


def from_steps(x: QArray, steps: np.ndarray, qinfo: QuantInfo) -> QArray:
    """Codes of the type of `x`, a whole number of `steps` from the zero point of `qinfo`."""
    return QArray(offset_codes(steps, qinfo, x.values.dtype), qinfo)


@quietly
def to_codes(values: ArrayLike, qinfo: QuantInfo, storage: DTypeLike) -> np.ndarray:
    """The nearest codes, with ties away from zero. Infinity saturates; NaN counts as zero."""
    steps = round_half_away(np.divide(values, qinfo.scale, dtype=np.float64))
    return offset_codes(steps, qinfo, storage)
