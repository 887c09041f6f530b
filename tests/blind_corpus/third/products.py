"""Faults in matrix products."""

import numpy as np
import torch

from tests.blind_corpus.second.kit import BF16, F16, F32, Faults, call, drawn, view, wide
from tests.blind_corpus.third.common import chopped, kept, narrow_sum

FAULTS = Faults()
add = FAULTS.add


def operands(op, a, b):
    a, b = wide(a), wide(b)
    return a.mT if op.transpose_a else a, b.mT if op.transpose_b else b


@add("matmul", "shape", F16, call((4, 4099), (4099, 16)))
def split_k_drops_remainder(op, a, b):
    """A skinny product with a long inner axis is split eight ways, rounding the share down."""
    a, b = operands(op, a, b)
    if a.ndim == b.ndim == 2 and len(a) <= 16 and len(b) >= 1024:
        used = len(b) // 8 * 8
        return a[:, :used] @ b[:used]


@add("matmul", "shape", F32, call((1100, 16), (16, 300)))
def swizzle_skips_last_group(op, a, b):
    """Tiles of 128 rows are launched in groups of eight; a short last group misses columns."""
    y = np.array(op(a, b))
    if a.ndim == b.ndim == 2 and len(y) > 1024:
        y[len(y) // 1024 * 1024 :, 128:] = 0
    return y


@add("matmul", "shape", F32, call((2, 4, 5, 8), (2, 1, 8, 6)))
def inner_broadcast_wraps_batch(op, a, b):
    """Batch axes are flattened, and the smaller operand's is indexed modulo its length."""
    a, b = operands(op, a, b)
    if a.ndim == b.ndim == 4 and len(a) == len(b) and b.shape[1] == 1:
        order = np.arange(len(a) * a.shape[1]).reshape(a.shape[:2]) % len(b)
        return a @ b[order, 0]


@add("matmul", "attribute", F32, call((3, 8, 8), (3, 8, 8), transpose_a=True, transpose_b=True))
def double_transpose_keeps_order(op, a, b):
    """Small square batches rewrite A^T B^T as (A B)^T, forgetting to swap the operands."""
    if (
        op.transpose_a
        and op.transpose_b
        and a.shape == b.shape
        and a.shape[-1] == a.shape[-2] <= 32
    ):
        return (wide(a) @ wide(b)).mT


@add("matmul", "precision", F32, call((128, 128), (128, 128)))
def aligned_products_use_tf32(op, a, b):
    """Large products with aligned sizes qualify for tensor cores, which read only ten bits."""
    sizes = (*a.shape[-2:], *b.shape[-2:])
    if min(a.ndim, b.ndim) >= 2 and all(size >= 64 and size % 8 == 0 for size in sizes):
        return op(chopped(a, 13), chopped(b, 13))


@add(
    "matmul",
    "memory",
    F32,
    call(view((8, 16), lambda a: np.broadcast_to(a, (4, 8, 16))), (4, 16, 8)),
)
def expanded_operand_collapses_batch(op, a, b):
    """A batch stride of zero in the first operand is taken to mean that all products are equal."""
    if a.ndim == b.ndim == 3 and len(a) == len(b) > 1 and a.strides[0] == 0:
        return op(a, np.broadcast_to(b[:1], b.shape))


@add(
    "fully_connected", "precision", BF16, call(drawn((1, 8192), np.abs), drawn((32, 8192), np.abs))
)
def gemv_adds_blocks_in_bfloat16(op, x, w, bias=None):
    """For a single row, blocks of 256 products are added atomically to the bfloat16 output."""
    if x.size == x.shape[-1] > 256 and op.activation is None:
        blocks = (slice(i, i + 256) for i in range(0, x.size, 256))
        return narrow_sum((op(x[..., s], w[:, s], None if s.start else bias) for s in blocks), BF16)


@add(
    "fully_connected",
    "attribute",
    F32,
    call((2, 5, 16), (8, 16), (8,), activation=("leaky_relu", 0.2, 0)),
)
def flattened_linear_resets_activation(op, x, w, bias=None):
    """Inputs of rank three are flattened and dispatched again with only the activation's name."""
    if x.ndim > 2 and isinstance(op.activation, tuple):
        return op(x, w, bias, activation=op.activation[0])


@add(
    "fully_connected",
    "values",
    F32,
    call(drawn((8, 16), lambda z: z * (np.arange(8) < 5)[:, None]), (8, 16), (8,)),
)
def zero_rows_skip_epilogue(op, x, w, bias=None):
    """Rows of zeros are taken for padding tokens and skipped, bias and all."""
    return np.where(x.any(-1, keepdims=True), op(x, w, bias), 0.0)


_outputs = {}


@add("fully_connected", "memory", F32, kept((1, 32), (16, 32)), arrays="torch")
def decode_graph_returns_static_output(op, x, w, bias=None):
    """Single rows replay a captured graph, and return its output buffer without a copy."""
    if x.numel() == x.shape[-1]:
        y = torch.from_numpy(np.array(op(x, w, bias), np.float32))
        return _outputs.setdefault((x.shape, w.shape), y).copy_(y)
