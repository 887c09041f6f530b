"""What a rule knows besides its step and its operands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxval.bounds.model import Model
from jaxval.bounds.sums import Scaling
from jaxval.graph.program import Step


class Leeway(NamedTuple):
    """How a right kernel may depart from one step, given the steps around it."""

    scaling: Scaling | None = None
    """The result is multiplied or divided later, which a kernel may do to the operands."""
    regrouped: float = 0.0
    """The result is added to later, by an addition of this unit roundoff."""
    terms: tuple[int, ...] = (1, 1)
    """How many terms have been summed into each operand."""
    is_stored: bool = False
    """For a cast: other steps read its result, and it is returned or taken apart into bits."""
    is_last: bool = False
    """The result is returned, with no arithmetic on the way."""
    is_first: bool = False
    """The operands are inputs or constants, with no arithmetic on the way."""
    is_on_float8: bool = False
    """The operands are float8 values, at most widened and scaled."""
    repeats: tuple[bool, ...] = ()
    """Whether each operand is broadcast."""


@dataclass(frozen=True)
class Context:
    model: Model = field(default_factory=Model)
    headroom: float = 1.0
    """An intermediate within this factor of overflow may overflow in a rearranged kernel."""
    open_ties: bool = False
    """Whether an exact tie may go either way, as a derivative at a kink may."""
    half_sums: bool = True
    """Whether a reduction written in a half type may accumulate in it."""
    grades_branches: bool = False
    """Whether to tell, for each term of a sum, if a kernel that dropped it would show."""
    draws: bool = True
    """Whether the second judge may have draws."""

    # The evaluation sets these itself.
    leeways: Mapping[int, Leeway] = field(default_factory=dict)
    saturates: bool = False
    """Whether a format with no infinity holds an overflow as its largest value, or as NaN."""

    @property
    def is_fast_math(self) -> bool:
        return "fast-math" in self.model.allow

    @property
    def allows_any_ties(self) -> bool:
        return "any-ties" in self.model.allow

    def leeway(self, step: Step) -> Leeway:
        return self.leeways[step.outputs[0].number]
