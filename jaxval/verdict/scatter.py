"""Looks at the errors of a wrong output: whether they scatter as rounding does, and how far."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxval.bounds.grid import grid_of, nearest_above
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import HostTensor, QArray, dtype_of
from jaxval.verdict.assessment import Attempt, Rerun
from jaxval.verdict.blocks import Index
from jaxval.verdict.comparison import compare_outputs, exact_near, is_valid
from jaxval.verdict.findings import Comparison

# Enough to change how a value rounds to bfloat16, and too little to change what a formula does.
_NUDGE = 2.0**-7
_PAIRS_WANTED, _FEWEST_PAIRS, _MOST_NUDGES, _MOST_IF_COSTLY = 64, 6, 48, 8
_LARGE = 2**22
# Inputs are near if the outputs differ by this share at most.
_NEAR = 1 / 8
# Of an error's energy, a nudge changes about 2 for rounding to nearest and 0.3 for truncation.
_LEAST_FOR_NOISE, _MOST_FOR_A_FORMULA = 1 / 10, 1 / 40


@np.errstate(all="ignore")
def is_noise(attempt: Attempt, found: Comparison, rerun: Rerun | None) -> bool | None:
    """Rounding errs afresh on nearby inputs, and a wrong formula alike. None if neither shows."""
    assert found.wrong is not None
    index, error, exact = _errors(attempt, found)
    if rerun is None:
        return _go_both_ways((error * exact)[found.wrong[index]]) or None
    first, pairs = np.where(found.wrong[index], error, np.nan), list[np.ndarray]()
    spacing = grid_of(attempt.outputs[found.output].dtype).spacing(exact)
    is_costly = found.is_deep or attempt.call.elements > _LARGE
    for nearby in itertools.islice(
        _nearby(attempt, rerun), _MOST_IF_COSTLY if is_costly else _MOST_NUDGES
    ):
        _, later, moved = _errors(nearby, found)
        if not _norm(moved - exact) <= _NEAR * _norm(exact):
            return None
        # A fault that needs a special value is gone, and the last rounding explains one step.
        counts = np.isfinite(later) & (np.abs(later) >= _NEAR * np.abs(first))
        change = np.maximum(np.abs(later - first) - spacing, 0.0)
        size = np.maximum(np.abs(later), np.abs(first))
        pairs.append(np.stack(np.broadcast_arrays(change, spacing, size))[:, counts])
        count = sum(each.shape[1] for each in pairs)
        if count >= _PAIRS_WANTED or (len(pairs) >= _MOST_IF_COSTLY and _shown(pairs) is False):
            break
        wrong = compare_outputs(nearby.operator, nearby.call, nearby.outputs, nearby.model)
        if wrong.wrong is not None and wrong.output == found.output:
            first = np.where(wrong.wrong[index] & np.isnan(first), later, first)
    return _shown(pairs)


def _shown(pairs: list[np.ndarray]) -> bool | None:
    """From the changes of errors, the steps of the grid there, and the errors' sizes."""
    changes, steps, sizes = np.hstack([np.empty((3, 0)), *pairs])
    if sizes.size < _FEWEST_PAIRS:
        return None
    if _norm(changes) ** 2 >= _LEAST_FOR_NOISE * _norm(sizes) ** 2:
        return True
    # An error of a step or two has no room to change.
    is_steady = _norm(changes + steps) ** 2 <= _MOST_FOR_A_FORMULA * _norm(sizes) ** 2
    return False if is_steady else None


def _go_both_ways(growths: np.ndarray) -> bool:
    """For a kernel that is out of reach: whether some outputs are too large, and some too small."""
    return bool(min(np.sum(growths > 0), np.sum(growths < 0)) >= max(4, growths.size / 16))


def _nearby(attempt: Attempt, rerun: Rerun) -> Iterator[Attempt]:
    """Without end, unless the kernel or the operator refuses."""
    rng, call = np.random.default_rng(0), attempt.call
    while True:
        nudged = call.with_inputs(*(_nudged(x, rng) for x in call.inputs))
        if not is_valid(attempt.operator, nudged):
            nudged = call.with_inputs(*map(_within, nudged.inputs, call.inputs))
        if not (again := replace(attempt, call=nudged).again(rerun)):
            return
        yield again


def _norm(x: np.ndarray) -> float:
    return float(np.sqrt(np.sum(x * x, where=np.isfinite(x))))


@np.errstate(all="ignore")
def excess(attempt: Attempt, found: Comparison) -> float:
    """The norm of the error, over that of the exact value rounded once. Zero for none."""
    index, error, exact = _errors(attempt, found)
    ideal = attempt.outputs[found.output][index].astype(np.float64) - error - exact
    return float(f"{_norm(error + ideal) / _norm(ideal):.2g}") if 0 < _norm(ideal) < np.inf else 0.0


def _errors(attempt: Attempt, found: Comparison) -> tuple[Index, np.ndarray, np.ndarray]:
    """Near the worst element: how far the output is from the exact value rounded once, and that."""
    where = found.output, found.worst.at
    index, exact = exact_near(attempt.operator, attempt.call, attempt.model, *where)
    got = attempt.outputs[found.output][index]
    error = got.astype(np.float64) - nearest_above(exact, grid_of(got.dtype))
    return index, np.asarray(error), exact


def _nudged(x: HostTensor, rng: np.random.Generator) -> HostTensor:
    format = element_type(dtype_of(x)).format
    if format is None:
        return x
    reach = max(_NUDGE, 4 * format.unit)
    x = np.asarray(x)
    # Each element moves, and so do all together, or a long sum would stay where it is.
    values = x.astype(np.float64) * (1 + reach * (rng.uniform(-1, 1, x.shape) + rng.uniform(-1, 1)))
    return np.where(np.abs(values) <= format.max, values.astype(x.dtype), x)


def _within(nudged: HostTensor, original: HostTensor) -> HostTensor:
    """For an input that has limits. Its own extremes are within them."""
    if isinstance(original, QArray) or not original.size:
        return original
    return np.clip(nudged, np.min(original), np.max(original)).astype(original.dtype)
