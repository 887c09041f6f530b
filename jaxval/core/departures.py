"""How a tensor of an untouched model differs from that of the run which was audited."""

import math
from typing import NamedTuple

import numpy as np

from jaxval.core.result import relative


class Departure(NamedTuple):
    share: float
    """The largest difference, over the largest element."""
    words: str

    def is_gross(self, unit: float) -> bool:
        """Another order of a sum moves the last digits. It takes another computation to move half.

        `unit` is the unit roundoff of the narrowest float in the model.
        """
        return self.share > math.sqrt(unit)


@np.errstate(all="ignore")
def departure_of(audited: np.ndarray | None, untouched: np.ndarray | None) -> Departure | None:
    a, b = audited, untouched
    if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
        return Departure(math.inf, "has another shape or dtype")
    if not (differs := (a != b) & ((a == a) | (b == b))).any():
        return None
    a, b = a.astype(np.float64), b.astype(np.float64)
    errors = np.where(differs, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf), 0)
    share = float(errors.max() / np.max(np.abs(a), initial=0, where=np.isfinite(a)))
    at = [int(i) for i in np.unravel_index(np.argmax(errors), a.shape)]
    count = f"{np.count_nonzero(differs)} of {a.size} elements"
    return Departure(
        share, f"departs in {count}, most at {at}, by {relative(share)} of the largest"
    )
