"""Loops and branches. Where a test could go either way, the results of both ways are joined."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxval.bounds.grid import Array
from jaxval.core.dtypes import is_float
from jaxval.graph.program import Graph, Slot, Step
from jaxval.graph.rules.windows import window_view
from jaxval.graph.values import Value, combined, ends, hull, unknown
from jaxval.graph.vocabulary import loop_parts

Run = Callable[[Graph, Sequence[Value]], list[Value]]
# A loop that may still be running so long after the exact one has ended could return anything.
_MOST_DOUBTFUL_TURNS = 64


def scan_turns[T](
    step: Step,
    run: Callable[[Graph, Sequence[T]], list[T]],
    operands: Sequence[T],
    element: Callable[[T, int], T],
) -> tuple[list[T], list[list[T]]]:
    """The last carry, and what each turn gave besides, in the order of the scanned axis."""
    constants, carry, scanned = loop_parts(step, operands)
    order, rows = -1 if step.params["reverse"] else 1, []
    for i in range(step.params["length"])[::order]:
        results = run(step.bodies[0], [*constants, *carry, *(element(x, i) for x in scanned)])
        carry = results[: len(carry)]
        rows.append(results[len(carry) :])
    return carry, rows[::order]


def _scan(step: Step, run: Run, *operands: Value) -> list[Value]:
    carry, rows = scan_turns(step, run, operands, lambda x, i: _at(x, (i, ...)))
    if not rows:
        return [*carry, *map(_nothing, step.outputs[len(carry) :])]
    return [*carry, *(combined(lambda *xs: np.stack(xs), each) for each in zip(*rows))]


def _while(step: Step, run: Run, *operands: Value) -> list[Value]:
    test_constants, constants, carry = loop_parts(step, operands)
    test, body = step.bodies
    (going,) = run(test, [*test_constants, *carry])
    if going.value.shape:
        return _batched_while(step, run, *operands)
    exact, others, turns = None, [], 0
    while turns <= _MOST_DOUBTFUL_TURNS:
        is_doubtful = bool(np.any(going.radius))
        if exact is None and not going.value:
            exact = carry
        elif is_doubtful or not going.value:
            others.append(carry)
        if not going.value and not is_doubtful:
            return _joined(exact or carry, others)
        carry, turns = run(body, [*constants, *carry]), turns + (exact is not None)
        (going,) = run(test, [*test_constants, *carry])
    return [unknown(x.value) for x in exact or carry]


def _batched_while(step: Step, run: Run, *operands: Value) -> list[Value]:
    """Under `vmap` each element has its own test, and keeps its carry once that fails."""
    test_constants, constants, carry = loop_parts(step, operands)
    is_doubtful = False
    while True:
        (going,) = run(step.bodies[0], [*test_constants, *carry])
        is_doubtful |= bool(np.any(going.radius))
        if not going.value.any():
            return [unknown(x.value) for x in carry] if is_doubtful else carry
        pick = functools.partial(_pick_leading, going.value)
        following = run(step.bodies[1], [*constants, *carry])
        carry = [combined(pick, pair) for pair in zip(following, carry)]


def _pick_leading(mask: Array, new: Array, old: Array) -> Array:
    return np.where(np.expand_dims(mask, tuple(range(mask.ndim, np.ndim(new)))), new, old)


def _cond(step: Step, run: Run, index: Value, *operands: Value) -> list[Value]:
    last = len(step.bodies) - 1
    low, high = (np.nan_to_num(end, nan=edge) for end, edge in zip(ends(index), (0, last)))
    chosen, first, final = (int(np.clip(i, 0, last)) for i in (index.value, low, high))
    others = [run(step.bodies[i], operands) for i in range(first, final + 1) if i != chosen]
    return _joined(run(step.bodies[chosen], operands), others)


def _reduce(step: Step, run: Run, *operands: Value) -> list[Value]:
    """With the user's own function, which is taken to apply in order."""
    axes, count = step.params["axes"], len(operands) // 2
    front = tuple(range(len(axes)))
    moved = [x.map(lambda array: np.moveaxis(array, axes, front)) for x in operands[:count]]
    return _folded(step, run, moved, operands[count:], len(axes))


def _reduce_window(step: Step, run: Run, *operands: Value) -> list[Value]:
    count, rank = len(operands) // 2, len(step.shape)

    def windows(array: Array, fill: Array) -> Array:
        return np.moveaxis(
            window_view(array, step.params["window"], fill), range(-rank, 0), range(rank)
        )

    moved = [combined(windows, pair) for pair in zip(operands[:count], operands[count:])]
    padded = _folded(step, run, moved, operands[count:], rank)
    is_inside = windows(np.ones(operands[0].value.shape, bool), False)
    if is_inside.all():
        return padded
    # The padding holds the initial value, which XLA takes for an identity and may skip.
    return _joined(padded, [_folded(step, run, moved, operands[count:], rank, is_inside)])


def _folded(
    step: Step,
    run: Run,
    operands: list[Value],
    initial: Sequence[Value],
    axes: int,
    taken: Array = None,
) -> list[Value]:
    body, carry = step.bodies[0].broadcast(step.shape), [x.spread(step.shape) for x in initial]
    for at in np.ndindex(*operands[0].value.shape[:axes]):
        following = run(body, [*carry, *(_at(x, (*at, ...)) for x in operands)])
        if taken is not None:
            pick = functools.partial(np.where, taken[at])
            following = [combined(pick, pair) for pair in zip(following, carry)]
        carry = following
    return carry


def _at(x: Value, index: tuple[Array, ...]) -> Value:
    return x.map(lambda array: array[index])


def _nothing(slot: Slot) -> Value:
    return Value(np.zeros(slot.shape, np.float64 if is_float(slot.dtype) else slot.dtype))


def _joined(chosen: list[Value], others: list[list[Value]]) -> list[Value]:
    for other in others:
        chosen = [hull(x, y, np.True_) for x, y in zip(chosen, other)]
    return chosen


RULES: dict[str, Callable[..., list[Value]]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
}
