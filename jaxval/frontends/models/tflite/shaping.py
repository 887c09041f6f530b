"""LiteRT's operators that move data, or whose results need no rounding."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxval.frontends.models import selection
from jaxval.frontends.models.meaning import (
    Asked,
    Request,
    Translator,
    View,
    call,
    exact,
    of_inputs,
    of_integers,
)


def _pad(node: Asked, x: np.ndarray, padding: np.ndarray, value: Any = None) -> Request:
    return call("pad", x, padding=padding, value=0.0 if value is None else float(value.item()))


def _mirror(node: Asked, x: np.ndarray, padding: np.ndarray) -> Request:
    is_symmetric = node.take("mode") == schema.MirrorPadMode.SYMMETRIC
    return call("pad", x, padding=padding, mode="symmetric" if is_symmetric else "reflect")


def _strided_slice(node: Asked, x: np.ndarray, *limits: np.ndarray) -> np.ndarray:
    """Each mask has a bit for each entry of the limits."""
    names = "begin", "end", "ellipsis", "newAxis", "shrinkAxis"
    masks, is_offset = [node.take(f"{name}Mask", 0) for name in names], node.flag("offset")
    index: list[Any] = []
    for i, (begin, end, step) in enumerate(zip(*(each.tolist() for each in limits))):
        from_start, to_end, is_ellipsis, is_new, is_single = (mask >> i & 1 for mask in masks)
        part = slice(
            None if from_start else begin, None if to_end else end + is_offset * begin, step
        )
        index.append(
            ... if is_ellipsis else None if is_new else (part.start or 0) if is_single else part
        )
    return x[*index]


def _slice(node: Asked, x: np.ndarray, begin: np.ndarray, size: np.ndarray) -> Request:
    ends = [None if count < 0 else at + count for at, count in zip(begin.tolist(), size.tolist())]
    return call("strided_slice", x, begin=begin.tolist(), end=ends)


def _gather(node: Asked, x: np.ndarray, indices: np.ndarray) -> Request:
    return call("gather", x, indices.astype(np.int32), axis=node.take("axis", 0))


def _blocks(op: str) -> Translator:
    return lambda node, x: call(op, x, block=node.take("blockSize"))


def _batches(op: str, widths: str) -> Translator:
    def translate(node: Asked, x: np.ndarray, block: np.ndarray, cells: np.ndarray) -> Request:
        if x.ndim == 3:
            x, block, cells, node.view = (
                x[:, :, None],
                np.append(block, 1),
                np.append(cells, [[0, 0]], 0),
                View(),
            )
        return call(op, x, block=block.tolist(), **{widths: cells})

    return translate


def _reshape(node: Asked, x: np.ndarray, shape: np.ndarray | None = None) -> np.ndarray:
    option = node.take("newShape", ())
    return x.reshape(option if shape is None or shape.ndim != 1 else shape)


def _pack(node: Asked, *xs: np.ndarray) -> np.ndarray:
    node.ignore("valuesCount")
    return np.stack(xs, node.take("axis", 0))


def _unpack(node: Asked, x: np.ndarray) -> list[np.ndarray]:
    node.ignore("num")
    return list(np.moveaxis(x, node.take("axis", 0), 0))


def _split_by_sizes(node: Asked, x: np.ndarray, sizes: np.ndarray, axis: np.ndarray) -> Any:
    node.ignore("numSplits")
    rest = x.shape[axis.item()] - sizes[sizes >= 0].sum()
    return np.split(x, np.cumsum(np.where(sizes < 0, rest, sizes))[:-1], axis.item())


def _shape(node: Asked, x: np.ndarray) -> np.ndarray:
    node.ignore("outType")
    return np.array(x.shape, int)


def _reduced(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, x, axes: function(x, tuple(axes.ravel()), keepdims=node.flag("keepDims"))


_REQUESTS: dict[str, Translator] = {
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror,
    "CONCATENATION": lambda node, *xs: call("concatenate", *xs, axis=node.take("axis", 0)),
    "SLICE": _slice,
    "TRANSPOSE": lambda node, x, order: call("transpose", x, permutation=order.tolist()),
    "TILE": lambda node, x, repeats: call("tile", x, repeats=repeats.tolist()),
    "REVERSE_V2": lambda node, x, axes: call("reverse", x, axes=axes.ravel().tolist()),
    "GATHER": _gather,
    "EMBEDDING_LOOKUP": lambda node, indices, x: _gather(node, x, indices),
    "DEPTH_TO_SPACE": _blocks("depth_to_space"),
    "SPACE_TO_DEPTH": _blocks("space_to_depth"),
    "SPACE_TO_BATCH_ND": _batches("space_to_batch", "padding"),
    "BATCH_TO_SPACE_ND": _batches("batch_to_space", "crops"),
}
_MOVING: dict[str, Callable[..., Any]] = {
    "RESHAPE": _reshape,
    "SQUEEZE": lambda node, x: x.squeeze(tuple(node.take("squeezeDims", ())) or None),
    "EXPAND_DIMS": lambda node, x, axis: np.expand_dims(x, axis.item()),
    "STRIDED_SLICE": _strided_slice,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": lambda node, axis, x: np.split(x, node.take("numSplits"), axis.item()),
    "SPLIT_V": _split_by_sizes,
    "SHAPE": _shape,
    "RANK": lambda node, x: x.ndim,
    "FILL": lambda node, shape, value: np.full(shape, value),
    "ZEROS_LIKE": lambda node, x: np.zeros_like(x),
    "BROADCAST_TO": lambda node, x, shape: np.broadcast_to(x, shape),
    "GATHER_ND": lambda node, x, indices: selection.gather_nd(x, indices),
    "DENSIFY": lambda node, x: x,
}
_COMPUTING: dict[str, Callable[..., Any]] = {
    "LOGICAL_NOT": lambda node, x: ~x,
    "LOGICAL_AND": lambda node, x, y: x & y,
    "LOGICAL_OR": lambda node, x, y: x | y,
    "SIGN": lambda node, x: np.sign(x),
    "REDUCE_ANY": _reduced(np.any),
    "REDUCE_ALL": _reduced(np.all),
    "WHERE": lambda node, x: np.argwhere(x),
    "TOPK_V2": lambda node, x, count: selection.top_k(x, count.item(), -1, is_largest=True),
    "RANGE": of_integers(of_inputs(np.arange)),
    "FLOOR_DIV": of_integers(of_inputs(np.floor_divide)),
    "FLOOR_MOD": of_integers(of_inputs(np.mod)),
}
TRANSLATORS: dict[str, tuple[Translator, ...]] = {
    **{kind: (translator,) for kind, translator in _REQUESTS.items()},
    **{kind: (exact(function),) for kind, function in _MOVING.items()},
    **{kind: (exact(function, only_moves=False),) for kind, function in _COMPUTING.items()},
}
