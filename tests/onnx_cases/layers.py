"""Windows, products, norms and attention."""

import math

import numpy as np

from jaxval import QArray
from tests.onnx_cases.elementwise import qinfo
from tests.onnx_cases.node import as_codes, call, ints, needs

_LAYOUTS = {4: "NCHW", 5: "NCDHW"}


def _lifted(node, *tensors):
    """Tensors of one spatial axis become images of one row, and so do the outputs."""
    if tensors[0].ndim != 3:
        return tensors
    node.outputs = [y[:, :, None] for y in node.outputs]
    return tuple(x[:, :, None] for x in tensors)


def _per_axis(node, name, x, default):
    values = node.take(name, [])
    return [default] * (x.ndim - 2 - len(values)) + values


def _split(totals, auto_pad):
    order = 1 if auto_pad == "SAME_UPPER" else -1
    return [(total // 2, total - total // 2)[::order] for total in totals]


def _geometry(node, x, window, transposed=False):
    stride, dilation = _per_axis(node, "strides", x, 1), _per_axis(node, "dilations", x, 1)
    pads = np.reshape(node.take("pads", []), (2, -1)).T.tolist()
    padding = [(0, 0)] * (x.ndim - 2 - len(pads)) + pads
    sizes, extents = np.array(x.shape[2:]), (np.array(window) - 1) * dilation + 1
    attrs, auto_pad = {"stride": stride, "dilation": dilation}, node.take("auto_pad", "")
    if transposed:
        extra = np.array(_per_axis(node, "output_padding", x, 0))
        wanted = node.take("output_shape", sizes * stride if "SAME" in auto_pad else None)
        if wanted is not None:
            excess = (sizes - 1) * stride + extents + extra - wanted
            padding, extra = _split(np.maximum(excess, 0), auto_pad), extra - np.minimum(excess, 0)
        attrs["output_padding"] = extra
    elif "SAME" in auto_pad:
        padding = _split(np.maximum((sizes - 1) // stride * stride + extents - sizes, 0), auto_pad)
    return attrs | {"padding": padding, "layout": _LAYOUTS[x.ndim]}


def _pool(kind):
    def translate(node, x):
        (x,) = _lifted(node, x)
        window = node.take("kernel_shape")
        window = window and [1] * (x.ndim - 2 - len(window)) + window
        attrs = _geometry(node, x, window or x.shape[2:])
        attrs |= {"window": window, "ceil_mode": node.flag("ceil_mode")}
        if len(node.outputs) == 2:
            needs(node.take("storage_order"), "MaxPool: column-major indices")
            return call("max_pool_with_indices", x, **attrs)
        if kind == "avg":
            attrs["exclude_padding"] = not node.flag("count_include_pad")
        if kind == "l2":
            needs(node.take("p", 2) != 2, "LpPool, LpNormalization: p other than 2")
            # ONNX takes the root of the sum, and jaxval that of the mean.
            root = math.sqrt(math.prod(window or x.shape[2:]))
            node.outputs = [(node.outputs[0].astype(np.float64) / root).astype(x.dtype)]
            attrs["exclude_padding"] = False
        return call(f"pool{x.ndim - 2}d", as_codes(x), kind=kind, **attrs)

    return translate


def _conv(node, x, w, bias=None, transposed=False, **attrs):
    x, w = _lifted(node, x, w)
    needs(transposed and x.ndim == 5, "ConvTranspose: three spatial axes")
    node.take("kernel_shape")
    attrs |= _geometry(node, x, w.shape[2:], transposed)
    if x.ndim == 4:
        attrs["groups"] = node.take("group", 1)
    return call(f"conv{'_transpose' * transposed}{x.ndim - 2}d", x, w, bias, **attrs)


def _qlinear(translator):
    def translate(node, x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias):
        x, w = QArray(x, qinfo(x_scale, x_zero)), QArray(w, qinfo(w_scale, w_zero))
        return translator(node, x, w, *bias, out_qinfo=qinfo(y_scale, y_zero))

    return translate


def _matmul(node, a, b, **attrs):
    return call("matmul", a, b, **attrs)


def _integer(translator):
    def translate(node, x, w, x_zero=None, w_zero=None):
        pairs = (x, x_zero), (w, w_zero)
        plain = translator(node, *(QArray(v, qinfo(np.ones(np.shape(z)), z)) for v, z in pairs))
        return plain._replace(op=f"integer_{plain.op}")

    return translate


def _gemm(node, a, b, c=None):
    needs((node.take("alpha", 1), node.take("beta", 1)) != (1, 1), "Gemm: alpha and beta")
    transpose_a, transpose_b = node.flag("transA"), node.flag("transB")
    if c is None:
        return call("matmul", a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    needs(math.prod(c.shape[:-1]) > 1, "Gemm: a bias for each row")
    x, w = a.mT if transpose_a else a, b if transpose_b else b.T
    return call("fully_connected", x, w, np.broadcast_to(c.reshape(-1), len(w)))


def _resize(node, x, roi=None, scales=None, sizes=None):
    method = node.take("mode", "nearest")
    coordinates = node.take("coordinate_transformation_mode", "half_pixel")
    needs(method == "cubic", "Resize: cubic")
    needs(node.take("antialias"), "Resize: antialias")
    needs(coordinates in ("tf_crop_and_resize", "half_pixel_symmetric"), f"Resize: {coordinates}")
    given = dict(zip(node.take("axes", range(4)), ints(sizes if scales is None else scales)))
    pair = [given[2], given[3]]
    if policy := node.take("keep_aspect_ratio_policy"):
        ratio = {"not_larger": min, "not_smaller": max}[policy](np.divide(pair, x.shape[2:]))
        pair = [math.floor(size * ratio + 0.5) for size in x.shape[2:]]
    return call(
        "resize",
        x,
        method=method.replace("linear", "bilinear"),
        coordinates=coordinates,
        rounding=node.take("nearest_mode", "round_prefer_floor"),
        layout="NCHW",
        **{"size" if scales is None else "scale": pair},
    )


def _norm(op, **renamed):
    def translate(node, x, *parameters):
        attrs = {ours: node.take(theirs) for ours, theirs in renamed.items()}
        attrs |= {"axis": node.take("axis", -1)} if op in ("layer_norm", "rms_norm") else {}
        attrs |= {} if "axis" in attrs else {"layout": "NCHW"}
        if op == "batch_norm":
            needs(node.take("training_mode"), "BatchNormalization: training")
            parameters = (*parameters[2:], *parameters[:2])
        return call(op, x, *parameters, epsilon=node.take("epsilon", 1e-5), **attrs)

    return translate


def _l2_normalize(node, x):
    needs(node.take("p", 2) != 2, "LpPool, LpNormalization: p other than 2")
    return call("l2_normalize", x, axis=node.take("axis", -1))


def _attention(node, q, k, v, mask=None, past_k=None, past_v=None, lengths=None):
    """Caches are joined to the keys. Windows, lengths and a causal offset go into the mask."""
    # These two concern the scores as an output, and ask for no less than float32.
    node.take("qk_matmul_output_mode"), node.take("softmax_precision")
    layout = "BHSD"
    if q.ndim == 3:
        layout, heads, shared = "BSHD", node.take("q_num_heads"), node.take("kv_num_heads")
        q, k, v, node.outputs[0] = (
            x.reshape(*x.shape[:2], count, -1)
            for x, count in zip((q, k, v, node.outputs[0]), (heads, shared, shared, heads))
        )
    along, offset = layout.index("S"), 0
    if past_k is not None:
        offset = past_k.shape[2]
        k, v = (
            np.concatenate([np.moveaxis(past, 2, along), x], along)
            for past, x in ((past_k, k), (past_v, v))
        )
    queries, keys = q.shape[along], np.arange(k.shape[along])
    seen = np.ones(len(keys), bool)
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        seen, offset = keys < lengths, lengths - queries
    behind = np.arange(queries)[:, None] + offset - keys
    causal = node.flag("is_causal")
    if causal and np.any(offset):
        seen, causal = seen & (behind >= 0), False
    for side, sign in (("left", 1), ("right", -1)):
        if (size := node.take(f"{side}_window_size", -1)) >= 0:
            seen = seen & (sign * behind <= size)
    attrs = {"scale": node.take("scale"), "softcap": node.take("softcap") or None}
    return call("attention", q, k, v, _masked(mask, seen), causal=causal, layout=layout, **attrs)


def _masked(mask, seen):
    if mask is None:
        return None if seen.all() else seen
    hidden = np.array(False if mask.dtype == bool else -np.inf, mask.dtype)
    widths = [(0, 0)] * (mask.ndim - 1) + [(0, seen.shape[-1] - mask.shape[-1])]
    return np.where(seen, np.pad(mask, widths, constant_values=hidden), hidden)


TRANSLATORS = {
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), _pool("avg")),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool"), _pool("max")),
    **dict.fromkeys(("LpPool", "GlobalLpPool"), _pool("l2")),
    "Conv": _conv,
    "ConvTranspose": lambda node, *inputs: _conv(node, *inputs, transposed=True),
    "QLinearConv": _qlinear(_conv),
    "ConvInteger": _integer(_conv),
    "MatMul": _matmul,
    "MatMulInteger": _integer(_matmul),
    "QLinearMatMul": _qlinear(_matmul),
    "Gemm": _gemm,
    "Resize": _resize,
    "Upsample": lambda node, x, scales: _resize(node, x, None, scales),
    "LayerNormalization": _norm("layer_norm"),
    "RMSNormalization": _norm("rms_norm"),
    "BatchNormalization": _norm("batch_norm"),
    "InstanceNormalization": _norm("instance_norm"),
    "GroupNormalization": _norm("group_norm", groups="num_groups"),
    "LpNormalization": _l2_normalize,
    "Softmax": lambda node, x: call("softmax", x, axis=node.take("axis", -1)),
    "LogSoftmax": lambda node, x: call("log_softmax", x, axis=node.take("axis", -1)),
    "Attention": _attention,
}
