"""dtype names, how each is stored, and the parameters of the float formats."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from jaxval.core.errors import choose

FLOATS = ("float32", "float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
QUANTIZED = ("qasymm8", "qasymm8_signed")

_CODES = {"qasymm8": "uint8", "qasymm8_signed": "int8"}
_NAMES = (*FLOATS, *FLOAT8, "int32", "bool", *QUANTIZED)


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Loads ml_dtypes only for a name of its own: under NumPy 2.4 that takes half a second."""
    try:
        return np.dtype(dtype)
    except TypeError:
        import_module("ml_dtypes")
        return np.dtype(dtype)


class _Storage(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in _NAMES:
            raise KeyError(name)
        return numpy_dtype(_CODES.get(name, name))

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)


STORAGE = _Storage()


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
    info = import_module("ml_dtypes").finfo(dtype)
    return FloatFormat(np.dtype(dtype).name, info.nmant + 1, float(info.tiny), float(info.max))


def _ieee(name: str, precision: int, top: int) -> FloatFormat:
    return FloatFormat(name, precision, 2.0 ** (1 - top), (2 - 2.0 ** (1 - precision)) * 2.0**top)


FLOAT32, TF32 = _ieee("float32", 24, 127), _ieee("tf32", 11, 127)
FORMATS = {f.name: f for f in (FLOAT32, _ieee("float16", 11, 15), _ieee("bfloat16", 8, 127))}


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
    info = (np if np.dtype(dtype).kind in "iu" else import_module("ml_dtypes")).iinfo(dtype)
    return int(info.min), int(info.max)
