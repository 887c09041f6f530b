"""Right kernels in PyTorch, which is imported only when one of them runs."""

from .entry import Registrar

pool2d, conv3d, reduce_mean, exp, sin, absolute = (
    Registrar(op, arrays="torch") for op in ("pool2d", "conv3d", "reduce_mean", "exp", "sin", "abs")
)


def last_axis_first(padding):
    return [amount for pads in reversed(padding) for amount in pads]


@pool2d.right("float32", kind="max", layout="NCHW")
def max_pool(x, *, window, stride=(1, 1), padding=((0, 0),) * 2):
    from torch.nn import functional

    padded = functional.pad(x, last_axis_first(padding), value=float("-inf"))
    return functional.max_pool2d(padded, window or x.shape[2:], stride)


@conv3d.right("float32", layout="NCDHW")
def convolve(x, w, bias=None, *, stride=(1, 1, 1), padding=((0, 0),) * 3, dilation=(1, 1, 1)):
    from torch.nn import functional

    padded = functional.pad(x, last_axis_first(padding))
    return functional.conv3d(padded, w, bias, stride, dilation=dilation)


@reduce_mean.right("bfloat16")
def mean(x, *, axes, keepdims=False):
    return x.float().mean(axes, keepdim=keepdims).to(x.dtype)


exp.add_right("float16", "method", lambda x: x.exp())
sin.add_right("float32", "method", lambda x: x.sin())
absolute.add_right("int32", "method", lambda x: x.abs())
