"""Checks stock `jax.lax` and PyTorch kernels on the best device, and prints what they get wrong."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch.nn import functional

import jaxval
from jaxval.core.dtypes import FLOATS

UNARY = ("exp", "log", "rsqrt", "neg", "abs", "sin")


@jax.jit(static_argnames=("window", "stride", "kind"))
def lax_pool(x, *, kind, window, stride):
    window = window or x.shape[1:3]
    start, combine = (-np.inf, lax.max) if kind == "max" else (0, lax.add)
    y = lax.reduce_window(
        x, np.array(start, x.dtype), combine, (1, *window, 1), (1, *stride, 1), "VALID"
    )
    return y if kind == "max" else (y.astype(np.float32) / np.prod(window)).astype(x.dtype)


@jax.jit(static_argnames=("stride", "padding", "dilation", "precision"))
def lax_conv(x, w, *, stride, padding, dilation, precision=None):
    layouts = ("NDHWC", "DHWIO", "NDHWC")
    return lax.conv_general_dilated(
        x, w, stride, padding, None, dilation, layouts, precision=precision
    )


def torch_pool(x, *, kind, window, stride, padding, ceil_mode, exclude_padding):
    window = window or x.shape[2:]
    if any(a != b or 2 * a > cells for (a, b), cells in zip(padding, window)):
        raise NotImplementedError("PyTorch pads both sides alike, by half a window at most")
    geometry = x, window, stride, [side for side, _ in padding]
    if kind == "max":
        return functional.max_pool2d(*geometry, ceil_mode=ceil_mode)
    return functional.avg_pool2d(*geometry, ceil_mode, not exclude_padding)


def torch_conv(x, w, bias=None, *, stride, padding, dilation):
    x = functional.pad(x, [side for pair in padding[::-1] for side in pair])
    return functional.conv3d(x, w, bias, stride, 0, dilation)


KERNELS = {
    "jax": [
        *((name, getattr(lax, name), {}) for name in (*UNARY, "round")),
        ("reduce_mean", lambda x, *, axes, keepdims: jnp.mean(x, axes, keepdims=keepdims), {}),
        *(("pool2d", lax_pool, {"kind": kind}) for kind in ("max", "avg")),
        ("conv3d", lax_conv, {}),
    ],
    "torch": [
        *((name, getattr(torch, name), {}) for name in (*UNARY, "round")),
        ("reduce_mean", lambda x, *, axes, keepdims: x.mean(axes, keepdims), {}),
        *(("pool2d", torch_pool, {"kind": kind, "layout": "NCHW"}) for kind in ("max", "avg")),
        ("conv3d", torch_conv, {"layout": "NCDHW"}),
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=KERNELS)
    parser.add_argument("--op", action="append")
    parser.add_argument("--dtype", action="append")
    arguments = parser.parse_args()
    for op, kernel, pins in KERNELS[arguments.library]:
        for dtype in (arguments.dtype or FLOATS) if op in (arguments.op or [op]) else ():
            report = jaxval.check(op, kernel, dtypes=[dtype], arrays=arguments.library, **pins)
            print(op, dtype, pins.get("kind", ""), report.summary.last_line, flush=True)
            for group in report.groups:
                saved = report.shrunk(group.leader)
                inputs = [np.float32(x).ravel()[:6].tolist() for x in saved.call.inputs]
                print(f"  {group.count} x {group.leader.id} {group.pattern}")
                print(f"  {saved.call.shapes} {inputs} {saved.result.message}".replace("\n", "; "))


if __name__ == "__main__":
    main()
