"""Operators that let values decide a shape or give a Python number, in NumPy. Each is exact."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxval.frontends.primitives import Untranslatable

type Array = np.ndarray
type Indices = Sequence[Array | None]


def _key(indices: Indices) -> tuple[Array | slice, ...]:
    masked = (i.astype(bool) if i is not None and i.dtype == np.uint8 else i for i in indices)
    return tuple(slice(None) if index is None else index for index in masked)


def _index_put(
    x: Array, indices: Indices, new: Array, accumulate: bool = False, unsafe: bool = False
) -> Array:
    if accumulate:
        raise Untranslatable(" with a mask and accumulate=True")
    result = x.copy()
    result[_key(indices)] = new
    return result


def _masked_select(x: Array, mask: Array) -> Array:
    x, mask = np.broadcast_arrays(x, mask)
    return x[mask]


def _unique(
    x: Array, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Array | None, ...]:
    if not sorted:
        raise Untranslatable(" with sorted=False")
    found, inverse, counts = np.unique(x, False, True, True, equal_nan=False)
    return found, inverse if return_inverse else None, counts if return_counts else None


def _runs(
    x: Array, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Array | None, ...]:
    if dim is not None and x.ndim > 1:
        raise Untranslatable(" along an axis")
    flat = x.reshape(-1)
    starts = np.concatenate([np.ones(min(flat.size, 1), bool), flat[1:] != flat[:-1]])
    inverse = np.cumsum(starts).reshape(x.shape) - 1
    counts = np.bincount(inverse.reshape(-1))
    return flat[starts], inverse if return_inverse else None, counts if return_counts else None


def _bincount(x: Array, weights: Array | None = None, minlength: int = 0) -> Array:
    if weights is not None:
        raise Untranslatable(" with weights")
    return np.bincount(x, minlength=minlength)


BY_VALUE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_local_scalar_dense", "item"), lambda x: x.reshape(())),
    "is_nonzero": lambda x: x.reshape(()) != 0,
    "equal": np.array_equal,
    "nonzero": np.argwhere,
    "masked_select": _masked_select,
    "index": lambda x, indices: x[_key(indices)],
    **dict.fromkeys(("index_put", "_index_put_impl"), _index_put),
    "repeat_interleave": lambda counts, output_size=None: np.repeat(np.arange(len(counts)), counts),
    "_unique2": _unique,
    "unique_consecutive": _runs,
    "bincount": _bincount,
    "embedding": lambda table, indices, *_: table[indices],
}
"""By the name of an operator. They serve where the front end for specs has to refuse it."""
LOOKUPS = ("embedding",)
"""These always serve, since a graph would widen a whole table to read a few of its rows."""
