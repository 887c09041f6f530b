"""Which part of each operand a step reads, to give a part of its result."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxval.core.boxes import Box, whole
from jaxval.core.call import Shape
from jaxval.graph.program import Params, Step
from jaxval.graph.vocabulary import ELEMENTWISE, SCATTERS, Window

Labels = Sequence[Sequence[Hashable]]
"""For each operand and then each result, a label for each axis, as in an einsum.

Axes with one label are cut alike. One whose label is None, or is on no result, stays whole.
"""


class Reach(NamedTuple):
    """A smaller step of the same kind."""

    inputs: list[Box]
    outputs: list[Box]
    """What it gives, which may be more than was asked for."""
    params: Params


def reach(step: Step, wanted: Sequence[Box | None]) -> Reach:
    """`wanted` has None for a result that nothing reads."""
    if step.name in _BY_POSITION and wanted[0] and math.prod(step.shape):
        return _BY_POSITION[step.name](step, wanted[0])
    labels, count = _labels(step), len(step.inputs)
    lines: dict[Hashable, range] = {}
    for names, box in zip(labels[count:], wanted):
        for name, line in zip(names, box or ()):
            known = lines.get(name, line)
            lines[name] = range(min(known.start, line.start), max(known.stop, line.stop))
    lines.pop(None, None)
    boxes = [
        tuple(lines.get(name, range(size)) for name, size in zip(names, slot.shape))
        for names, slot in zip(labels, (*step.inputs, *step.outputs))
    ]
    return Reach(boxes[:count], boxes[count:], step.params)


@functools.lru_cache(2**12)
def _labels(step: Step) -> Labels:
    if step.name in _LABELS and not step.bodies:
        return _LABELS[step.name](step)
    return [[None] * len(slot.shape) for slot in (*step.inputs, *step.outputs)]


def _aligned(step: Step, mixed: Iterable[int] = ()) -> Labels:
    """Each tensor has the result's rank, or is a scalar. The step moves along the `mixed` axes."""
    slots, kept = (*step.inputs, *step.outputs), set(range(len(step.shape))) - set(mixed)
    return [
        [i if i in kept and size == step.shape[i] else None for i, size in enumerate(slot.shape)]
        for slot in slots
    ]


def _around_axes(step: Step, axes: Shape) -> Labels:
    """Each tensor has the `axes`, which stay whole, or has only the others."""
    slots = (*step.inputs, *step.outputs)
    every = range(max(len(slot.shape) for slot in slots))
    others = [axis for axis in every if axis not in axes]
    full = [axis if axis in others else None for axis in every]
    return [full if len(slot.shape) == len(full) else others for slot in slots]


def _where_unequal(step: Step, part: Shape) -> Labels:
    outer = step.inputs[0].shape
    return _aligned(step, (axis for axis, size in enumerate(part) if size != outer[axis]))


def _windowed(step: Step) -> Labels:
    still = Window((1,), (1,), ((0, 0),), (1,), (1,))
    each = enumerate(zip(*step.params["window"]))
    return _aligned(step, (axis for axis, parts in each if parts != next(zip(*still))))


def _broadcast(step: Step) -> Labels:
    pairs = zip(step.params["axes"], step.inputs[0].shape)
    return [[axis if size > 1 else None for axis, size in pairs], range(len(step.shape))]


def _dot(step: Step) -> Labels:
    free, labels = itertools.count(len(step.params["batched"][0])), []
    for slot, batched, summed in zip(
        step.inputs, step.params["batched"], step.params["contracted"]
    ):
        fixed = dict.fromkeys(summed) | {axis: place for place, axis in enumerate(batched)}
        labels.append([fixed[i] if i in fixed else next(free) for i in range(len(slot.shape))])
    return [*labels, range(len(step.shape))]


def _convolution(step: Step) -> Labels:
    image = "image" if step.params["batch_groups"] == 1 else None
    filter = "filter" if image and step.params["feature_groups"] == 1 else None
    leading = (image, None), (filter, None), (image, filter)
    return [
        [dict(zip(order, names)).get(axis) for axis in range(len(order))]
        for order, names in zip(step.params["orders"], leading)
    ]


def _indexed(step: Step, slices: Shape) -> Labels:
    """For the operand, the indices, and the `slices` that are gathered or scattered."""
    layout, operand = step.params["indexing"], step.inputs[0].shape
    batch = [axis for axis in range(len(slices)) if axis not in layout.window_axes]
    kept = [axis for axis in range(len(operand)) if axis not in layout.dropped]
    paired = {axis: batch[of_indices] for axis, of_indices in layout.batched}
    for axis, window in zip(kept, layout.window_axes):
        if axis not in layout.indexed and slices[window] == operand[axis]:
            paired[axis] = window
    of_slices = [i if i in (*batch, *paired.values()) else None for i in range(len(slices))]
    return [[paired.get(axis) for axis in range(len(operand))], [*batch, None], of_slices]


def _scatter(step: Step) -> Labels:
    labels = _indexed(step, step.inputs[2].shape)
    return [*labels, labels[0]]


def _each(names: str, labels: Callable[[Step], Labels]) -> dict[str, Callable[[Step], Labels]]:
    return dict.fromkeys(names.split(), labels)


_LABELS: dict[str, Callable[[Step], Labels]] = {
    **dict.fromkeys(ELEMENTWISE, _aligned),
    **dict.fromkeys(SCATTERS, _scatter),
    **_each("mask softmax_shift reduce_precision nextafter population_count clz", _aligned),
    **_each("shift_left shift_right_logical shift_right_arithmetic", _aligned),
    **_each("online_exp is_extreme reverse", lambda s: _aligned(s, s.params["axes"])),
    **_each(
        "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin"
        " count_extremes",
        lambda s: _around_axes(s, s.params["axes"]),
    ),
    **_each(
        "concatenate stack split sort top_k cumsum cumprod cummax cummin cumlogsumexp",
        lambda s: _around_axes(s, (s.params["axis"],)),
    ),
    **_each("reduce_window_sum reduce_window_max reduce_window_min", _windowed),
    **_each("select_and_gather_add select_and_scatter_add", _windowed),
    "identity": lambda s: 2 * [[(x.number, i) for i in range(len(x.shape))] for x in s.inputs],
    "bitcast": lambda s: _around_axes(s, (min(len(s.shape), len(s.inputs[0].shape)),)),
    "pad": lambda s: _aligned(s, np.flatnonzero(list(map(any, s.params["padding"])))),
    "tile": lambda s: _where_unequal(s, s.shape),
    "dynamic_slice": lambda s: _where_unequal(s, s.shape),
    "dynamic_update_slice": lambda s: _where_unequal(s, s.inputs[1].shape),
    "transpose": lambda s: [range(len(s.shape)), s.params["permutation"]],
    "broadcast": _broadcast,
    "dot": _dot,
    "conv": _convolution,
    "gather": lambda s: _indexed(s, s.shape),
}


def _slice(step: Step, box: Box) -> Reach:
    starts, stops, strides = (step.params[name] for name in ("starts", "stops", "strides"))
    taken = [
        range(*each)[line.start : line.stop] for *each, line in zip(starts, stops, strides, box)
    ]
    read = tuple(range(line[0], line[-1] + 1) for line in taken)
    moved = {"starts": (0,) * len(box), "stops": tuple(map(len, read))}
    return Reach([read], [box], {**step.params, **moved})


def _iota(step: Step, box: Box) -> Reach:
    start = step.params.get("start", 0) + box[step.params["axis"]].start
    return Reach([], [box], {**step.params, "start": start})


def _reshape(step: Step, box: Box) -> Reach:
    """Axes that merge or split form a group, of which only one unbroken run can be taken."""
    before, after = step.inputs[0].shape, step.shape
    if step.params["order"] is not None:
        return Reach([whole(before)], [whole(after)], step.params)
    read: Box = ()
    made: Box = ()
    for old, new in _groups(before, after):
        run, wanted = None, _run_of(box[len(made) :], new)
        while run != wanted:
            run = wanted
            wanted = _run_of(_box_of(_run_of(_box_of(run, old), old), new), new)
        read, made = read + _box_of(wanted, old), made + _box_of(wanted, new)
    return Reach([read], [made], step.params)


@functools.lru_cache(2**12)
def _groups(*shapes: Shape) -> list[tuple[Shape, ...]]:
    """The shapes, cut wherever both have had the same number of elements."""
    counts = [list(itertools.accumulate(shape, operator.mul)) for shape in shapes]
    ends = sorted({1, *counts[0]} & {1, *counts[1]})
    return [
        tuple(
            tuple(n for n, count in zip(shape, each) if bisect.bisect_left(ends, count) == group)
            for shape, each in zip(shapes, counts)
        )
        for group in range(len(ends))
    ]


def _run_of(box: Box, shape: Shape) -> range:
    """The flat positions from the first element of `box` to its last."""
    first = last = 0
    for line, size in zip(box, shape):
        first, last = first * size + line[0], last * size + line[-1]
    return range(first, last + 1)


def _box_of(run: range, shape: Shape) -> Box:
    """The least box that holds `run`, among those whose flat positions are unbroken."""
    if not shape:
        return ()
    stride = math.prod(shape[1:])
    first, last = run[0] // stride, run[-1] // stride
    rest = range(run.start - first * stride, run.stop - first * stride)
    return range(first, last + 1), *(
        _box_of(rest, shape[1:]) if first == last else whole(shape[1:])
    )


_BY_POSITION = {"slice": _slice, "iota": _iota, "reshape": _reshape}
