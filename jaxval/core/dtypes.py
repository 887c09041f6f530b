"""Element types as values: how each is stored, its bits and range, and a float's format.

Importing ml_dtypes takes half a second, so it is loaded only for the storage of one of its own
types, or for a type that is not described here.
"""

import contextlib
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike

from jaxval.core.errors import UsageError, unknown

CODE_TYPES = {
    "qasymm8": "uint8",
    "qasymm8_signed": "int8",
    "qsymm16": "int16",
    "qasymm16": "uint16",
}
"""Each quantized type, and the integers that store its codes. A new type is one more row."""

FLOATS = ("float32", "float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
FLOAT4 = "float4_e2m1fn"
QUANTIZED = ("qasymm8", "qasymm8_signed")
"""The codes that a kernel gets unless it is told otherwise."""
OTHER_INTEGERS = ("int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64")
RARE_CODES = tuple(name for name in CODE_TYPES if name not in QUANTIZED)
DTYPES = (*FLOATS, *FLOAT8, FLOAT4, "int32", "bool", *CODE_TYPES)
"""The names that a user may ask to have tested."""
NARROW_FLOATS = (*FLOAT8, "float8_e4m3fnuz", "float8_e5m2fnuz", FLOAT4)
NARROW_INTEGERS = ("int8", "uint8", "int4", "uint4", "int2", "uint2")
E8M0 = "float8_e8m0fnu"
"""Powers of two, with no sign and no zero."""
BLOCK_CODES = (*NARROW_INTEGERS, "int16", "uint16", *NARROW_FLOATS)
"""What may store the codes of a tensor that has a scale for each block."""
BLOCKED = "blocked_"
"""With one of those after it, the dtype of such a tensor."""
BLOCKED_TYPES = tuple(BLOCKED + name for name in BLOCK_CODES)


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


def ieee_format(name: str, exponent_bits: int, precision: int) -> FloatFormat:
    """A format laid out as IEEE 754's are, with the top exponent kept for infinity and NaN."""
    top = 2 ** (exponent_bits - 1) - 1
    largest = (2 - 2.0 ** (1 - precision)) * 2.0**top
    return FloatFormat(name, exponent_bits + precision, precision, 2.0 ** (1 - top), largest)


FLOAT32, TF32 = ieee_format("float32", 8, 24), ieee_format("tf32", 8, 11)
FLOAT16, BFLOAT16 = ieee_format("float16", 5, 11), ieee_format("bfloat16", 8, 8)
FORMATS = {format.name: format for format in (FLOAT32, FLOAT16, BFLOAT16)}
_DESCRIBED_FORMATS = FORMATS | {
    "float8_e4m3fn": FloatFormat("float8_e4m3fn", 8, 4, 2.0**-6, 448.0, has_infinity=False),
    "float8_e5m2": ieee_format("float8_e5m2", 5, 3),
    FLOAT4: FloatFormat(FLOAT4, 4, 2, 1.0, 6.0, has_infinity=False, has_nan=False),
}


@dataclass(frozen=True)
class ElementType:
    """What the elements of a tensor are. Ids, files and users refer to one by its `name`."""

    name: str
    bits: int
    lowest: float
    highest: float
    format: FloatFormat | None = None
    """Only a float has one."""
    is_quantized: bool = False
    """Whether the elements are codes, to which a scale and a zero point give a meaning."""

    @functools.cached_property
    def storage(self) -> np.dtype:
        return numpy_dtype(CODE_TYPES.get(self.name, self.name.removeprefix(BLOCKED)))

    @property
    def is_float(self) -> bool:
        return self.format is not None

    @property
    def is_integer(self) -> bool:
        """Whether the elements are plain whole numbers: no codes, and no truth values."""
        return not (self.is_float or self.is_quantized) and self.bits > 1

    @property
    def is_symmetric(self) -> bool:
        """Whether kernels may count on a zero point of 0. The operators take any."""
        return self.name.startswith("qsymm")

    @property
    def integer_range(self) -> tuple[int, int]:
        """The lowest and the highest integer or code."""
        return int(self.lowest), int(self.highest)

    @property
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest element, which are the infinities where there are any."""
        if self.format and self.format.has_infinity:
            return -math.inf, math.inf
        return self.lowest, self.highest


@functools.cache
def element_type(dtype: DTypeLike) -> ElementType:
    """The type of a NumPy or ml_dtypes dtype, of its name, or of a name such as `qasymm8`."""
    if isinstance(dtype, str) and dtype in CODE_TYPES:
        return replace(element_type(CODE_TYPES[dtype]), name=dtype, is_quantized=True)
    if isinstance(dtype, str) and dtype.startswith(BLOCKED):
        return replace(element_type(dtype.removeprefix(BLOCKED)), name=dtype)
    name = dtype if isinstance(dtype, str) and dtype in DTYPES else numpy_dtype(dtype).name
    if name == "bool":
        return ElementType(name, 1, 0, 1)
    if name in _DESCRIBED_FORMATS or is_float(numpy_dtype(dtype)):
        format = _DESCRIBED_FORMATS.get(name) or float_format(numpy_dtype(dtype))
        return ElementType(name, format.bits, format.lowest, format.max, format)
    try:
        info = _library_of(dtype).iinfo(dtype)
    except (TypeError, ValueError):
        raise UsageError(f"dtype {name} is not a float, an integer or bool") from None
    return ElementType(name, int(info.bits), int(info.min), int(info.max))


def code_type(dtype: object) -> ElementType:
    """The quantized type that a user has given, in any of the ways that `dtype_name` reads."""
    return element_type(dtype_name(dtype, CODE_TYPES))


def block_code_type(dtype: object) -> ElementType:
    """The same for the codes under a `BlockInfo`, as their plain type."""
    name = dtype_name(dtype, (*BLOCK_CODES, *CODE_TYPES))
    return element_type(CODE_TYPES.get(name, name))


def dtype_name(dtype: object, valid: Collection[str] = DTYPES, argument: str = "dtype") -> str:
    """The one of `valid` that a user gave by name, or as a NumPy, JAX or PyTorch dtype.

    A quantized type also goes by the integers that store it: int8, or PyTorch's qint8.
    """
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and not isinstance(dtype, str):
        with contextlib.suppress(TypeError, ValueError):
            name = np.dtype(dtype).name  # type: ignore[call-overload]
    names = {each: each for each in valid}
    for codes, storage in CODE_TYPES.items():
        if codes in valid:
            names |= {storage: codes, f"q{storage}": codes}
    if name not in names:
        raise unknown(argument, name, valid, name.lower() if name.lower() in names else "")
    return names[name]


def numpy_dtype(dtype: DTypeLike) -> np.dtype:
    """`np.dtype`, for the names of ml_dtypes too."""
    try:
        return np.dtype(dtype)
    except TypeError:
        import_module("ml_dtypes")
        return np.dtype(dtype)


def is_float(dtype: np.dtype) -> bool:
    """Takes any dtype, even one with no ElementType. NumPy does not count bfloat16 as floating."""
    return "float" in dtype.type.__name__


@functools.cache
def float_format(dtype: DTypeLike) -> FloatFormat:
    """The format of a float dtype, as NumPy or ml_dtypes reports it."""
    storage = numpy_dtype(dtype)
    info = _library_of(storage).finfo(storage)
    with np.errstate(all="ignore"):
        infinity, nan = np.array([np.inf, np.nan]).astype(storage).astype(np.float64)
    return FloatFormat(
        storage.name,
        int(info.bits),
        precision=info.nmant + 1,
        tiny=float(info.tiny),
        max=float(info.max),
        has_infinity=bool(np.isinf(infinity)),
        has_nan=bool(np.isnan(nan)),
        is_signed=float(info.min) < 0,
    )


def _library_of(dtype: DTypeLike) -> ModuleType:
    """NumPy or ml_dtypes, whichever defines `dtype` and so knows its limits."""
    return import_module(np.dtype(dtype).type.__module__)
