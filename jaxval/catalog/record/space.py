"""The programs and the fills that a kernel of an operator is tested on, and their wording."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from jaxval.cases.draw import Request
from jaxval.cases.generate import filled_alike
from jaxval.cases.registry import find, float_form, meaning
from jaxval.catalog.record.contract import Contract
from jaxval.core.attributes import Attrs, AttrValue
from jaxval.core.call import Shapes
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import HostTensor

Arranged = tuple[Shapes, Attrs]
"""The input shapes and the attributes of a program."""
Arrange = Callable[[Any, Attrs, frozenset[str]], Arranged]

_USUAL_SHAPES = ((2, 3, 5, 7), (4099,), (259, 263), (1,), (3, 261, 5), (2, 8, 16, 32))


class Sketch(NamedTuple):
    """A program before the user's pins are applied."""

    sizes: Any
    """Whatever the record's `arrange` reads. By default, the shapes of the inputs."""
    attrs: Mapping[str, AttrValue] = {}
    needs: str = ""
    """What a user's kernel must opt in to, to be given this: `empty` or `per_channel`."""
    fills: tuple[str, ...] = ()
    """The only fills worth running, if not all are."""
    exhaustive: bool = False
    """Whether it gets every one of its `fills`, however large it is."""

    def with_attrs(self, **attrs: AttrValue) -> "Sketch":
        return self._replace(attrs={**self.attrs, **attrs})

    def without(self, *names: str) -> "Sketch":
        return self._replace(attrs={n: v for n, v in self.attrs.items() if n not in names})


@dataclass(frozen=True)
class FillsByType:
    """A record's `fills`, where they depend on nothing but the element type."""

    floats: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()
    integers: tuple[str, ...] = ("uniform", "limits", "small")

    def __call__(self, dtype: str, attrs: Attrs) -> tuple[str, ...]:
        type = element_type(dtype)
        if type.is_quantized:
            return self.codes
        return self.floats if type.is_float else self.integers


_USUAL_FILLS = FillsByType(
    ("normal", "integers", "positive", "sparse", "offset", "span", "ties", "near_one"),
    ("uniform", "centered", "ties", "saturating", "same", "narrow"),
)


def _usual_sketches(inputs: int = 1) -> list[Sketch]:
    return [Sketch((shape,) * inputs) for shape in _USUAL_SHAPES]


@dataclass(frozen=True, kw_only=True, eq=False)
class CaseSpace(Contract):
    sketches: Callable[[], Iterable[Sketch]] = _usual_sketches
    """The programs that every kernel gets. By default, all of a program's inputs have one shape."""
    variations: Callable[[Random], Iterable[Sketch]] = lambda random: ()
    """Extra programs, for kernels that compile nothing. `full` draws them several times."""
    arrange: Arrange = lambda sizes, attrs, fixed: (sizes, attrs)
    """Input shapes for a sketch's sizes, mending any attribute that is not `fixed`."""
    growth: Callable[[Shapes, Attrs], Shapes] | None = None
    """For dynamic shapes, the step by which each axis may grow. Zero keeps it fixed."""
    runtime: tuple[str, ...] = ()
    """The attributes that `<name>_runtime` takes as int32 tensors."""

    fills: Callable[[str, Attrs], tuple[str, ...]] = _USUAL_FILLS
    """For a dtype, the most telling first: large programs get only a few."""
    inputs: Callable[[Request], tuple[HostTensor, ...]] = filled_alike
    """Makes the inputs of a case. By default, each of them gets the fill."""
    terms: Callable[[Shapes, Attrs], int] = lambda shapes, attrs: 1
    """The most elements of the first input that go into one output."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sketches is _usual_sketches:
            usual = functools.partial(_usual_sketches, len(self.input_parameters))
            object.__setattr__(self, "sketches", usual)

    def fills_of(self, sketch: Sketch, dtype: str, attrs: Attrs) -> list[str]:
        """The names of the fills that are worth running on a program, the most telling first."""
        names = sketch.fills if sketch.exhaustive else self.fills(dtype, attrs)
        # An operator that makes its own inputs may have fills of its own too.
        if self.inputs is filled_alike:
            for name in names:
                if not find(name).pair and element_type(dtype).is_float:
                    float_form(name, dtype)
        # If pins leave none of the sketch's fills, run all of the operator's.
        return [name for name in names if name in sketch.fills] or list(names)


@dataclass(frozen=True, kw_only=True, eq=False)
class Wording(Contract):
    describe_fill: Callable[[str, Shapes, str], str] = lambda fill, _, dtype: meaning(fill, dtype)
    """Takes the name of a fill, the shapes and the dtype."""
    describe_sizes: Callable[[Shapes], str] = lambda shapes: ""
    """The size of each dimension that has a name."""
    input_labels: tuple[str, ...] = ()
    """The names of the inputs, if they are not those in the signature."""

    def input_name(self, position: int) -> str:
        """What messages and reports call an input."""
        labels = self.input_labels
        return labels[position] if position < len(labels) else super().input_name(position)
