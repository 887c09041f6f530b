"""ONNX's reductions, and its operators that move data, as the catalogue's."""

from typing import Any

import numpy as np

from jaxval.frontends.models.meaning import Asked, Request, Translator, call, ints, needs, padded


def reduced_axes(node: Asked, x: np.ndarray, axes: np.ndarray | None) -> dict[str, Any]:
    """The attributes of any reduction."""
    listed, is_noop = node.take("axes", ints(axes)), node.flag("noop_with_empty_axes")
    listed = listed or ([] if is_noop else range(x.ndim))
    return {"axes": tuple(listed), "keepdims": node.flag("keepdims", True)}


def _reduction(op: str) -> Translator:
    return lambda node, x, axes=None: call(op, x, **reduced_axes(node, x, axes))


def _arg(op: str) -> Translator:
    return lambda node, x: call(
        op,
        x,
        axis=node.take("axis", 0),
        keepdims=node.flag("keepdims", True),
        select_last_index=node.flag("select_last_index"),
    )


def _cumsum(node: Asked, x: np.ndarray, axis: np.ndarray) -> Request:
    flags = {name: node.flag(name) for name in ("exclusive", "reverse")}
    return call("cumsum", x, axis=axis.item(), **flags)


def _blocks(op: str) -> Translator:
    return lambda node, x: call(
        op, x, block=node.take("blocksize"), mode=node.take("mode", "DCR"), layout="NCHW"
    )


def _pad(node: Asked, x: Any, pads: Any = None, value: Any = None, axes: Any = None) -> Request:
    padding = np.zeros((x.ndim, 2), int)
    padding[slice(None) if axes is None else axes] = np.reshape(node.take("pads", pads), (2, -1)).T
    # A negative width crops, and what is left gets the padding.
    sizes = np.array(x.shape)[:, None]
    x = x[*(slice(-min(a, 0), max(size + min(b, 0), 0)) for size, (a, b) in zip(x.shape, padding))]
    padding = padding + np.minimum(sizes + padding[:, ::-1], 0)
    value = float(node.take("value", 0.0) if value is None else value.item())
    mode = node.take("mode", "constant")
    return call("pad", x, padding=np.maximum(padding, 0), mode=mode, value=value)


def _slice(node: Asked, x: np.ndarray, *given: np.ndarray | None) -> Request:
    names = "starts", "ends", "axes", "steps"
    starts, ends, axes, steps = map(node.take, names, map(ints, padded(given, 4)))
    begin: list[int | None] = [None] * x.ndim
    end, stride = list(begin), [1] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        reach = x.shape[axis] + 1  # any index beyond this means the same
        begin[axis], end[axis] = (max(min(each[i], reach), -reach) for each in (starts, ends))
        stride[axis] = 1 if steps is None else steps[i]
        if starts[i] < -x.shape[axis]:  # even backward, this starts at the first element
            begin[axis] = 0
    return call("strided_slice", x, begin=begin, end=end, stride=stride)


def _gather(node: Asked, x: np.ndarray, indices: np.ndarray) -> Request:
    return call("gather", x, indices.astype(np.int32), axis=node.take("axis", 0))


def _scatter(node: Asked, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Request:
    reduction, axis = node.take("reduction", "none"), node.take("axis", 0)
    needs(reduction == "mean", "ScatterElements: the mean")
    return call("scatter", x, indices.astype(np.int32), updates, axis=axis, reduction=reduction)


TRANSLATORS: dict[str, Translator] = {
    **{
        f"Reduce{name}": _reduction(f"reduce_{name.lower()}")
        for name in ("Mean", "Sum", "Prod", "Min", "Max")
    },
    "ArgMin": _arg("argmin"),
    "ArgMax": _arg("argmax"),
    "CumSum": _cumsum,
    "SpaceToDepth": _blocks("space_to_depth"),
    "DepthToSpace": _blocks("depth_to_space"),
    "Pad": _pad,
    "Concat": lambda node, *xs: call("concatenate", *xs, axis=node.take("axis")),
    "Slice": _slice,
    "Transpose": lambda node, x: call("transpose", x, permutation=node.take("perm")),
    "Tile": lambda node, x, repeats: call("tile", x, repeats=ints(repeats)),
    "Gather": _gather,
    "Scatter": _scatter,
    "ScatterElements": _scatter,
}
