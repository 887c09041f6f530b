"""The nodes that ONNX Runtime makes of float convolutions and pools, with channels in blocks.

A blocked tensor claims the shape NCHW, and holds N, C / block, H, W and a block of channels.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from jaxval.frontends.models.meaning import Asked, Formula, Meaning, Translator, View, exact
from jaxval.frontends.models.onnx import windows
from jaxval.targets.sessions import AS_IT_IS, run_onnx

DOMAIN = "com.microsoft.nchwc"
_LARGEST_BLOCK = 64


@functools.cache
def _block() -> int:
    """It depends on the CPU, so the runtime is shown two columns: one of zeros and one of ones."""
    x = np.tile(np.float32([0, 1]), (1, _LARGEST_BLOCK, 1, 1))
    node = helper.make_node("ReorderInput", ["x"], ["y"], domain=DOMAIN)
    fed, returned = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"
    )
    opsets = [helper.make_opsetid(DOMAIN, 1), helper.make_opsetid("", 13)]
    model = helper.make_model(
        helper.make_graph([node], "block", fed, returned), opset_imports=opsets
    )
    model.ir_version = 7
    return int(np.argmax(run_onnx(model.SerializeToString(), [x], AS_IT_IS)[0]))


def _unblocked(x: Any) -> Any:
    n, channels, *cells = x.shape
    return (
        x.reshape(n, channels // _block(), *cells, _block())
        .transpose(0, 1, 4, 2, 3)
        .reshape(x.shape)
    )


def _reorder_input(node: Asked, x: np.ndarray) -> np.ndarray:
    x = np.moveaxis(x, -1, 1) if node.flag("channels_last") else x
    x = np.pad(x, ((0, 0), (0, -x.shape[1] % _block()), (0, 0), (0, 0)))
    return np.moveaxis(x.reshape(len(x), -1, _block(), *x.shape[2:]), 2, -1).reshape(x.shape)


def _reorder_output(node: Asked, x: np.ndarray) -> np.ndarray:
    x = _unblocked(x)[:, : node.take("channels")]
    return np.moveaxis(x, 1, -1) if node.flag("channels_last") else x


def _on_blocks(translate: Callable[..., Meaning]) -> Translator:
    def blocked(node: Asked, x: np.ndarray) -> Meaning:
        node.view = _view(x.shape[0], x.shape[1])
        return translate(node, _unblocked(x))

    return blocked


def _view(images: int, channels: int) -> View:
    return View((images, channels // _block(), -1, _block()), (0, 1, 3, 2))


def _convolution(node: Asked, x: Any, w: Any, bias: Any = None, addend: Any = None) -> Meaning:
    """With fewer channels than a block, an input is plain and a filter is blocked only once."""
    (outputs, inputs, *cells), block = w.shape, _block()
    if inputs < block:
        w = w.reshape(-1, inputs, *cells, block).transpose(0, 4, 1, 2, 3)
    else:
        w = w.reshape(outputs // block, -1, *cells, block, block).transpose(0, 5, 1, 4, 2, 3)
    x, w = x if x.shape[1] < block else _unblocked(x), w.reshape(outputs, inputs, *cells)
    node.view = _view(len(x), outputs)
    return fused_convolution(node, x, w, bias, None if addend is None else _unblocked(addend))


def fused_convolution(node: Asked, x: Any, w: Any, bias: Any = None, addend: Any = None) -> Meaning:
    if addend is None and node.take("activation", "Relu") == "Relu":
        request = windows.convolution(node, x, w, bias)
        fused = {"activation": "relu"} if node.take("activation") else {}
        return request._replace(attrs=request.attrs | fused)
    from jaxval.frontends.models.onnx.fused import convolution  # it loads JAX

    return Formula(functools.partial(convolution, node), (x, w, bias, addend))


TRANSLATORS: dict[str, Translator] = {
    "com.microsoft.FusedConv": fused_convolution,
    f"{DOMAIN}.Conv": _convolution,
    f"{DOMAIN}.ReorderInput": exact(_reorder_input),
    f"{DOMAIN}.ReorderOutput": exact(_reorder_output),
    f"{DOMAIN}.Upsample": _on_blocks(windows.upsample),
    **{
        f"{DOMAIN}.{kind}": _on_blocks(windows.TRANSLATORS[kind])
        for kind in ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
    },
}
