"""Which fills a spec gets, and the inputs that each of them makes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxval.cases.generate import BALANCED, GIVEN, Request
from jaxval.cases.inputs import Input, named_sizes
from jaxval.cases.registry import FILLS, find
from jaxval.cases.spec_inputs import (
    LARGE_INTEGERS,
    OPTIONAL_FILLS,
    SCORE_FILLS,
    SPEC_FILLS,
    Roles,
    filled,
)
from jaxval.catalog.record import Attrs, Shapes
from jaxval.core.call import Call
from jaxval.core.dtypes import is_float
from jaxval.core.errors import require
from jaxval.core.grounds import listing
from jaxval.frontends.group_sizes import dealt_sizes, shared_lengths
from jaxval.graph.analysis import is_deep
from jaxval.graph.integers import free_bits
from jaxval.graph.parameters import GAIN, USUAL, Size, has_softmax, may_saturate, parameter_sizes
from jaxval.graph.rules.grouped import fit_within
from jaxval.graph.work import work_of

if TYPE_CHECKING:
    from jaxval.frontends.spec import Spec

# In elements computed: what all of a program's fills may cost, and the later phases of its combs.
_WORK = {"quick": (1.5e9, 3e7), "full": (2e10, 1e9)}
_FEWEST_FILLS, _MOST_PHASES = 12, 64
# A few elements say little, and it takes several dense cases to tell a loss from a constant.
_FEW_ELEMENTS, _CASES_FOR_FEW_ELEMENTS = 32, 6


class Filler:
    def __init__(self, spec: "Spec") -> None:
        self._spec, self._inputs = spec, spec.inputs

    def names(self, shapes: Shapes, attrs: Attrs) -> tuple[str, ...]:
        if self._spec.is_all_given:
            return (GIVEN,)
        roles, work = self._roles(shapes), max(work_of(self._spec.program(shapes)), 1)
        count, phases = (int(budget / work) for budget in _WORK[self._spec.suite])
        chosen = roles.distinct(SPEC_FILLS)[: max(count, _FEWEST_FILLS)]
        program = self._spec.program(shapes)
        if (is_deep(program) or may_saturate(program)) and self._parameters(shapes):
            chosen.insert(1, BALANCED)
        if is_deep(program):
            is_small = math.prod(program.outputs[0].shape) < _FEW_ELEMENTS
            dense, usual = (BALANCED, 2) if BALANCED in chosen else ("normal", 1)
            cases = _CASES_FOR_FEW_ELEMENTS if is_small else usual
            chosen += (f"{dense}.{i}" for i in range(1, cases))
        if has_softmax(program) and roles.main:
            chosen += SCORE_FILLS if has_softmax(program, of_products=True) else SCORE_FILLS[:1]
        if self._free_bits(shapes):
            chosen[1:1] = [LARGE_INTEGERS]
        if self.drawn or not roles.main:  # no fill varies these, so they are drawn again
            chosen += (f"normal.{i}" for i in range(1, max(_FEWEST_FILLS - len(chosen), 1)))
        later = itertools.islice(roles.later_phases(shapes), min(phases, _MOST_PHASES))
        return (
            *([GIVEN] if self._spec.examples else []),
            *dict.fromkeys(chosen),
            *later,
            *(name for extra in self._spec.extras for name in OPTIONAL_FILLS[extra]),
        )

    def arrays(self, request: Request) -> tuple[np.ndarray, ...]:
        shapes, name = request.shapes, "normal" if request.fill == GIVEN else request.fill
        sizes, phase = named_sizes(self._inputs, shapes), int(name.partition(".")[2] or 0)
        slots, tensors = self._spec.program(shapes).inputs, dict(self._spec.given)
        is_balanced = name.partition(".")[0] == BALANCED
        parameters = self._parameters(shapes) if is_balanced else {}
        bits = self._free_bits(shapes) if name == LARGE_INTEGERS else {}
        for i, fill in self._roles(shapes).assigned(name).items():
            described = (
                self._inputs[i] if i < len(self._inputs) else Input(shapes[i], slots[i].dtype)
            )
            draw = replace(request.draw, shape=shapes[i], dtype=described.dtype.name, phase=phase)
            if is_balanced:
                # A variance is added to epsilon as a bias would be, but it is near 1.
                is_variance = i in parameters and described.positive
                mean, deviation = GAIN if is_variance else parameters.get(i, USUAL)
                if phase % 2 and i in parameters and not mean:
                    deviation /= 2  # or a stack with no norms outgrows its activations
                draw = replace(draw, span=(mean - deviation, mean + deviation))
            tensors[i] = filled(fill, draw, described.limits(sizes), bits.get(i, 0))
        tensors |= self._spec.examples if request.fill == GIVEN else {}
        rng, lengths = request.draw.rng, shared_lengths(self._spec.program(shapes))
        for i in sorted(self.drawn):
            if self._inputs[i].draw:
                tensors[i] = self._inputs[i].drawn(self._spec.labels.inputs[i], rng, sizes)
            elif i not in tensors:
                tensors[i] = dealt_sizes(rng, shapes[i], self._inputs[i].dtype, lengths.get(i, 0))
        arrays = tuple(tensors[i] for i in range(len(shapes)))
        self._require_fitting_groups(shapes, arrays)
        return arrays

    def describe(self, fill: str, shapes: Shapes, dtype: str) -> str:
        if fill in (GIVEN, LARGE_INTEGERS):
            return find(fill).description
        if fill.partition(".")[0] not in FILLS:  # an earlier release has stored the case
            return ""
        alike: dict[str, list[str]] = {}
        for i, each in self._roles(shapes).assigned(fill).items():
            if i >= len(self._inputs) or is_float(self._inputs[i].dtype):
                alike.setdefault(find(each).description, []).append(self._spec.labels.inputs[i])
        return "; ".join(f"for {listing(names)}, {words}" for words, names in alike.items())

    def check_values(self, call: Call) -> None:
        sizes = named_sizes(self._inputs, call.shapes)
        for i, (described, x) in enumerate(zip(self._inputs, call.inputs)):
            if x.dtype == bool and x.ndim and i not in self._spec.given and not described.draw:
                require(x.any(-1).all(), "a row of a mask keeps nothing")
            low, high = described.limits(sizes)
            if math.isfinite(low) or math.isfinite(high):
                values = x.astype(np.float64)
                require(not np.any((values < low) | (values > high)), f"values outside {described}")
        self._require_fitting_groups(call.shapes, call.inputs)

    @property
    def drawn(self) -> frozenset[int]:
        """By their own `draw`, or as group sizes of which nothing is said."""
        dealt = shared_lengths(self._spec.first).keys() - self._spec.given.keys()
        return frozenset(
            i for i, x in enumerate(self._inputs) if x.draw or (i in dealt and not x.is_confined)
        )

    def _require_fitting_groups(self, shapes: Shapes, arrays: Sequence[np.ndarray]) -> None:
        for i, length in shared_lengths(self._spec.program(shapes)).items():
            rule = f"none may be negative, and they must add up to at most {length}"
            message = f"{self._spec.labels.inputs[i]} holds the sizes of groups: {rule}"
            require(fit_within(arrays[i], length), message)

    def _roles(self, shapes: Shapes) -> Roles:
        free = [i for i in range(len(shapes)) if i not in self._spec.given and i not in self.drawn]
        return Roles.of(self._inputs, shapes, free)

    def _parameters(self, shapes: Shapes) -> dict[int, Size]:
        free = [i for i in self._roles(shapes).free if i < len(self._inputs)]
        return parameter_sizes(
            self._spec.program(shapes), [i for i in free if is_float(self._inputs[i].dtype)]
        )

    def _free_bits(self, shapes: Shapes) -> dict[int, int]:
        """For each integer input that may be larger than it is in most fills, how large."""
        unconfined = [
            i
            for i, x in enumerate(self._inputs)
            if x.dtype.kind in "iu" and x.dtype.itemsize > 1 and not x.is_confined
            if i not in self._spec.given
        ]
        return free_bits(self._spec.program(shapes), unconfined)
