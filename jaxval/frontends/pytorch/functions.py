"""Functions that are caught before PyTorch picks a kernel for them, or reads a tensor's values."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from jaxval.frontends.pytorch.formulas import widened
from jaxval.frontends.pytorch.memory import Memory
from jaxval.frontends.pytorch.refusals import LEAVES_PYTORCH, RANDOM, VALUES_DECIDE, Unsupported

_EXPORTS = (Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.__array__, Tensor.__dlpack__)
_COPYING_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Interceptor(TorchFunctionMode):
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function in _EXPORTS and self._memory.varies(args[0]):
            raise Unsupported(f"Tensor.{function.__name__}", LEAVES_PYTORCH)
        if function in _COPYING_LISTS:
            listed = tree_leaves([each for each in args if isinstance(each, list | tuple)])
            if any(isinstance(x, Tensor) and self._memory.varies(x) for x in listed):
                raise Unsupported(f"{function.__name__} of a list of tensors", LEAVES_PYTORCH)
        return _REPLACEMENTS.get(function, function)(*args, **kwargs or {})


@contextlib.contextmanager
def without_fused_kernels() -> Iterator[None]:
    """PyTorch then picks operators that are the same on every device."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for backend in backends:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As all of PyTorch's fused kernels do, it rounds the weights before it applies them."""
    if dropout_p:
        raise Unsupported("scaled_dot_product_attention with dropout_p", RANDOM)
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    q, k, v = (widened(x.to(dtype)) for x in (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    with torch.autocast(device, enabled=False):
        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        weights = attention_weights(q, k, attn_mask, is_causal, scale)
        return (widened(weights.to(dtype)) @ v).to(dtype)


def attention_weights(
    q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    scores = q @ k.mT * scale
    if is_causal:
        earlier = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        scores = torch.where(earlier, scores, -math.inf)
    if mask is None:
        return scores.softmax(-1)
    scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    return torch.ops.aten._safe_softmax(scores, -1)  # a row that keeps nothing is zero


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Unsupported("one_hot without num_classes", VALUES_DECIDE)
    return (input[..., None] == torch.arange(num_classes, device=input.device)).long()


def _recurrent(name: str, x: Tensor, *args: Any) -> Any:
    """By its steps. On a GPU, PyTorch would fuse those of a cell."""
    operator = getattr(torch.ops.aten, name)
    is_packed = isinstance(args[0], Tensor) and not args[0].is_floating_point()
    y, *states = decomposition_table[operator.data if is_packed else operator.input](x, *args)
    # In PyTorch 2.11, the formula gives an LSTM's states one more axis than the operator does.
    return y, *(new.view(old.shape) for new, old in zip(states, tree_leaves(args[is_packed])))


def _lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None
) -> tuple[Tensor, Tensor]:
    return lstm_step(F.linear(x, w_x, b_x) + F.linear(state[0], w_h, b_h), state[1])


def lstm_step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    admit, forget, new, show = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru_cell(
    x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None
) -> Tensor:
    return gru_step(F.linear(x, w_x, b_x), F.linear(h, w_h, b_h), h)


def gru_step(input_gates: Tensor, hidden_gates: Tensor, h: Tensor) -> Tensor:
    of_x, of_h = input_gates.chunk(3, -1), hidden_gates.chunk(3, -1)
    reset, keep = (of_x[0] + of_h[0]).sigmoid(), (of_x[1] + of_h[1]).sigmoid()
    new = (of_x[2] + reset * of_h[2]).tanh()
    return new + keep * (h - new)


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.scaled_dot_product_attention: attention,
    F.one_hot: _one_hot,
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    **{
        getattr(torch, name): functools.partial(_recurrent, name)
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
}
