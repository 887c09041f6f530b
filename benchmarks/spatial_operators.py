"""Times the convolutions, products, pooling and resize beside the plain JAX expression of each."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.operators import (
    IMAGES,
    IS_GPU,
    OUT,
    STRIDE,
    VOLUMES,
    WINDOW,
    in_float32,
    main,
    tensor,
)
from jaxval import ops

FEATURES = (32, 56, 56, 128) if IS_GPU else (1, 56, 56, 64)
MATRIX = (4096, 4096) if IS_GPU else (512, 512)
CHANNELS = FEATURES[-1]
LAYOUTS = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
DOUBLED = (2 * FEATURES[1], 2 * FEATURES[2])
CUBE = (1, 2, 2, 2, 1)


def convolve(x, w, **options):
    groups = x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(
        x, w, (1, 1), "VALID", feature_group_count=groups, **LAYOUTS, **options
    )


def transpose(x, w, **options):
    return lax.conv_transpose(x, w, (2, 2), "VALID", transpose_kernel=True, **LAYOUTS, **options)


def max_and_place(x):
    places = lax.broadcasted_iota(np.int32, x.shape, 1) * x.shape[2] + lax.broadcasted_iota(
        np.int32, x.shape, 2
    )

    def larger(a, b):
        return tuple(lax.select(a[0] >= b[0], *pair) for pair in zip(a, b))

    start = np.array(-np.inf, x.dtype), np.int32(0)
    return lax.reduce_window((x, places), start, larger, WINDOW, STRIDE, "VALID")


def resized(method):
    return lambda x: jax.image.resize(x, (len(x), *DOUBLED, CHANNELS), method)


# The operator, its attributes, the shapes of its inputs, and the plain expression.
PRODUCTS = [
    ("conv2d", {}, (FEATURES, (3, 3, CHANNELS, CHANNELS)), convolve),
    ("conv2d", {"groups": CHANNELS}, (FEATURES, (3, 3, 1, CHANNELS)), convolve),
    ("conv_transpose2d", {"stride": (2, 2)}, (FEATURES, (4, 4, CHANNELS, CHANNELS)), transpose),
    ("matmul", {}, (MATRIX, MATRIX), jnp.matmul),
    (
        "fully_connected",
        {},
        (MATRIX, MATRIX),
        lambda x, w, **options: jnp.matmul(x, w.T, **options),
    ),
]
SAMPLINGS = [
    (
        "pool3d",
        {"kind": "avg", "window": (2, 2, 2), "stride": (2, 2, 2)},
        VOLUMES,
        lambda x: lax.reduce_window(x, 0.0, lax.add, CUBE, CUBE, "VALID") / 8,
    ),
    ("resize", {"method": "bilinear", "size": DOUBLED}, FEATURES, resized("bilinear")),
    ("resize", {"method": "nearest", "size": DOUBLED}, FEATURES, resized("nearest")),
]


def comparisons():
    """Quantized products are held against bfloat16 ones."""
    for dtype in ("float32", "bfloat16", "qasymm8"):
        quantization = {"out_qinfo": OUT} if dtype == "qasymm8" else {}
        precision = "highest" if dtype == "float32" else None
        for op, attrs, shapes, plain in PRODUCTS:
            ours = functools.partial(getattr(ops, op), **attrs, **quantization)
            inputs, floats = (
                [tensor(shape, each) for shape in shapes]
                for each in (dtype, "bfloat16" if quantization else dtype)
            )
            name = op + " depthwise" * ("groups" in attrs)
            yield name, dtype, ours, inputs, functools.partial(plain, precision=precision), floats
        for op, attrs, shape, plain in SAMPLINGS:
            ours = functools.partial(getattr(ops, op), **attrs, **quantization)
            inputs = [tensor(shape, dtype)]
            yield f"{op} {attrs.get('method', '')}", dtype, ours, inputs, in_float32(plain), inputs
        if not quantization:
            ours = functools.partial(ops.max_pool_with_indices, window=(3, 3), stride=(2, 2))
            inputs = [tensor(IMAGES, dtype)]
            yield "max_pool_with_indices", dtype, ours, inputs, max_and_place, inputs


if __name__ == "__main__":
    main(comparisons, __doc__)
