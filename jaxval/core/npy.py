"""Reads .npy data from anywhere. The header is checked before anything is allocated."""

import math
import tokenize
import warnings
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from jaxval.core.errors import Violation

MAGIC = npy_format.MAGIC_PREFIX
_LONGEST_HEADER = 10_000  # NumPy's own limit
# By the two bytes of the format's version.
_HEADER_READERS = {
    bytes([1, 0]): npy_format.read_array_header_1_0,
    bytes([2, 0]): npy_format.read_array_header_2_0,
    bytes([3, 0]): npy_format.read_array_header_2_0,  # differs only in records' field names
}


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


def read_header(file: IO[bytes], size: int) -> Header:
    """The header of a file of `size` bytes, if the rest is just the numbers that it announces."""
    if file.read(len(MAGIC)) != MAGIC:
        raise Violation("unreadable", "is not a .npy file" if size else "is empty")
    try:
        reader = _HEADER_READERS[file.read(2)]
        with warnings.catch_warnings(action="ignore"):
            header = Header(*reader(_Limited(file)))
    except (LookupError, TypeError, ValueError, SyntaxError, tokenize.TokenError, RecursionError):
        raise Violation("unreadable", "has a truncated, damaged or newer .npy header") from None
    dtype = header.dtype
    is_numeric = dtype.kind in "biufV" and not (dtype.names or dtype.shape) and dtype.itemsize
    if not is_numeric or min(header.shape, default=0) < 0:
        raise Violation("unreadable", f"holds {dtype} of shape {header.shape}, not plain numbers")
    require_size(size - file.tell(), header.shape, dtype)
    return header


def read_values(file: IO[bytes], header: Header) -> np.ndarray:
    """What follows the header, in C order and this machine's byte order."""
    data = file.read(math.prod(header.shape) * header.dtype.itemsize)
    require_size(len(data), header.shape, header.dtype)
    values = np.frombuffer(data, header.dtype)
    values = values.reshape(header.shape, order="F" if header.is_fortran else "C")
    return values.astype(header.dtype.newbyteorder("="), order="C")


def require_size(size: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
    needed = math.prod(shape) * dtype.itemsize
    if size != needed:
        kind = "truncated" if size < needed else "oversized"
        detail = f"is {kind}: {size:,} bytes of data, where {dtype} {shape} takes {needed:,}"
        raise Violation(kind, detail)


class _Limited:
    """Refuses a long read. NumPy would read a header of any claimed length before it objects."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int = -1, /) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise ValueError("the header is too long")
        return self._file.read(size)
