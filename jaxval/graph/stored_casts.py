"""Finds the casts whose rounded value others can see, so that a kernel must really use it."""

from collections.abc import Iterable

from jaxval.graph.program import Program, Slot, Step
from jaxval.graph.rules import movement

_CAST = "convert_element_type"


def mark_stored_casts(program: Program, outputs: Iterable[Slot]) -> None:
    """Marks each cast whose result reaches one of `outputs` and is computed with too.

    Whoever reads a returned scale must find the one that the other outputs were made with.
    """
    returned, computed_with = set(outputs), set[Slot]()
    for step in reversed(program.steps):
        is_returned = not returned.isdisjoint(step.outputs)
        is_move = _is_move(step)
        # Only a value that has been rounded has bits to read.
        if (is_move and is_returned) or step.name == "bitcast_convert_type":
            returned.update(step.inputs)
        if not is_move or not computed_with.isdisjoint(step.outputs):
            computed_with.update(step.inputs)
        for body in step.bodies if step.name in ("scan", "cond") else ():
            pairs = zip(body.outputs, step.outputs)
            mark_stored_casts(body, (inner for inner, outer in pairs if outer in returned))
    casts = [step for step in program.steps if step.name == _CAST and not _is_move(step)]

    def among(slots: set[Slot]) -> set[object]:
        """A spec may write the same cast twice."""
        return {(step.inputs, step.dtype) for step in casts if step.outputs[0] in slots}

    stored = among(returned) & among(computed_with)
    for step in casts:
        step.is_stored = (step.inputs, step.dtype) in stored


def _is_move(step: Step) -> bool:
    """A widening cast does not count: a kernel may leave out a cast that is undone."""
    if step.name == _CAST:
        return step.inputs[0].dtype == step.dtype
    return step.name in movement.RULES
