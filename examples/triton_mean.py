"""A Triton mean over the last axis, and its check. It needs a GPU."""

import torch
import triton
import triton.language as tl

import jaxval


@triton.jit
def row_means(source, target, columns, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)  # or its offset would overflow in a large tensor
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(source + row * columns + at, at < columns, 0.0).to(tl.float32)
    tl.store(target + row, tl.sum(total) / columns)


def mean(x):
    x = x.contiguous()  # the kernel takes one row to follow the other
    y = torch.empty(x.shape[:-1], dtype=x.dtype, device=x.device)
    row_means[(y.numel(),)](x, y, x.shape[-1], BLOCK=256)
    return y


if __name__ == "__main__":
    report = jaxval.check("reduce_mean", mean, dtypes=["float32", "float16", "bfloat16"], axes=[-1])
    print(report)
    raise SystemExit(not report.ok)
