"""Under a `-steps` trade, gives each step that computes the precision of the half type."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxval.bounds.grid import ulp
from jaxval.bounds.model import Model
from jaxval.core.dtypes import is_float
from jaxval.graph.program import Graph, Slot, Step, format_of
from jaxval.graph.vocabulary import PASSING_ON

_NOT_ROUNDING = {*PASSING_ON, "bitcast", "nextafter", "reduce_precision", "sort", "top_k"}


def narrowed(graph: Graph, model: Model) -> Graph:
    if not model.steps:
        return graph
    slots = (slot for step in graph.all_steps() for slot in (*step.inputs, *step.outputs))
    last = max((slot.number for slot in (*graph.inputs, *slots)), default=0)
    return _narrowed(graph, model, itertools.count(last + 1))


def _narrowed(graph: Graph, model: Model, numbers: Iterator[int]) -> Graph:
    """What follows from constants alone, as a table of angles does, is rounded only where read."""
    varying, steps = set(graph.inputs), list[Step]()
    rounded = {slot: slot for slot, x in graph.constants.items() if _is_held(x, model)}

    def operand(slot: Slot) -> Slot:
        if slot not in rounded and _is_wider(slot, model):
            rounded[slot] = slot._replace(number=next(numbers))
            format = model.coarsened(format_of(slot.dtype))
            steps.append(Step("cast", (slot,), (rounded[slot],), rounding=format))
        return rounded.get(slot, slot)

    for step in graph.steps:
        is_varying = not varying.isdisjoint(step.inputs)
        varying.update(step.outputs if is_varying else ())
        if step.bodies and step.name in ("scan", "while", "cond"):
            step = replace(step, bodies=tuple(_narrowed(b, model, numbers) for b in step.bodies))
        elif is_varying and _is_wider(step.outputs[0], model) and step.name not in _NOT_ROUNDING:
            inputs = tuple(map(operand, step.inputs))
            step = replace(step, inputs=inputs, rounding=model.coarsened(step.format))
        if step.rounding or (
            step.name in PASSING_ON
            and all(slot in rounded or not _is_wider(slot, model) for slot in step.inputs)
        ):
            rounded.update(zip(step.outputs, step.outputs))
        steps.append(step)
    return replace(graph, steps=tuple(steps))


def _is_wider(slot: Slot, model: Model) -> bool:
    return is_float(slot.dtype) and model.coarsened(format := format_of(slot.dtype)) != format


def _is_held(constant: np.ndarray, model: Model) -> bool:
    if not is_float(constant.dtype):
        return True
    values = constant.astype(np.float64)
    finite = values[np.isfinite(values)]
    return not np.any(finite % ulp(finite, model.coarsened(format_of(constant.dtype))))
