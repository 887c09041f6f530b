"""Holds a whole output against the reference and its bound, a block at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxval.bounds.codes import in_codes
from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model
from jaxval.bounds.sharpness import Sample, sampled
from jaxval.catalog import Operator
from jaxval.catalog.blocks import BLOCK_ELEMENTS
from jaxval.core.call import Call, OutputSpec
from jaxval.core.quantized import values_of
from jaxval.core.result import Grade
from jaxval.verdict.elements import Assessment, Element, assess

Arrays = tuple[np.ndarray, ...]
Rounding = Callable[[Enclosure, OutputSpec], Enclosure]
Positions = tuple[Any, ...]
"""For each axis of the output, the range or the array of the indices that a block covers."""


@dataclass
class Finding:
    worst: Element = field(default_factory=lambda: Element(0.0, (), 0.0, 0.0, 0.0))
    output: int = 0
    """Which of the outputs `worst` and `wrong` belong to."""
    wrong: np.ndarray | None = None
    saturated: bool = True
    telling: set[int] = field(default_factory=set)
    """The outputs in which zeros would not pass."""
    samples: dict[int, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    """By output, a few elements of each block, by which its bound is graded."""
    branches: tuple[Grade, ...] = ()

    def add(
        self, part: Assessment, output: int, shape: tuple[int, ...], at: Positions | None
    ) -> None:
        self.telling |= set() if part.zero_passes else {output}
        self.saturated &= part.saturated
        if self.wrong is not None and (part.wrong is None or output != self.output):
            return
        is_first_wrong = part.wrong is not None and self.wrong is None
        if is_first_wrong or part.worst.share > self.worst.share:
            index = tuple(int(p[i]) for p, i in zip(at, part.worst.at)) if at else part.worst.at
            self.worst, self.output = part.worst._replace(at=index), output
        if part.wrong is not None:
            self.wrong = np.zeros(shape, bool) if self.wrong is None else self.wrong
            self.wrong[_index(at)] = part.wrong


@np.errstate(all="ignore")
def examine(
    operator: Operator,
    call: Call,
    outputs: Arrays,
    model: Model,
    rounding: Rounding | None = None,
    sample: bool = False,
) -> Finding:
    """`outputs` have the right shapes and dtypes. `rounding` stands in for rounding to nearest."""
    specs = operator.output_specs(call)
    finding = Finding()
    # A norm-wise bound belongs to the whole image, so it cannot be cut.
    whole = model.algorithm or len({output.shape for output in outputs}) > 1
    blocks = [(call, None)] if whole else _blocks(operator, call, outputs[0].shape, None)
    for block, at in blocks:
        for i, (enclosure, spec) in enumerate(
            zip(enclosures(operator, block, specs, model), specs)
        ):
            enclosure = rounding(enclosure, spec) if rounding else enclosure
            output = outputs[i][_index(at)]
            finding.add(assess(output, enclosure, spec, model), i, spec.shape, at)
            if sample and finding.wrong is None:
                finding.samples[i].append(sampled(enclosure, output.shape, spec))
                finding.branches += enclosure.branches
    return finding


def enclosures(
    operator: Operator, call: Call, specs: tuple[OutputSpec, ...], model: Model
) -> list[Enclosure]:
    """What each output may hold before its last rounding, in units of codes if it has any."""
    if call.attrs.get("arithmetic"):
        codes = as_tuple(operator.reference(*call.inputs, **call.attrs))
        return [exactly(values_of(each)) for each in codes]
    reals = as_tuple(operator.bound(call, model))
    return [in_codes(real, spec.affine) if spec.qinfo else real for real, spec in zip(reals, specs)]


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def blocks_of(operator: Operator, call: Call, shape: tuple[int, ...]) -> Iterator[tuple[Call, Any]]:
    """Smaller calls, each with the index of its part in the output of `shape`."""
    return ((block, _index(at)) for block, at in _blocks(operator, call, shape, None))


def _blocks(
    operator: Operator, call: Call, shape: tuple[int, ...], at: Positions | None
) -> Iterator[tuple[Call, Positions | None]]:
    positions = at or tuple(map(range, shape))
    pieces = (call.elements + math.prod(map(len, positions))) // BLOCK_ELEMENTS
    parts = list(operator.split(call, pieces)) if pieces > 1 else []
    if len(parts) < 2:
        yield call, at
        return
    for part, axis, chosen in parts:
        along = positions[axis]
        is_listed = isinstance(along, range) and not isinstance(chosen, slice)
        narrowed = along.start + chosen if is_listed else along[chosen]
        yield from _blocks(
            operator, part, shape, (*positions[:axis], narrowed, *positions[axis + 1 :])
        )


def _index(at: Positions | None) -> Any:
    if at is None:
        return ...
    return tuple(slice(p.start, p.stop) if isinstance(p, range) else p for p in at)
