"""As much of complex numbers as rotary embeddings use. Their memory holds pairs of floats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _parts(z: Tensor) -> tuple[Tensor, Tensor]:
    if not z.is_complex():
        return z, torch.zeros_like(z)
    real, imaginary = torch.view_as_real(z.conj() if z.is_conj() else z).unbind(-1)
    return real, -imaginary if z.is_conj() else imaginary


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _product(z: Tensor, w: Any) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(torch.as_tensor(w))
    return _joined(a * c - b * d, a * d + b * c)


def _copy(z: Tensor, memory_format: object = None) -> Tensor:
    return _joined(*_parts(z))


ON_COMPLEX: dict[str, Callable[..., Tensor]] = {
    "mul": _product,
    "clone": _copy,
    "_unsafe_index": lambda z, indices: _joined(
        *(torch.ops.aten._unsafe_index(part, indices) for part in _parts(z))
    ),
}
"""For operators of which an operand is complex."""
TO_COMPLEX: dict[str, Callable[..., Tensor]] = {
    "complex": _joined,
    "polar": lambda size, angle: _joined(size * angle.cos(), size * angle.sin()),
}
