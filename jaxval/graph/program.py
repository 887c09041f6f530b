"""A traced function as a flat list of steps, and the loop that runs one."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxval.core.call import Shape
from jaxval.core.dtypes import FloatFormat, float_format, is_float

T = TypeVar("T")
# The reference is itself float64, so a float64 step is granted a few bits for the two of them.
_FLOAT64_PRECISION = 50


class Slot(NamedTuple):
    """A tensor that a program holds."""

    number: int
    shape: Shape
    dtype: np.dtype[Any]


@dataclass(eq=False)
class Step:
    name: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    params: dict[str, Any]
    source: str = ""
    primitive: Any = None
    bodies: tuple["Program", ...] = ()
    """The branches of a `cond`, the test and body of a `while`, the body of a `scan`."""
    scaled: FloatFormat | None = None
    """For a sum: the format in which a kernel may scale its terms instead of its result."""
    scales_exactly: bool = False
    """For a sum: it is scaled by powers of two alone, so exact terms stay exact."""
    regrouped: float = 0.0
    """For an addition: the share of its operands that another grouping may lose."""
    terms: tuple[int, ...] = (1, 1)
    """For an addition: how many terms have been summed into each operand."""
    is_stored: bool = False
    """For a cast: other steps read its result, and it is returned or taken apart into bits."""
    has_effects: bool = False
    """It does more than give results, as a write to a reference does, so it is never dropped."""

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.outputs[0].dtype

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def format(self) -> FloatFormat:
        return format_of(self.dtype)


def summed_terms(step: Step) -> int:
    """How many terms go into each output of a sum, a product of matrices or a convolution."""
    if step.name == "reduce_sum":
        return math.prod(step.inputs[0].shape[axis] for axis in step.params["axes"])
    if step.name == "dot_general":
        axes = step.params["dimension_numbers"][0][0]
        return math.prod(step.inputs[0].shape[axis] for axis in axes)
    if step.name == "conv_general_dilated":
        axes = step.params["dimension_numbers"].rhs_spec[1:]
        return math.prod(step.inputs[1].shape[axis] for axis in axes)
    return 1


@dataclass(eq=False)
class Program:
    inputs: tuple[Slot, ...] = ()
    constants: dict[Slot, np.ndarray] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: tuple[Slot, ...] = ()

    def all_steps(self) -> Iterator[Step]:
        """Those of its loops and branches too."""
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.all_steps()

    def broadcast(self, shape: Shape) -> "Program":
        """A program on scalars, applied to each element of tensors of `shape`."""
        steps = [
            replace(step, outputs=tuple(slot._replace(shape=shape) for slot in step.outputs))
            for step in self.steps
        ]
        return replace(self, steps=steps)

    def run(
        self,
        inputs: Sequence[T],
        constant: Callable[[np.ndarray], T],
        apply: Callable[[Step, list[T]], Sequence[T]],
    ) -> list[T]:
        """Each tensor is let go of after the last step that reads it."""
        held = {slot.number: constant(array) for slot, array in self.constants.items()}
        held.update(zip((slot.number for slot in self.inputs), inputs, strict=True))
        for step, spent in zip(self.steps, self._spent):
            results = apply(step, [held[slot.number] for slot in step.inputs])
            held.update(zip((slot.number for slot in step.outputs), results, strict=True))
            for number in spent:
                del held[number]
        return [held[slot.number] for slot in self.outputs]

    @functools.cached_property
    def _spent(self) -> list[set[int]]:
        later, spent = {slot.number for slot in self.outputs}, []
        for step in reversed(self.steps):
            spent.append({slot.number for slot in (*step.inputs, *step.outputs)} - later)
            later |= spent[-1]
        return spent[::-1]


@functools.cache
def format_of(dtype: np.dtype[Any]) -> FloatFormat:
    format = float_format(dtype)
    return replace(format, precision=min(format.precision, _FLOAT64_PRECISION))
