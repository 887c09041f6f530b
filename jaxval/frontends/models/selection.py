"""Ways to pick elements that both formats have, and the catalogue does not."""

import numpy as np


def gather_nd(x: np.ndarray, indices: np.ndarray, batches: int = 0) -> np.ndarray:
    leading = np.indices(indices.shape[:-1], sparse=True)[:batches]
    return x[*leading, *np.moveaxis(indices, -1, 0)]


def top_k(x: np.ndarray, count: int, axis: int, is_largest: bool) -> tuple[np.ndarray, np.ndarray]:
    """Among equals the first comes first."""
    if is_largest:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x, axis, stable=True)
    chosen = order.take(range(count), axis)
    return np.take_along_axis(x, chosen, axis), chosen
