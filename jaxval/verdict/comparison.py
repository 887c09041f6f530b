"""Compares whole outputs with the reference and its bound, a block at a time."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import EllipsisType

import numpy as np

from jaxval.bounds.codes import in_codes
from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model
from jaxval.bounds.sharpness import Sample, sampled
from jaxval.catalog import Operator
from jaxval.catalog.blocks import BLOCK_ELEMENTS
from jaxval.catalog.record.computation import enclosed
from jaxval.core.call import Call, OutputSpec, Shape
from jaxval.core.errors import UsageError
from jaxval.core.quantized import values_of
from jaxval.core.result import Grade
from jaxval.verdict.contract import Arrays
from jaxval.verdict.elements import NO_ELEMENT, BlockComparison, Element, compare_elements

Rounding = Callable[[Enclosure, OutputSpec], Enclosure]
Positions = tuple[range | np.ndarray, ...]
"""For each axis of the output, the indices that a block covers."""
Index = EllipsisType | tuple[slice | np.ndarray, ...]


@dataclass
class Comparison:
    """What the blocks of all the outputs show. Of several wrong outputs, it keeps the first."""

    worst: Element = NO_ELEMENT
    wrong: np.ndarray | None = None
    """A mask of the elements out of bounds, or None if there are none."""
    output: int = 0
    """Which of the outputs `worst` and `wrong` belong to."""
    saturated: bool = True
    rejecting_zeros: set[int] = field(default_factory=set)
    """The outputs in which all zeros would fail."""
    samples: dict[int, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    """By output, a few elements of each block, by which its bound is graded."""
    branches: tuple[Grade, ...] = ()
    can_draw: bool = False
    is_deep: bool = False

    @functools.cached_property
    def joined_samples(self) -> list[Sample]:
        """One for each output."""
        return list(map(Sample.joined, self.samples.values()))

    def add(self, block: BlockComparison, output: int, shape: Shape, at: Positions | None) -> None:
        if not block.zero_passes:
            self.rejecting_zeros.add(output)
        self.saturated &= block.saturated
        if self.wrong is not None and (block.wrong is None or output != self.output):
            return
        is_first_wrong = block.wrong is not None and self.wrong is None
        if is_first_wrong or block.worst.share > self.worst.share:
            index = tuple(int(p[i]) for p, i in zip(at, block.worst.at)) if at else block.worst.at
            self.worst, self.output = block.worst._replace(at=index), output
        if block.wrong is not None:
            self.wrong = np.zeros(shape, bool) if self.wrong is None else self.wrong
            self.wrong[block_index(at)] = block.wrong


@np.errstate(all="ignore")
def compare_outputs(
    operator: Operator,
    call: Call,
    outputs: Arrays,
    model: Model,
    rounding: Rounding | None = None,
    sample: bool = False,
) -> Comparison:
    """`outputs` have the right shapes and dtypes. `rounding` stands in for rounding to nearest."""
    specs, found = operator.output_specs(call), Comparison()
    for i, at, enclosure in block_enclosures(operator, call, outputs, model):
        spec, output = specs[i], outputs[i][block_index(at)]
        found.can_draw, found.is_deep = bool(enclosure.drawn), enclosure.is_deep
        enclosure = rounding(enclosure, spec) if rounding else enclosure
        found.add(compare_elements(output, enclosure, spec, model), i, spec.shape, at)
        if sample and found.wrong is None:
            found.samples[i].append(sampled(enclosure, output.shape, spec))
            found.branches += enclosure.branches
    return found


def block_enclosures(
    operator: Operator, call: Call, outputs: Arrays, model: Model
) -> Iterator[tuple[int, Positions | None, Enclosure]]:
    """Each with the number of its output, and the part of that which it is for."""
    specs = operator.output_specs(call)
    # An algorithm's bound is on the norm of the whole image, so it cannot be cut.
    is_whole = model.algorithm or len({output.shape for output in outputs}) > 1
    blocks = [(call, None)] if is_whole else output_blocks(operator, call, outputs[0].shape, None)
    is_finite = bool(model.steps) and all(np.isfinite(output).all() for output in outputs)
    for block, at in blocks:
        for i, enclosure in enumerate(enclosures(operator, block, specs, model, is_finite)):
            yield i, at, enclosure


def enclosures(
    operator: Operator,
    call: Call,
    specs: tuple[OutputSpec, ...],
    model: Model,
    for_finite_outputs: bool = False,
) -> list[Enclosure]:
    """What each output may hold before its last rounding, in units of codes if it has any."""
    if call.attrs.get("arithmetic"):
        codes = as_tuple(operator.reference(*call.inputs, **call.attrs))
        return [exactly(values_of(each)) for each in codes]
    reals = enclosed(operator.bound, call, specs, model, for_finite_outputs)
    return [in_codes(real, spec.affine) if spec.qinfo else real for real, spec in zip(reals, specs)]


@np.errstate(all="ignore")
def exact_output(operator: Operator, call: Call, model: Model, output: int = 0) -> np.ndarray:
    specs = operator.output_specs(call)
    value = enclosures(operator, call, specs, model, for_finite_outputs=True)[output].value
    return np.broadcast_to(value, specs[output].shape)


@np.errstate(all="ignore")
def relative_error(operator: Operator, call: Call, output: np.ndarray, model: Model) -> float:
    """The norm of the first output's error, over the norm of its exact value."""
    exact = exact_output(operator, call, model)
    return float(np.linalg.norm(output.astype(np.float64) - exact) / np.linalg.norm(exact))


def is_valid(operator: Operator, call: Call) -> bool:
    """Whether the operator still defines a call whose attributes or inputs have been changed."""
    try:
        operator.check(call.shapes, call.attrs)
        operator.check_values(call)
    except UsageError:
        return False
    return True


def as_tuple[T](value: T | tuple[T, ...]) -> tuple[T, ...]:
    return value if isinstance(value, tuple) else (value,)


def output_blocks(
    operator: Operator, call: Call, shape: Shape, at: Positions | None
) -> Iterator[tuple[Call, Positions | None]]:
    """Cuts `call`, which gives the part `at` of the output, until each piece is small enough."""
    positions = at or tuple(map(range, shape))
    pieces = (call.elements + math.prod(map(len, positions))) // BLOCK_ELEMENTS
    parts = list(operator.split(call, pieces)) if pieces > 1 else []
    if len(parts) < 2:
        yield call, at
        return
    for part, axis, chosen in parts:
        along = positions[axis]
        if isinstance(chosen, slice):
            narrowed = along[chosen]
        else:  # a range cannot be indexed by an array, and may be too long to turn into one
            narrowed = along.start + chosen if isinstance(along, range) else along[chosen]
        inner = (*positions[:axis], narrowed, *positions[axis + 1 :])
        yield from output_blocks(operator, part, shape, inner)


def block_index(at: Positions | None) -> Index:
    if at is None:
        return ...
    return tuple(slice(p.start, p.stop) if isinstance(p, range) else p for p in at)
