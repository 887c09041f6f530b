"""What the records of operators that are bounded step by step share."""

from collections.abc import Callable
from typing import Any

from jaxval.bounds import balls
from jaxval.bounds.composites import Steps
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.operands import Ball
from jaxval.catalog.record import Operator
from jaxval.core.call import Call
from jaxval.core.dtypes import FLOAT32, FORMATS


def composite_operator(
    reference: Any, radius: Callable[[Call, Steps], Array], **fields: Any
) -> Operator:
    """An operator whose result may be `radius` away from its reference's."""

    def bound(call: Call, model: Model) -> Enclosure:
        format = accumulator(call.dtype, call.attrs["mixed_precision"])
        steps = Steps(format, FORMATS.get(call.dtype, FLOAT32), model)
        return balls.enclosure(Ball(operator.real_result(call), radius(call, steps)))

    operator = Operator(name=reference.__name__, reference=reference, bound=bound, **fields)
    return operator
