"""Draws of the steps whose results jump: comparisons, roundings to integers and choices.

A flip is no small error, and a kernel may have one that 16 draws lack. So where flips are few,
the draws are pushed until every element that could flip does so in about half of them.
"""

from collections.abc import Sequence

import numpy as np

from jaxval.bounds.enclosure import DRAWS, Drawn
from jaxval.bounds.grid import Array
from jaxval.bounds.noise import leaning
from jaxval.core.dtypes import is_float
from jaxval.graph.context import Context
from jaxval.graph.plain import Plain
from jaxval.graph.program import Step

_JUMPS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "lt_to", "le_to", "eq_to"),
    *("floor", "ceil", "round", "sign", "bitcast", "argmax", "argmin", "is_extreme"),
    *("sort", "top_k", "select_and_scatter_add", "select_and_gather_add"),
}
# No rounding moves an element by more than so many spreads.
_REACH = 8
# So many flips in each draw leave room for all that a kernel may have by chance.
_MANY_FLIPS = 12
_TIE_BREAK, _TIE_BREAK_AT_ZERO = 2.0**-40, 2.0**-200


def is_jump(step: Step, context: Context) -> bool:
    if step.name == "cast" and is_float(step.inputs[0].dtype):
        return not step.is_float or context.leeway(step).is_stored
    return step.name in _JUMPS


def drawn(
    step: Step, function: Plain, operands: list[Drawn], values: list[Array], has_open_ties: bool
) -> list[Drawn]:
    """`values` are the exact results."""
    deciding = [i for i, x in enumerate(operands) if x.value.dtype == np.float64]
    if step.name.startswith("select_and"):  # the first operand is only passed on
        deciding = deciding[1:]
    if has_open_ties and deciding:
        first = max(deciding, key=lambda i: operands[i].value.size)
        operands = [_without_ties(x) if i == first else x for i, x in enumerate(operands)]
    if all(x.draws is None for x in operands):
        return [Drawn(value) for value in values]

    errors = {i: operands[i].errors for i in deciding if operands[i].draws is not None}
    pushes = {i: np.copysign(_spread(each), each) for i, each in errors.items()}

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


def _spread(errors: np.ndarray) -> Array:
    spread = np.sqrt(np.einsum("i...,i...->...", errors, errors) / DRAWS)
    return np.where(np.isfinite(spread), spread, 0.0)


def _without_ties(x: Drawn) -> Drawn:
    """A draw breaks all ties with a threshold one way, as a kernel does, and others at random."""
    rng = np.random.default_rng(0)
    step = np.where(np.isfinite(x.value), _TIE_BREAK * np.abs(x.value), 0.0) + _TIE_BREAK_AT_ZERO
    ways = (np.sign(lean) + rng.uniform(-1 / 2, 1 / 2, x.value.shape) for lean in leaning("ties"))
    return Drawn(x.value, [draw + way * step for draw, way in zip(x.each, ways)])
