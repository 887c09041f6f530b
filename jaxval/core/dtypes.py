"""dtype names, how each is stored, and the parameters of the float formats."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from jaxval.core.errors import choose

FLOATS = ("float32", "float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
QUANTIZED = ("qasymm8", "qasymm8_signed")

STORAGE: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float8_e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "float8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "int32": np.dtype(np.int32),
    "bool": np.dtype(np.bool_),
    "qasymm8": np.dtype(np.uint8),
    "qasymm8_signed": np.dtype(np.int8),
}


@dataclass(frozen=True)
class FloatFormat:
    """A binary float format: `precision` significant bits, and normal values from `tiny` up."""

    name: str
    precision: int
    tiny: float
    max: float

    @property
    def unit(self) -> float:
        """The unit roundoff u: the largest relative error of rounding to nearest."""
        return 2.0**-self.precision

    @property
    def smallest(self) -> float:
        """The smallest subnormal."""
        return self.tiny * 2 * self.unit

    @property
    def flushable(self) -> bool:
        """Whether hardware that flushes float32 subnormals flushes this format's too."""
        return self.tiny == FLOAT32.tiny


def is_float(dtype: np.dtype[Any]) -> bool:
    """True for ml_dtypes' floats too, which NumPy does not count as floating."""
    return "float" in dtype.type.__name__


def float_format(dtype: Any) -> FloatFormat:
    """The format of any NumPy or ml_dtypes float dtype."""
    info = ml_dtypes.finfo(dtype)
    return FloatFormat(np.dtype(dtype).name, info.nmant + 1, float(info.tiny), float(info.max))


FORMATS = {name: float_format(STORAGE[name]) for name in FLOATS}
FLOAT32 = FORMATS["float32"]
TF32 = FloatFormat("tf32", 11, FLOAT32.tiny, (2 - 2.0**-10) * 2.0**127)


def dtype_name(dtype: Any) -> str:
    """The jaxval name of a dtype given by name, or as a NumPy, JAX or PyTorch dtype."""
    if not isinstance(dtype, str):
        try:
            dtype = np.dtype(dtype).name
        except TypeError:
            dtype = str(dtype).removeprefix("torch.")
    return choose("dtype", dtype, STORAGE)


def code_range(dtype: Any) -> tuple[int, int]:
    """The lowest and highest value of an integer storage dtype."""
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)
