"""Runs a graph many times over, with each step moved at random by the size of its own rounding.

The draws advance together, so each step can see how far its operands have spread.
docs/second-judge.md has the reasons.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxval.bounds.enclosure import DRAWS, Drawn, Enclosure
from jaxval.bounds.grid import Array
from jaxval.bounds.noise import Noise, rounding_spread
from jaxval.bounds.operands import flushable
from jaxval.bounds.sums import Combine
from jaxval.core.dtypes import FLOAT32, TF32, is_float
from jaxval.core.memory import fits_in_memory
from jaxval.graph import jumps
from jaxval.graph.analysis import Prepared
from jaxval.graph.context import Context
from jaxval.graph.control import scan_turns
from jaxval.graph.plain import SUMS, Plain, plain, ruled
from jaxval.graph.program import Graph, Step, format_of
from jaxval.graph.rounding import safe_ceiling, settled
from jaxval.graph.rules.casts import literal
from jaxval.graph.rules.common import sum_accumulator
from jaxval.graph.rules.elementary import FUNCTIONS
from jaxval.graph.rules.grouped import Groups, fit_within, ragged_length
from jaxval.graph.values import Value, ends
from jaxval.graph.vocabulary import MOVES, PRODUCTS, Precision, longest_sum, loop_parts

# A function is probed so many spreads to either side. Its curvature there may be this share of
# its slope, which for exp means a spread of about a half.
_PROBE, _MOST_BEND = 4, 3 / 4
_CURVED = {**dict.fromkeys((*FUNCTIONS, "online_exp"), 0), "div": 1}
"""With the operand in which each is not linear."""
# A rule's radius for a half type adds up several roundings, each at its worst.
_HALF_SPREAD = 1 / 3


class UnsteadyError(Exception):
    """Rounding does more to this evaluation than to move it a little."""


def with_draws(
    enclosures: Sequence[Enclosure], prepared: Prepared, inputs: Sequence[Array], context: Context
) -> tuple[Enclosure, ...]:
    """`enclosures`, each of which can also draw its output. One evaluation serves them all."""
    outputs = functools.cache(functools.partial(drawn, prepared, inputs, context))

    def output(i: int, seed: int) -> Drawn | None:
        found = outputs(seed)
        return found[i] if found else None

    is_deep, has_choices = prepared.is_deep, any(map(jumps.is_choice, prepared.graph.all_steps()))
    return tuple(
        replace(each, drawn=functools.partial(output, i), is_deep=is_deep, has_choices=has_choices)
        for i, each in enumerate(enclosures)
    )


@np.errstate(all="ignore")
def drawn(
    prepared: Prepared, inputs: Sequence[Array], context: Context, seed: int
) -> list[Drawn] | None:
    """The outputs, as they are stored. None if no spread describes them, or memory is short."""
    if not fits_in_memory(8 * (DRAWS + 1) * prepared.graph.most_elements_held):
        return None
    evaluation = _Evaluation(replace(context, leeways=prepared.leeways), Noise(seed))
    try:
        return evaluation.run(prepared.graph, list(map(evaluation.given, inputs)))
    except UnsteadyError:
        return None


class _Evaluation:
    def __init__(self, context: Context, noise: Noise) -> None:
        self._context, self._model, self._noise = context, context.model, noise

    def run(self, graph: Graph, inputs: Sequence[Drawn]) -> list[Drawn]:
        return graph.run(inputs, self._constant, self._apply)

    def given(self, array: Array) -> Drawn:
        """An input. It is exact, unless it holds subnormals that a kernel may read as zero."""
        x = Drawn(_widened(array))
        flushed = flushable(x.value, self._model) if is_float(array.dtype) else None
        return x if flushed is None else self._noise.moved(x, np.where(flushed, np.abs(x.value), 0))

    def _constant(self, array: np.ndarray) -> Drawn:
        if array.shape:
            return self.given(array)
        x = literal(array)
        if x.is_exact:
            return Drawn(x.value)
        return self._noise.moved(Drawn(x.value), x.radius * _HALF_SPREAD)

    def _apply(self, step: Step, operands: list[Drawn]) -> list[Drawn]:
        if step.bodies:
            return self._followed(step, operands)
        function = plain(step, self._context)
        if step.is_float and step.name in SUMS:
            count = max(longest_sum(step), 1)
            results = [self._summed(step, lambda *xs: function(*xs)[0], operands, count)]
        elif step.is_float and step.name == "ragged_dot":
            results = [self._grouped(step, *operands)]
        else:
            results = self._moved(step, function, operands)
        if step.is_float and step.name not in (*MOVES, "select") and not step.format.may_saturate:
            results[0] = _within(results[0], safe_ceiling(step.format, self._context) / 2)
        return results

    def _moved(self, step: Step, function: Plain, operands: list[Drawn]) -> list[Drawn]:
        exact = [x.value for x in operands]
        own = ruled(step, self._context, *exact)
        values = function(*exact)
        if step.is_float and step.name not in (*MOVES, "select"):
            _require_defined(settled(own[0], self._context) if step.format.may_saturate else own[0])
        if jumps.is_jump(step, self._context):
            if any(not x.is_exact for x in own):
                operands = jumps.without_ties(step, operands, self._noise)
            return jumps.drawn(step, function, operands, values, self._noise)
        results = [Drawn(value) for value in values]
        if any(x.draws is not None for x in operands):
            if step.name in _CURVED and step.is_float:
                _require_gentle(step, function, operands, _CURVED[step.name])
            each = zip(*map(function, *(x.each for x in operands)))
            results = list(map(Drawn, values, each))
        return [self._rounded(step, x, known) for x, known in zip(results, own)]

    def _rounded(self, step: Step, x: Drawn, own: Value) -> Drawn:
        """`x` moved by the step's `own` error, and by the rounding of its result."""
        if x.value.dtype != np.float64 or (own.is_exact and not own.pending):
            return x
        spread: Array = 0.0
        if own.pending:
            x = self._noise.flushed(x, own.pending, self._model)
            spread = rounding_spread(x.value, own.pending, self._model)
        if own.is_exact:
            return self._noise.moved(x, spread)
        if step.format.unit > FLOAT32.unit:
            spread = np.sqrt(spread**2 + (_HALF_SPREAD * own.radius) ** 2)
            return self._noise.moved(x, spread)
        # The error of an approximation may be the same for all elements.
        bias = np.copysign(own.radius / 2, x.value) if step.name in _CURVED else None
        return self._noise.moved(x, spread + own.radius, bias, step.name)

    def _grouped(self, step: Step, a: Drawn, b: Drawn, sizes: Drawn) -> Drawn:
        if (length := ragged_length(step)) is not None and not fit_within(sizes.value, length):
            raise UnsteadyError
        groups = Groups(step, sizes.value)
        result = self._summed(step, groups.product, [a, b], np.maximum(groups.terms, 1))
        draws = list(result.each)
        # A draw in which a router has chosen otherwise has other groups.
        for i, (x, y, own) in enumerate(zip(a.each, b.each, sizes.each)):
            if not np.array_equal(own, sizes.value):
                draws[i] = draws[i] - groups.product(x, y) + Groups(step, own).product(x, y)
        return Drawn(result.value, draws)

    def _summed(self, step: Step, combine: Combine, operands: list[Drawn], count: Array) -> Drawn:
        precision, noise, model = (
            step.params.get("precision", Precision()),
            self._noise,
            self._model,
        )
        if precision.operands:
            pairs = zip(operands, map(format_of, precision.operands))
            operands = [noise.rounded(x, format, model) for x, format in pairs]
        if step.name in PRODUCTS and (
            format := model.operand_format or (precision.is_tf32 and TF32)
        ):
            is_wider = (format_of(slot.dtype).unit < format.unit for slot in step.inputs)
            operands = [noise.narrowed(x, format) if w else x for x, w in zip(operands, is_wider)]
        accumulator = sum_accumulator(step, self._context)
        return noise.summed(
            combine,
            operands,
            count,
            accumulator,
            step.format,
            model,
            is_transform=step.name == "conv" and bool(model.algorithm),
            # Hardware truncates float32 sums, but rounds those of half types to nearest.
            may_truncate=accumulator.unit <= FLOAT32.unit,
        )

    def _followed(self, step: Step, operands: list[Drawn]) -> list[Drawn]:
        if step.name == "stream":
            return self.run(step.bodies[0], operands)
        if step.name == "cond":
            index = np.clip(_agreed(operands[0]), 0, len(step.bodies) - 1)
            return self.run(step.bodies[index], operands[1:])
        if step.name == "scan" and step.params["length"]:
            carry, rows = scan_turns(step, self.run, operands, lambda x, i: x.map(lambda a: a[i]))
            return [*carry, *(Drawn.combined(lambda *xs: np.stack(xs), ys) for ys in zip(*rows))]
        if step.name == "while" and not step.bodies[0].outputs[0].shape:
            test_constants, constants, carry = loop_parts(step, operands)
            while _agreed(self.run(step.bodies[0], [*test_constants, *carry])[0]):
                carry = self.run(step.bodies[1], [*constants, *carry])
            return carry
        raise UnsteadyError


def _within(x: Drawn, limit: float) -> Drawn:
    """Nothing may overflow, but for a mask, which one draw takes for -inf as a kernel might."""
    if np.max(x.value, where=x.value < np.inf, initial=0) > limit:
        raise UnsteadyError
    if not np.any(is_mask := x.value < -limit):
        return x
    return Drawn(x.value, [np.where(is_mask, -np.inf, x.each[0]), *x.each[1:]])


def _require_defined(own: Value) -> None:
    """Even on exact operands, a kernel might give NaN or infinity where the spec does not."""
    if not own.is_exact:
        low, high = ends(own)
        if np.any(np.isfinite(own.value) & (np.isnan(low) | ~(high < np.inf))):
            raise UnsteadyError


def _require_gentle(step: Step, function: Plain, operands: list[Drawn], position: int) -> None:
    """Where a function bends within the spread of its operand, large errors are rare but real."""
    x = operands[position]
    # A count, as of the ties in a maximum, only jumps from one whole number to another.
    if x.draws is None or all(np.all((draw >= 1) & (draw == np.rint(draw))) for draw in x.draws):
        return
    middle = sum(x.draws) / DRAWS
    reach = _PROBE * np.sqrt(sum(np.square(draw - middle) for draw in x.draws) / DRAWS)
    reach, arrays = np.where(np.isfinite(reach), reach, 0.0), [each.value for each in operands]
    below, at, above = (
        function(*arrays[:position], middle + side * reach, *arrays[position + 1 :])[0]
        for side in (-1, 0, 1)
    )
    bend, slope, size = (
        np.sqrt(np.sum(np.square(each), where=np.isfinite(at)))
        for each in (above + below - 2 * at, above - below, at)
    )
    if not bend <= _MOST_BEND * slope + step.format.unit * size < np.inf:
        raise UnsteadyError


def _agreed(choice: Drawn) -> int:
    if any(draw != choice.value for draw in choice.each):
        raise UnsteadyError
    return int(choice.value)


def _widened(x: Array) -> np.ndarray:
    return np.asarray(x, np.float64 if is_float(x.dtype) else None)
