"""Times jaxval's operators on large inputs, beside the plain `lax` expression of each."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.timing import side_by_side
from jaxval import QArray, QuantInfo, ops
from jaxval.core.quantized import values_of

OUT = QuantInfo(0.07, 100)
IS_GPU = jax.default_backend() != "cpu"
IMAGES = (64, 112, 112, 128) if IS_GPU else (4, 112, 112, 32)
VOLUMES = (2, 18, 58, 58, 128) if IS_GPU else (1, 6, 30, 30, 128)
FILTERS = (3, 3, 3, 128, 128)
WINDOW, STRIDE = (1, 3, 3, 1), (1, 2, 2, 1)


@functools.cache
def tensor(shape, dtype):
    rng = np.random.default_rng(0)
    if dtype == "qasymm8":
        return jax.device_put(QArray(rng.integers(0, 256, shape, np.uint8), QuantInfo(0.05, 3)))
    return jnp.asarray(rng.random(shape, np.float32) + 0.5, dtype)


def in_float32(function):
    """The plain way to compute on any dtype: widen or dequantize, and convert back at the end."""

    def plain(x):
        if not isinstance(x, QArray):
            return function(x.astype(jnp.float32)).astype(x.dtype)
        y = function((x.values.astype(jnp.float32) - x.qinfo.zero_point) * x.qinfo.scale)
        return jnp.clip(jnp.round(y / OUT.scale) + OUT.zero_point, 0, 255).astype(jnp.uint8)

    return plain


def plain_conv(x, w):
    precision = "highest" if x.dtype == jnp.float32 else None
    layouts = ("NDHWC", "DHWIO", "NDHWC")
    return lax.conv_general_dilated(
        x, w, (1, 1, 1), "VALID", None, None, layouts, precision=precision
    )


def plain_space_to_batch(x):
    n, h, w, c = x.shape
    return (
        x.reshape(n, h // 2, 2, w // 2, 2, c)
        .transpose(2, 4, 0, 1, 3, 5)
        .reshape(-1, h // 2, w // 2, c)
    )


def window_mean(x):
    return lax.reduce_window(x, 0.0, lax.add, WINDOW, STRIDE, "VALID") / 9


POOL = {"window": (3, 3), "stride": (2, 2)}
ON_IMAGES = [
    (
        "pool2d",
        {"kind": "max", **POOL},
        lambda x: lax.reduce_window(x, -np.inf, lax.max, WINDOW, STRIDE, "VALID"),
    ),
    ("pool2d", {"kind": "avg", **POOL}, window_mean),
    ("pool2d", {"kind": "l2", **POOL}, lambda x: jnp.sqrt(window_mean(x * x))),
    ("reduce_mean", {"axes": (1, 2)}, lambda x: x.mean((1, 2))),
    ("reduce_mean", {"axes": (3,)}, lambda x: x.mean(3)),
    *((name, {}, getattr(lax, name)) for name in ("exp", "log", "rsqrt", "neg", "abs", "sin")),
    ("round", {}, jnp.round),
    ("reduce_sum", {"axes": (1, 2)}, lambda x: x.sum((1, 2))),
    ("reduce_prod", {"axes": (3,)}, lambda x: x.prod(3)),
    ("reduce_max", {"axes": (1, 2)}, lambda x: x.max((1, 2))),
    ("cumsum", {"axis": 3}, lambda x: x.cumsum(3)),
    ("softmax", {}, jax.nn.softmax),
    ("log_softmax", {}, jax.nn.log_softmax),
    ("layer_norm", {}, functools.partial(jax.nn.standardize, algorithm="stable")),
    ("rms_norm", {}, lambda x: x * lax.rsqrt((x * x).mean(3, keepdims=True) + 1e-5)),
    ("instance_norm", {}, functools.partial(jax.nn.standardize, axis=(1, 2), algorithm="stable")),
]
# These work on codes as they are.
ON_ELEMENTS = [
    ("space_to_batch", {"block": (2, 2)}, plain_space_to_batch),
    ("argmax", {"axis": 3}, lambda x: x.argmax(3)),
    ("transpose", {"permutation": (0, 3, 1, 2)}, lambda x: x.transpose(0, 3, 1, 2)),
    ("pad", {"padding": ((1, 1),) * 4}, lambda x: jnp.pad(x, 1)),
    (
        "strided_slice",
        {"begin": (0, None), "end": (None, 3), "stride": (1, -2)},
        lambda x: x[:, :3:-2],
    ),
]


def comparisons():
    """(name, dtype, our function, its inputs, the plain function, its inputs)"""
    for dtype in ("float32", "bfloat16", "qasymm8"):
        quantization = {"out_qinfo": OUT} if dtype == "qasymm8" else {}
        operands = [tensor(shape, dtype) for shape in (VOLUMES, FILTERS)]
        halves = (
            [tensor(shape, "bfloat16") for shape in (VOLUMES, FILTERS)]
            if quantization
            else operands
        )
        yield (
            "conv3d",
            dtype,
            functools.partial(ops.conv3d, **quantization),
            operands,
            plain_conv,
            halves,
        )
        images = [tensor(IMAGES, dtype)]
        for op, attrs, plain in ON_ELEMENTS:
            ours = functools.partial(getattr(ops, op), **attrs)
            yield op, dtype, ours, images, plain, [values_of(images[0])]
        for op, attrs, plain in ON_IMAGES:
            ours = functools.partial(getattr(ops, op), **attrs, **quantization)
            name = f"{op} {attrs.get('kind') or attrs.get('axes', '')}".strip()
            yield name, dtype, ours, images, in_float32(plain), images


def main(comparisons=comparisons, description=__doc__):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", default=[""], help="parts of 'operator dtype'")
    chosen = parser.parse_args().only
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name, dtype, ours, inputs, plain, plain_inputs in comparisons():
        if any(part in f"{name} {dtype}" for part in chosen):
            calls = (
                functools.partial(jax.jit(ours), *inputs),
                functools.partial(jax.jit(plain), *plain_inputs),
            )
            mine, theirs = side_by_side(*calls, seconds=0.1)
            times = f"{mine * 1e3:8.3f} ms {theirs * 1e3:8.3f} ms"
            print(f"{name:20} {dtype:9} {times} {mine / theirs:5.2f}x", flush=True)


if __name__ == "__main__":
    main()
