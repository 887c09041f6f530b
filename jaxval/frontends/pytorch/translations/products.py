"""Products of matrices, and convolutions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxval.frontends.pytorch.translations.common import Like, Translation, each, per_axis, working


def _product(like: Like, a: Array, b: Array, out_dtype: object = None) -> Array:
    batch = tuple(range(a.ndim - 2))
    axes = ((a.ndim - 1,), (len(batch),)), (batch, batch)
    return lax.dot_general(a, b, axes, preferred_element_type=like.dtype)


def _convolved(
    x: Array,
    w: Array,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    rank = x.ndim - 2
    stride, padding, dilation = (per_axis(each, rank) for each in (stride, padding, dilation))
    if not is_transposed:
        edges = [(margin, margin) for margin in padding]
        return lax.conv_general_dilated(x, w, stride, edges, None, dilation, None, groups)
    taps = w.shape[2:]
    reach = (gap * (size - 1) - margin for gap, size, margin in zip(dilation, taps, padding))
    edges = [(each, each + more) for each, more in zip(reach, per_axis(output_padding, rank))]
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2).reshape(groups * w.shape[1], -1, *taps)
    flipped = lax.rev(w, range(2, w.ndim))
    return lax.conv_general_dilated(x, flipped, (1,) * rank, edges, stride, dilation, None, groups)


def _convolution(like: Like, x: Array, w: Array, bias: Array | None, *geometry: object) -> Array:
    dtype = working(like.dtype)
    y = _convolved(x.astype(dtype), w.astype(dtype), *geometry)  # type: ignore[arg-type]
    return y if bias is None else y + bias.astype(dtype).reshape(-1, *[1] * (x.ndim - 2))


def _convolution_backward(
    like: Like, gradient: Array, x: Array, w: Array, bias_shape: object, *geometry: object
) -> tuple[Array, ...]:
    """The last argument says which of the three gradients are wanted, as the result does."""
    rest = geometry[:-1]
    gradient, x, w = (each.astype(working(like.dtype)) for each in (gradient, x, w))
    pullback = jax.vjp(lambda x, w: _convolved(x, w, *rest), x, w)[1]  # type: ignore[arg-type]
    return *pullback(gradient), jnp.sum(gradient, (0, *range(2, x.ndim)))


TRANSLATIONS: dict[str, Translation] = {
    **each("mm bmm mv dot vdot _int_mm", _product),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
