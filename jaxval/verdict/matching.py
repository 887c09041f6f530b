"""Which named arithmetics give the very codes that a kernel gave."""

import functools

import numpy as np

from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.verdict.comparison import blocks_of, is_valid


class Matcher:
    """Stops trying an arithmetic once it is refuted for an operator and a dtype.

    Results must not depend on how batches are shared out. So one matcher serves a whole run in a
    single process, but only one batch in a worker.
    """

    def __init__(self) -> None:
        self._refuted: set[tuple[str, str, str]] = set()

    def match(
        self, operator: Operator, call: Call, codes: np.ndarray
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Of the arithmetics that define this call, those that give `codes`, and the others."""

        @functools.cache
        def gives_codes(name: str) -> bool:
            blocks = blocks_of(operator, call.with_attrs(arithmetic=name), codes.shape)
            return all(
                np.array_equal(operator.reference(*block.inputs, **block.attrs).values, codes[at])
                for block, at in blocks
            )

        matched, refuted = [], []
        for name in operator.arithmetics:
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
