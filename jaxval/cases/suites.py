"""The `quick` and `full` suites. Their cases do not depend on the seed; only the inputs do."""

import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import NamedTuple

from jaxval.cases.acl import acl_series
from jaxval.cases.modes import mode_series
from jaxval.cases.scope import Scope
from jaxval.catalog.record import Attrs, Operator, Shapes, Sketch
from jaxval.core.case import FITTED, Fill, Series
from jaxval.core.dtypes import QUANTIZED
from jaxval.core.errors import UsageError
from jaxval.targets.interface import Interface

# A program gets as many fills as fit in so many elements of work.
_WORK = {"quick": 130_000, "full": 2_000_000}
_LEADING_FILLS = 3
_VARIATION_FILLS = 3
# Named arithmetics add term by term, which is too slow for longer sums.
_MOST_ORDERED_TERMS = 2000


class _Draft(NamedTuple):
    """A valid program, but for its dtype."""

    sketch: Sketch
    shapes: Shapes
    attrs: Attrs
    is_variation: bool
    terms: int
    output: tuple[int, ...]


def list_series(operator: Operator, interface: Interface, scope: Scope) -> list[Series]:
    """The programs of a suite for one operator, each once, with their fills."""
    listed = acl_series if scope.suite.startswith("acl") else _generated_series
    unique: dict[str, Series] = {}
    for series in listed(operator, interface, scope):
        unique.setdefault(series.program.id, series)
    return list(unique.values())


def _generated_series(operator: Operator, interface: Interface, scope: Scope) -> Iterator[Series]:
    drafts = _drafts(operator, interface, scope)
    # With the whole catalogue to cover, our own operators take each program in one dtype only.
    turns = len(operator.dtypes) if interface.own and scope.suite == "quick" else 1
    for dtype in scope.dtypes:
        place = operator.dtypes.index(dtype)
        plain, chosen = [], []
        for i, draft in enumerate(drafts):
            if draft.sketch.needs == "per_channel" and dtype not in QUANTIZED:
                continue
            is_due = i == 0 or (i - place) % turns == 0 or draft.sketch.needs == "per_channel"
            series = _series(operator, interface, scope, dtype, draft, i)
            if not draft.is_variation and series.program.elements:
                plain.append(series)
            if is_due:
                chosen.append(series)
                if _takes_arithmetic(operator, interface, scope, dtype, draft):
                    names = operator.arithmetics
                    named = draft.attrs | {
                        "arithmetic": names[(len(chosen) // 2 + place) % len(names)]
                    }
                    chosen.append(
                        _series(operator, interface, scope, dtype, draft._replace(attrs=named), i)
                    )
        yield from mode_series(operator, interface, scope, chosen, plain)


def _takes_arithmetic(
    operator: Operator, interface: Interface, scope: Scope, dtype: str, draft: _Draft
) -> bool:
    is_open = interface.own and dtype in QUANTIZED and "arithmetic" not in scope.pins
    is_cheap = draft.terms <= _MOST_ORDERED_TERMS and not draft.is_variation
    return is_open and is_cheap and bool(operator.arithmetics)


def _drafts(operator: Operator, interface: Interface, scope: Scope) -> list[_Draft]:
    compiles = interface.arrays == "jax"
    rounds = scope.size * (1 if compiles else 3) if scope.suite == "full" else int(not compiles)
    sketches = [(sketch, False) for sketch in operator.sketches()]
    for index in range(rounds):
        sketches += [
            (each, True) for each in operator.variations(Random(f"{operator.name}{index}"))
        ]
    fixed = scope.fixed(operator, interface)
    held = frozenset([*fixed, *map(operator.input_name, range(interface.required_inputs))])
    drafts: list[_Draft] = []
    refusals = []
    for sketch, is_variation in sketches:
        if not scope.allows(sketch.needs, interface):
            continue
        shapes, attrs = operator.arrange(
            sketch.sizes, operator.defaults | dict(sketch.attrs) | fixed, held
        )
        try:
            operator.check(shapes, attrs)
        except UsageError as refusal:
            refusals.append(refusal)
            continue
        if len(shapes) < interface.required_inputs:
            continue
        keeps_default = "out_qinfo" in operator.defaults and len(drafts) % 7 == 6
        if "out_qinfo" in operator.attribute_names and not ("out_qinfo" in fixed or keeps_default):
            attrs = attrs | {"out_qinfo": FITTED}
        output = operator.output_shape(*shapes, **attrs)
        drafts.append(
            _Draft(sketch, shapes, attrs, is_variation, operator.terms(shapes, attrs), output)
        )
    if refusals and not drafts:
        raise refusals[0]
    return drafts


def _series(
    operator: Operator, interface: Interface, scope: Scope, dtype: str, draft: _Draft, index: int
) -> Series:
    program = scope.program(operator, interface, dtype, draft.shapes, draft.attrs)
    if draft.sketch.needs == "per_channel":
        program = replace(program, per_channel=True)
    names = list(operator.fills(dtype, draft.attrs))
    # A sketch that pins have stripped of its purpose keeps its choice of fills all the same.
    names = [name for name in names if name in draft.sketch.fills] or names
    work = program.elements + math.prod(draft.output) * (2 + draft.terms // 32)
    count, leading = max(_WORK[scope.suite] // work, _LEADING_FILLS) if work else 1, _LEADING_FILLS
    if draft.is_variation:
        count, leading = min(count, _VARIATION_FILLS * (1 if scope.suite == "quick" else 2)), 1
    rest = names[leading:]
    turn = index * (count - leading) % max(len(rest), 1)
    return Series(program, tuple(map(Fill, (names[:leading] + rest[turn:] + rest[:turn])[:count])))
