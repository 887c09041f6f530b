"""Matrix products."""

import numpy as np

from jaxval.core.activations import Activation
from jaxval.core.attributes import Sizes
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, has_blocks
from jaxval.reference.arrays import in_int32, quietly
from jaxval.reference.products import factor, finish
from jaxval.reference.quantization import real


def matmul(
    a: HostTensor,
    b: HostTensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> HostTensor:
    """a @ b as in NumPy: batch axes broadcast, and a vector's axis is left out of the result.

    float8 operands give a float32 result, and so do two that have a scale for each block. Floats
    times such a `b` keep their dtype.
    """
    if has_blocks(b):
        return multiply(real(a), real(b), transpose_a=transpose_a, transpose_b=transpose_b)
    total = _sums(a, b, transpose_a, transpose_b)
    return finish(total, (a, b, None), -1, None, out_qinfo, arithmetic)


def fully_connected(
    x: HostTensor,
    w: HostTensor,
    bias: np.ndarray | None = None,
    *,
    activation: Activation = None,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> HostTensor:
    """activation(x @ w.T + bias), for `x` of shape (..., I) and `w` of shape (O, I)."""
    total = _sums(x, w, transpose_a=False, transpose_b=True)
    return finish(
        total, (x, w, bias), -1, activation, out_qinfo, arithmetic, is_fully_connected=True
    )


def integer_matmul(
    a: QArray, b: QArray, *, transpose_a: bool = False, transpose_b: bool = False
) -> np.ndarray:
    """The int32 sums of `matmul` on codes less their zero points. They wrap, and no scale counts.

    Either may be signed. `a` may have a zero point for each row, and `b` for each column.
    """
    return np.asarray(in_int32(_sums(a, b, transpose_a, transpose_b)), np.int32)


def _sums(a: HostTensor, b: HostTensor, transpose_a: bool, transpose_b: bool) -> np.ndarray:
    left, right = factor(a, -1 if transpose_a else -2), factor(b, -2 if transpose_b else -1)
    return multiply(left, right, transpose_a=transpose_a, transpose_b=transpose_b)


@quietly
def multiply(a: np.ndarray, b: np.ndarray, *, transpose_a: bool, transpose_b: bool) -> np.ndarray:
    a, b = a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b
    return np.asarray(a @ b)


def output_shape(a: Sizes, b: Sizes, *, transpose_a: bool, transpose_b: bool) -> Sizes:
    rows = a[-1:] if transpose_a else a[-2:-1]
    columns = b[-2:-1] if transpose_b or len(b) == 1 else b[-1:]
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *rows, *columns)
