"""Reductions, scans and orderings."""

import math

import torch
import torch.nn.functional as F

from .entry import distinct, fn, integers, mask, visible

X = (3, 5, 7)
APART = distinct(*X)

SPECS = {
    "sums": fn(lambda x: (x.sum(), x.sum((0, -1)), x.sum(1, keepdim=True)), X),
    "empty_dim_lists": fn(lambda x: (x.sum([]), x.mean([]), x.amax([])), APART),
    "accumulator_dtype": fn(
        lambda x: (x.sum(1, dtype=torch.float32), x.mean(dtype=torch.float64)), X
    ),
    "zero_dim_input": fn(lambda x: x.sum(0) + x.softmax(-1) + x.cumsum(0), ()),
    "empty_slice": fn(lambda x: x[:, :0].sum(1) + x.mean(1), X),
    "counts": fn(lambda m: (m.sum(-1), m.cumsum(1), m.count_nonzero(0)), mask(*X), grad=False),
    "int8_sum": fn(lambda i: i.sum(-1), integers(-128, 128, *X, dtype=torch.int8), grad=False),
    "nan_skipping": fn(
        lambda x, m: (x.nansum(0), x.where(m, math.nan).nanmean(-1)), X, visible(*X)
    ),
    "products": fn(lambda x: (x.prod(1), x[0, :2].prod()), X),
    "variances": fn(lambda x: (x.var(), x.var(1, unbiased=False), x.var((0, 2), correction=2)), X),
    "deviations": fn(lambda x: (x.std(-1, keepdim=True), x.std(1, correction=0.5)), X),
    "with_means": fn(lambda x: (*torch.var_mean(x, 2, correction=0), *torch.std_mean(x, 1)), X),
    "vector_norms": fn(lambda x: tuple(x.norm(p, dim=-1) for p in (1, 2, 3, 0.5)), X),
    "extreme_norms": fn(
        lambda x: tuple(torch.linalg.vector_norm(x, p, 1) for p in (math.inf, -math.inf, 0)), X
    ),
    "frobenius": fn(lambda x: (torch.norm(x, p="fro"), torch.linalg.matrix_norm(x)), X),
    "normalize": fn(lambda x: (F.normalize(x), F.normalize(x, p=1, dim=-1, eps=5.0)), X),
    "logsumexp": fn(lambda x: (x.logsumexp(-1), x.logsumexp((0, 1), keepdim=True)), X),
    "softmaxes": fn(lambda x: (x.softmax(0), x.log_softmax(1), F.softmin(x, -1)), X),
    "softmax_in_float32": fn(lambda x: F.softmax(x, -1, dtype=torch.float32).to(x.dtype), X),
    "reverse_cumsum": fn(lambda x: x.flip(1).cumsum(1).flip(1), X),
    "cumprod": fn(lambda x: x.cumprod(-1), X),
    "logcumsumexp": fn(lambda x: x.logcumsumexp(1), X),
    "running_extrema": fn(lambda x: (*x.cummax(1), *x.cummin(-1)), APART),
    "any_all": fn(lambda m: (m.any(0), m.all((0, 1), keepdim=True), m.any()), mask(*X), grad=False),
    "whole_extrema": fn(lambda x: x.max() - x.min() + x.amin((0, 2)), APART),
    "extrema_with_indices": fn(lambda x: (*x.max(1), *x.min(-1, keepdim=True)), APART),
    "aminmax": fn(lambda x: tuple(x.aminmax(dim=1)), APART),
    "arg_extrema": fn(lambda x: (x.argmax(), x.argmax(1), x.argmin(-1, True)), APART, grad=False),
    "sort": fn(lambda x: x.sort(1, descending=True), APART),
    "ranks": fn(lambda x: x.argsort(dim=-1, stable=True).argsort(-1), APART, grad=False),
    "topk": fn(lambda x: (*x.topk(3), *x.topk(2, dim=1, largest=False)), APART),
    "median_kthvalue": fn(lambda x: (*x[..., :6].median(-1), *x.kthvalue(2, 1)), APART),
    "diff_trace": fn(lambda x: x.diff(dim=0).sum(1) + x.trace(), (5, 7)),
}
