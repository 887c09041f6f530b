"""Kept apart, since it imports Triton."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit(do_not_specialize=["size"])
def exp_kernel(source, result, size, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    inside = places < size
    tl.store(result + places, tl.exp(tl.load(source + places, inside)), inside)


def exp(x):
    x = x.contiguous()
    result = torch.empty_like(x)
    exp_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, result, x.numel(), BLOCK)
    return result
