"""The values that `judge` allows each element of an output, as ranges in the output's own type."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import Array, grid_of
from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.core.dtypes import ElementType, element_type
from jaxval.verdict.blocks import block_index, split_blocks
from jaxval.verdict.elements import allowed_ranges, compare_elements

# Above the key of any number, and next to none.
_NAN_KEY = 2**32
_KEYS = 2**34


class Ranges(NamedTuple):
    """Each allows the element at the flat index `at` the values from `lowest` to `highest`."""

    at: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray

    def where(self, chosen: np.ndarray) -> "Ranges":
        return Ranges(*(each[chosen] for each in self))


class Allowed(NamedTuple):
    first: Ranges
    """One for each element, in order."""
    others: Ranges
    """For the few elements that may also be NaN, say, or be flushed to zero."""


class Inexpressible(Exception):
    """Why a header cannot hold a case."""


@dataclass(frozen=True)
class Keys:
    """Integers that count through the values of a type in order, with -0 just below +0."""

    type: ElementType

    def __post_init__(self) -> None:
        type = self.type
        is_known = type.bits <= 32
        if type.is_float:
            is_known &= type.bits == 8 * type.storage.itemsize and type.lowest < 0
            is_known &= bool(np.signbit(np.float32(-0.0).astype(type.storage).astype(np.float32)))
        if not is_known:
            raise Inexpressible(f"the checker cannot read outputs of {type.name}")

    @property
    def largest(self) -> int:
        """That of the greatest value. For a float it is also its bits."""
        return int(self.of(np.float64([self.type.extremes[1]]))[0])

    def of(self, values: np.ndarray) -> np.ndarray:
        if not self.type.is_float:
            return values.astype(np.int64)
        magnitudes = np.abs(values).astype(self.type.storage).view(self._bits).astype(np.int64)
        return np.where(np.signbit(values), ~magnitudes, magnitudes)

    def values(self, keys: np.ndarray) -> np.ndarray:
        if not self.type.is_float:
            return keys.astype(self.type.storage)
        bits = np.where(keys < 0, ~keys | 1 << (self.type.bits - 1), keys).astype(self._bits)
        values = bits.view(self.type.storage)
        values[keys == _NAN_KEY] = np.nan
        return values

    @property
    def _bits(self) -> str:
        return f"u{self.type.storage.itemsize}"


@np.errstate(all="ignore")
def allowed_values(operator: Operator, call: Call, model: Model) -> list[Allowed]:
    """For each output, from the same blocks and enclosures that `judge` compares with."""
    if element_type(call.dtype).is_quantized:  # `judge` lets no kernel on codes flush
        model = replace(model, subnormals="keep")
    specs = operator.output_specs(call)
    found: list[list[Ranges]] = [[] for _ in specs]
    for batch in split_blocks(operator, call, model, is_finite=False):
        for block in batch():
            spec, enclosure = specs[block.output], block.enclosure()
            at = np.arange(math.prod(spec.shape)).reshape(spec.shape)[block_index(block.at)]
            ranges = list(_in_keys(enclosure, at, spec, model))
            if enclosure.picks and _leaves_a_choice(_merged(ranges), at.size):
                raise Inexpressible("tied indices may come in any order")
            found[block.output] += ranges
    return [_by_element(_merged(ranges), spec) for ranges, spec in zip(found, specs)]


def _in_keys(
    enclosure: Enclosure, at: np.ndarray, spec: OutputSpec, model: Model
) -> Iterator[Ranges]:
    """They may overlap, or be empty."""
    type = element_type(spec.dtype)
    keys, (least, greatest) = Keys(type), type.extremes

    def spans_of(*fields: Array) -> Ranges:
        low, high, where = (np.broadcast_to(each, at.shape).ravel() for each in fields)
        return Ranges(at.ravel(), low, high).where(where.astype(bool) & (low <= high))

    for low, high, where in allowed_ranges(enclosure, grid_of(spec.storage), model):
        index, *ends = spans_of(np.maximum(low, least), np.minimum(high, greatest), where)
        lowest, highest = (keys.of(end.astype(np.float64)) for end in ends)
        if type.format:
            # A span says nothing of a zero's sign, so the zeros are asked for below.
            yield Ranges(index, lowest, np.minimum(highest, -2))
            yield Ranges(index, np.maximum(lowest, 1), highest)
            yield spans_of(_NAN_KEY, _NAN_KEY, np.isnan(low) & where & type.format.has_nan)
        else:
            yield Ranges(index, lowest, highest)
    for key in (-1, 0) if type.format else ():
        zeros = keys.values(np.full(at.size, key)).reshape(at.shape)
        wrong = compare_elements(zeros, enclosure, spec, model).wrong
        yield spans_of(key, key, True if wrong is None else ~wrong)


def _merged(parts: list[Ranges]) -> Ranges:
    """In order, with those that overlap or touch made one."""
    ranges = Ranges(*map(np.concatenate, zip(*parts)))
    ranges = ranges.where(ranges.lowest <= ranges.highest)
    at, lowest, highest = ranges.where(np.lexsort((ranges.lowest, ranges.at)))
    # Each element gets a stretch of its own on one line.
    origin = at * _KEYS
    reached = np.maximum.accumulate(origin + highest)
    starts = np.ones(at.size, bool)
    starts[1:] = (origin + lowest)[1:] > reached[:-1] + 1
    return Ranges(at[starts], lowest[starts], (reached - origin)[np.roll(starts, -1)])


def _leaves_a_choice(ranges: Ranges, size: int) -> bool:
    return (ranges.highest - ranges.lowest + 1).sum() > size


def _by_element(ranges: Ranges, spec: OutputSpec) -> Allowed:
    keys = Keys(element_type(spec.dtype))
    is_first = np.diff(ranges.at, prepend=-1) > 0
    if is_first.sum() < math.prod(spec.shape):
        raise Inexpressible("an element has no allowed value")
    ranges = Ranges(ranges.at, keys.values(ranges.lowest), keys.values(ranges.highest))
    return Allowed(ranges.where(is_first), ranges.where(~is_first))
