"""Draws of the steps whose results jump: comparisons, roundings to integers and choices.

A flip is no small error, and a kernel may have one that 16 draws would lack. So the draws are
pushed until every element that could flip does so in one of them.
"""

from collections.abc import Sequence

import numpy as np

from jaxval.bounds.enclosure import DRAWS, Drawn
from jaxval.bounds.grid import Array
from jaxval.bounds.noise import Noise, hashed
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
_REACH = 6
_TIE_BREAK, _TIE_BREAK_AT_ZERO = 2.0**-40, 2.0**-200


def is_jump(step: Step, context: Context) -> bool:
    if step.name == "cast" and is_float(step.inputs[0].dtype):
        return not step.is_float or context.leeway(step).is_stored
    return step.name in _JUMPS


def is_choice(step: Step) -> bool:
    """Whether a flip is between two elements, which a few draws may happen to push alike."""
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

    pushed = list(operands)
    for i in _deciding(step, operands):
        pushed[i] = _pushed(operands[i], noise.seed, by_position=step.name in _CHOICES)
    found: list[Sequence[Array]] = list(zip(*map(function, *(x.each for x in pushed))))
    if step.name in ("sort", "top_k"):  # the sorted values themselves do not jump
        found[0] = [results[0] for results in map(function, *(x.each for x in operands))]
    return list(map(Drawn, values, found))


def _pushed(x: Drawn, seed: int, by_position: bool) -> Drawn:
    """Each element goes as high as rounding could take it in one draw, and as low in another.

    Equal values cross a threshold together, so a hash of the value picks those draws.
    """
    if x.draws is None:
        return x
    reach, rng = _REACH * x.width, np.random.default_rng(seed)
    keys = rng.random(x.value.shape) if by_position else x.value
    places = hashed(keys, int(rng.integers(2**32)))
    up, offset = places % DRAWS, 1 + places // DRAWS % (DRAWS - 1)
    down, reach = (up + offset) % DRAWS, np.where(np.isfinite(reach), reach, 0.0)
    high, low = x.value + reach, x.value - reach
    each = enumerate(x.draws)
    return Drawn(x.value, [np.where(up == i, high, np.where(down == i, low, y)) for i, y in each])


def _deciding(step: Step, operands: list[Drawn]) -> list[int]:
    """The positions of the floats that the jump depends on."""
    floats = [i for i, x in enumerate(operands) if x.value.dtype == np.float64]
    return floats[1:] if step.name.startswith("select_and") else floats  # its first is passed on
