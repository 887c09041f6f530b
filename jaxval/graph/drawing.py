"""Runs a graph many times over, with each step moved at random by the size of its own rounding.

The draws advance together, so each step can see how far its operands have spread.
docs/second-judge.md has the reasons.
"""

import functools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from jaxval.bounds.enclosure import DRAWS, Drawing, Drawn, Enclosure
from jaxval.bounds.grid import Array, as_array
from jaxval.bounds.noise import Noise, rounding_spread
from jaxval.bounds.operands import flushable
from jaxval.bounds.sums import Combine
from jaxval.core.accelerator import Accelerator
from jaxval.core.boxes import Box, index_of
from jaxval.core.call import Shape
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
from jaxval.graph.tiling import Part, Tiling, room_for
from jaxval.graph.values import Value, ends
from jaxval.graph.vocabulary import MOVES, PRODUCTS, Precision, longest_sum, loop_parts

# A function is probed so many spreads to either side. Its curvature there may be this share of
# its slope, which for exp means a spread of about a half.
_PROBE, _MOST_BEND = 4, 3 / 4
_CURVED = {**dict.fromkeys((*FUNCTIONS, "online_exp"), 0), "div": 1}
"""With the operand in which each is not linear."""
# A rule's radius for a half type adds up several roundings, each at its worst.
_HALF_SPREAD = 1 / 3
_BYTES_PER_ELEMENT = 8 * (DRAWS + 1)
# An input has no draws, but a product takes its squares and its magnitudes.
_INPUT_WEIGHT = 1 / 4


class UnsteadyError(Exception):
    """Rounding does more to this evaluation than to move it a little."""


class Draws:
    """The draws of one call. One evaluation for each seed serves all the outputs."""

    def __init__(
        self,
        prepared: Prepared,
        inputs: Sequence[Array],
        context: Context,
        accelerator: Accelerator | None = None,
    ) -> None:
        self._prepared, self._inputs, self._accelerator = prepared, inputs, accelerator
        self._context = replace(context, leeways=prepared.leeways)
        self._tilings: dict[int, Tiling[Drawn] | None] = {}
        self._lock = threading.Lock()

    def drawing(self, part: Part) -> Drawing:
        has_choices = any(map(jumps.is_choice, self._prepared.graph.all_steps()))
        drawn = functools.cache(functools.partial(self.drawn, part))
        return Drawing(drawn if self._context.draws else None, has_choices, self._prepared.is_deep)

    def drawn(self, part: Part, seed: int) -> Drawn | None:
        """As it is stored. None if no spread describes it, or if memory is short."""
        with self._lock:
            if seed not in self._tilings:
                self._tilings[seed] = self._tiling(seed)
        if not (tiling := self._tilings[seed]):
            return None
        try:
            return tiling.part(part)
        except UnsteadyError:
            return None

    def _tiling(self, seed: int) -> Tiling[Drawn] | None:
        evaluation, accelerator = _Evaluation(self._context, seed), self._accelerator
        room = room_for(_BYTES_PER_ELEMENT, accelerator)._replace(input_weight=_INPUT_WEIGHT)
        tiling = Tiling(self._prepared, room, self._inputs, evaluation, evaluation, accelerator)
        fits = accelerator.fits if accelerator else fits_in_memory
        if not fits(_BYTES_PER_ELEMENT * tiling.footprint):
            return None
        try:
            tiling.hold()
        except UnsteadyError:
            return None
        return tiling


def with_draws(
    enclosures: Sequence[Enclosure], prepared: Prepared, inputs: Sequence[Array], context: Context
) -> tuple[Enclosure, ...]:
    """`enclosures`, each of which can also draw its output."""
    draws = Draws(prepared, inputs, context)
    return tuple(replace(x, **draws.drawing(Part(i))._asdict()) for i, x in enumerate(enclosures))


class _Evaluation:
    """A step's noise follows from its number and its values, so all tiles agree on it."""

    def __init__(self, context: Context, seed: int) -> None:
        self._context, self._model, self._seed = context, context.model, seed

    def run(self, graph: Graph, inputs: Sequence[Drawn]) -> list[Drawn]:
        return graph.run(inputs, self.constant, self.apply)

    def given(self, array: Array) -> Drawn:
        """An input. It is exact, unless it holds subnormals that a kernel may read as zero."""
        x = Drawn(_widened(array))
        flushed = flushable(x.value, self._model) if is_float(array.dtype) else None
        if flushed is None:
            return x
        return Noise(self._seed).moved(x, np.where(flushed, np.abs(x.value), 0))

    def constant(self, array: np.ndarray) -> Drawn:
        if array.shape:
            return self.given(array)
        x = literal(array)
        if x.is_exact:
            return Drawn(x.value)
        return Noise(self._seed).moved(Drawn(x.value), x.radius * _HALF_SPREAD)

    def joined(self, shape: Shape, pieces: Iterable[tuple[Box, Drawn]]) -> Drawn:
        arrays: list[Array] = []  # the value, and the draws once a piece has any
        for box, piece in pieces:
            arrays = arrays or [np.empty(shape, piece.value.dtype, like=piece.value)]
            if piece.draws is not None and len(arrays) == 1:
                arrays += [np.copy(arrays[0]) for _ in range(DRAWS)]
            for whole, part in zip(arrays, [piece.value, *piece.each]):
                whole[index_of(box)] = part
        return Drawn(arrays[0], arrays[1:] or None)

    def _noise(self, step: Step) -> Noise:
        return Noise(self._seed, step.outputs[0].number)

    def apply(self, step: Step, operands: list[Drawn]) -> list[Drawn]:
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
                operands = jumps.without_ties(step, operands, self._noise(step))
            return jumps.drawn(step, function, operands, values, self._noise(step))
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
        noise = self._noise(step)
        if own.pending:
            x = noise.flushed(x, own.pending, self._model)
            spread = rounding_spread(x.value, own.pending, self._model)
        if own.is_exact:
            return noise.moved(x, spread)
        if step.format.unit > FLOAT32.unit:
            spread = np.sqrt(spread**2 + (_HALF_SPREAD * own.radius) ** 2)
            return noise.moved(x, spread)
        # The error of an approximation may be the same for all elements.
        bias = np.copysign(own.radius / 2, x.value) if step.name in _CURVED else None
        return noise.moved(x, spread + own.radius, bias, step.name)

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
            self._noise(step),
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


def _widened(x: Array) -> Array:
    return as_array(x, np.float64 if is_float(x.dtype) else None)
