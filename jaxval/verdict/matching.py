"""Which named arithmetics give the very codes that a kernel gave."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.errors import UsageError
from jaxval.core.quantized import values_of
from jaxval.core.result import Result
from jaxval.verdict.examine import blocks_of


class Matcher:
    """Drops an arithmetic once it is refuted for an operator and a dtype.

    One serves cases whose order is fixed: a whole run in one process, but in a worker one batch,
    so that no result depends on how the batches are shared out.
    """

    def __init__(self) -> None:
        self._refuted: set[tuple[str, str, str]] = set()

    def marked(self, result: Result, operator: Operator, call: Call, output: Any) -> Result:
        """`result`, with its `arithmetics` and `refuted`, if its output was one of codes."""
        if not result.digest or not operator.output_qinfo(call):
            return result
        matched, refuted = [], []
        gives = functools.cache(
            lambda name: _gives(operator, call.with_attrs(arithmetic=name), output)
        )
        for name in operator.arithmetics:
            if not _is_defined(operator, call.with_attrs(arithmetic=name)):
                continue
            key = operator.name, call.dtype, name
            stand_in = operator.alike[0] if name in operator.alike else name
            if key not in self._refuted and gives(stand_in):
                matched.append(name)
            else:
                refuted.append(name)
                self._refuted.add(key)
        return replace(result, arithmetics=tuple(matched), refuted=tuple(refuted))


def _is_defined(operator: Operator, call: Call) -> bool:
    try:
        operator.check(call.shapes, call.attrs)
        operator.check_values(call)
    except UsageError:
        return False
    return True


def _gives(operator: Operator, call: Call, output: Any) -> bool:
    codes = values_of(output)
    return all(
        np.array_equal(operator.reference(*block.inputs, **block.attrs).values, codes[index])
        for block, index in blocks_of(operator, call, codes.shape)
    )
