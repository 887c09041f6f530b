"""The fused kernels that PyTorch picks in a real run, in terms of simpler operators.

Each gives the first results of its operator. The others are kept for a backward pass.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jaxval.frontends.primitives import Untranslatable
from jaxval.frontends.pytorch.formulas import aten, widened
from jaxval.frontends.pytorch.functions import (
    attention,
    attention_weights,
    gru_step,
    lstm_step,
)
from jaxval.frontends.pytorch.refusals import RANDOM

# Of `_native_multi_head_attention`'s kinds of mask, that with a row for each sequence.
_PADDING_MASK = 1


def _options(given: dict[str, Any]) -> tuple[Tensor | None, bool, float | None]:
    """The mask, whether it is causal, and the scale, by the names that the kernels share."""
    if given.get("dropout_p"):
        raise Untranslatable(f" with dropout_p{RANDOM}")
    mask = given.get("attn_mask", given.get("attn_bias"))
    return mask, given.get("is_causal", False), given.get("scale")


def _attention(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Tensor:
    mask, is_causal, scale = _options(given)
    is_grouped = query.dim() > 2 and query.shape[-3] != key.shape[-3]
    return attention(query, key, value, mask, 0.0, is_causal, scale, is_grouped)


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Tensor:
    """On a GPU, its causal mask ends in the last key, where the others' starts at the first."""
    if given.pop("is_causal", False):
        rows, columns = query.shape[-2], key.shape[-2]
        everything = torch.ones(rows, columns, dtype=torch.bool, device=query.device)
        given["attn_mask"] = everything.tril(columns - rows)
    return _attention(query, key, value, **given)


def _attention_backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, **given: Any
) -> tuple[Tensor, ...]:
    """The weights are computed again, so a wrong `logsumexp` from the forward pass shows here."""
    wanted = given.get("grad_input_mask", [False])
    if wanted[-1] or (
        given.get("is_causal") and "max_q" in given and query.shape[-2] != key.shape[-2]
    ):
        raise Untranslatable(" with a bias that needs a gradient, or a mask that is not square")
    mask, is_causal, scale = _options(given)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    gradient, q = widened(given.get("grad_out", given.get("grad_out_"))), widened(query)
    group = query.shape[-3] // key.shape[-3]
    k, v = (widened(x).repeat_interleave(group, -3) for x in (key, value))

    def rounded(x: Tensor) -> Tensor:
        return widened(x.to(query.dtype))

    def of_groups(x: Tensor) -> Tensor:
        return rounded(x).unflatten(-3, (-1, group)).sum(-3) if group > 1 else x

    weights = attention_weights(q, k, mask, is_causal, scale)
    total = (gradient * widened(out)).sum(-1, keepdim=True)
    of_scores = rounded(weights * (gradient @ v.mT - total))
    of_key, of_value = (
        of_groups(of_scores.mT @ q * scale),
        of_groups(rounded(weights).mT @ gradient),
    )
    return tuple(x.to(query.dtype) for x in (of_scores @ k * scale, of_key, of_value))


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (
        (x @ w.mT + bias).unflatten(-1, (num_head, -1)).transpose(1, 2) for x, w, bias in parts
    )
    scores = (q * (1 / math.sqrt(q.shape[-1]))) @ k.mT
    if mask is not None:
        is_padding = mask_type == _PADDING_MASK and mask.dim() == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    y = F.linear((weights @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    shown = weights.sum(1) / num_head if average_attn_weights else weights
    return y, shown if need_weights else None


def _encoder_layer(src: Tensor, num_heads: int, eps: float, **given: Any) -> Tensor:
    def norm(x: Tensor, number: int) -> Tensor:
        weight, bias = given[f"norm_weight_{number}"], given[f"norm_bias_{number}"]
        return aten.native_layer_norm(x, x.shape[-1:], weight, bias, eps)[0]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, num_heads, need_weights=False, **given)[0]

    def feed(x: Tensor) -> Tensor:
        hidden = F.linear(x, given["ffn_weight_1"], given["ffn_bias_1"])
        hidden = F.gelu(hidden) if given["use_gelu"] else hidden.relu()
        return F.linear(hidden, given["ffn_weight_2"], given["ffn_bias_2"])

    for number, block in enumerate((attend, feed), 1):
        is_first = given["norm_first"]
        src = src + block(norm(src, number)) if is_first else norm(src + block(src), number)
    return src


def _lstm_layer(input: Tensor, reverse: bool, has_biases: bool, **given: Any) -> tuple[Tensor, ...]:
    """oneDNN's. The time is its first axis, whatever `batch_first` says."""
    w_x, w_h, b_x, b_h = (given[f"weight{i}"] for i in range(4))
    b_x, b_h = (b_x, b_h) if has_biases else (None, None)
    state, rows = (given["hx_"], given["cx_"]), []
    for of_x in F.linear(input.flip(0) if reverse else input, w_x, b_x):
        state = lstm_step(of_x + F.linear(state[0], w_h, b_h), state[1])
        rows.append(state[0])
    return torch.stack(rows[::-1] if reverse else rows), *state


def _cell(is_lstm: bool, input_gates: Tensor, hidden_gates: Tensor, **given: Any) -> Any:
    pairs = (input_gates, given.get("input_bias")), (hidden_gates, given.get("hidden_bias"))
    of_x, of_h = (gates if bias is None else gates + bias for gates, bias in pairs)
    return lstm_step(of_x + of_h, given["cx"]) if is_lstm else gru_step(of_x, of_h, given["hx"])


_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
FUSED: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    **{f"_scaled_dot_product_{kernel}": _attention for kernel in _KERNELS},
    **{f"_scaled_dot_product_{kernel}_backward": _attention_backward for kernel in _KERNELS},
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "allclose": lambda self, other, **limits: torch.isclose(self, other, **limits).all(),
    "mkldnn_rnn_layer": _lstm_layer,
    "_thnn_fused_lstm_cell": functools.partial(_cell, True),
    "_thnn_fused_gru_cell": functools.partial(_cell, False),
}
"""By the name of an operator. Each takes its arguments by name."""
