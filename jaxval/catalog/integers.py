"""Lets an operator that takes floats, int32 and codes take every other width of integer too."""

from dataclasses import replace

import numpy as np

from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model
from jaxval.catalog.common import NUMBERS
from jaxval.catalog.record import Operator
from jaxval.core.call import Call
from jaxval.core.dtypes import OTHER_INTEGERS


def with_other_integers(operator: Operator) -> Operator:
    """No suite has them. Its own bound, in float64, tells only where a result is left open."""
    if not set(NUMBERS) <= set(operator.dtypes):
        return operator

    def bound(call: Call, model: Model) -> Enclosure | tuple[Enclosure, ...]:
        rough = operator.bound(call, model)
        if call.dtype not in OTHER_INTEGERS:
            return rough
        assert isinstance(rough, Enclosure)
        exact = np.asarray(operator.reference(*call.inputs, **call.attrs))
        integers = exact if exact.itemsize == 8 else None
        return replace(exactly(exact), others=rough.others, integers=integers)

    dtypes = (*operator.call_only_dtypes, *OTHER_INTEGERS)
    return replace(operator, bound=bound, call_only_dtypes=dtypes)
