"""ONNX's operators whose results need no rounding, and that the catalogue does not have."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxval.core.dtypes import element_type, is_float
from jaxval.frontends.models.meaning import (
    Asked,
    Translator,
    exact,
    ints,
    needs,
    of_inputs,
    of_integers,
)
from jaxval.frontends.models.selection import gather_nd, top_k

_COMBINING = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _reshape(node: Asked, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    is_copied = not node.flag("allowzero")
    return x.reshape([x.shape[i] if is_copied and not n else n for i, n in enumerate(ints(shape))])


def _flatten(node: Asked, x: np.ndarray) -> np.ndarray:
    axis = node.take("axis", 1)
    return x.reshape(np.prod(x.shape[:axis], dtype=int), np.prod(x.shape[axis:], dtype=int))


def _squeeze(node: Asked, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    return x.squeeze(tuple(node.take("axes", ints(axes)) or ()) or None)


def _unsqueeze(node: Asked, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    listed = np.ravel(node.take("axes", axes)).tolist()
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), listed).shape)


def _dropout(node: Asked, x: np.ndarray, ratio: Any = None, is_training: Any = None) -> Any:
    node.ignore("ratio", "seed", "is_test")
    needs(is_training, "Dropout: training")
    return x, np.ones(x.shape, bool)


def _split(node: Asked, x: np.ndarray, sizes: np.ndarray | None = None) -> list[np.ndarray]:
    axis, count = node.take("axis", 0), node.take("num_outputs", node.outputs)
    listed = node.take("split", ints(sizes)) or [-(-x.shape[axis] // count)] * count
    return np.split(x, np.cumsum(listed)[:-1], axis)


def _shape(node: Asked, x: np.ndarray) -> np.ndarray:
    return np.array(x.shape[node.take("start") : node.take("end")], np.int64)


def _filled(node: Asked, shape: np.ndarray) -> np.ndarray:
    return np.full(shape, node.take("value", np.zeros(1, np.float32)).reshape(()))


def _range(node: Asked, start: np.ndarray, limit: np.ndarray, step: np.ndarray) -> np.ndarray:
    values = np.arange(start.item(), limit.item(), step.item())
    rounded = values.astype(start.dtype)
    needs((values != rounded).any(), "Range: values that are rounded")
    node.ignore("stash_type")
    return rounded


def _gather_elements(node: Asked, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    index: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    index[node.take("axis", 0)] = indices
    return x[*index]


def _scatter_nd(node: Asked, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    result, index = x.copy(), tuple(np.moveaxis(indices, -1, 0))
    if (reduction := node.take("reduction", "none")) == "none":
        result[index] = updates
    else:
        needs(is_float(x.dtype) and reduction in ("add", "mul"), "ScatterND: sums of floats")
        _COMBINING[reduction].at(result, index, updates)
    return result


def _triangle(node: Asked, x: np.ndarray, offset: np.ndarray | None = None) -> np.ndarray:
    return (np.triu if node.flag("upper", True) else np.tril)(
        x, 0 if offset is None else offset.item()
    )


def _one_hot(node: Asked, indices: np.ndarray, depth: np.ndarray, values: np.ndarray) -> np.ndarray:
    count, hot = int(depth.item()), indices.astype(np.int64)[..., None]
    is_hot = np.where(hot < 0, hot + count, hot) == np.arange(count)
    return np.moveaxis(values[is_hot.astype(int)], -1, node.take("axis", -1))


def _hardmax(node: Asked, x: np.ndarray) -> np.ndarray:
    axis = node.take("axis", -1 if node.version >= 13 else 1) % x.ndim
    needs(node.version < 13 and axis < x.ndim - 1, "Hardmax: several axes as one")
    result = np.zeros_like(x)
    np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


def _eye(node: Asked, x: np.ndarray) -> np.ndarray:
    node.ignore("dtype")
    return np.eye(len(x), x.shape[1], node.take("k", 0), node.dtypes[0])


def _top_k(node: Asked, x: np.ndarray, count: np.ndarray | None = None) -> Any:
    needs(not node.flag("sorted", True), "TopK: unsorted")
    k = np.ravel(node.take("k", count))[0]
    return top_k(x, k, node.take("axis", -1), node.flag("largest", True))


def _cast(node: Asked, x: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
    node.ignore("to", "saturate")
    narrow = [each for each in (x.dtype, node.dtypes[0]) if 1 < element_type(each).bits <= 8]
    needs(any(is_float(each) or element_type(each).bits < 8 for each in narrow), "Cast: this dtype")
    with np.errstate(all="ignore"):
        return x.astype(node.dtypes[0])


def _clip(node: Asked, x: np.ndarray, low: Any = None, high: Any = None) -> np.ndarray:
    return np.clip(x, low, high)


def _is_infinite(node: Asked, x: np.ndarray) -> np.ndarray:
    positive, negative = (node.flag(f"detect_{sign}", True) for sign in ("positive", "negative"))
    return (x == np.inf) & positive | (x == -np.inf) & negative


_MOVING: dict[str, Callable[..., Any]] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Identity": lambda node, x: x,
    "Dropout": _dropout,
    "Split": _split,
    "Expand": lambda node, x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, ints(shape))),
    "Shape": _shape,
    "Size": lambda node, x: np.int64(x.size),
    "ConstantOfShape": _filled,
    "Range": _range,
    "GatherElements": _gather_elements,
    "GatherND": lambda node, x, indices: gather_nd(x, indices, node.take("batch_dims", 0)),
    "ScatterND": _scatter_nd,
    "Compress": lambda node, x, condition: np.compress(condition, x, node.take("axis")),
    "Trilu": _triangle,
    "EyeLike": _eye,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{f"{name.title()}": getattr(np, f"logical_{name}") for name in ("not", "and", "or", "xor")},
    **{
        f"Bitwise{name.title()}": getattr(np, f"bitwise_{name}")
        for name in ("not", "and", "or", "xor")
    },
    "IsNaN": np.isnan,
    "Sign": np.sign,
}
_COMPUTING: dict[str, Callable[..., Any]] = {
    **{name: of_inputs(function) for name, function in _ELEMENTWISE.items()},
    "Cast": _cast,
    "CastLike": _cast,
    "IsInf": _is_infinite,
    "NonZero": lambda node, x: np.array(np.nonzero(np.atleast_1d(x))),
    "OneHot": _one_hot,
    "Hardmax": _hardmax,
    "BitShift": lambda node, x, y: x << y if node.take("direction") == "LEFT" else x >> y,
    "TopK": _top_k,
    "Max": lambda node, *xs: np.maximum.reduce(np.broadcast_arrays(*xs)),
    "Min": lambda node, *xs: np.minimum.reduce(np.broadcast_arrays(*xs)),
    "Clip": of_integers(_clip),
    "Relu": of_integers(lambda node, x: np.maximum(x, 0)),
    "Mod": of_integers(lambda node, x, y: (np.fmod if node.flag("fmod") else np.mod)(x, y)),
}
TRANSLATORS: dict[str, Translator] = {
    **{name: exact(function) for name, function in _MOVING.items()},
    **{name: exact(function, only_moves=False) for name, function in _COMPUTING.items()},
}
