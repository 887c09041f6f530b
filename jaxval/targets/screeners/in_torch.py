"""Screens in PyTorch, whose operations need no compiling."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch

from jaxval.core.dtypes import element_type
from jaxval.targets.guards import in_torch

_SAME = """
    add subtract multiply divide negative absolute square sqrt matmul maximum minimum fmax fmin
    exp expm1 log log2 log1p sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh
    arctanh hypot floor ceil trunc copysign signbit isnan isinf isfinite less less_equal greater
    greater_equal not_equal logical_and logical_or logical_not bitwise_and bitwise_or bitwise_xor
    broadcast_to reshape swapaxes cumsum tile where stack concatenate
"""


def _reducing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, keepdims: function(x, axes, keepdim=keepdims)


def _dividing(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's integers give zero for a divisor of zero, where PyTorch's raise."""
    return lambda a, b: (
        function(a, b) if a.is_floating_point() else function(a, b + (b == 0)) * (b != 0)
    )


def _getitem(x: Any, index: Any) -> Any:
    """PyTorch has no negative steps."""
    parts = index if isinstance(index, tuple) else (index,)
    for place, part in enumerate(parts):
        if isinstance(part, slice) and (part.step or 1) < 0:
            axis = place - len(parts) if any(each is ... for each in parts[:place]) else place
            chosen = torch.arange(*part.indices(x.shape[axis]), device=x.device)
            rest = *parts[:place], slice(None), *parts[place + 1 :]
            return _getitem(x.index_select(axis, chosen), rest)
    return x[index]


def _setitem(x: Any, index: Any, value: Any) -> Any:
    x[index] = value
    return x


def _tuple(axes: Any) -> tuple[int, ...]:
    return tuple(axes) if np.iterable(axes) else (axes,)


def _argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    return torch.argmax(x.to(torch.uint8) if x.dtype == torch.bool else x, axis, keepdims)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME.split()},
    **{name: _reducing(getattr(torch, name)) for name in ("sum", "any", "all", "mean")},
    "max": _reducing(torch.amax),
    "min": _reducing(torch.amin),
    "remainder": _dividing(torch.remainder),
    "floor_divide": _dividing(torch.floor_divide),
    "equal": torch.eq,
    "power": torch.pow,
    "rint": torch.round,
    "invert": torch.bitwise_not,
    "right_shift": torch.bitwise_right_shift,
    "transpose": torch.permute,
    "moveaxis": lambda x, source, target: torch.movedim(x, _tuple(source), _tuple(target)),
    "flip": lambda x, axes: torch.flip(x, _tuple(axes)),
    "argmax": _argmax,
    "sort": lambda x, axis=-1: torch.sort(x, axis).values,
    "argsort": lambda x, axis=-1, **_: torch.argsort(x, dim=axis, stable=True),
    "take_along_axis": torch.take_along_dim,
    "flatnonzero": lambda x: torch.nonzero(x.reshape(-1))[:, 0],
    "bincount": lambda x, weights=None, minlength=0: torch.bincount(x, weights, minlength),
    "arange": lambda like, size: torch.arange(size, device=like.device),
    "getitem": _getitem,
    "setitem": _setitem,
    "astype": lambda x, dtype: x.to(getattr(torch, dtype.name)),
    "view": lambda x, dtype: x.view(getattr(torch, dtype.name)),
    "copy": lambda x: x.clone(memory_format=torch.contiguous_format),
}


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype:
    return element_type(str(dtype).removeprefix("torch.")).storage


class InTorch:
    name = "torch"
    least_work = 2.0**24

    def __init__(self, device: Any, tile: int) -> None:
        self._device, self.tile = device, tile

    def put(self, array: np.ndarray) -> Any:
        if not array.ndim and array.dtype.kind in "bif":  # a copy would wait for the device
            return torch.full(
                (), array.item(), dtype=getattr(torch, array.dtype.name), device=self._device
            )
        return in_torch(np.require(array, requirements=("C", "W"))).to(self._device)

    def fetch(self, x: Any) -> np.ndarray:
        bits = x.view(getattr(torch, f"int{8 * x.element_size()}"))
        return bits.cpu().numpy().view(self.dtype(x))

    def dtype(self, x: Any) -> np.dtype:
        return _numpy_dtype(x.dtype)

    def function(self, name: str) -> Callable[..., Any] | None:
        return _FUNCTIONS.get(name)

    def free_bytes(self) -> int:
        if self._device.type == "cpu":
            return psutil.virtual_memory().available
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._device.type == "cuda":
                torch.cuda.empty_cache()
