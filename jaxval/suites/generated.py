"""The `quick` and `full` suites. Their cases do not depend on the seed; only the inputs do."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import NamedTuple

from jaxval.catalog.record import Attrs, Shapes, Sketch
from jaxval.catalog.record.space import CaseSpace
from jaxval.core.call import Shape
from jaxval.core.case import FITTED, Fill, Series
from jaxval.core.dtypes import element_type
from jaxval.core.errors import UsageError
from jaxval.suites.acl import acl_series
from jaxval.suites.modes import mode_series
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
    listed = acl_series if scope.suite.startswith("acl") else _generated_series
    unique: dict[str, Series] = {}
    for series in listed(operator, interface, scope):
        unique.setdefault(series.program.id, series)
    return list(unique.values())


def _generated_series(operator: CaseSpace, interface: Interface, scope: Scope) -> Iterator[Series]:
    drafts = _drafts(operator, interface, scope)
    for dtype in scope.dtypes:
        series = functools.partial(_series, operator, interface, scope, dtype)
        is_quantized = element_type(dtype).is_quantized
        has_codes = is_quantized or operator.per_axis
        suited = [d for d in drafts if has_codes or d.sketch.needs != "per_channel"]
        turn, turns = operator.dtypes.index(dtype), len(operator.dtypes)
        chosen = [
            d for d in suited if d.place % turns == turn or not _takes_turns(d, interface, scope)
        ]
        if interface.own and is_quantized and "arithmetic" not in scope.pins:
            chosen = list(_with_arithmetics(operator, chosen, scope.is_sampled(interface)))
        plain = (draft for draft in suited if not (draft.is_variation or draft.sketch.needs))
        yield from mode_series(
            operator, interface, scope, dtype, map(series, chosen), map(series, plain)
        )


def _takes_turns(draft: _Draft, interface: Interface, scope: Scope) -> bool:
    """Whether a program runs in one dtype only, as most of our own do, being so many."""
    if draft.is_variation:
        return interface.own
    return scope.is_sampled(interface) and draft.place > 0 and draft.sketch.needs != "per_channel"


def _with_arithmetics(operator: CaseSpace, drafts: list[_Draft], instead: bool) -> Iterator[_Draft]:
    """The named arithmetics in turn: `instead` of every other draft, or as well as each."""
    for i, draft in enumerate(drafts):
        is_cheap = draft.terms <= _MOST_ORDERED_TERMS and not draft.is_variation
        named = _named(operator, draft) if is_cheap and (i % 2 or not instead) else None
        if not (named and instead):
            yield draft
        if named:
            yield named


def _named(operator: CaseSpace, draft: _Draft) -> _Draft | None:
    """`draft` under the arithmetic whose turn it is, or the next one that admits it."""
    names = operator.arithmetics
    for offset in range(len(names)):
        attrs = draft.attrs | {"arithmetic": names[(draft.place + offset) % len(names)]}
        # Some arithmetics keep the input's quantization.
        for each in (attrs, attrs | {"out_qinfo": None}):
            if operator.admits(draft.shapes, each):
                return draft._replace(attrs=each)
    return None


def _sketches(
    operator: CaseSpace, interface: Interface, scope: Scope
) -> Iterator[tuple[Sketch, bool]]:
    """Each sketch, and whether it is a variation. A kernel that compiles nothing gets more."""
    yield from ((sketch, False) for sketch in operator.sketches())
    if scope.suite == "full":
        rounds = scope.size if interface.arrays == "jax" else 3 * scope.size
    else:
        rounds = 0 if interface.arrays == "jax" else 1
    for index in range(rounds):
        yield from ((each, True) for each in operator.variations(Random(f"{operator.name}{index}")))


def _drafts(operator: CaseSpace, interface: Interface, scope: Scope) -> list[_Draft]:
    fixed = scope.fixed(operator, interface)
    held = frozenset([*fixed, *map(operator.input_name, range(interface.required_inputs))])
    drafts: list[_Draft] = []
    refusals = []
    for sketch, is_variation in _sketches(operator, interface, scope):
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
        is_turn = (len(drafts) + 1) % _DEFAULT_QINFO_PERIOD == 0
        keeps_default = is_turn and "out_qinfo" in operator.defaults
        if "out_qinfo" in operator.attribute_names and not ("out_qinfo" in fixed or keeps_default):
            fitted = attrs | {"out_qinfo": FITTED}
            attrs = fitted if operator.admits(shapes, fitted) else attrs
        output = operator.output_shape(*shapes, **attrs)
        terms = operator.terms(shapes, attrs)
        drafts.append(_Draft(len(drafts), sketch, shapes, attrs, is_variation, terms, output))
    if refusals and not drafts:
        raise refusals[0]
    return drafts


def _series(
    operator: CaseSpace, interface: Interface, scope: Scope, dtype: str, draft: _Draft
) -> Series:
    program = scope.program(operator, interface, dtype, draft.shapes, draft.attrs)
    # Some kernels take int8 weights only as converters emit them.
    always = "always_per_channel" in scope.opt_in and dtype == "qasymm8_signed"
    has_channels = operator.channel_axis and len(draft.shapes[1]) > 1
    if draft.sketch.needs == "per_channel" or (always and has_channels):
        program = replace(program, per_channel=True)
    names = operator.fills_of(draft.sketch, dtype, draft.attrs)
    if draft.sketch.exhaustive:
        return Series(program, tuple(map(Fill, names)))
    work = program.elements + math.prod(draft.output) * (2 + draft.terms // _TERMS_PER_ELEMENT)
    leading = _LEADING_FILLS - 1 if scope.is_sampled(interface) else _LEADING_FILLS
    count = max(_WORK[scope.suite] // work, leading) if work else 1
    if draft.is_variation:
        count, leading = min(count, _VARIATION_FILLS[scope.suite]), 1
    rest = names[leading:]
    turn = draft.place * (count - leading) % max(len(rest), 1)
    return Series(program, tuple(map(Fill, (names[:leading] + rest[turn:] + rest[:turn])[:count])))
