"""What a judge finds in one block, and what the blocks of a call show together."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxval.bounds.grid import Array
from jaxval.bounds.sharpness import Sample
from jaxval.core.boxes import Box
from jaxval.core.call import Shape
from jaxval.core.result import Grade
from jaxval.verdict.blocks import Block, Positions, block_index
from jaxval.verdict.elements import NO_ELEMENT, BlockComparison, Element


class Finding(NamedTuple):
    output: int
    at: Positions | None
    comparison: BlockComparison | None
    """None if the judge has no opinion."""
    sample: Sample | None = None
    branches: tuple[Grade, ...] = ()
    can_draw: bool = False
    is_deep: bool = False
    ratio: float = 0.0
    """For the second judge: the norm of the error over that of a draw's."""
    draws: int = 0

    @property
    def is_wrong(self) -> bool:
        return self.comparison is not None and self.comparison.wrong is not None

    def share(self) -> float:
        return self.comparison.worst.share if self.comparison else 0.0

    def position(self) -> Shape:
        """Of its worst element, in the whole output."""
        assert self.comparison
        index = self.comparison.worst.at
        return tuple(int(line[i]) for line, i in zip(self.at, index)) if self.at else index

    def wrong_box(self) -> Box:
        """The least that holds its wrong elements, in the whole output."""
        assert self.comparison and self.comparison.wrong is not None and self.at is not None
        wrong, axes = self.comparison.wrong, set(range(len(self.at)))
        hits = (np.flatnonzero(wrong.any(tuple(axes - {axis}))) for axis in axes)
        return tuple(range(line[hit[0]], line[hit[-1]] + 1) for line, hit in zip(self.at, hits))

    def without_worst(self) -> "Finding":
        return self._replace(
            comparison=self.comparison and self.comparison._replace(worst=NO_ELEMENT)
        )


Examine = Callable[[Block, Array], Finding]
"""Takes a block, and what the kernel gave there."""


@dataclass
class Comparison:
    """Of several wrong outputs, it keeps the first."""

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

    def add(self, finding: Finding, shape: Shape) -> None:
        """`shape` is that of its whole output."""
        block, output = finding.comparison, finding.output
        assert block
        self.can_draw, self.is_deep = finding.can_draw, finding.is_deep
        self.branches += finding.branches
        if finding.sample:
            self.samples[output].append(finding.sample)
        if not block.zero_passes:
            self.rejecting_zeros.add(output)
        self.saturated &= block.saturated
        if self.wrong is not None and (block.wrong is None or output != self.output):
            return
        is_first_wrong = block.wrong is not None and self.wrong is None
        if is_first_wrong or block.worst.share > self.worst.share:
            self.worst, self.output = block.worst._replace(at=finding.position()), output
        if block.wrong is not None:
            self.wrong = np.zeros(shape, bool) if self.wrong is None else self.wrong
            self.wrong[block_index(finding.at)] |= block.wrong
