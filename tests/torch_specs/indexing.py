"""Indexing, scatters, views and factories."""

import torch
import torch.nn.functional as F

from .entry import fn, given, integers, mask, unique_indices

X, CUBE = (5, 7), (4, 5, 6)
ROWS = given([3, 0, 3, 1, 0, 3])
TARGETS = integers(0, 7, 5, 4)


def scattered(reduce, include_self):
    return fn(
        lambda x, i, s: x.scatter_reduce(1, i, s, reduce, include_self=include_self),
        X,
        TARGETS,
        (5, 4),
    )


SPECS = {
    "basic": fn(lambda x: (x[1:, None, ::2, -1], x[..., -4:99], x.narrow(1, 1, 3)), CUBE),
    "negative_indices": fn(lambda x, i: x[i], X, integers(-5, 5, 2, 3)),
    "adjacent_indices": fn(
        lambda x, i, j: x[:, i, j], CUBE, integers(0, 5, 3, 1), integers(0, 6, 2)
    ),
    "separated_indices": fn(lambda x, i: x[i, :, i + 2], CUBE, ROWS),
    "list_index": fn(lambda x: x[[0, 2, 2]][:, [-1, 1]], X),
    "label_pick": fn(lambda x, i: x[torch.arange(len(x)), i], X, integers(0, 7, 5)),
    "index_select": fn(
        lambda x, i: x.index_select(1, i), CUBE, integers(0, 5, 7, dtype=torch.int32)
    ),
    "gather_smaller": fn(lambda x, i: x.gather(1, i), CUBE, integers(0, 5, 3, 8, 2)),
    "take": fn(lambda x, i: (x.take(i * 5), x.take_along_dim(i, 1)), X, TARGETS),
    "scatter": fn(lambda x, i, s: x.scatter(1, i, s), X, unique_indices(7, 5, 3), (5, 3)),
    "scatter_scalar": fn(lambda x, i: x.scatter(-1, i, 2.5), X, TARGETS),
    "scatter_add": fn(lambda x, i, s: x.scatter_add(0, i, s), X, integers(0, 5, 8, 6), (8, 6)),
    "scatter_mean": scattered("mean", include_self=False),
    "scatter_prod": scattered("prod", include_self=True),
    "scatter_amax": scattered("amax", include_self=False),
    "scatter_amin": scattered("amin", include_self=True),
    "index_put_accumulate": fn(
        lambda x, i, v: x.index_put((i,), v, accumulate=True), X, ROWS, (6, 7)
    ),
    "index_add": fn(lambda x, i, v: x.index_add(1, i, v, alpha=0.5), X, ROWS, (5, 6)),
    "index_copy_fill": fn(
        lambda x, i, v: (x.index_copy(0, i, v), x.index_fill(1, i, -1)),
        X,
        unique_indices(5, 3),
        (3, 7),
    ),
    "masked_fill_tensor": fn(torch.masked_fill, X, mask(7), ()),
    "masked_scatter": fn(torch.masked_scatter, X, mask(*X), (40,)),
    "one_hot": fn(lambda x, i: F.one_hot(i, 7) * x, X, integers(0, 7, 5)),
    "bucketize": fn(
        lambda x: torch.bucketize(x, x.new_tensor([-1, 0, 0.5]), right=True), X, grad=False
    ),
    "permutes": fn(
        lambda x: x.permute(2, 0, 1).reshape(6, -1).unflatten(1, (2, 10)).movedim(0, -1).mT, CUBE
    ),
    "squeeze_expand": fn(
        lambda x: x.squeeze((0, 1)).unsqueeze(0).expand(3, -1, 2, -1), (1, 5, 1, 7)
    ),
    "unfold": fn(lambda x: x.unfold(1, 3, 2), CUBE),
    "diagonals": fn(lambda x: (x.diagonal(-1, 2, 0), x[0].diag_embed(1), x[0, 0].diag()), CUBE),
    "as_strided": fn(lambda x: x.as_strided((3, 4), (5, 2), 1), X),
    "uneven_chunks": fn(lambda x: (*x.chunk(3, 1), *x.split([1, 4]), *x.tensor_split(3, 1)), X),
    "stack_cat": fn(lambda x, i: torch.cat([torch.stack(x.unbind(1)[::-1], -1), i], 1), X, TARGETS),
    "rolls": fn(lambda x: (x.roll((2, -8), (0, 2)), x.roll(3), x.rot90(1, (1, 2))), CUBE),
    "repeats": fn(lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(3, 0), x.tile(2)), X),
    "functional_updates": fn(
        lambda x, v: x.select_scatter(v, 1, 2).diagonal_scatter(v, 1), X, (5,)
    ),
    "ranges": fn(lambda x: x * torch.linspace(-1, 2, 7) + torch.arange(2, -0.5, -0.5)[:, None], X),
    "constants": fn(
        lambda x: x * torch.eye(5, 7, dtype=x.dtype) + torch.full_like(x, 0.3) - x.new_ones(7), X
    ),
    "meshgrid": fn(lambda u, v: torch.stack(torch.meshgrid(u, v, indexing="xy")), (5,), (7,)),
}
