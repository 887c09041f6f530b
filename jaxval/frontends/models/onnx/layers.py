"""ONNX's products, norms and attention, as the catalogue's."""

import math
from typing import Any

import numpy as np

from jaxval.frontends.models.meaning import (
    Asked,
    Request,
    Translator,
    View,
    call,
    needs,
    padded,
    plain,
)
from jaxval.frontends.models.onnx.elementwise import zero_pointed


def _gemm(node: Asked, a: Any, b: Any, c: Any = None) -> Request:
    alpha, beta = node.take("alpha", 1), node.take("beta", 1)
    needs(alpha != 1 or (beta != 1 and c is not None), "Gemm: alpha and beta")
    transpose_a, transpose_b = node.flag("transA"), node.flag("transB")
    if c is None:
        return call("matmul", a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    needs(math.prod(c.shape[:-1]) > 1, "Gemm: a bias for each row")
    x, w = a.mT if transpose_a else a, b if transpose_b else b.T
    return call("fully_connected", x, w, np.broadcast_to(c.reshape(-1), len(w)))


def _integer_matmul(node: Asked, a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Request:
    return call("integer_matmul", zero_pointed(a, a_zero), zero_pointed(b, b_zero))


def _norm(op: str, **renamed: str) -> Translator:
    def translate(node: Asked, x: np.ndarray, *parameters: Any) -> Request:
        attrs = {ours: node.take(theirs) for ours, theirs in renamed.items()}
        attrs |= {"axis": node.take("axis", -1)} if op in ("layer_norm", "rms_norm") else {}
        attrs |= {} if "axis" in attrs else {"layout": "NCHW"}
        node.ignore("stash_type", "momentum", "spatial")
        if op == "batch_norm":
            needs(node.take("training_mode"), "BatchNormalization: training")
            parameters = (*parameters[2:], *parameters[:2])
        return call(op, x, *parameters, epsilon=node.take("epsilon", 1e-5), **attrs)

    return translate


def _l2_normalize(node: Asked, x: np.ndarray) -> Request:
    needs(node.take("p", 2) != 2, "LpPool, LpNormalization: p other than 2")
    return call("l2_normalize", x, axis=node.take("axis", -1))


def _softmax(op: str) -> Translator:
    def translate(node: Asked, x: np.ndarray) -> Request:
        node.ignore("opset")  # QLinearSoftmax's, which is this node's version
        if node.version >= 13:
            return call(op, x, axis=node.take("axis", -1))
        # In earlier versions, all the axes from that one on are taken as one.
        if (axis := node.take("axis", 1) % x.ndim) < x.ndim - 1:
            x, node.view = x.reshape(*x.shape[:axis], -1), View()
        return call(op, x, axis=-1)

    return translate


def _attention(node: Asked, q: Any, k: Any, v: Any, *optional: Any) -> Request:
    """Caches are joined to the keys. Windows, lengths and a causal offset go into the mask."""
    mask, past_k, past_v, lengths = padded(optional, 4)
    # These two concern the scores as an output, and ask for no less than float32.
    node.ignore("qk_matmul_output_mode", "softmax_precision")
    layout, heads, shared = "BHSD", node.take("q_num_heads"), node.take("kv_num_heads")
    if q.ndim == 3:
        layout, node.view = "BSHD", View()
        q, k, v = (
            x.reshape(*x.shape[:2], n, -1) for x, n in zip((q, k, v), (heads, shared, shared))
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


def _masked(mask: np.ndarray | None, seen: np.ndarray) -> np.ndarray | None:
    if mask is None:
        return None if seen.all() else seen
    hidden = np.array(False if mask.dtype == bool else -np.inf, mask.dtype)
    widths = [(0, 0)] * (mask.ndim - 1) + [(0, seen.shape[-1] - mask.shape[-1])]
    return np.where(seen, np.pad(mask, widths, constant_values=hidden), hidden)


TRANSLATORS: dict[str, Translator] = {
    "MatMul": plain("matmul"),
    "MatMulInteger": _integer_matmul,
    "DynamicQuantizeLinear": plain("dynamic_quantize"),
    "Gemm": _gemm,
    "LayerNormalization": _norm("layer_norm"),
    "RMSNormalization": _norm("rms_norm"),
    "SimplifiedLayerNormalization": _norm("rms_norm"),
    "BatchNormalization": _norm("batch_norm"),
    "InstanceNormalization": _norm("instance_norm"),
    "GroupNormalization": _norm("group_norm", groups="num_groups"),
    "LpNormalization": _l2_normalize,
    "Softmax": _softmax("softmax"),
    "LogSoftmax": _softmax("log_softmax"),
    "Attention": _attention,
}
