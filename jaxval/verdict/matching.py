"""Finds the named arithmetics that give the very codes that a kernel gave."""

import functools

import numpy as np

from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.quantized import dtype_of
from jaxval.verdict.blocks import block_index, output_blocks
from jaxval.verdict.comparison import is_valid


class Matcher:
    """Remembers which arithmetics are refuted.

    It stops trying one that is refuted for an operator and a dtype. Results must not depend on how
    batches are shared out, so one matcher serves a whole run in a single process, but only one
    batch in a worker.
    """

    def __init__(self) -> None:
        self._refuted: set[tuple[str, str, str]] = set()

    def match(
        self, operator: Operator, call: Call, codes: np.ndarray
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Of the arithmetics that define this call, those that give `codes`, and the others."""

        @functools.cache
        def gives_codes(name: str) -> bool:
            blocks = output_blocks(operator, call.with_attrs(arithmetic=name), codes.shape, None)
            given = (
                (operator.reference(*b.inputs, **b.attrs), block_index(at)) for b, at in blocks
            )
            return all(np.array_equal(output.values, codes[index]) for output, index in given)

        matched, refuted = [], []
        for name in operator.arithmetics_for(*map(dtype_of, call.inputs)):
            if not is_valid(operator, call.with_attrs(arithmetic=name)):
                continue
            key = operator.name, call.dtype, name
            stand_in = operator.alike[0] if name in operator.alike else name
            if key not in self._refuted and gives_codes(stand_in):
                matched.append(name)
            else:
                refuted.append(name)
                self._refuted.add(key)
        return tuple(matched), tuple(refuted)
