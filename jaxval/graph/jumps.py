"""Draws of the steps whose results jump: comparisons, roundings to integers and choices.

A flip is no small error, and a kernel may have one that 16 draws lack. So where flips are few,
the draws are pushed until every element that could flip does so in about half of them.
"""

from collections.abc import Sequence

import numpy as np

from jaxval.bounds.enclosure import DRAWS, Drawn
from jaxval.bounds.grid import Array
from jaxval.bounds.noise import Noise
from jaxval.core.dtypes import is_float
from jaxval.graph.context import Context
from jaxval.graph.plain import Plain
from jaxval.graph.program import Step

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "lt_to", "le_to", "eq_to"}
_CHOICES = {
    *("argmax", "argmin", "is_extreme", "sort", "top_k"),
    *("select_and_scatter_add", "select_and_gather_add"),
}
_JUMPS = {*_COMPARISONS, *_CHOICES, "floor", "ceil", "round", "sign", "bitcast"}
# No rounding moves an element by more than so many spreads.
_REACH = 8
# So many flips in each draw leave room for all that a kernel may have by chance.
_MANY_FLIPS = 12
_TIE_BREAK, _TIE_BREAK_AT_ZERO = 2.0**-40, 2.0**-200


def is_jump(step: Step, context: Context) -> bool:
    if step.name == "cast" and is_float(step.inputs[0].dtype):
        return not step.is_float or context.leeway(step).is_stored
    return step.name in _JUMPS


def is_choice(step: Step) -> bool:
    """Whether a flip takes two elements pushed opposite ways, which a few draws may lack."""
    floats = [slot for slot in step.inputs if is_float(slot.dtype) and slot.shape]
    return step.name in _CHOICES or (step.name in _COMPARISONS and len(floats) > 1)


def without_ties(step: Step, operands: list[Drawn], noise: Noise) -> list[Drawn]:
    """A draw breaks all ties with a threshold one way, as a kernel does, and others at random."""
    if not (deciding := _deciding(step, operands)):
        return operands
    position = max(deciding, key=lambda i: operands[i].value.size)
    x, rng = operands[position], np.random.default_rng(noise.seed)
    nudge = np.where(np.isfinite(x.value), _TIE_BREAK * np.abs(x.value), 0.0) + _TIE_BREAK_AT_ZERO
    leans = np.sign(noise.leaning("ties"))
    ways = (lean + rng.uniform(-1 / 2, 1 / 2, x.value.shape) for lean in leans)
    broken = Drawn(x.value, [draw + way * nudge for draw, way in zip(x.each, ways)])
    return [*operands[:position], broken, *operands[position + 1 :]]


def drawn(
    step: Step, function: Plain, operands: list[Drawn], values: list[Array], noise: Noise
) -> list[Drawn]:
    """`values` are the exact results."""
    if all(x.draws is None for x in operands):
        return [Drawn(value) for value in values]

    deciding = _deciding(step, operands)
    errors = {i: operands[i].errors for i in deciding if operands[i].draws is not None}
    pushes = {
        i: _pushes(each, noise if step.name in _CHOICES else None) for i, each in errors.items()
    }

    def results(reach: float, count: int = DRAWS, is_pure: bool = False) -> list[Sequence[Array]]:
        each = [[x.value] * count if is_pure else x.each[:count] for x in operands]
        for i, push in pushes.items() if reach > 1 else ():
            each[i] = operands[i].value + reach * push[:count]
        return list(zip(*map(function, *each)))

    flips = np.count_nonzero(np.not_equal(results(_REACH, 4, is_pure=True)[-1], values[-1])) / 4
    found = results(_REACH * min(_MANY_FLIPS / max(flips, 1), 1))
    if step.name in ("sort", "top_k"):  # the sorted values themselves do not jump
        found[0] = results(1)[0]
    return list(map(Drawn, values, found))


def _pushes(errors: np.ndarray, noise: Noise | None) -> np.ndarray:
    """One spread for each element: the way of its error or at random, and next the other way."""
    spread = np.sqrt(np.einsum("i...,i...->...", errors, errors) / DRAWS)
    ways = errors[::2]
    if noise:
        ways = np.random.default_rng(noise.seed).uniform(-1, 1, ways.shape)
    pushes = np.copysign(np.where(np.isfinite(spread), spread, 0.0), ways)
    return np.stack([pushes, -pushes], 1).reshape(errors.shape)


def _deciding(step: Step, operands: list[Drawn]) -> list[int]:
    """The positions of the floats that the jump depends on."""
    floats = [i for i, x in enumerate(operands) if x.value.dtype == np.float64]
    return floats[1:] if step.name.startswith("select_and") else floats  # its first is passed on
