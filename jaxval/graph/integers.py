"""Tells how large the values of an integer input may be, as far as the graph shows.

Packed words need all their bits. An index, a length or a count of steps must stay small, and a
term of a sum must not overflow, since a kernel may add in a wider type than its spec.
"""

import math

import numpy as np

from jaxval.graph.program import Graph, Slot, Step
from jaxval.graph.vocabulary import ADDITIONS, MOVES, PASSING_ON, SCATTERS, longest_sum

_ON_BITS = ("and", "or", "xor", "not", "reduce_and", "reduce_or", "reduce_xor")
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
_NO_LARGER = (
    *MOVES,
    "max",
    "min",
    "clamp",
    "reduce_max",
    "reduce_min",
    "sort",
    "div",
    "neg",
    "abs",
)
_READS_FIRST = ("gather", "dynamic_slice", "top_k")
_ENDS = ("population_count", "clz", "bitcast", "argmax", "argmin", "sign")
_SUMS = ("add", "sub", "reduce_sum", "cumsum", "reduce_window_sum")


def free_bits(graph: Graph, positions: list[int]) -> dict[int, int]:
    """For those of the integer inputs at `positions` that may be large, the bits of their size."""
    found = {}
    for position in positions:
        most = 8 * graph.inputs[position].dtype.itemsize
        candidates = (bits for bits in (most, 26, 14, 11) if bits <= most)
        fitting = (b for b in candidates if _can_take(graph, {graph.inputs[position]: b}))
        if bits := next(fitting, 0):
            found[position] = bits
    return found


def _can_take(graph: Graph, bits: dict[Slot, float]) -> bool:
    """Follows the `bits` of the inputs through every step that a value of theirs reaches."""
    for step in graph.steps:
        if not any(slot in bits for slot in step.inputs):
            continue
        found = _result_bits(step, bits)
        if found > 8 * step.dtype.itemsize - (step.name in (*_SUMS, "mul", "dot", "conv")):
            return False
        if found:
            bits.update(dict.fromkeys(step.outputs, found))
    return True


def _result_bits(step: Step, bits: dict[Slot, float]) -> float:
    """0 where the size of the input no longer matters, and infinity where it must be small."""
    name, width = step.name, 8 * step.dtype.itemsize
    first, *others = (slot in bits for slot in step.inputs)
    largest = max(bits.get(slot, 0) for slot in step.inputs)
    if name in _ENDS or (name == "cast" and step.dtype == np.bool_):
        return 0
    if name == "cast":
        if step.is_float:
            return 0 if largest < math.log2(step.format.max) else math.inf
        return min(largest, width)
    if name in ("and", "rem") and first != any(others):  # a mask or a modulus bounds it
        return 0 if first or name == "and" else math.inf
    if name in (*_SHIFTS, *_READS_FIRST):
        return math.inf if any(others) else width if name == "shift_left" else largest
    if name in (*_ON_BITS, *_NO_LARGER, "rem") or (name == "select" and not first):
        return min(largest, width)
    if name in ("eq", "ne", "lt", "le", "gt", "ge"):
        # Against a count of positions it is a length, which a kernel would loop to.
        is_scalar = all(slot in bits or not slot.shape for slot in step.inputs)
        return 0 if is_scalar else math.inf
    # Another input may be as large as this one.
    if name in _SUMS:
        return largest + math.log2(max(longest_sum(step), 2))
    if name in ("mul", "dot", "conv"):
        return 2 * largest + math.log2(max(longest_sum(step), 1))
    return math.inf


def is_unbounded_index(graph: Graph, position: int) -> bool:
    """Whether that input says where to gather or scatter, and no step keeps it in range."""
    reached = {graph.inputs[position]}
    for step in graph.steps:
        if step.name in ("gather", *SCATTERS) and step.inputs[1] in reached:
            return True
        hands_on = step.name in (*PASSING_ON, *ADDITIONS, "mul") and step.dtype.kind in "iu"
        if hands_on and not reached.isdisjoint(step.inputs):
            reached.update(step.outputs)
    return False
