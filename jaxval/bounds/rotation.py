"""Tests whether an error is larger than a few draws of rounding noise. See docs/second-judge.md.

Reproducers hold a copy of these functions, so they use nothing but NumPy and each other.
"""

import numpy as np


def chance_of(errors: np.ndarray) -> float:
    """At most how likely it is for `errors[0]` to stand out so far, if it is a draw like the rest.

    Normal draws are as likely after any rotation that mixes them, whatever their covariance. So
    given the eigenvalues of their Gram matrix, the first is a random direction in its eigenspace.
    """
    rows = errors.reshape(len(errors), -1)
    first, others, count = rows[0] ** 2, np.sum(rows[1:] ** 2, 0), len(rows) - 1
    # Roundings that are all at their worst have three times the usual energy.
    if np.sum((first - 3.1 / (count - 2) * others) / floored(others)) <= 0:
        return 1.0
    rows = rows / np.sqrt(floored(first + others))  # a weight must treat all rows alike
    gram = np.asarray(rows @ rows.T)
    excess = np.linalg.eigvalsh(gram) - gram[0, 0]
    if excess.sum() >= 0:
        return 1.0
    # Chernoff's bound on the chance that a sum of excess times squared normals is positive.
    slopes = (1 - np.geomspace(0.02, 0.98, 16)) / max(excess.max(), 1e-12 * gram[0, 0])
    return float(np.exp(-np.log1p(-np.outer(slopes, excess)).sum(1).max() / 2))


def floored(energy: np.ndarray) -> np.ndarray:
    """All elements weigh alike, but for the quiet ones: another algorithm may err more in those."""
    return energy + max(energy.mean() / 16**2, np.median(energy) / 2**2, np.finfo(float).tiny)


def unexplained(error: np.ndarray, draws: np.ndarray, chance: float) -> np.ndarray:
    """A mask of the elements that stand out, if `error` is beyond that `chance`, or else of none.

    The output is tested whole, by element, by row, and by position along each axis. An element at
    which a draw is not finite is left out.
    """
    is_known = np.isfinite(draws).all(0)
    if (is_lost := is_known & ~np.isfinite(error)).any() or not error.size:
        return np.asarray(is_lost)
    errors = np.where(is_known, np.concatenate([error[None], draws]), 0.0)
    squares, axes = errors * errors, tuple(range(1, errors.ndim))
    poolings = dict.fromkeys([axes, (), axes[-1:], *(axes[: i - 1] + axes[i:] for i in axes)])
    for pooled in poolings:
        energy = squares.sum(pooled, keepdims=True)
        # A flip is rare and large, so a part must also be far above that of any draw anywhere.
        if energy[0].size > 1 and energy[0].max() <= 16 * energy[1:].max():
            continue
        worst = np.unravel_index(energy[0].argmax(), energy[0].shape)
        part = tuple(
            slice(None) if i in pooled else slice(at, at + 1) for i, at in zip(axes, worst)
        )
        if chance_of(errors[:, *part]) < chance / len(poolings) / energy[0].size:
            found, wrong = squares[:, *part], np.zeros(error.shape, bool)
            wrong[part] = (found[0] == found[0].max()) | (found[0] > 4 * found[1:].mean(0))
            return wrong
    return np.zeros(error.shape, bool)
