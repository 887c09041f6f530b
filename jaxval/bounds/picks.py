"""Checks indices whose ties may come in any order. A range for each index would allow more.

Reproducers hold a copy of this function, so it uses nothing but NumPy.
"""

import numpy as np


def mispicked(got: np.ndarray, expected: np.ndarray, keys: np.ndarray, axis: int) -> np.ndarray:
    """Where an index along `axis` of `keys` repeats, or has another key than the expected one."""
    shape = (*keys.shape[:axis], -1, *keys.shape[axis + 1 :])
    indices, due = (np.reshape(each, shape).astype(np.intp) for each in (got, expected))
    last = keys.shape[axis] - 1
    picked, wanted = (np.take_along_axis(keys, x.clip(0, last), axis) for x in (indices, due))
    order, repeats = np.argsort(indices, axis), np.zeros(indices.shape, bool)
    steps = np.diff(np.take_along_axis(indices, order, axis), axis=axis, prepend=-1)
    np.put_along_axis(repeats, order, steps == 0, axis)
    differs = (picked != wanted) & ~(np.isnan(picked) & np.isnan(wanted))
    return np.reshape(differs | repeats, np.shape(got))
