"""Screens in JAX, an operation at a time. Each is compiled once for each shape."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import lax

_SHARED = "broadcast_to reshape transpose moveaxis swapaxes flip tile where stack concatenate"
_SHARED += (
    " sum max min any all mean cumsum argmax sort argsort take_along_axis bincount flatnonzero"
)


def _getitem(x: jax.Array, index: Any) -> jax.Array:
    """A box is cut by a program that takes its corner, or each tile would need its own."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = parts[:-1] if parts and parts[-1] is ... else parts
    if not all(isinstance(part, slice) and part.step is None for part in parts):
        return x[index]
    lines = [range(size)[part] for size, part in zip(x.shape, (*parts, *[slice(None)] * x.ndim))]
    return lax.dynamic_slice(x, [line.start for line in lines], list(map(len, lines)))


_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(jnp, name) for name in _SHARED.split()},
    "arange": lambda like, size: jnp.arange(size, device=like.device),
    "getitem": _getitem,
    "setitem": lambda x, index, value: x.at[index].set(value),
    "astype": lambda x, dtype: x.astype(dtype),
    "view": lambda x, dtype: x.view(dtype),
    "copy": lambda x: x,
}


class InJax:
    name = "jax"
    least_work = 2.0**28

    def __init__(self, device: jax.Device, tile: int) -> None:  # type: ignore[valid-type]
        self._device: Any = device
        self.tile = tile

    def put(self, array: np.ndarray) -> jax.Array:
        return jax.device_put(array, self._device)

    def fetch(self, x: jax.Array) -> np.ndarray:
        return np.asarray(x)

    def dtype(self, x: jax.Array) -> np.dtype:
        return np.dtype(x.dtype)

    def function(self, name: str) -> Callable[..., jax.Array] | None:
        ufunc = getattr(np, name, None)
        if isinstance(ufunc, np.ufunc) and ufunc.nout == 1:
            return getattr(jnp, name, None)
        return _FUNCTIONS.get(name)

    def free_bytes(self) -> int:
        if stats := self._device.memory_stats():
            return stats["bytes_limit"] - stats["bytes_in_use"]
        return psutil.virtual_memory().available

    def in_use(self) -> contextlib.AbstractContextManager[object]:
        return jax.enable_x64()
