"""Reductions, and operators that move data."""

import numpy as np

from tests.onnx_cases.node import call, ints, needs


def _reduction(op):
    def translate(node, x, axes=None):
        axes = node.take("axes", ints(axes))
        is_noop = node.flag("noop_with_empty_axes")
        axes = axes or ([] if is_noop else list(range(x.ndim)))
        return call(op, x, axes=axes, keepdims=node.flag("keepdims", True))

    return translate


def _arg(op):
    return lambda node, x: call(
        op,
        x,
        axis=node.take("axis", 0),
        keepdims=node.flag("keepdims", True),
        select_last_index=node.flag("select_last_index"),
    )


def _cumsum(node, x, axis):
    # ONNX's cases are of whole numbers, nearly all in float64. float32 holds them exactly.
    if x.dtype == np.float64:
        x, node.outputs = x.astype(np.float32), [node.outputs[0].astype(np.float32)]
    flags = {name: node.flag(name) for name in ("exclusive", "reverse")}
    return call("cumsum", x, axis=int(axis), **flags)


def _blocks(op):
    return lambda node, x: call(
        op, x, block=node.take("blocksize"), mode=node.take("mode", "DCR"), layout="NCHW"
    )


def _pad(node, x, pads, value=None, axes=None):
    needs((pads < 0).any(), "Pad: negative widths")
    padding = np.zeros((x.ndim, 2), int)
    padding[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    value = 0.0 if value is None else float(value)
    return call("pad", x, padding=padding, mode=node.take("mode", "constant"), value=value)


def _slice(node, x, starts, ends, axes=None, steps=None):
    begin, end, stride = [None] * x.ndim, [None] * x.ndim, [1] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        begin[axis], end[axis] = int(starts[i]), int(ends[i])
        stride[axis] = 1 if steps is None else int(steps[i])
    return call("strided_slice", x, begin=begin, end=end, stride=stride)


def _gather(node, x, indices):
    return call("gather", x, indices.astype(np.int32), axis=node.take("axis", 0))


def _scatter(node, x, indices, updates):
    reduction, axis = node.take("reduction", "none"), node.take("axis", 0)
    needs(reduction == "mean", "ScatterElements: the mean")
    return call("scatter", x, indices.astype(np.int32), updates, axis=axis, reduction=reduction)


TRANSLATORS = {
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
