"""Python values as constant expressions of C and C++, each with the flash that it takes."""

import hashlib
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

WORD = 4
"""In bytes, on a 32-bit device. Every field of a struct is one, and every array starts at one."""
_LONGEST_LITERAL = 4095
# A question mark may start a trigraph.
_PLAIN = frozenset(range(ord(" "), ord("~") + 1)) - frozenset(b'"\\?')


class Definition(NamedTuple):
    source: str
    size: int


class Constant(NamedTuple):
    source: str
    size: int = WORD
    needs: Mapping[str, Definition] = {}
    """By name, what it points to, with each after what that needs. Equal data has one name."""


NULL = Constant("NULL")


def integer(value: int) -> Constant:
    # C reads a minus and then a number, which for these would be too large.
    if value in (-(2**31), -(2**63)):
        return Constant(f"({value + 1} - 1)")
    return Constant(f"{value}u" if value >= 2**63 else str(value))


def struct(*fields: Constant | int) -> Constant:
    parts = [field if isinstance(field, Constant) else integer(field) for field in fields]
    source = f"{{{', '.join(part.source for part in parts)}}}"
    return Constant(source, sum(part.size for part in parts), needs_of(parts))


def needs_of(constants: Iterable[Constant]) -> dict[str, Definition]:
    return {name: each for constant in constants for name, each in constant.needs.items()}


def structs(type: str, rows: Sequence[Constant]) -> Constant:
    """A pointer to an array of them."""
    if not rows:
        return NULL
    body = "{\n" + ",\n".join(f"    {row.source}" for row in rows) + "}"
    size = sum(row.size for row in rows)
    return _defined(f"{type} NAME[]", body, size, needs_of(rows))


def text(value: str) -> Constant:
    """A pointer to its UTF-8, which can end no literal and start no escape."""
    data = value.encode(errors="backslashreplace")
    if len(data) > _LONGEST_LITERAL:
        body = _braced(f"'\\{byte:03o}'" for byte in data + b"\0")
    else:
        body = '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in data) + '"'
    return _defined("char NAME[]", body, len(data) + 1)


def array(values: np.ndarray) -> Constant:
    """A pointer to integers or float32s, in C order. C has no empty array, so one gets a zero."""
    flat = values.ravel() if values.size else np.zeros(1, values.dtype)
    if flat.dtype != np.float32:
        body = _braced(integer(each).source for each in flat.tolist())
        padding = max(flat.itemsize - WORD, 0)
        return _defined(f"{flat.dtype.name}_t NAME[]", body, flat.nbytes + padding)
    # No literal gives NaN or infinity.
    type = f"union {{ uint32_t bits[{flat.size}]; float reals[{flat.size}]; }}"
    body = "{" + _braced(f"{each:#x}u" for each in flat.view(np.uint32).tolist()) + "}"
    pointer = _defined(f"{type} NAME", body, flat.nbytes)
    return pointer._replace(source=f"{pointer.source}.reals")


def int32s(values: ArrayLike) -> Constant:
    return array(np.asarray(values, np.int32))


def float32s(values: ArrayLike) -> Constant:
    with np.errstate(over="ignore"):
        return array(np.asarray(values, np.float32))


def _braced(items: Iterable[str]) -> str:
    lines = textwrap.wrap(", ".join(items), 96, break_on_hyphens=False)
    return "{" + "\n    ".join(lines) + "}"


def _defined(
    declaration: str, body: str, size: int, needs: Mapping[str, Definition] | None = None
) -> Constant:
    name = f"jaxval_{hashlib.blake2b((declaration + body).encode(), digest_size=8).hexdigest()}"
    source = f"static const {declaration.replace('NAME', name)} = {body};"
    return Constant(name, WORD, {**(needs or {}), name: Definition(source, size + -size % WORD)})
