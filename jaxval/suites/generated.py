"""The `quick` and `full` suites. Their cases do not depend on the seed; only the inputs do."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from jaxval.catalog.record import Attrs, Shapes, Sketch
from jaxval.catalog.record.space import CaseSpace
from jaxval.core.call import Shape
from jaxval.core.case import DYNAMIC, FITTED, IN_PLACE, RUNTIME, Fill, Program, Series
from jaxval.core.dtypes import element_type
from jaxval.core.errors import UsageError
from jaxval.suites.acl import acl_series
from jaxval.suites.scope import Scope
from jaxval.targets.interface import Interface

# A program gets as many fills as fit in so many elements of work.
_WORK = {"quick": 130_000, "full": 2_000_000}
# So many products of a sum cost as much as one element does.
_TERMS_PER_ELEMENT = 32
# Every program gets the first few fills, and the others in turn.
_LEADING_FILLS = 3
_VARIATION_FILLS = {"quick": 3, "full": 6}
# Named arithmetics add term by term, which is too slow for longer sums.
_MOST_ORDERED_TERMS = 2000
# One program in so many leaves `out_qinfo` at its default.
_DEFAULT_QINFO_PERIOD = 7
# So many programs run again in each other mode, with so many fills.
_MODE_PROGRAMS, _MODE_FILLS = {"quick": 1, "full": 2}, 2
# With run-time attributes it is their values that matter, so there are more programs.
_RUNTIME_PROGRAMS = 4
# The values of the symbolic dimensions, repeated along the axes.
_GROWTHS = ((1,), (2, 1, 3), (1, 4))


class _Draft(NamedTuple):
    """A valid program, but for its dtype."""

    place: int
    sketch: Sketch
    shapes: Shapes
    attrs: Attrs
    is_variation: bool
    terms: int
    output: Shape


def list_series(operator: CaseSpace, interface: Interface, scope: Scope) -> list[Series]:
    """The programs of a suite for one operator, each once, with their fills."""
    listed = acl_series if scope.suite.startswith("acl") else _Generated
    unique: dict[str, Series] = {}
    for series in listed(operator, interface, scope):
        unique.setdefault(series.program.id, series)
    return list(unique.values())


@dataclass(frozen=True)
class _Generated:
    """The series that an operator's sketches give for one kernel."""

    operator: CaseSpace
    interface: Interface
    scope: Scope

    @property
    def is_sampled(self) -> bool:
        """With a whole catalogue to cover, `quick` gives each of our programs one dtype only."""
        return self.interface.own and self.scope.suite == "quick"

    def __iter__(self) -> Iterator[Series]:
        operator, drafts = self.operator, self._drafts()
        for dtype in self.scope.dtypes:
            is_quantized = element_type(dtype).is_quantized
            has_codes = is_quantized or operator.per_axis
            suited = [d for d in drafts if has_codes or d.sketch.needs != "per_channel"]
            turn, turns = operator.dtypes.index(dtype), len(operator.dtypes)
            chosen = [d for d in suited if d.place % turns == turn or not self._takes_turns(d)]
            if self.interface.own and is_quantized and "arithmetic" not in self.scope.pins:
                chosen = list(self._with_arithmetics(chosen))
            yield from (self._series(dtype, draft) for draft in chosen)
            if self.interface.arrays == "jax" and (turn == 0 or not self.is_sampled):
                plain = (d for d in suited if not (d.is_variation or d.sketch.needs))
                yield from self._in_other_modes([self._series(dtype, d) for d in plain])

    def _takes_turns(self, draft: _Draft) -> bool:
        """Whether a program runs in one dtype only, as most of our own do, being so many."""
        if draft.is_variation:
            return self.interface.own
        return self.is_sampled and draft.place > 0 and draft.sketch.needs != "per_channel"

    def _with_arithmetics(self, drafts: list[_Draft]) -> Iterator[_Draft]:
        """The named arithmetics in turn: beside each draft, or in a sample for every other one."""
        for i, draft in enumerate(drafts):
            is_cheap = draft.terms <= _MOST_ORDERED_TERMS and not draft.is_variation
            named = self._named(draft) if is_cheap and (i % 2 or not self.is_sampled) else None
            if not (named and self.is_sampled):
                yield draft
            if named:
                yield named

    def _named(self, draft: _Draft) -> _Draft | None:
        """`draft` under the arithmetic whose turn it is, or the next one that admits it."""
        names = self.operator.arithmetics
        for offset in range(len(names)):
            attrs = draft.attrs | {"arithmetic": names[(draft.place + offset) % len(names)]}
            # Some arithmetics keep the input's quantization.
            for each in (attrs, attrs | {"out_qinfo": None}):
                if self.operator.admits(draft.shapes, each):
                    return draft._replace(attrs=each)
        return None

    def _sketches(self) -> Iterator[tuple[Sketch, bool]]:
        """Each sketch, and whether it is a variation. A kernel that compiles nothing gets more."""
        yield from ((sketch, False) for sketch in self.operator.sketches())
        if self.scope.suite == "full":
            rounds = self.scope.size * (1 if self.interface.arrays == "jax" else 3)
        else:
            rounds = 0 if self.interface.arrays == "jax" else 1
        for index in range(rounds):
            random = Random(f"{self.operator.name}{index}")
            yield from ((sketch, True) for sketch in self.operator.variations(random))

    def _drafts(self) -> list[_Draft]:
        operator, interface = self.operator, self.interface
        fixed = self.scope.fixed(operator, interface)
        held = frozenset([*fixed, *map(operator.input_name, range(interface.required_inputs))])
        drafts: list[_Draft] = []
        refusals = []
        for sketch, is_variation in self._sketches():
            if not self.scope.allows(sketch.needs, interface):
                continue
            attrs = operator.defaults | dict(sketch.attrs) | fixed
            shapes, attrs = operator.arrange(sketch.sizes, attrs, held)
            try:
                operator.check(shapes, attrs)
            except UsageError as refusal:
                refusals.append(refusal)
                continue
            if len(shapes) < interface.required_inputs:
                continue
            is_turn = (len(drafts) + 1) % _DEFAULT_QINFO_PERIOD == 0
            is_kept = "out_qinfo" in fixed or (is_turn and "out_qinfo" in operator.defaults)
            if "out_qinfo" in operator.attribute_names and not is_kept:
                fitted = attrs | {"out_qinfo": FITTED}
                attrs = fitted if operator.admits(shapes, fitted) else attrs
            output, terms = operator.output_shape(*shapes, **attrs), operator.terms(shapes, attrs)
            drafts.append(_Draft(len(drafts), sketch, shapes, attrs, is_variation, terms, output))
        if refusals and not drafts:
            raise refusals[0]
        return drafts

    def _series(self, dtype: str, draft: _Draft) -> Series:
        operator, scope = self.operator, self.scope
        program = scope.program(operator, self.interface, dtype, draft.shapes, draft.attrs)
        # Some kernels take int8 weights only as converters emit them.
        always = "always_per_channel" in scope.opt_in and dtype == "qasymm8_signed"
        has_channels = operator.channel_axis and len(draft.shapes[1]) > 1
        if draft.sketch.needs == "per_channel" or (always and has_channels):
            program = replace(program, per_channel=True)
        # Only JAX can be told when to work in place. Another kernel does so whenever it can.
        is_in_place = self.interface.arrays != "jax" and IN_PLACE in scope.opt_in
        if is_in_place and self._fits_in_place(program):
            program = replace(program, mode=IN_PLACE)
        names = operator.fills_of(draft.sketch, dtype, draft.attrs)
        if draft.sketch.exhaustive:
            return Series(program, tuple(map(Fill, names)))
        work = program.elements + math.prod(draft.output) * (2 + draft.terms // _TERMS_PER_ELEMENT)
        leading = _LEADING_FILLS - 1 if self.is_sampled else _LEADING_FILLS
        count = max(_WORK[scope.suite] // work, leading) if work else 1
        if draft.is_variation:
            count, leading = min(count, _VARIATION_FILLS[scope.suite]), 1
        rest = names[leading:]
        turn = draft.place * (count - leading) % max(len(rest), 1)
        in_turn = names[:leading] + rest[turn:] + rest[:turn]
        return Series(program, tuple(map(Fill, in_turn[:count])))

    def _in_other_modes(self, plain: list[Series]) -> Iterator[Series]:
        """The first few in place, with run-time attributes, and with dynamic shapes."""
        count = _MODE_PROGRAMS[self.scope.suite]
        fitting = (series for series in plain if self._fits_in_place(series.program))
        chosen: dict[str, Iterable[Series]] = {
            IN_PLACE: itertools.islice(fitting, count),
            RUNTIME: plain[: _RUNTIME_PROGRAMS * count] if self.operator.runtime else [],
            DYNAMIC: plain[:count] if self.operator.growth else [],
        }
        for mode in (mode for mode in chosen if self.scope.allows(mode, self.interface)):
            for program, fills in chosen[mode]:
                for each in self._grown(program) if mode == DYNAMIC else [program]:
                    yield Series(replace(each, mode=mode), fills[:_MODE_FILLS])

    def _fits_in_place(self, program: Program) -> bool:
        attrs = self.operator.defaults | dict(program.attrs)
        return self.operator.fits_in_place(program.dtype, program.shapes, attrs)

    def _grown(self, program: Program) -> Iterator[Program]:
        """A growing axis is `step * d + size`, with a `d` for each place counted from the last."""
        assert self.operator.growth
        steps = self.operator.growth(program.shapes, self.operator.defaults | dict(program.attrs))
        axes = [
            [(size, step, len(shape) - i) for i, (size, step) in enumerate(zip(shape, growth))]
            for shape, growth in zip(program.shapes, steps)
        ]
        symbolic = tuple(
            ",".join(f"{step}*d{place}+{size}" if step else str(size) for size, step, place in each)
            for each in axes
        )
        for values in _GROWTHS:
            shapes = tuple(
                tuple(size + step * values[place % len(values)] for size, step, place in each)
                for each in axes
            )
            yield replace(program, shapes=shapes, symbolic=symbolic)
