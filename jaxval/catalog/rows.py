"""Tells whether an operator treats each row of a call on its own, so that rows can be repeated."""

import numpy as np

from jaxval.bounds.model import Model
from jaxval.catalog.record.computation import Computation, enclosed
from jaxval.core.call import Call
from jaxval.core.quantized import values_of, with_values


def repeatable_inputs(operator: Computation, call: Call) -> list[int]:
    """The inputs along whose first axis each output just grows. Empty if there are none.

    It is found out by trial: one more copy of the first row must give one more of its result.
    """
    rows = max(call.shapes, key=len)[:1]
    alike = [i for i, shape in enumerate(call.shapes) if shape and shape[:1] == rows]
    for positions in (alike, alike[:1]) if alike else ():
        longer = call.with_inputs(
            *(
                with_values(x, _with_first_row(values_of(x))) if i in positions else x
                for i, x in enumerate(call.inputs)
            )
        )
        if operator.admits(longer.shapes, longer.attrs) and all(
            y.shape[:1] == rows
            and more.shape == (len(y) + 1, *y.shape[1:])
            and np.allclose(more, _with_first_row(y), rtol=1e-9, atol=1e-12, equal_nan=True)
            for y, more in zip(_exact(operator, call), _exact(operator, longer))
        ):
            return positions
    return []


def _with_first_row(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array, array[:1]])


@np.errstate(all="ignore")
def _exact(operator: Computation, call: Call) -> list[np.ndarray]:
    specs = operator.output_specs(call)
    enclosures = enclosed(operator.bound, call, specs, Model())
    return [np.broadcast_to(each.value, spec.shape) for each, spec in zip(enclosures, specs)]
