"""dtype names, how each is stored, and the parameters of the float formats."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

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
    bits: int
    precision: int
    tiny: float
    max: float
    has_infinity: bool = True
    has_nan: bool = True
    is_signed: bool = True

    @property
    def unit(self) -> float:
        """The unit roundoff u: the largest relative error of rounding to nearest."""
        return 2.0**-self.precision

    @property
    def smallest(self) -> float:
        """The smallest subnormal."""
        return self.tiny * 2 * self.unit

    @property
    def lowest(self) -> float:
        return -self.max if self.is_signed else self.tiny

    @property
    def finite_range(self) -> tuple[float, float]:
        """The values strictly between these two round to a finite one."""
        highest = self.max + math.ldexp(self.unit, math.frexp(self.max)[1] - 1)
        return -highest if self.is_signed else 0.0, highest

    @property
    def may_saturate(self) -> bool:
        """Whether hardware may cast an overflow to the largest value, as it does up to 8 bits."""
        return self.bits <= 8

    @property
    def flushable(self) -> bool:
        """Whether hardware that flushes float32 subnormals flushes this format's too."""
        return self.tiny == FLOAT32.tiny


def is_float(dtype: np.dtype) -> bool:
    """True for ml_dtypes' floats too, which NumPy does not count as floating."""
    return "float" in dtype.type.__name__


@functools.cache
def float_format(dtype: DTypeLike) -> FloatFormat:
    """The format of any NumPy or ml_dtypes float dtype."""
    info = import_module("ml_dtypes").finfo(dtype)
    with np.errstate(all="ignore"):
        infinity, nan = np.array([np.inf, np.nan]).astype(dtype).astype(np.float64)
    sizes = int(info.bits), info.nmant + 1, float(info.tiny), float(info.max)
    has = bool(np.isinf(infinity)), bool(np.isnan(nan)), float(info.min) < 0
    return FloatFormat(np.dtype(dtype).name, *sizes, *has)


def ieee_format(name: str, exponent_bits: int, precision: int) -> FloatFormat:
    top = 2 ** (exponent_bits - 1) - 1
    largest = (2 - 2.0 ** (1 - precision)) * 2.0**top
    return FloatFormat(name, exponent_bits + precision, precision, 2.0 ** (1 - top), largest)


FLOAT32, TF32 = ieee_format("float32", 8, 24), ieee_format("tf32", 8, 11)
FLOAT16, BFLOAT16 = ieee_format("float16", 5, 11), ieee_format("bfloat16", 8, 8)
FORMATS = {format.name: format for format in (FLOAT32, FLOAT16, BFLOAT16)}


@dataclass(frozen=True)
class ElementType:
    """What the elements of a tensor are. Ids, files and users refer to one by its `name`."""

    name: str
    storage: np.dtype
    bits: int
    lowest: float
    highest: float
    format: FloatFormat | None = None
    """Only a float has one."""
    is_quantized: bool = False
    """Whether the elements are codes, to which a scale and a zero point give a meaning."""

    @property
    def is_float(self) -> bool:
        return self.format is not None


@functools.cache
def element_type(dtype: str | np.dtype) -> ElementType:
    """The type of a NumPy or ml_dtypes dtype, of its name, or of a name such as `qasymm8`."""
    if isinstance(dtype, str) and dtype in _CODES:
        return replace(element_type(_CODES[dtype]), name=dtype, is_quantized=True)
    storage = numpy_dtype(dtype)
    if storage == np.bool_:
        return ElementType("bool", storage, 1, 0, 1)
    if is_float(storage):
        format = FORMATS.get(storage.name) or float_format(storage)
        return ElementType(storage.name, storage, format.bits, format.lowest, format.max, format)
    lowest, highest = code_range(storage)
    return ElementType(storage.name, storage, (highest - lowest).bit_length(), lowest, highest)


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
