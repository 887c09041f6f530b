"""Tells whether an operator treats each row of a call on its own, so that rows can be repeated."""

import numpy as np

from jaxval.bounds.model import Model
from jaxval.catalog.record import Operator
from jaxval.catalog.record.computation import enclosed
from jaxval.core.call import Call
from jaxval.core.errors import UsageError
from jaxval.core.quantized import values_of, with_values

_MANY_REPEATS = 2**20


def repeatable_inputs(operator: Operator, call: Call) -> list[int]:
    """The inputs along whose first axis each output just grows. Empty if there are none."""
    rows = max(call.shapes, key=len)[:1]
    alike = [i for i, shape in enumerate(call.shapes) if shape and shape[:1] == rows]
    for positions in (alike, alike[:1]) if alike else ():
        if not operator.given_inputs.isdisjoint(positions):
            continue  # repeats would break what the user's values promise, such as their order
        try:
            if _keeps_form(operator, call, positions) and _keeps_values(operator, call, positions):
                return positions
        except UsageError:
            continue
    return []


def _keeps_form(operator: Operator, call: Call, positions: list[int]) -> bool:
    """Twice first, since a spec that unrolls a loop over the rows could not be traced on many."""
    output = operator.output_shape(*call.shapes, **call.attrs)
    for times in (2, _MANY_REPEATS):
        shapes = tuple(
            (times * shape[0], *shape[1:]) if i in positions else shape
            for i, shape in enumerate(call.shapes)
        )
        grown = operator.output_shape(*shapes, **call.attrs)
        if not output or tuple(grown) != (times * output[0], *output[1:]):
            return False
        if not operator.is_scaled_up(call.shapes, shapes, call.attrs, times):
            return False
    return True


def _keeps_values(operator: Operator, call: Call, positions: list[int]) -> bool:
    """It is tried: the rows twice and the first once more must give their results likewise."""
    longer = call.with_inputs(
        *(
            with_values(x, _lengthened(values_of(x))) if i in positions else x
            for i, x in enumerate(call.inputs)
        )
    )
    operator.check(longer.shapes, longer.attrs)
    rows = call.shapes[positions[0]][:1]
    return all(
        y.shape[:1] == rows
        and more.shape == _lengthened(y).shape
        and np.allclose(more, _lengthened(y), rtol=1e-9, atol=0, equal_nan=True)
        for y, more in zip(_exact(operator, call), _exact(operator, longer))
    )


def _lengthened(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array, array, array[:1]])


@np.errstate(all="ignore")
def _exact(operator: Operator, call: Call) -> list[np.ndarray]:
    specs = operator.output_specs(call)
    enclosures = enclosed(operator.bound, call, specs, Model())
    return [np.broadcast_to(each.value, spec.shape) for each, spec in zip(enclosures, specs)]
