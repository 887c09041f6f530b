"""What a translation is, and the types that PyTorch computes in."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxval.core.dtypes import is_float

type Like = jax.ShapeDtypeStruct
type Translation = Callable[..., Any]
"""Takes the `Like` of the first result, then the operator's arguments with arrays for tensors.

It returns an array or a tuple of them. Each is then rounded, and reshaped or broadcast, to fit.
"""


def each(names: str, translation: Translation) -> dict[str, Translation]:
    return dict.fromkeys(names.split(), translation)


def working(dtype: np.dtype) -> np.dtype:
    """Inside an operator, a narrow float is a float32."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


@np.errstate(all="ignore")
def cast(x: Any, dtype: np.dtype) -> Any:
    """Of an array or of a Python number."""
    return (x if isinstance(x, jax.Array) else np.asarray(x)).astype(dtype)


def per_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    """A single value stands for all the axes."""
    values = np.atleast_1d(values).tolist()
    return tuple(values) * (rank // len(values))
