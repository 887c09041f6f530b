"""Ragged products: an axis of the left operand is cut into groups, each a product of its own."""

import functools
import math

import numpy as np

from jaxval.bounds.grid import Array
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rules.common import Rule
from jaxval.graph.rules.products import as_matrices, sums_of_products
from jaxval.graph.values import Value, unknown
from jaxval.graph.vocabulary import summed_terms


def ragged_length(step: Step) -> int | None:
    """What the groups share out. The groups of a batch axis change nothing, so it has None."""
    axis = step.params["ragged"]
    return None if axis in step.params["batched"][0] else step.inputs[0].shape[axis]


def fit_within(sizes: Array, length: int) -> bool:
    """Backends differ on a negative size, and on groups that run past the end."""
    return bool(np.all(sizes >= 0) and np.all(sizes.astype(np.float64).sum(-1) <= length))


class Groups:
    """The groups of a `ragged_dot`, as runs of the rows or of the terms of its matrices."""

    def __init__(self, step: Step, sizes: Array) -> None:
        self._step, self._count = step, sizes.shape[-1]
        self._batch = math.prod(step.inputs[0].shape[i] for i in step.params["batched"][0])
        self._cuts_sums = step.params["ragged"] in step.params["contracted"][0]
        self._runs = _runs(step, self._batch, sizes)

    def product(self, a: Array, b: Array) -> Array:
        """No group reads another's elements, so that a NaN stays in its own."""
        left, right = as_matrices(self._step, 0, a), as_matrices(self._step, 1, b)
        shape = self._batch, left.shape[1], right.shape[2]
        result = np.zeros_like(left, shape=(self._count, *shape) if self._cuts_sums else shape)
        stride = self._count if self._step.params["grouped"] else 1
        for entry, group, run in self._runs:
            if self._cuts_sums:
                result[group, entry] += left[entry, :, run] @ right[entry, run]
            else:
                result[entry, run] = left[entry, run] @ right[entry * stride + group]
        return result.reshape(self._step.shape)

    @functools.cached_property
    def terms(self) -> Array:
        """How many go into each output."""
        if not self._cuts_sums:
            return summed_terms(self._step)
        counts = np.zeros((self._count, self._batch))
        for entry, group, run in self._runs:
            counts[group, entry] += run.stop - run.start
        shape, leading = self._step.shape, 1 + len(self._step.params["batched"][0])
        return counts.reshape(*shape[:leading], *[1] * (len(shape) - leading))


def _runs(step: Step, batch: int, sizes: Array) -> list[tuple[int, int, slice]]:
    """The entry of the batch, the group and the run, for each that is not empty."""
    if (length := ragged_length(step)) is None:
        return [(entry, 0, slice(None)) for entry in range(batch)]
    shape, ragged = step.inputs[0].shape, step.params["ragged"]
    batched, summed = step.params["batched"][0], step.params["contracted"][0]
    free = tuple(axis for axis in range(len(shape)) if axis not in (*batched, *summed))
    # These are flattened into one axis. Each position on the outer ones has groups of its own.
    merged = summed if ragged in summed else free
    outer = math.prod(shape[axis] for axis in merged[: merged.index(ragged)])
    inner = math.prod(shape[axis] for axis in merged[merged.index(ragged) + 1 :])
    lines = sizes.reshape(math.prod(sizes.shape[:-1]), sizes.shape[-1]).tolist()
    runs = []
    for line, (entry, position) in enumerate(np.ndindex(batch, outer)):
        start, end = position * length, (position + 1) * length
        for group, size in enumerate(lines[line if sizes.ndim > 1 else 0]):
            if (stop := min(start + size, end)) > start:
                runs.append((entry, group, slice(start * inner, stop * inner)))
                start = stop
    return runs


def _ragged_dot(step: Step, context: Context, a: Value, b: Value, sizes: Value) -> Value:
    groups, length = Groups(step, sizes.value), ragged_length(step)
    result = sums_of_products(step, context, groups.product, a, b, groups.terms)
    is_known = length is None or (not np.any(sizes.radius) and fit_within(sizes.value, length))
    return result if is_known else unknown(result.value)


RULES: dict[str, Rule] = {"ragged_dot": _ragged_dot}
