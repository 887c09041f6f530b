"""Matrix products and attention."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .entry import NO_HALF, fn, given, integers, mod, positive, visible

attention = F.scaled_dot_product_attention
QKV = (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 6)


def scaled_mm(a, b, a_scale, b_scale):
    a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    return torch._scaled_mm(a8, b8.t(), a_scale.float(), b_scale.float(), out_dtype=torch.float32)


def eager_attention(q, k, v):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, torch.finfo(q.dtype).min).softmax(-1) @ v


SPECS = {
    "transposed": fn(lambda a, b: a.T @ b.t(), (9, 5), (7, 9)),
    "broadcast_batch": fn(torch.matmul, (2, 1, 5, 9), (3, 9, 4)),
    "vectors": fn(lambda a, u, v: (a @ v, u @ a, v.dot(v), u.outer(v)), (5, 9), (5,), (9,)),
    "addmm": fn(lambda c, a, b: c.addmm(a, b, beta=0.5, alpha=-2), (7,), (5, 9), (9, 7)),
    "addmm_ignores_nan": fn(
        lambda a, b: a.new_full((5, 7), math.nan).addmm(a, b, beta=0), (5, 9), (9, 7)
    ),
    "baddbmm": fn(lambda c, a, b: c.baddbmm(a, b, alpha=0.3), (3, 1, 4), (3, 5, 9), (3, 9, 4)),
    "addbmm": fn(torch.addbmm, (5, 4), (3, 5, 9), (3, 9, 4)),
    "addmv_addr": fn(lambda a, u, v: a.addr(u.addmv(a, v), v, alpha=2), (5, 9), (5,), (9,)),
    "linear": fn(F.linear, (2, 5, 9), (7, 9), (7,)),
    "bilinear": mod(lambda: nn.Bilinear(5, 7, 3), (4, 5), (4, 7)),
    "einsum_three": fn(lambda *xs: torch.einsum("bi,ijk,bj->bk", *xs), (2, 5), (5, 7, 3), (2, 7)),
    "einsum_diagonal": fn(lambda a, b: torch.einsum("...ii,ij->...j", a, b), (3, 5, 5), (5, 4)),
    "tensordot": fn(lambda a, b: torch.tensordot(a, b, ([0, 2], [1, 0])), (3, 4, 5), (5, 3, 2)),
    "kron_cross": fn(lambda a, b: (a.kron(b), torch.linalg.cross(a, b)), (4, 3), (1, 3)),
    "triangular": fn(lambda a, b: (a.tril(-1) @ b.triu(2)).tril(), (5, 9), (9, 7)),
    "integer_matmul": fn(torch.mm, integers(-99, 99, 5, 9), integers(-99, 99, 9, 7), grad=False),
    "cdist": fn(torch.cdist, (2, 5, 9), (2, 7, 9), dtypes=NO_HALF),
    "scaled_mm": fn(scaled_mm, (16, 32), (48, 32), positive(), positive(), grad=False),
    "eager_attention": fn(eager_attention, *QKV),
    "sdpa": fn(attention, *QKV),
    "sdpa_bool_mask": fn(attention, *QKV, visible(2, 1, 5, 7)),
    "sdpa_float_mask": fn(attention, *QKV, (5, 7)),
    "sdpa_empty_row": fn(attention, *QKV, given([[True], [False], [True], [True], [True]])),
    "sdpa_causal_short_query": fn(lambda *qkv: attention(*qkv, is_causal=True), *QKV),
    "sdpa_causal_long_query": fn(
        lambda q, k: attention(q, k, k, is_causal=True, scale=0.2), (2, 3, 9, 8), (2, 3, 4, 8)
    ),
    "sdpa_grouped": fn(
        lambda *qkv: attention(*qkv, enable_gqa=True), (1, 6, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)
    ),
    "sdpa_three_dims": fn(lambda x: attention(x, x, x, scale=1.0), (3, 5, 8)),
}
