"""A space of programs: the factors that may vary, and the classes that each falls into."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxval.core.attributes import Attrs
from jaxval.core.call import Shapes
from jaxval.core.encoding import compact
from jaxval.core.errors import require

_SMALL_SIZE = 32
Rule = Callable[["Point"], Any]
"""Stands for a value that depends on other factors."""


@dataclass(frozen=True, eq=False)
class Class:
    """Values that a kernel is likely to treat alike. Programs take them in turn."""

    label: str
    values: tuple[Any, ...]
    """Each is a plain value or a `Rule`."""
    programs: int = 1
    """How many programs it needs, whatever else they hold."""
    needs: str = ""
    """What a user's kernel must opt in to, to be given it: `empty` or `per_channel`."""
    variant: str = ""
    """A word for the record's `inputs`, and for the id of the case."""
    is_least: bool = False
    """Whether its factor takes it when other factors need the room."""
    is_apart: bool = False
    """Whether it would hide what other classes show, and so counts for none of them."""
    is_for_floats: bool = False
    """Whether no other dtype can take it."""
    goes_together: bool = False
    """Whether one program gives it to all the factors that have it."""

    @functools.cached_property
    def smallest(self) -> int | None:
        """The place of its smallest value, if it is a class of large sizes."""
        are_large = all(type(value) is int and value > _SMALL_SIZE for value in self.values)
        return self.values.index(min(self.values)) if are_large else None


def one(value: Any, label: str = "", **traits: Any) -> Class:
    return Class(label or compact(value), (value,), **traits)


def among(label: str, *values: Any, **traits: Any) -> Class:
    """A class for which any one of the values stands."""
    return Class(label, values, **traits)


def each(label: str, *values: Any) -> Class:
    """A class whose every value is tried."""
    return Class(label, values, programs=len(values))


def equal_to(factor: str) -> Class:
    return one(lambda point: point[factor], f"as {factor}")


def only_with(factor: str, wanted: Any, *values: Any, **traits: Any) -> list[Class]:
    """A class for each of the `values`, which mean nothing unless `factor` is as `wanted`."""

    def checked(value: Any, point: "Point") -> Any:
        require(point[factor] == wanted, f"{value!r} is only for {factor}={wanted!r}")
        return value

    return [one(functools.partial(checked, value), compact(value), **traits) for value in values]


FLAG = (False, True)
ABSENT = one(None, "absent")
OPTIONAL = (one(True, "given"), ABSENT)
"""For a factor that has the name of an optional input."""


class Space:
    """The programs that an operator is tested on.

    Args:
        shapes: gives the input shapes, from a mapping that has the value of each factor.
        factors: for each, a tuple of classes or plain values, the commonest first. One that is
            named after an attribute sets it.
        paths: the factors by which kernels choose a path. Every triple of these is covered.
        typical: the classes of a real model's programs, where those are not the usual ones.
        work: estimates the cost of a program, if its shapes cannot be checked cheaply.
        layers: the commonest layers of real models, for which kernels have code of their own.
            Each gives the label of a class for some factors, and is tried with each attribute.
    """

    def __init__(
        self,
        shapes: Callable[["Point"], Shapes],
        factors: Mapping[str, tuple[Any, ...]] | None = None,
        paths: tuple[str, ...] = (),
        typical: Mapping[str, Class] | None = None,
        work: Callable[["Point"], float] | None = None,
        layers: Sequence[Mapping[str, str]] = (),
    ) -> None:
        self.layers = layers
        self.shapes, self.paths, self.typical, self.work = shapes, paths, typical or {}, work
        self.factors = {
            name: tuple(item if isinstance(item, Class) else one(item) for item in items)
            for name, items in (factors or {}).items()
        }


class Point(dict[str, Any]):
    """The values of one program. It holds only those that have been read, and so matter."""

    def __init__(self, choice: Callable[[str], tuple[Class, int]], fixed: Attrs) -> None:
        self._choice, self.fixed = choice, fixed
        """`fixed` has the attributes that no factor varies: the pins and some defaults."""

    def __missing__(self, factor: str) -> Any:
        if factor in self.fixed:
            return self.fixed[factor]
        chosen, turn = self._choice(factor)
        value = chosen.values[turn % len(chosen.values)]
        self[factor] = value(self) if callable(value) else value
        return self[factor]

    def turn(self, factor: str) -> int:
        """A number that grows with each program in which `factor` has its present class."""
        return self._choice(factor)[1]
