"""Tells from two traces of a spec whether it only does the same on more rows."""

import numpy as np

from jaxval.graph.program import Graph
from jaxval.graph.rules.grouped import ragged_length


def is_scaled_up(small: Graph, large: Graph, times: int) -> bool:
    """Whether `large` has the steps of `small`, on axes that are as long or `times` as long.

    None of its steps may count along an axis that has grown.
    """
    steps, others = list(small.all_steps()), list(large.all_steps())
    if [step.name for step in steps] != [step.name for step in others]:
        return False
    constants, more = list(small.constants.values()), list(large.constants.values())
    if len(constants) != len(more) or not all(map(np.array_equal, constants, more)):
        return False
    for step, other in zip(steps, others):
        if step.name == "iota" and step.shape[(axis := step.params["axis"])] != other.shape[axis]:
            return False
        if step.name == "ragged_dot" and ragged_length(step) != ragged_length(other):
            return False
        for slot, grown in zip(step.outputs, other.outputs):
            if not all(b in (a, a * times) for a, b in zip(slot.shape, grown.shape)):
                return False
    return True
