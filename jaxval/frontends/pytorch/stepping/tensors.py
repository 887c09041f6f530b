"""Reads a model's tensors, and leaves no trace on them."""

import numpy as np
import torch
from torch import Tensor

from jaxval.frontends.primitives import Untranslatable
from jaxval.frontends.pytorch.memory import dtype_of


def is_subclassed(tensor: Tensor) -> bool:
    """Whether its class has kernels of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def oddity(tensor: Tensor) -> str:
    """What keeps it from being an array of values, if anything does."""
    kinds = {"nested": tensor.is_nested, "quantized": tensor.is_quantized, "meta": tensor.is_meta}
    kinds[str(tensor.layout).removeprefix("torch.")] = tensor.layout != torch.strided
    return next((kind for kind, applies in kinds.items() if applies), "")


def has_memory(tensor: Tensor) -> bool:
    """Whether its storage holds its values."""
    return not (oddity(tensor) or is_subclassed(tensor) or tensor._is_zerotensor())


def values(tensor: Tensor) -> np.ndarray:
    """On the CPU they share its memory. A complex number is a pair along one more axis."""
    if kind := oddity(tensor):
        raise Untranslatable(f" on a {kind} tensor")
    if not has_memory(tensor):
        tensor = _plain_copy(tensor)
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    dtype = dtype_of(tensor.dtype)
    if not tensor.numel():
        return np.zeros(tensor.shape, dtype)
    # `.numpy()` would keep the storage from ever being resized.
    return np.from_dlpack(tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu()).view(
        dtype
    )


def stored_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _plain_copy(tensor: Tensor) -> Tensor:
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    try:
        plain.copy_(tensor)
    except Exception as error:  # a subclass may raise anything
        raise Untranslatable(f" on a {type(tensor).__name__}") from error
    return plain
