"""Cuts the outputs of a call into blocks, each with the means to bound it and to draw it."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from random import Random
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from jaxval.bounds.codes import in_codes
from jaxval.bounds.enclosure import Drawing, Enclosure, exactly
from jaxval.bounds.model import STEP_FORMATS, Model
from jaxval.catalog import Operator
from jaxval.catalog.blocks import BLOCK_ELEMENTS
from jaxval.catalog.record.computation import enclosed, without_new_overflows
from jaxval.core.accelerator import Accelerator
from jaxval.core.boxes import Box
from jaxval.core.call import Call, OutputSpec, Shape
from jaxval.core.dtypes import CODE_TYPES
from jaxval.core.quantized import values_of
from jaxval.graph.instance import Instance
from jaxval.graph.tiling import Part

Positions = tuple[range | np.ndarray, ...]
"""For each axis of the output, the indices that a block covers."""
Index = EllipsisType | tuple[slice | np.ndarray | EllipsisType, ...]


class Block(NamedTuple):
    output: int
    at: Positions | None
    """None is the whole output."""
    enclosure: Callable[[], Enclosure]
    drawing: Callable[[], Drawing]
    is_graded: bool = True
    """A spot that NumPy judges again is not."""

    @property
    def shift(self) -> float:
        """For its sample. With a few elements from each block, they must not be the same few."""
        corner = [int(line[0]) for line in self.at or () if len(line)]
        return Random(str(corner)).random() if any(corner) else 0.0


Batch = Callable[[], list[Block]]
"""Makes blocks that are computed together. Their memory is free once they are dropped."""


@dataclass(frozen=True)
class SpecBlocks:
    """The blocks of a call of a spec."""

    instance: Instance
    specs: tuple[OutputSpec, ...]
    untraded: Instance | None = None
    """Without its `-steps` trades, which excuse no NaN and no infinity."""

    @classmethod
    def of(
        cls, operator: Operator, call: Call, model: Model, is_finite: bool
    ) -> "SpecBlocks | None":
        """None unless the operator is a graph. `is_finite` is as in `enclosures`."""
        if operator.instance is None:
            return None
        is_needed = model.steps and not is_finite
        untraded = operator.instance(call, model.without(STEP_FORMATS)) if is_needed else None
        instance = operator.instance(call, model)
        if not instance.can_be_cut:
            return None
        return cls(instance, operator.output_specs(call), untraded)

    @property
    def parts(self) -> list[Part]:
        return self.instance.bounds.tiling.tiles

    def block(self, part: Part) -> Block:
        def enclosure() -> Enclosure:
            found = self.instance.bounds.enclosure(part)
            if self.untraded:
                narrow = self.untraded.bounds.enclosure(part)
                found = without_new_overflows(found, narrow, self.specs[part.output])
            return replace(found, **drawing()._asdict())

        drawing = functools.cache(functools.partial(self.instance.draws.drawing, part))
        return Block(
            part.output, part.box, functools.cache(enclosure), drawing, not part.is_on_host
        )

    def from_the_inputs(self, output: int, box: Box) -> Block:
        """A block that NumPy computes from end to end."""
        instance, untraded = (x and x.narrowed(output, box) for x in (self.instance, self.untraded))
        assert instance
        whole = SpecBlocks(instance, self.specs[output:], untraded).block(Part(0))
        return whole._replace(output=output, at=box)

    def on(self, accelerator: Accelerator) -> "SpecBlocks":
        untraded = self.untraded and replace(self.untraded, accelerator=accelerator)
        return SpecBlocks(replace(self.instance, accelerator=accelerator), self.specs, untraded)


def split_blocks(operator: Operator, call: Call, model: Model, is_finite: bool) -> list[Batch]:
    """As the operator's record cuts a call."""
    specs = operator.output_specs(call)
    # An algorithm's bound is on the norm of the whole image, so it cannot be cut.
    is_whole = model.algorithm or len({spec.shape for spec in specs}) > 1

    def blocks(part: Call, at: Positions | None) -> list[Block]:
        found = functools.cache(lambda: enclosures(operator, part, specs, model, is_finite))

        def block(i: int) -> Block:
            where = operator.patches[i] if operator.patches else at
            return Block(i, where, lambda: found()[i], lambda: found()[i].drawing)

        return list(map(block, range(len(specs))))

    parts = [(call, None)] if is_whole else output_blocks(operator, call, specs[0].shape, None)
    return [functools.partial(blocks, *each) for each in parts]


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
    # Under a scale for each block, a bound is in codes already.
    return [
        in_codes(real, spec.affine) if spec.qinfo and spec.dtype in CODE_TYPES else real
        for real, spec in zip(reals, specs)
    ]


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
    return *(slice(p.start, p.stop) if isinstance(p, range) else p for p in at), ...
