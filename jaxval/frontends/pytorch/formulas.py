"""Operators in terms of simpler ones, where PyTorch has no such formula or an unsuitable one."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from jaxval.frontends.primitives import Untranslatable

aten = torch.ops.aten


def widened(x: Tensor) -> Tensor:
    """In the type that PyTorch computes in."""
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def for_each(name: str, /, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    """The `_foreach_` operators, of which optimizers are made."""
    plain = name.removeprefix("_foreach_")
    if not hasattr(Tensor, plain):
        raise Untranslatable("")
    count = max(len(each) for each in args if isinstance(each, list))
    columns = [each if isinstance(each, list) else [each] * count for each in args]
    results = []
    for row in zip(*columns):
        factor = {"value": row[3]} if plain.startswith("addc") and len(row) > 3 else {}
        operator = getattr(Tensor if isinstance(row[0], Tensor) else torch, plain)
        results.append(operator(*row[: len(row) - len(factor)], **kwargs, **factor))
    return None if plain.endswith("_") else results


def _var_mean(
    x: Tensor, dim: list[int] | None = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    wide = widened(x)
    mean = wide.mean(dim, keepdim=True)
    squares = (wide - mean).square().sum(dim, keepdim=keepdim)
    freedom = x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    return (squares / max(freedom, 0)).to(x.dtype), mean.view(squares.shape).to(x.dtype)


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """The catalogue's formula. PyTorch's own has 1 + erf, which its CPU kernel does not keep to."""
    if approximate != "none":
        return decomposition_table[aten.gelu.default](x, approximate=approximate)
    wide = widened(x)
    return (wide * 0.5 * (wide * -math.sqrt(0.5)).erfc()).to(x.dtype)


def _positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """With each mask as the indices of what it keeps."""
    found: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        found += index.nonzero().unbind(1) if index is not None and is_mask else [index]
    return found


def _index_put(
    x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    """`x[mask] = value` has no shape that depends on the mask."""
    *whole, mask = indices
    is_mask = mask is not None and mask.dtype == torch.bool and all(i is None for i in whole)
    rest = x.dim() - len(whole) - mask.dim() if is_mask else 0
    if is_mask and (values.dim() <= rest or values.numel() == 1):
        values = values.to(x.device).reshape(values.shape if values.dim() <= rest else ())
        return torch.where(mask[(..., *[None] * rest)], x + values if accumulate else values, x)
    return aten._unsafe_index_put(x, _positions(indices), values, accumulate)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    taken = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[taken].view(x.shape), x)


def _ranked(
    x: Tensor, start: int, count: int, dim: int, descending: bool = False, keepdim: bool = True
) -> tuple[Tensor, ...]:
    """A sort that is not stable leaves ties open, as these operators do."""
    parts = (each.narrow(dim, start, count) for each in x.sort(dim, descending))
    return tuple((part if keepdim else part.squeeze(dim)).contiguous() for part in parts)


def _top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    return _ranked(x, 0, k, dim, largest)


def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _ranked(x, k - 1, 1, dim, keepdim=keepdim)


def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """Of a row that holds a NaN, it is that NaN, which a sort puts last."""
    size, has_nan = x.shape[dim], x.isnan().any(dim, keepdim)
    last, middle = (_kth_value(x, k, dim, keepdim) for k in (size, (size + 1) // 2))
    return tuple(torch.where(has_nan, a, b) for a, b in zip(last, middle))


def _into_view(view: Callable[..., Tensor], x: Tensor, new: Tensor, /, *where: Any) -> Tensor:
    result = x.clone()
    view(result, *where).copy_(new)
    return result


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """A scale covers the tensor, a row, or a block of 128 along each axis where it is shorter."""
    if scale_a.dtype != torch.float32 or scale_result is not None:
        raise Untranslatable(" with scale_result or with swizzled scales")

    def spread(scale: Tensor, like: Tensor) -> Tensor:
        scale = scale.reshape(1, 1) if scale.numel() == 1 else scale
        for axis, size in enumerate(like.shape):
            if scale.shape[axis] not in (1, size):
                scale = scale.repeat_interleave(128, axis).narrow(axis, 0, size)
        return scale

    left, right = spread(scale_a, a), spread(scale_b, b)
    if left.shape[1] == right.shape[0] == 1:
        product = a.float() @ b.float() * left * right
    else:
        product = (a.float() * left) @ (b.float() * right)
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def _scaled_mm_v2(a: Tensor, b: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Each operand has lists of scales, of recipes and of swizzles. Recipes above 1 have blocks."""
    scales_a, recipes_a, _, scales_b, recipes_b, _, bias, out_dtype, *rest = arguments
    summed = options.get("contraction_dim", rest[0] if rest else ())
    if max(recipes_a + recipes_b) > 1 or len(scales_a + scales_b) > 2 or summed:
        raise Untranslatable(" with blocks or with contraction_dim")
    return _scaled_mm(a, b, scales_a[0], scales_b[0], bias, None, out_dtype)


def _add_products(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def _distances(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _bags(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_gradient: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding_index: int = -1,
) -> tuple[Tensor, ...]:
    """What is not counted goes to one more bag. Only a backward pass reads the other results."""
    count, rows = len(offsets) - has_last_offset, widened(table)[indices]
    positions = torch.arange(len(indices), device=indices.device)
    bags = torch.searchsorted(offsets, positions, right=True) - 1
    bags = bags.masked_fill(indices == padding_index, count)[:, None].expand_as(rows)
    rows = rows if weights is None else rows * weights[:, None]
    how, empty = ("sum", "mean", "amax")[mode], rows.new_zeros(count + 1, rows.shape[1])
    result = empty.scatter_reduce(0, bags, rows, how, include_self=False)[:count]
    return result.to(table.dtype), *(offsets.new_zeros(0) for _ in range(3))


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


def _masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    mask, size = mask.expand_as(gradient).flatten(), math.prod(shape)
    places = torch.where(mask, mask.cumsum(0) - 1, size)
    return gradient.new_zeros(size + 1).index_add(0, places, gradient.flatten())[:size].view(shape)


def _ignoring_nan(choose: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, choose(a, b)))


FORMULAS: dict[str, Callable[..., Any]] = {
    "gelu": _gelu,
    "var_mean.correction": _var_mean,
    "var.correction": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "index": lambda x, indices: aten._unsafe_index(x, _positions(indices)),
    **dict.fromkeys(("index_put", "_index_put_impl"), _index_put),
    "masked_scatter": _masked_scatter,
    "masked_scatter_backward": _masked_scatter_backward,
    "put": _put,
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _bags),
    "fmax": functools.partial(_ignoring_nan, torch.maximum),
    "fmin": functools.partial(_ignoring_nan, torch.minimum),
    "topk": _top_k,
    "kthvalue": _kth_value,
    "median.dim": _median,
    "median.default": lambda x: _median(x.flatten(), 0)[0],
    **{
        f"{view}_scatter": functools.partial(_into_view, getattr(aten, view))
        for view in ("slice", "select", "diagonal", "as_strided")
    },
    "_scaled_mm": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_v2,
    "addbmm": _add_products,
    "_cdist_forward": _distances,
}
