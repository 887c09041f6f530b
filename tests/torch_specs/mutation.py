"""In-place updates of intermediates, and control of autograd."""

import math

import torch

from .entry import fn, unique_indices

X = (5, 7)


def slices_assigned(x, v):
    y = torch.zeros_like(x)
    y[1:, ::2] = x[:-1, ::2]
    y[0] = v
    y[:, -1] += 2
    y[2, 3] = -1
    return y


def updated_through_views(x):
    y = x * 2
    earlier_view = y[1]
    y.t()[2:4].mul_(3)
    y.view(-1)[::4].zero_()
    y.diagonal().add_(1)
    return y, earlier_view + 1


def updated_chunks(x):
    y = x.clone()
    left, right = y[:, :3], y[:, 3:6]
    left.sub_(right)
    right.neg_()
    return y


def assigned_by_mask(x):
    y = x.clone()
    y[x < 0] = 0.25
    return y


def cache_written(cache, positions, new):
    cache = cache.clone()
    cache[:, positions] = new
    return cache


def filled_row_by_row(x):
    y = torch.empty_like(x)
    for row in range(x.shape[0]):
        y[row].copy_(x[: row + 1].mean(0))
    return y


def written_to_out(a, b):
    product = a.new_empty(5, 3)
    torch.mm(a, b, out=product)
    joined = a.new_zeros(7, 3)
    torch.add(product, 1, out=joined[1:6])
    return joined


def constant_scale(x):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return x / scale


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return gradient * gate * (1 + x * (1 - gate))


class ReversedGradient(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


SPECS = {
    "chain": fn(lambda x, y: (x + 1).mul_(y).clamp_(min=-1).div_(3).tanh_(), X, (7,)),
    "keeps_its_dtype": fn(lambda x: x.clone().add_(x.double() / 3), X),
    "slices_assigned": fn(slices_assigned, X, (7,)),
    "through_views": fn(updated_through_views, X),
    "chunks": fn(updated_chunks, X),
    "assigned_by_mask": fn(assigned_by_mask, X),
    "cache_written": fn(cache_written, (2, 9, 4), unique_indices(9, 3), (2, 3, 4)),
    "row_by_row": fn(filled_row_by_row, X),
    "fill_diagonal": fn(lambda x: (x @ x.T).fill_diagonal_(-math.inf).softmax(-1), X),
    "out": fn(written_to_out, X, (7, 3), grad=False),
    "straight_through": fn(lambda x: x + (x.round() - x).detach(), X),
    "detached_input": fn(lambda x, y: x * y.detach(), X, X, grad=False),
    "no_grad": fn(constant_scale, X),
    "custom_function": fn(Swish.apply, X),
    "reversed_gradient": fn(lambda x: ReversedGradient.apply(x, 0.5).sin(), X),
    "dict_of_outputs": fn(lambda x: {"same": x, "parts": [x.sum(0), x > 0]}, X),
}
