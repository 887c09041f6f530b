"""From an operator's space to the shapes and attributes that one kernel gets."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from jaxval.cases.covering import Covering, Effort
from jaxval.cases.space import ABSENT, Class, Point, Space
from jaxval.catalog.record import Attrs, Shapes
from jaxval.catalog.record.cases import CaseSpace
from jaxval.core.encoding import compact
from jaxval.core.errors import UsageError, require
from jaxval.suites.scope import Scope
from jaxval.targets.interface import Interface

OWN = Effort(strength=1, programs=0, alone=0, room=4e3, largest=3.95e5, total=0)
"""With a whole catalogue to cover, `quick` gives our own operators each class once."""
COMPILED = Effort(strength=2, programs=48, alone=0, room=2e4, largest=8e5, total=2e6)
CALLED = Effort(strength=2, programs=400, alone=120, room=4e3, largest=8e5, total=1.2e6)
_COMPILED_IN_FULL = Effort(strength=2, programs=120, alone=30, room=3e4, largest=4e6, total=1e7)
_CALLED_IN_FULL = Effort(strength=3, programs=1200, alone=400, room=1e4, largest=4e6, total=2e7)
# Given shapes get as many sets of attributes as fit in this much work, and at most so many.
_WORK_ON_GIVEN_SHAPES, _MOST_ON_GIVEN_SHAPES = 1e6, 24


class Sketch(NamedTuple):
    """A valid program, but for its dtype."""

    shapes: Shapes
    attrs: Attrs
    classes: dict[str, Class]
    work: float
    is_core: bool = True
    """Whether `quick` has it too."""
    values: Mapping[str, object] = MappingProxyType({})
    """Of the factors."""

    @property
    def needs(self) -> set[str]:
        return {each.needs for each in self.classes.values() if each.needs}

    @property
    def variants(self) -> tuple[str, ...]:
        return tuple(each.variant for each in self.classes.values() if each.variant)

    @property
    def traits(self) -> list[tuple[str, object]]:
        """Its classes. Where every value of a class is tried, each counts for itself."""
        return [
            (name, self.attrs.get(name, self.values.get(name)) if each.programs > 1 else each)
            for name, each in self.classes.items()
        ]


@dataclass(frozen=True)
class Sketcher:
    operator: CaseSpace
    interface: Interface
    scope: Scope
    has_channels: bool
    """Whether the dtypes in question can have a scale for each channel."""

    def sketches(self) -> list[Sketch]:
        """They depend on the operator and on what the kernel takes, and never on the seed."""
        if self.scope.shapes:
            return [each for shapes in self.scope.shapes for each in self._at(shapes)]
        is_compiled = self.interface.arrays == "jax"
        quick = OWN if self.interface.own else COMPILED if is_compiled else CALLED
        found = list(self._covering(quick, 0))
        for turn in range(self.scope.size if self.scope.suite == "full" else 0):
            more = self._covering(_COMPILED_IN_FULL if is_compiled else _CALLED_IN_FULL, turn + 1)
            found += (sketch._replace(is_core=False) for sketch in more)
        is_called = not (is_compiled or self.interface.own)
        return self._valid([*found, *(_twins(found) if is_called else ())])

    def cover(self, effort: Effort, turn: int = 0) -> Covering:
        seed = f"{self.operator.name}{turn}"
        return Covering(self._space, self._settled, self._work, effort, seed)

    @functools.cached_property
    def _fixed(self) -> Attrs:
        """A rare attribute varies only if the kernel names it, or has opted in to what needs it."""
        operator, unnamed = self.operator, self.interface.unnamed_extras
        rare = {} if operator.per_axis else {name: operator.defaults[name] for name in unnamed}
        return rare | self.scope.fixed(operator, self.interface)

    @functools.cached_property
    def _settled(self) -> Attrs:
        """The attributes that do not vary."""
        defaults, factors = self.operator.defaults, self.operator.space.factors
        return {name: defaults[name] for name in defaults if name not in factors} | self._fixed

    @functools.cached_property
    def _space(self) -> Space:
        """The operator's, less what this kernel is not to get."""
        space, names = self.operator.space, [p.name for p in self.operator.input_parameters]
        required, untaken = (
            names[: self.interface.required_inputs],
            names[self.interface.most_inputs :],
        )

        def is_wanted(name: str, each: Class) -> bool:
            if name in (required if each is ABSENT else untaken):
                return False
            is_possible = self.has_channels or each.needs != "per_channel"
            return is_possible and self.scope.allows(each.needs, self.interface)

        factors = {
            name: tuple(each for each in classes if is_wanted(name, each)) or classes
            for name, classes in space.factors.items()
            if name not in self._fixed
        }
        return Space(space.shapes, factors, space.paths, space.typical, space.work, space.layers)

    def _program(self, point: Point) -> tuple[Shapes, Attrs]:
        shapes = self._space.shapes(point)[: self.interface.most_inputs]
        has_enough = self._space.work or len(shapes) >= self.interface.required_inputs
        require(has_enough, "the kernel takes more inputs")
        if "scales" in self._space.factors:  # they matter, though they change no shape
            point["scales"]
        # A required `out_qinfo` has no value yet: each fill chooses its own.
        known = (n for n in self.operator.attribute_names if n != "out_qinfo" or n in point.fixed)
        return shapes, {name: point[name] for name in known}

    def _work(self, point: Point) -> float | None:
        try:
            shapes, attrs = self._program(point)
            if self._space.work:
                return self._space.work(point)
            self.operator.check(shapes, attrs)
        except UsageError:
            return None
        return self._work_of(shapes, attrs)

    def _work_of(self, shapes: Shapes, attrs: Attrs) -> float:
        output = math.prod(self.operator.output_shape(*shapes, **attrs))
        return sum(map(math.prod, shapes)) + 2 * output + self.operator.more_work(shapes, attrs)

    def _covering(self, effort: Effort, turn: int) -> Iterator[Sketch]:
        """If nothing is valid, the usual program stands in, so that its refusal can be told."""
        rows = self.cover(effort, turn).rows
        for point, classes, work in rows:
            yield Sketch(*self._program(point), classes, work, values=point)
        if not rows:
            usual = Point(lambda name: (self._space.factors[name][0], 0), self._settled)
            yield Sketch(*self._program(usual), {}, 0)

    def _valid(self, sketches: Sequence[Sketch]) -> list[Sketch]:
        """Each valid one once. If there is none, it raises the first refusal."""
        valid: dict[object, Sketch] = {}
        refusals = []
        for sketch in sketches:
            try:
                sketch = sketch._replace(shapes=self.operator.completed(sketch.shapes))
                self.operator.check(sketch.shapes, sketch.attrs)
            except UsageError as refusal:
                refusals.append(refusal)
            else:
                key = sketch.shapes, *sketch.attrs.values(), *sketch.needs, *sketch.variants
                valid.setdefault(key, sketch)
        if not valid:
            raise refusals[0]
        return list(valid.values())

    def _at(self, shapes: Shapes) -> list[Sketch]:
        """The user's shapes, under those attributes of the space that suit them."""
        if not self.operator.space.work:
            self._require_count(shapes)
        usual = self.operator.defaults | self._settled
        others = self._covering(CALLED, 0) if self.operator.attribute_names else ()
        candidates = [Sketch(shapes, each.attrs, each.classes, 0) for each in others]
        if usual.keys() >= {*self.operator.attribute_names} - {"out_qinfo"}:
            candidates.insert(0, Sketch(shapes, usual, {}, 0))
        try:
            valid = self._valid([self._reduced(each) for each in candidates])
        except UsageError as refusal:
            message = f"shapes {compact(shapes)} do not suit {self.operator.name}: {refusal}"
            raise UsageError(message) from None
        valid = [each._replace(work=self._work_of(each.shapes, each.attrs)) for each in valid]
        return _most_varied(valid)

    def _reduced(self, sketch: Sketch) -> Sketch:
        """With only the classes that mean anything at other shapes."""
        has_all = len(sketch.shapes) == len(self.operator.input_parameters)
        classes = {
            name: each
            for name, each in sketch.classes.items()
            if each.needs == "per_channel" or (each.variant and has_all)
        }
        return sketch._replace(classes=classes)

    def _require_count(self, shapes: Shapes) -> None:
        operator, interface, taken = self.operator, self.interface, self.operator.input_parameters
        needed = sum(not operator.is_optional(i) for i in range(len(taken)))
        is_variadic = taken[-1].kind == taken[-1].VAR_POSITIONAL
        least = max(needed, interface.required_inputs)
        most = min(math.inf if is_variadic else len(taken), interface.most_inputs)
        require(
            least <= len(shapes) <= most,
            f"shapes {compact(shapes)} are for {len(shapes)} inputs, but "
            f"{', '.join(map(operator.input_name, range(least)))} need one each"
            + (f", and there are no more than {most}" if len(shapes) > most else ""),
        )


def _twins(sketches: list[Sketch]) -> Iterator[Sketch]:
    """The first, with each real number changed in turn. A cache may leave one out of its key."""
    first = sketches[0]
    for name, usual in first.attrs.items():
        values = (each.attrs[name] for each in sketches)
        others = (x for x in values if type(x) is float and math.isfinite(x) and x != usual)
        for other in itertools.islice(others, 1):
            yield first._replace(attrs=first.attrs | {name: other})


def _most_varied(sketches: list[Sketch]) -> list[Sketch]:
    """The first, and then each time the one with the most attributes that are new."""

    def values(sketch: Sketch) -> set[object]:
        return {*sketch.attrs.items(), *sketch.needs, *sketch.variants}

    chosen, seen, left = sketches[:1], values(sketches[0]), _WORK_ON_GIVEN_SHAPES
    while len(chosen) < _MOST_ON_GIVEN_SHAPES:
        fitting = (each for each in sketches if each.work <= left and values(each) - seen)
        if (best := max(fitting, key=lambda each: len(values(each) - seen), default=None)) is None:
            break
        chosen.append(best)
        seen, left = seen | values(best), left - best.work
    return chosen
