"""A program as a frozen list of steps, and the loop that runs one."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxval.core.call import Shape
from jaxval.core.dtypes import FloatFormat, float_format, is_float

Params = Mapping[str, Any]
"""Hashable values that need no library but NumPy. `vocabulary` lists them for each step."""

# The reference is itself float64, so a float64 step is granted a few bits for the two of them.
_FLOAT64_PRECISION = 50


class Slot(NamedTuple):
    """A tensor that a graph holds. No other in the graph or in its bodies has its `number`."""

    number: int
    shape: Shape
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    params: Params = field(default_factory=dict)
    bodies: tuple["Graph", ...] = ()
    """The branches of a `cond`, the test and body of a `while`, the body of a `scan`."""
    source: str = ""
    """The line of the user's code that it comes from."""
    rounding: FloatFormat | None = None
    """The format to which a trade lets its result be rounded, if that is not its dtype's."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "params", MappingProxyType(dict(self.params)))

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.outputs[0].dtype

    @functools.cached_property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @functools.cached_property
    def format(self) -> FloatFormat:
        return self.rounding or format_of(self.dtype)


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Slot, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Slot, ...]
    constants: Mapping[Slot, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "constants", MappingProxyType(dict(self.constants)))

    def all_steps(self) -> Iterator[Step]:
        """Those of its loops and branches too."""
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.all_steps()

    def maker(self, slot: Slot, through: Sequence[str] = ()) -> Step | None:
        """The step that gives `slot`, passing back over steps of the names `through`."""
        step = self._makers.get(slot)
        return self.maker(step.inputs[0], through) if step and step.name in through else step

    def readers(
        self, slot: Slot, through: Sequence[str] = ()
    ) -> Iterator[tuple[Step | None, Slot]]:
        """Each step that reads `slot`, passing on over those of the names `through`.

        Each comes with the slot that it reads. None stands for the graph's caller.
        """
        for step in self._readers.get(slot, ()):
            if step and step.name in through:
                yield from self.readers(step.outputs[0], through)
            else:
                yield step, slot

    def broadcast(self, shape: Shape) -> "Graph":
        """A graph on scalars, applied to each element of tensors of `shape`."""
        steps = (
            replace(step, outputs=tuple(slot._replace(shape=shape) for slot in step.outputs))
            for step in self.steps
        )
        return replace(self, steps=tuple(steps))

    def run[T](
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
    def largest(self) -> int:
        """The size of its largest tensor."""
        slots = (*self.inputs, *(slot for step in self.all_steps() for slot in step.outputs))
        return max((math.prod(slot.shape) for slot in slots), default=0)

    @functools.cached_property
    def most_elements_held(self) -> int:
        """By `run` at any one time, in the results of steps. A view counts as a copy."""
        sizes: dict[int, int] = {}
        held = most = 0
        for step, spent in zip(self.steps, self._spent):
            sizes |= {slot.number: math.prod(slot.shape) for slot in step.outputs}
            held += sum(sizes[slot.number] for slot in step.outputs)
            most = max(most, held + sum(body.most_elements_held for body in step.bodies))
            held -= sum(sizes.get(number, 0) for number in spent)
        return most

    @functools.cached_property
    def _makers(self) -> dict[Slot, Step]:
        return {slot: step for step in self.steps for slot in step.outputs}

    @functools.cached_property
    def _readers(self) -> dict[Slot, list[Step | None]]:
        readers: dict[Slot, list[Step | None]] = {slot: [None] for slot in self.outputs}
        for step in self.steps:
            for slot in step.inputs:
                readers.setdefault(slot, []).append(step)
        return readers

    @functools.cached_property
    def _spent(self) -> list[set[int]]:
        later, spent = {slot.number for slot in self.outputs}, []
        for step in reversed(self.steps):
            spent.append({slot.number for slot in (*step.inputs, *step.outputs)} - later)
            later |= spent[-1]
        return spent[::-1]


@functools.cache
def format_of(dtype: np.dtype) -> FloatFormat:
    format = float_format(dtype)
    return replace(format, precision=min(format.precision, _FLOAT64_PRECISION))
