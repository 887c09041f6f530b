"""Neighbouring products that are added in int16 and saturate, as x86's `pmaddubsw` does."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from jaxval.bounds.grid import Array
from jaxval.catalog.blocks import BLOCK_ELEMENTS
from jaxval.core.call import Call
from jaxval.core.quantized import type_of
from jaxval.verdict.integer import terms
from jaxval.verdict.integer.sums import Sums
from jaxval.verdict.integer.terms import Terms

_TERMS = {
    "conv2d": terms.of_convolution,
    "conv3d": terms.of_convolution,
    "integer_conv2d": terms.of_convolution,
    "matmul": terms.of_matmul,
    "integer_matmul": terms.of_matmul,
    "fully_connected": terms.of_layer,
}
_LOWEST, _HIGHEST = -(2**15), 2**15 - 1


def pairs_saturate(sums: Sums) -> bool:
    call, arrange = sums.attempt.call, _TERMS.get(sums.attempt.operator.name)
    if not (arrange and call.lead.values.size and type_of(call.lead).bits == 8):
        return False
    (x, w, *_), telling = call.inputs, np.flatnonzero(sums.wrong())[:1]
    for x_origin, w_origin in _origins(call, sums.attempt.operator.quantization_axes(call.attrs)):
        factors, weights = np.int32(x.values) - x_origin, np.int32(w.values) - w_origin
        # Padding is multiplied as the zero point, or else it is skipped.
        is_padded = any(map(any, call.attrs.get("padding", ())))
        for fill in {0, x.qinfo.zero_point - x_origin if is_padded else 0}:
            every = arrange(factors - fill, weights, call.attrs)
            reach = int(factors.min(initial=min(fill, 0))), int(factors.max(initial=max(fill, 0)))
            for order in terms.orders(every.shape):
                # Nearly every way is refuted by a single element.
                trials = (sums.at(telling), every.of_element(int(telling[0]))), (sums, every)
                if all(some.plus(_losses(of, order, fill, reach)).fit() for some, of in trials):
                    return True
    return False


def _origins(call: Call, axes: Mapping[int, int]) -> Iterator[tuple[Array, Array]]:
    """What is taken off the input's codes and the weights' before they are multiplied.

    The instruction takes one unsigned and one signed operand, so a kernel moves codes of the other
    kind by 128. A kernel that widens them first may take the zero points off instead.
    """
    (x, w, *_) = call.inputs
    x_lowest, w_lowest = (type_of(each).integer_range[0] for each in (x, w))
    yield x_lowest, w_lowest + 128
    yield x_lowest + 128, w_lowest
    of_x, of_w = (each.qinfo.along(axes.get(i, -1), each.ndim) for i, each in enumerate((x, w)))
    yield of_x.zero_point, of_w.zero_point


def _losses(of: Terms, order: np.ndarray, fill: int, reach: tuple[int, int]) -> np.ndarray:
    """What saturation adds to each sum. Its inputs are `of.rows + fill`, within `reach`."""
    if order.shape[1] % 2:  # the last term of a run is paired with nothing
        order = np.pad(order, ((0, 0), (0, 1)), constant_values=-1)
    pairs = order.reshape(-1, 2)
    filters = of.filters.reshape(-1, math.prod(of.shape))
    weights = np.where(pairs < 0, 0, filters[:, pairs]).astype(np.int64)
    # In a trained model, few pairs of weights are large enough.
    ends = weights * reach[0], weights * reach[1]
    is_at_risk = (np.maximum(*ends).sum(-1) > _HIGHEST) | (np.minimum(*ends).sum(-1) < _LOWEST)
    losses = np.zeros((len(filters), math.prod(of.sums_shape[2:])))
    at_risk = np.argwhere(is_at_risk)
    step = BLOCK_ELEMENTS // losses.shape[1] + 1
    for start in range(0, len(at_risk), step):
        filter, pair = at_risk[start : start + step].T
        batch = filter // of.filters.shape[1]
        first, second = (
            (
                of.rows[batch, *np.unravel_index(term.clip(0), of.shape)].reshape(len(term), -1)
                + fill
            )
            * weight[:, None]
            for term, weight in zip(pairs[pair].T, weights[filter, pair].T)
        )
        exact = first + second
        changed, starts = np.unique(filter, return_index=True)
        losses[changed] += np.add.reduceat(exact.clip(_LOWEST, _HIGHEST) - exact, starts)
    return losses.ravel()[of.places]
