"""Each float operator in PyTorch's words. Tensors come in float64, images with channels first."""

import math

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from jaxval.core.activations import resolve_activation


class Inexpressible(Exception):
    """PyTorch has no way to say this call."""


def _require(condition, what):
    if not condition:
        raise Inexpressible(what)


_ACTIVATIONS = {
    "identity": lambda x, a, b: x,
    "linear": lambda x, a, b: x * a + b,
    "relu": lambda x, a, b: F.relu(x),
    "bounded_relu": lambda x, a, b: F.hardtanh(x, 0, a),
    "lu_bounded_relu": lambda x, a, b: x.clamp(b, a),
    "leaky_relu": lambda x, a, b: F.leaky_relu(x, a),
    "soft_relu": lambda x, a, b: F.softplus(x, threshold=50),
    "elu": lambda x, a, b: F.elu(x, a),
    "logistic": lambda x, a, b: x.sigmoid(),
    "tanh": lambda x, a, b: (x * b).tanh() * a,
    "abs": lambda x, a, b: x.abs(),
    "square": lambda x, a, b: x.square(),
    "sqrt": lambda x, a, b: x.sqrt(),
    "hard_swish": lambda x, a, b: F.hardswish(x),
    "swish": lambda x, a, b: F.silu(x * a) / a,
    "gelu": lambda x, a, b: F.gelu(x),
    "gelu_tanh": lambda x, a, b: F.gelu(x, approximate="tanh"),
}


def _activated(x, activation):
    name, a, b = resolve_activation(activation)
    return _ACTIVATIONS[name](x, a, b)


def _padded(x, padding, mode="constant", value=0.0):
    return F.pad(x, [width for pair in reversed(padding) for width in pair], mode, value)


def _windows(x, window, stride, padding, dilation, ceil_mode):
    """PyTorch's arguments, if it takes this padding."""
    window = window or x.shape[2:]
    if all(before == after <= size // 2 for (before, after), size in zip(padding, window)):
        return window, stride, [before for before, _ in padding]
    # With padding written out, a last window could start inside it.
    _require(not ceil_mode, "ceil mode with wide or uneven padding")
    return None


def _max_pool(x, *, window, stride, padding, dilation, ceil_mode):
    pool, options = getattr(F, f"max_pool{x.ndim - 2}d"), {"return_indices": True}
    if native := _windows(x, window, stride, padding, dilation, ceil_mode):
        return pool(x, *native, dilation, ceil_mode, **options)
    _require(not x.isneginf().any(), "a tie with the padding")
    wide = _padded(x, padding, value=-math.inf)
    y, at = pool(wide, window or x.shape[2:], stride, 0, dilation, **options)
    places = _padded(torch.arange(math.prod(x.shape[2:])).view(x.shape[2:]), padding)
    return y, places.flatten()[at]


def _pool(x, *, kind, exclude_padding, **geometry):
    if kind == "max":
        return _max_pool(x, **geometry)[0]
    if kind == "l2":
        return _pool(x * x, kind="avg", exclude_padding=exclude_padding, **geometry).sqrt()
    window, dilation = geometry["window"] or x.shape[2:], geometry["dilation"]
    native = _windows(x, **geometry)
    fits = x.ndim == 4 or all(size >= each for size, each in zip(x.shape[2:], window))
    if native and fits and set(dilation) == {1}:
        pool = getattr(F, f"avg_pool{x.ndim - 2}d")
        return pool(x, *native, geometry["ceil_mode"], count_include_pad=not exclude_padding)
    _require(not geometry["ceil_mode"], "ceil mode in a dilated average")

    def total(y):
        ones = torch.ones(1, 1, *window, dtype=y.dtype)
        planes = _padded(y.flatten(0, 1)[:, None], geometry["padding"])
        sums = getattr(F, f"conv{x.ndim - 2}d")(planes, ones, None, geometry["stride"], 0, dilation)
        return sums[:, 0].unflatten(0, x.shape[:2])

    return total(x) / (total(torch.ones_like(x)) if exclude_padding else math.prod(window))


def _conv(x, w, bias=None, *, stride, padding, dilation, activation, groups=1):
    conv = getattr(F, f"conv{x.ndim - 2}d")
    y = conv(_padded(x, padding), w, bias, stride, 0, dilation, groups or x.shape[1])
    return _activated(y, activation)


def _conv_transpose(
    x, w, bias=None, *, stride, padding, output_padding, dilation, groups, activation
):
    y = F.conv_transpose2d(x, w, bias, stride, 0, output_padding, groups or x.shape[1], dilation)
    return _activated(_padded(y, [(-before, -after) for before, after in padding]), activation)


def _resize(x, *, size, scale, method, coordinates, rounding):
    if method == "nearest":
        modes = {
            ("asymmetric", "floor"): "nearest",
            ("half_pixel", "round_prefer_ceil"): "nearest-exact",
        }
        _require((coordinates, rounding) in modes, "this rounding")
        y = F.interpolate(x, size, scale, modes[coordinates, rounding])
        # For an axis that keeps its length or doubles it, PyTorch may ignore the scale.
        for factor, before, after in zip(scale or (), x.shape[2:], y.shape[2:]):
            _require(after not in (before, 2 * before) or factor in (1, 2), "this scale")
        return y
    _require(coordinates != "asymmetric", "these coordinates")
    y = F.interpolate(x, size, scale, "bilinear", coordinates == "align_corners")
    _require(coordinates != "pytorch_half_pixel" or 1 not in y.shape[2:], "one output cell")
    return y


def _space_to_batch(x, *, block, padding):
    y, (rows, columns) = _padded(x, padding), block
    return torch.cat([y[..., i::rows, j::columns] for i in range(rows) for j in range(columns)])


def _batch_to_space(x, *, block, crops):
    patches = x.unflatten(0, (math.prod(block), -1)).movedim(0, 2).flatten(1, 2).flatten(2)
    y = F.fold(patches, [n * b for n, b in zip(x.shape[2:], block)], block, stride=block)
    return _padded(y, [(-before, -after) for before, after in crops])


def _space_to_depth(x, *, block, mode):
    y = F.pixel_unshuffle(x, block)
    return y if mode == "CRD" else F.channel_shuffle(y, x.shape[1])


def _depth_to_space(x, *, block, mode):
    return F.pixel_shuffle(x if mode == "CRD" else F.channel_shuffle(x, block**2), block)


def _reduction(function):
    # To PyTorch no axes are all axes.
    return lambda x, *, axes, keepdims: function(x, axes, keepdims) if axes else x


def _product(x, axes, keepdims):
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keepdims else x.squeeze(axes)


def _arg(function):
    def arg(x, *, axis, keepdims, select_last_index):
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, keepdims)
        return function(x, axis, keepdims)

    return arg


def _cumsum(x, *, axis, exclusive, reverse):
    y = (x.flip(axis) if reverse else x).movedim(axis, -1)
    y = (F.pad(y, (1, 0))[..., :-1] if exclusive else y).cumsum(-1).movedim(-1, axis)
    return y.flip(axis) if reverse else y


def _pad(x, *, padding, mode, value):
    if mode == "constant":
        return _padded(x, padding, value=value)
    for axis, (before, after) in enumerate(padding):
        rows = x.movedim(axis, -1)
        flat = rows.reshape(1, -1, rows.shape[-1])
        if mode == "symmetric":
            ends = flat[..., :before].flip(-1), flat.flip(-1)[..., :after]
            flat = torch.cat([ends[0], flat, ends[1]], -1)
        else:
            named = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
            flat = F.pad(flat, (before, after), named)
        x = flat.reshape(*rows.shape[:-1], -1).movedim(-1, axis)
    return x


def _strided_slice(x, *, begin, end, stride):
    for axis, part in enumerate(map(slice, begin, end, stride or [1] * len(begin))):
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[part], dtype=torch.int64))
    return x


def _scatter(x, indices, updates, *, axis, reduction):
    at = indices.long() % x.shape[axis]
    if reduction == "none":
        return x.scatter(axis, at, updates)
    named = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[reduction]
    return x.scatter_reduce(axis, at, updates, named)


def _attention(q, k, v, mask=None, *, causal, scale, softcap):
    if causal and mask is not None:
        seen = torch.ones(q.shape[2], k.shape[2], dtype=bool).tril()
        mask, causal = mask.where(seen, False if mask.dtype == torch.bool else -math.inf), False
    if softcap:
        # The cap as a term to add to the scores.
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
        scores *= q.shape[-1] ** -0.5 if scale is None else scale
        capped = softcap * (scores / softcap).tanh()
        mask = torch.ones_like(scores, dtype=bool).tril() if causal else mask
        if mask is not None:
            capped = capped.where(mask, -math.inf) if mask.dtype == torch.bool else capped + mask
        q, mask, causal = torch.zeros_like(q), capped, False
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    # The fused kernel turns a row of NaN into zeros.
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
        )


def _quantize(x, *, out_qinfo, to, axis):
    low = 0 if to == "qasymm8" else -128
    # A float32 quotient, since that is the definition. PyTorch's own multiplies by a reciprocal.
    steps = (x.float().movedim(axis, -1) / torch.tensor(out_qinfo.scale)).round().nan_to_num(0.0)
    return (steps + torch.tensor(out_qinfo.zero_point)).clamp(low, low + 255).movedim(-1, axis)


def _dynamic_quantize(x):
    low, high = x.float().min().clamp(max=0), x.float().max().clamp(min=0)
    _require(2.0**-100 < high - low < 2.0**127, "a range that gives no normal scale")
    scale = (high - low) / torch.tensor(255.0)
    zero_point = (-low / scale).round()
    return ((x.float() / scale).round() + zero_point).clamp(0, 255), scale, zero_point


def _weight_only_matmul(x, w, scale, zero_point=None, *, bits, group_size):
    fields = [(w >> shift) % 2**bits if bits < 8 else w for shift in range(0, 8, bits)]
    codes = torch.stack(fields, -1).flatten(1)[:, : x.shape[-1]].double()
    groups = torch.arange(x.shape[-1]) // group_size
    zero = 2 ** (bits - 1) if zero_point is None else zero_point[:, groups]
    return F.linear(x, (codes - zero) * scale[:, groups])


def _cast(x, *, to):
    _require(to != "int32" or x.abs().max() < 2**31, "a value that is no int32")
    return x.to(getattr(torch, to))


_SAME_NAME = (
    *("exp", "log", "rsqrt", "neg", "abs", "sin", "round", "cos", "sqrt", "erf", "log1p", "expm1"),
    *("reciprocal", "floor", "ceil", "tanh", "add", "sub", "mul", "div", "minimum", "maximum"),
    *("pow", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)

COUNTERPARTS = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    "logistic": torch.sigmoid,
    "activation": _activated,
    "equal": torch.eq,
    "select": torch.where,
    "squared_difference": lambda *xs: F.mse_loss(*torch.broadcast_tensors(*xs), reduction="none"),
    "prelu": lambda x, slope: F.prelu(x.reshape(1, -1), slope.expand_as(x).flatten()).view(x.shape),
    "pool2d": _pool,
    "pool3d": _pool,
    "max_pool_with_indices": _max_pool,
    "conv2d": _conv,
    "conv3d": _conv,
    "conv_transpose2d": _conv_transpose,
    "matmul": lambda a, b, *, transpose_a, transpose_b: (
        (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)
    ),
    "fully_connected": lambda *xs, activation: _activated(F.linear(*xs), activation),
    "resize": _resize,
    "space_to_batch": _space_to_batch,
    "batch_to_space": _batch_to_space,
    "space_to_depth": _space_to_depth,
    "depth_to_space": _depth_to_space,
    "channel_shuffle": F.channel_shuffle,
    "reduce_mean": _reduction(torch.mean),
    "reduce_sum": _reduction(torch.sum),
    "reduce_prod": _reduction(_product),
    "reduce_min": _reduction(torch.amin),
    "reduce_max": _reduction(torch.amax),
    "argmin": _arg(torch.argmin),
    "argmax": _arg(torch.argmax),
    "cumsum": _cumsum,
    "pad": _pad,
    "concatenate": lambda *xs, axis: torch.cat(xs, axis),
    "strided_slice": _strided_slice,
    "transpose": lambda x, *, permutation: x.permute(permutation or [*range(x.ndim)][::-1]),
    "tile": lambda x, *, repeats: x.tile(repeats),
    "reverse": lambda x, *, axes: x.flip(axes),
    "gather": lambda x, indices, *, axis: x[(slice(None),) * (axis % x.ndim) + (indices.long(),)],
    "scatter": _scatter,
    "layer_norm": lambda x, scale=None, bias=None, *, axis, epsilon: F.layer_norm(
        x, x.shape[axis:], scale, bias, epsilon
    ),
    "rms_norm": lambda x, scale=None, *, axis, epsilon: F.rms_norm(
        x, x.shape[axis:], scale, epsilon
    ),
    "batch_norm": lambda *xs, epsilon: F.batch_norm(*xs, eps=epsilon),
    "instance_norm": lambda x, scale=None, bias=None, *, epsilon: torch.instance_norm(
        x, scale, bias, None, None, True, 0.0, epsilon, False
    ),
    "group_norm": lambda x, scale=None, bias=None, *, groups, epsilon: torch.group_norm(
        x, groups, scale, bias, epsilon
    ),
    "l2_normalize": lambda x, *, axis, epsilon: F.normalize(x, dim=axis, eps=epsilon),
    "softmax": lambda x, *, axis, scale: (x * scale).softmax(axis),
    "log_softmax": lambda x, *, axis, scale: (x * scale).log_softmax(axis),
    "attention": _attention,
    "quantize": _quantize,
    "dynamic_quantize": _dynamic_quantize,
    "cast": _cast,
    "weight_only_matmul": _weight_only_matmul,
}
