"""Finds the outputs that are the indices of an argmax, a top-k or a sort, and their keys."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxval.bounds.enclosure import Enclosure, Picks
from jaxval.bounds.grid import Array
from jaxval.core.dtypes import is_float
from jaxval.graph.analysis import Prepared
from jaxval.graph.context import Context
from jaxval.graph.evaluate import evaluate
from jaxval.graph.program import Graph, Slot, Step
from jaxval.graph.rounding import settled_whole

_KEEPING_ORDER = ("identity", "cast", "reshape", "broadcast")


@np.errstate(all="ignore")
def with_picks(
    enclosures: Sequence[Enclosure], prepared: Prepared, inputs: Sequence[Array], context: Context
) -> tuple[Enclosure, ...]:
    """`enclosures`, held where ties are open to indices that are distinct and that really tie."""
    pairs = zip(enclosures, prepared.graph.outputs)
    return tuple(replace(x, picks=_picks(slot, prepared, inputs, context)) for x, slot in pairs)


def open_choice(output: Slot, graph: Graph, context: Context) -> tuple[Step, int, int] | None:
    """As `_origin`, for an output of indices whose ties may go either way."""
    if is_float(output.dtype) or not (found := _origin(graph, output)):
        return None
    return found if context.allows_any_ties or not found[0].params.get("is_stable", True) else None


def _picks(
    output: Slot, prepared: Prepared, inputs: Sequence[Array], context: Context
) -> Picks | None:
    if not (found := open_choice(output, prepared.graph, context)):
        return None
    step, position, axis = found
    needed = (step.inputs[0], step.inputs[position if step.name == "sort" else 0])
    graph = replace(prepared.graph, outputs=needed)
    key, carried = evaluate(replace(prepared, graph=graph), inputs, context)
    # Of keys that rounding may reorder, only the repeats can be checked.
    is_exact = settled_whole(key, context).is_exact
    keys = np.asarray(key.value, np.float64) if is_exact else np.zeros(needed[0].shape)
    if step.name != "sort":
        return Picks(keys, axis)
    order = np.argsort(carried.value, axis)
    positions = np.indices(keys.shape, sparse=True)[axis]
    are_indices = carried.is_exact and np.all(np.sort(carried.value, axis) == positions)
    return Picks(np.take_along_axis(keys, order, axis), axis) if are_indices else None


def _origin(graph: Graph, slot: Slot) -> tuple[Step, int, int] | None:
    """The step that picks, which of its results `slot` shows, and along which axis."""
    moved: set[int] = set()
    while (step := graph.maker(slot)) and step.inputs:
        source, position = step.inputs[0], step.outputs.index(slot)
        if step.name in ("argmax", "argmin") or (step.name in ("top_k", "sort") and position):
            axis = step.params["axes"][0] if "axes" in step.params else step.params["axis"]
            return (step, position, axis) if moved <= ({axis} if position else set()) else None
        if step.name == "reverse":
            moved |= set(step.params["axes"])
        elif step.name == "slice":
            moved |= {i for i, (a, b) in enumerate(zip(source.shape, slot.shape)) if a != b}
        elif not _keeps_order(step) or (moved and source.shape != slot.shape):
            break
        slot = source
    return None


def _keeps_order(step: Step) -> bool:
    has_same_size = math.prod(step.inputs[0].shape) == math.prod(step.shape)
    return step.name in _KEEPING_ORDER and has_same_size and not step.params.get("order")
