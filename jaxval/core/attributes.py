"""Parsers that check an attribute and return it as a hashable value of plain Python types."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np

from jaxval.core.dtypes import dtype_name
from jaxval.core.errors import UsageError, choose
from jaxval.core.quantized import BlockInfo, QuantInfo

type AttrValue = Any
"""The value of an attribute. Its type is known only to the operator that declares it."""
Attrs = dict[str, AttrValue]
Sizes = tuple[int, ...]
Ends = tuple[int | None, ...]
Padding = tuple[tuple[int, int], ...]
"""For each axis, the cells before and after it."""
Parser = Callable[[str, AttrValue], AttrValue]
"""Takes the argument's name, for messages, and its value."""


def parse_flag(argument: str, value: AttrValue) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{argument} must be True or False, got {value!r}")
    return bool(value)


class Choice:
    """A parser that takes one of `names`."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __call__(self, argument: str, value: AttrValue) -> str:
        return choose(argument, value, self.names)


class DtypeChoice(Choice):
    """A parser that takes one of the dtypes `names`, as any library writes it."""

    def __call__(self, argument: str, value: AttrValue) -> str:
        return dtype_name(value, self.names, argument)


def optional(parser: Parser) -> Parser:
    return lambda argument, value: None if value is None else parser(argument, value)


def parse_int(minimum: int | None = None) -> Parser:
    def parse(argument: str, value: AttrValue) -> int:
        if not _is_int(value) or (minimum is not None and value < minimum):
            floor = "" if minimum is None else f" of at least {minimum}"
            raise UsageError(f"{argument} must be an integer{floor}, got {value!r}")
        return int(value)

    return parse


def parse_real(minimum: float = -math.inf, finite: bool = True) -> Parser:
    def parse(argument: str, value: AttrValue) -> float:
        is_real = isinstance(value, Real) and not isinstance(value, bool)
        if not is_real or not float(value) >= minimum or (finite and math.isinf(value)):
            floor = f" of at least {minimum:g}" if minimum > -math.inf else ""
            number = "finite number" if finite else "number"
            raise UsageError(f"{argument} must be a {number}{floor}, got {value!r}")
        return float(value)

    return parse


def parse_positive(argument: str, value: AttrValue) -> float:
    number = parse_real()(argument, value)
    if number <= 0:
        raise UsageError(f"{argument} must be positive, got {value!r}")
    return number


def parse_ints(length: int | None = None, minimum: int | None = None) -> Parser:
    """A sequence of integers. Where any length will do, so will a bare integer."""

    def parse(argument: str, value: AttrValue) -> Sizes:
        items = value.tolist() if isinstance(value, np.ndarray) else value
        if length is None and _is_int(items):
            items = [items]
        if not (
            isinstance(items, tuple | list)
            and length in (None, len(items))
            and all(_is_int(item) and (minimum is None or item >= minimum) for item in items)
        ):
            count = "a sequence of" if length is None else length
            floor = "" if minimum is None else f" of at least {minimum}"
            raise UsageError(f"{argument} must be {count} integers{floor}, got {value!r}")
        return tuple(map(int, items))

    return parse


def parse_ends(argument: str, value: AttrValue) -> Ends:
    """Where slices begin or end: integers, or None for an open end."""
    items = value if isinstance(value, tuple | list) else parse_ints()(argument, value)
    return tuple(optional(parse_int())(f"each entry of {argument}", item) for item in items)


def parse_padding(axes: int | None = None) -> Parser:
    """A (before, after) pair for each of `axes` axes, or for any number of them."""
    parse_pair = parse_ints(2, minimum=0)

    def parse(argument: str, value: AttrValue) -> tuple[Sizes, ...]:
        if not isinstance(value, tuple | list | np.ndarray) or axes not in (None, len(value)):
            count = "a sequence of" if axes is None else axes
            raise UsageError(f"{argument} must be {count} (before, after) pairs, got {value!r}")
        return tuple(parse_pair(f"each {argument} pair", pair) for pair in value)

    return parse


def parse_plain(argument: str, value: AttrValue) -> AttrValue:
    """Anything that a case can store: None, a flag, a number, a string or a sequence of those."""
    plain = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(plain, tuple | list):
        return tuple(parse_plain(argument, item) for item in plain)
    if not isinstance(plain, int | float | str | None):
        raise UsageError(f"{argument} must be a number, a string or a list of them, got {value!r}")
    return plain


def parse_qinfo(argument: str, value: AttrValue) -> QuantInfo:
    if not isinstance(value, QuantInfo) or isinstance(value, BlockInfo) or value.per_channel:
        raise UsageError(f"{argument} must be a QuantInfo with a single scale, got {value!r}")
    return value


def spatial_axes(layout: str) -> Sizes:
    """The positions of depth, height and width in a layout such as NHWC or OIDHW."""
    return tuple(index for index, axis in enumerate(layout) if axis in "DHW")


def weight_layout(layout: str, transposed: bool = False) -> str:
    """The layout of the weights that go with an input layout: DHWIO for NDHWC, OIDHW for NCDHW.

    A transposed convolution has the weights of the one that it transposes: HWOI or IOHW.
    """
    inputs, outputs = ("O", "I") if transposed else ("I", "O")
    space = layout[1:].replace("C", "")
    return space + inputs + outputs if layout.endswith("C") else outputs + inputs + space


def _is_int(value: object) -> bool:
    # Nearly every value passes the first test, which is far quicker than the second.
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
