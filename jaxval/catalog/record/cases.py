"""The programs and the fills that a kernel of an operator is tested on, and their wording."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jaxval.cases import sizes
from jaxval.cases.draw import Request
from jaxval.cases.generate import filled_alike
from jaxval.cases.registry import find, float_form, meaning
from jaxval.cases.space import Space
from jaxval.catalog.record.contract import Contract
from jaxval.core.attributes import Attrs
from jaxval.core.call import Shapes
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import HostTensor

_OF_ONE_SHAPE = Space(lambda point: (sizes.shape_around(point),), sizes.ELEMENTWISE)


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


@dataclass(frozen=True, kw_only=True, eq=False)
class CaseSpace(Contract):
    space: Space = _OF_ONE_SHAPE
    """What varies between programs. By default, all of a program's inputs have one shape."""
    completed: Callable[[Shapes], Shapes] = lambda shapes: shapes
    """Adds the shapes of any inputs that follow from the others, such as cotangents."""
    is_scaled_up: Callable[[Shapes, Shapes, Attrs, int], bool] = lambda *arguments: True
    """Whether it takes the same steps at the second shapes, which have so many times the rows."""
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

    more_work: Callable[[Shapes, Attrs], float] = lambda shapes, attrs: 0
    """What judging a case costs beyond its inputs and its output, counted in elements."""
    fills_at: Callable[[Shapes, Attrs], Sequence[str]] | None = None
    """In place of `fills`, if they depend on the shapes."""
    left_out: Callable[[], Iterable[str]] = tuple
    """What it has found that no case can try, in words."""

    strides: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """By position, those of the inputs that always come as one view, counted in elements."""
    mutable_inputs: frozenset[int] = frozenset()
    """The positions of the inputs that a kernel updates in place."""
    given_inputs: frozenset[int] = frozenset()
    """The positions of those whose values the user has made, so that others may not be valid."""
    drawn_inputs: frozenset[int] = frozenset()
    """Those of them that a `draw` has made to a rule, which shrinking would break."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.space is _OF_ONE_SHAPE and (count := len(self.input_parameters)) > 1:
            alike = Space(lambda point: _OF_ONE_SHAPE.shapes(point) * count, sizes.ELEMENTWISE)
            object.__setattr__(self, "space", alike)

    def fills_of(self, dtype: str, shapes: Shapes, attrs: Attrs) -> Sequence[str]:
        """The names of the fills that are worth running on a program, the most telling first."""
        names = self.fills_at(shapes, attrs) if self.fills_at else self.fills(dtype, attrs)
        # An operator that makes its own inputs may have fills of its own too.
        if self.inputs is filled_alike:
            for name in names:
                if not find(name).pair and element_type(dtype).is_float:
                    float_form(name, dtype)
        return names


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
