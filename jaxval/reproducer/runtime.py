"""The definitions that reproducers are made of. Each script gets a copy of those that it uses."""

import base64
import importlib
import sys
import zlib
from typing import Any, NamedTuple

import numpy as np


class QuantInfo(NamedTuple):
    """real = scale * (code - zero_point)"""

    scale: Any
    zero_point: Any = 0

    @property
    def per_channel(self) -> bool:
        return np.ndim(self.scale) == 1


class QArray(NamedTuple):
    values: Any
    qinfo: QuantInfo

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)


def unpacked(text: str, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).reshape(shape).copy()


def imported(name: str) -> Any:
    """The function that MODULE:FUNCTION names. The module may be in the working directory."""
    module, _, path = name.rpartition(":")
    sys.path.insert(0, "")
    if module.endswith(".py"):
        sys.path[0], _, module = module.removesuffix(".py").rpartition("/")
    found: Any = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def to_torch(x: np.ndarray, device: str) -> Any:
    import torch

    bits = torch.from_numpy(x.view(f"i{x.itemsize}"))
    return bits.view(getattr(torch, x.dtype.name)).to(device)


def from_torch(x: Any) -> np.ndarray:
    import torch

    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    bits = x.detach().view(getattr(torch, f"int{8 * x.element_size()}"))
    return bits.cpu().numpy().view(str(x.dtype).removeprefix("torch."))


def address(x: Any) -> int:
    if isinstance(x, np.ndarray):
        return x.ctypes.data
    return x.data_ptr() if hasattr(x, "data_ptr") else x.unsafe_buffer_pointer()


def is_right(
    got: np.ndarray, dtype: Any, expected: np.ndarray, allowed: Any, zero_sign: Any = 0
) -> bool:
    """`allowed` lists (low, high) ranges, one of which must hold each element. NaN allows NaN.

    Where `zero_sign` is 1 or -1, a zero must have that sign.
    """
    if (got.shape, got.dtype) != (expected.shape, dtype):
        print(f"got {got.dtype} {got.shape}, expected {np.dtype(dtype)} {expected.shape}")
        return False
    got, right = got.astype(np.float64), np.zeros(got.shape, bool)
    ranges = [np.array(ends, np.float64) for ends in allowed]
    for low, high in ranges:
        right |= ((low <= got) & (got <= high)) | (np.isnan(low) & np.isnan(got))
    right &= (got != 0) | (np.copysign(1, got) != -zero_sign)
    print(f"{np.sum(~right)} of {right.size} elements are wrong")
    for index in np.argwhere(~right)[:20].tolist():
        at = tuple(index)
        low, high, value = float(ranges[0][0][at]), float(ranges[0][1][at]), float(expected[at])
        print(
            f"  {index}: got {got[at]:.10g}, expected {value:.10g}, "
            f"bound {max(value - low, high - value):.3g} (from {low:.10g} to {high:.10g})"
        )
    return bool(right.all())
