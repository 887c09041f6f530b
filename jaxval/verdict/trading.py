"""Finds the trades of precision under which a wrong output would be right.

It runs on every failure of an imprecise kernel, so it remembers which trades have fitted so far.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from jaxval import catalog
from jaxval.bounds.grid import ulp
from jaxval.bounds.model import OPERAND_FORMATS, STEP_FORMATS
from jaxval.core.call import Call
from jaxval.core.dtypes import FloatFormat, element_type
from jaxval.core.quantized import dtype_of
from jaxval.core.result import WIDE, Result
from jaxval.core.trades import TRADES, Imprecision, Way, keywords
from jaxval.verdict import scatter
from jaxval.verdict.assessment import Attempt, Rerun
from jaxval.verdict.findings import Comparison

# A batch stops searching after so many searches have found nothing, and probing after so many.
_MOST_WASTED_SEARCHES, _MOST_PROBES = 3, 6
# Errors within this factor of each other are of one size.
_ALIKE = 1.5


@dataclass
class TradesSeen:
    """What the failures of one dtype in a batch have shown."""

    ways: tuple[Way, ...] = ()
    """Those that have fitted every failure since the last search."""
    conclusive: set[Way] = field(default_factory=set)
    """Those under which an ordinary case has passed."""
    is_noisy: bool = False
    probes: Counter[bool] = field(default_factory=Counter)
    """By whether the inputs were dense."""
    wasted_searches: int = 0

    @classmethod
    def only(cls, imprecision: Imprecision | None) -> "TradesSeen":
        """Tries the first way of an earlier failure, and no other."""
        ways = imprecision.ways[:1] if imprecision else ()
        upheld = {*ways} & {*imprecision.upheld} if imprecision else set()
        probes = Counter(dict.fromkeys((False, True), _MOST_PROBES))
        return cls(ways, upheld, True, probes, _MOST_WASTED_SEARCHES)

    def give_up(self) -> None:
        self.ways, self.wasted_searches = (), _MOST_WASTED_SEARCHES


class Trader:
    """Serves one program."""

    def __init__(self, rerun: Rerun | None) -> None:
        self._rerun = rerun
        self._passed: list[Attempt] = []
        """Its dense cases that did not fail. The outputs are made again when they are needed."""
        self._fits_those: dict[Way, bool] = {}

    def remember(self, attempt: Attempt) -> None:
        if attempt.is_dense and self._rerun:
            self._passed.append(replace(attempt, outputs=()))

    def imprecision(
        self, attempt: Attempt, found: Comparison, state: TradesSeen
    ) -> Imprecision | None:
        """For an `attempt` that has failed. None if rounding does not account for it."""

        @functools.cache
        def fits(way: Way) -> bool:
            return self._fits(attempt, way, state) and self._fits_the_passes(way, state)

        is_a_formula = functools.cache(lambda: self._is_a_formula(attempt, found, state))
        ways = tuple(filter(fits, state.ways))
        if not ways and state.wasted_searches < _MOST_WASTED_SEARCHES:
            names = _applicable(attempt)
            # Trying each trade costs far more than the probe, which rules most of them out.
            if names and fits(names) and is_a_formula():
                names = tuple(name for name in names if not TRADES[name].is_noise)
                if not (names and fits(names)):
                    state.give_up()
                    return None
            ways = _searched(names, fits)
            state.wasted_searches += not ways
        if not ways:
            # The kernel is wrong now. For a deep one, what else it rounds is not worth the time.
            if found.is_deep:
                state.give_up()
            return None
        state.ways = ways
        needs_noise = [way for way in ways if any(TRADES[name].is_noise for name in way)]
        if ways[0] in needs_noise and is_a_formula():
            state.give_up()
            return None
        suited = (way for way in ways if state.is_noisy or way not in needs_noise)
        upheld = tuple(way for way in suited if way in state.conclusive)
        excess = scatter.excess(attempt, found)
        return Imprecision(ways, upheld, excess, tuple(attempt.model.allow))

    def _is_a_formula(self, attempt: Attempt, found: Comparison, state: TradesSeen) -> bool:
        """Any case may show that the errors are noise, but only a dense one that they are not."""
        is_dense, allowed = attempt.is_dense, _ALIKE * attempt.operator.own_excess
        # PyTorch rounds constants too, which looks like a wrong formula. A kernel may do the same.
        if is_dense and allowed and 0 < scatter.excess(attempt, found) <= allowed:
            state.is_noisy = True
            return False
        if state.probes[is_dense] >= _MOST_PROBES or (state.is_noisy and not is_dense):
            return False
        state.probes[is_dense] += 1
        is_noise = scatter.is_noise(attempt, found, self._rerun)
        state.is_noisy |= bool(is_noise)
        return is_dense and is_noise is False

    def _fits(self, attempt: Attempt, way: Way, state: TradesSeen) -> bool:
        result = _under(attempt, way)
        # A narrow trade may matter on special inputs only, which cannot be conclusive.
        is_narrow = not any(TRADES[name].is_noise for name in way)
        if _is_conclusive(result) or (is_narrow and not attempt.blank.ordinary):
            state.conclusive.add(way)
        return not result.failed

    def _fits_the_passes(self, way: Way, state: TradesSeen) -> bool:
        """A trade brings in the second judge, who may see a fault that the bound let pass."""
        if way not in self._fits_those:
            self._passed = [x if x.outputs else x.again(self._rerun) or x for x in self._passed]
            remade = (each for each in self._passed if each.outputs)
            self._fits_those[way] = all(self._fits(each, way, state) for each in remade)
        return self._fits_those[way]


def _under(attempt: Attempt, way: Way) -> Result:
    options, call = keywords(way, attempt.model.allow), attempt.call
    if "mixed_precision" in options:
        call = call.with_attrs(mixed_precision=options.pop("mixed_precision"))
    return replace(attempt, call=call, model=replace(attempt.model, **options)).assessed()[0]


def _is_conclusive(result: Result) -> bool:
    return result.ok and result.ordinary and all(grade.mark != WIDE for grade in result.grades)


def _searched(names: Way, fits: Callable[[Way], bool]) -> tuple[Way, ...]:
    """Each single trade that fits, or else one set of several from which none can be left out."""
    if not (names and fits(names)):
        return ()
    if singles := tuple(filter(fits, ((name,) for name in names))):
        return singles
    for name in reversed(names):
        fewer = tuple(other for other in names if other != name)
        names = fewer if len(fewer) > 1 and fits(fewer) else names
    return (names,)


def _applicable(attempt: Attempt) -> Way:
    """The trades that may be proposed for a call, and that would change anything."""
    operator, call, model = attempt.operator, attempt.call, attempt.model
    types = [element_type(dtype_of(x)) for x in (*call.inputs, *attempt.outputs)]
    formats = [each.format for each in types if each.format]
    is_spec, own = not catalog.is_builtin(operator), element_type(call.dtype)
    if own.is_quantized or not (formats or is_spec):
        return ("any-ties",) if operator.gives_indices and "any-ties" not in model.allow else ()
    finest = 24 if is_spec else max(format.precision for format in formats)
    finest = min(finest, model.operand_format.precision if model.operand_format else finest)
    has_products = is_spec or (len(call.inputs) > 1 and operator.terms(call.shapes, call.attrs) > 1)
    may_transform = not model.algorithm and operator.has_convolution(call)
    applies = {
        "subnormals=any": model.subnormals == "keep",
        "any-ties": is_spec or operator.gives_indices,
        "fast-math": True,
        "float8-sums": is_spec or own.bits <= 8,
        **{name: format in formats for name, format in STEP_FORMATS.items()},
        **{
            f"operands={name}": finest > format.precision
            and (has_products or _rounds_inputs(attempt, format))
            for name, format in OPERAND_FORMATS.items()
        },
        "mixed_precision=False": own.bits < 32 and call.attrs.get("mixed_precision"),
        "algorithm=fft": may_transform,
        "algorithm=winograd": may_transform,
    }
    return tuple(name for name in TRADES if applies[name] and name not in model.allow)


@np.errstate(all="ignore")
def _rounds_inputs(attempt: Attempt, format: FloatFormat) -> bool:
    """Whether the outputs are those of inputs rounded to even, toward zero, or with ties away."""

    def rounded(whole: Callable[[np.ndarray], np.ndarray]) -> Call:
        return attempt.with_floats(lambda x: whole(x / ulp(x, format)) * ulp(x, format))

    ways = (np.rint, np.trunc, lambda x: np.trunc(x + np.copysign(0.5, x)))
    return any(attempt.fits(rounded(way)) for way in ways)
