"""Quantization under a scale and a zero point that follow from the tensor itself."""

import numpy as np

from jaxval.core.dtypes import FLOAT32
from jaxval.core.quantized import QuantInfo
from jaxval.reference.arrays import quietly
from jaxval.reference.conversion import quantize


@quietly
def dynamic_quantize(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """uint8 codes, their float32 scale and their uint8 zero point, as DynamicQuantizeLinear's.

    The codes span the finite values of `x` and zero. A scale below the normal numbers becomes 1.
    """
    values = np.asarray(x, np.float32)
    finite = values[np.isfinite(values)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    # Halved, the width rounds as it would in float32, but cannot overflow.
    scale = np.float32((float(high) - float(low)) / 2) / np.float32(255 / 2)
    scale = scale if scale >= FLOAT32.tiny else np.float32(1)
    zero_point = int(np.rint(-low / scale))
    codes = quantize(values, out_qinfo=QuantInfo(scale, zero_point)).values
    return codes, np.asarray(scale), np.asarray(zero_point, np.uint8)
