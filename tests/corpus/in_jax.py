"""Kernels in JAX, which is imported only when one of them runs."""

import functools
import math

import numpy as np

from .entry import Registrar
from .pool2d import Pool

pool2d, conv3d, space_to_batch, reduce_mean, exp, log, rsqrt, sin, neg, absolute, rounding = (
    Registrar(op, arrays="jax")
    for op in (
        *("pool2d", "conv3d", "space_to_batch", "reduce_mean"),
        *("exp", "log", "rsqrt", "sin", "neg", "abs", "round"),
    )
)
NO_PADDING_2D = ((0, 0),) * 2
NO_PADDING_3D = ((0, 0),) * 3
ONES = (1, 1, 1)


@functools.cache
def compiled(function, static_names):
    import jax

    return jax.jit(function, static_argnames=static_names)


def jitted(function):
    """`jax.jit` on first use, with every keyword static."""

    @functools.wraps(function)
    def call(*arrays, **attributes):
        hashable = {name: as_tuples(value) for name, value in attributes.items()}
        return compiled(function, tuple(sorted(attributes)))(*arrays, **hashable)

    return call


def as_tuples(value):
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


# pool2d


def reduce_windows(x, initial, combine, window, stride, padding):
    from jax import lax

    window, padding = (1, *(window or x.shape[1:3]), 1), ((0, 0), *padding, (0, 0))
    initial = np.array(initial, x.dtype)
    return lax.reduce_window(x, initial, getattr(lax, combine), window, (1, *stride, 1), padding)


def average(x, accumulator, window, stride, padding):
    total = reduce_windows(x.astype(accumulator), 0, "add", window, stride, padding)
    # In NumPy, because XLA takes seconds to fold a constant reduce_window.
    pool = Pool(x, kind="avg", window=window, stride=stride, padding=padding)
    return (total.astype(np.float32) / np.float32(pool.divisor())).astype(x.dtype)


# Not float32, in which JAX 0.10 on the CPU loses NaN: see docs/deviations.md.
@pool2d.right("float16", kind="max")
@jitted
def max_pool(x, *, window, stride=(1, 1), padding=NO_PADDING_2D):
    return reduce_windows(x, -np.inf, "max", window, stride, padding)


@pool2d.right("bfloat16", kind="avg")
@jitted
def average_pool(x, *, window, stride=(1, 1), padding=NO_PADDING_2D):
    return average(x, np.float32, window, stride, padding)


@pool2d.faulty("precision", "bfloat16", kind="avg")
@jitted
def sums_in_bfloat16(x, *, window, stride=(1, 1), padding=NO_PADDING_2D):
    return average(x, x.dtype, window, stride, padding)


@pool2d.faulty("padding", "float32", kind="max")
def pads_as_same(x, *, window, stride=(1, 1), padding=NO_PADDING_2D):
    balanced = [(sum(pads) // 2, sum(pads) - sum(pads) // 2) for pads in padding]
    return max_pool(x, window=window, stride=stride, padding=balanced)


@pool2d.faulty("attributes", "float16", kind="avg")
def ignores_exclude_padding(x, *, window, padding=NO_PADDING_2D, exclude_padding=True):
    return average_pool(x, window=window, padding=padding)


# conv3d


@conv3d.right("float32")
@conv3d.right("bfloat16")
@jitted
def convolve(x, w, bias=None, *, stride=ONES, padding=NO_PADDING_3D, dilation=ONES):
    from jax import lax

    y = lax.conv_general_dilated(
        x.astype(np.float32),
        w.astype(np.float32),
        stride,
        padding,
        rhs_dilation=dilation,
        dimension_numbers=("NDHWC", "DHWIO", "NDHWC"),
        precision="highest",
    )
    return (y if bias is None else y + bias.astype(np.float32)).astype(x.dtype)


@conv3d.faulty("attributes", "float32")
@jitted
def flips_the_filter(x, w, bias=None, *, stride=ONES, padding=NO_PADDING_3D):
    return convolve(x, w[::-1, ::-1, ::-1], bias, stride=stride, padding=padding)


@conv3d.faulty("precision", "float32")
@jitted
def tf32_weights(x, w, bias=None, *, stride=ONES):
    from jax import lax

    return convolve(x, lax.reduce_precision(w, 8, 10), bias, stride=stride)


@conv3d.faulty("precision", "float32", activation="gelu")
@jitted
def gelu_defaults_to_tanh_form(x, w, bias=None):
    import jax

    return jax.nn.gelu(convolve(x, w, bias))


@conv3d.faulty("tiles", "float16")
@jitted
def grid_of_64_input_channels_rounds_down(x, w, bias=None, *, padding=NO_PADDING_3D):
    used = x.shape[-1] // 64 * 64 or x.shape[-1]
    return convolve(x[..., :used], w[..., :used, :], bias, padding=padding)


# space_to_batch


def blocks_to_batch(x, block, padding, order):
    import jax.numpy as jnp

    padded = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    height, width = padded.shape[1] // block[0], padded.shape[2] // block[1]
    blocks = padded.reshape(len(x), height, block[0], width, block[1], -1)
    return blocks.transpose(*order, 1, 3, 5).reshape(-1, height, width, x.shape[-1])


@space_to_batch.right("int32")
@jitted
def reshape_and_transpose(x, *, block, padding=NO_PADDING_2D):
    return blocks_to_batch(x, block, padding, order=(2, 4, 0))


@space_to_batch.faulty("attributes", "bfloat16")
@jitted
def blocks_are_column_major(x, *, block, padding=NO_PADDING_2D):
    return blocks_to_batch(x, block, padding, order=(4, 2, 0))


# reduce_mean


@reduce_mean.right("float32")
@reduce_mean.right("float16")
@jitted
def mean(x, *, axes, keepdims=False):
    return x.mean(axes, keepdims=keepdims)


@reduce_mean.faulty("special", "float32")
@jitted
def skips_nan(x, *, axes, keepdims=False):
    import jax.numpy as jnp

    return jnp.nanmean(x, axes, keepdims=keepdims)


@reduce_mean.faulty("precision", "bfloat16")
@jitted
def rounds_sum_before_dividing(x, *, axes):
    from jax import lax

    total = lax.reduce_precision(x.sum(axes, np.float32), 8, 7)
    return (total / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)


@jitted
def requantized_mean(codes, zero_point, multiplier, out_zero_point, *, axes, to_integer):
    import jax.numpy as jnp

    limits = np.iinfo(codes.dtype)
    centered_mean = (codes.astype(np.int32) - zero_point).mean(axes)
    shifted = getattr(jnp, to_integer)(centered_mean * multiplier) + out_zero_point
    return shifted.clip(limits.min, limits.max).astype(codes.dtype)


def quantized_mean(to_integer):
    def kernel(x, *, axes, out_qinfo=None):
        out = out_qinfo or x.qinfo
        scalars = x.qinfo.zero_point, x.qinfo.scale / out.scale, out.zero_point
        return requantized_mean(x.values, *scalars, axes=axes, to_integer=to_integer)

    return kernel


reduce_mean.add_right("qasymm8_signed", "rounds", quantized_mean("rint"))
reduce_mean.add_faulty("requantization", "qasymm8", "truncates", quantized_mean("trunc"))


# Unary operators


def elementwise(function):
    @jitted
    def kernel(x):
        from jax import lax

        return function(lax, x)

    return kernel


for op, dtype, function in [
    (exp, "float16", lambda lax, x: lax.exp(x)),
    (log, "float32", lambda lax, x: lax.log(x)),
    (rsqrt, "float32", lambda lax, x: lax.rsqrt(x)),
    (sin, "bfloat16", lambda lax, x: lax.sin(x)),
    (neg, "int32", lambda lax, x: lax.neg(x)),
    (rounding, "float16", lambda lax, x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)),
]:
    op.add_right(dtype, "lax", elementwise(function))

for op, kind, dtype, name, function in [
    (exp, "precision", "float32", "as_power_of_e", lambda lax, x: lax.pow(np.float32(np.e), x)),
    (log, "precision", "float32", "as_log1p", lambda lax, x: lax.log1p(x - 1)),
    (rsqrt, "precision", "float32", "as_exp_of_log", lambda lax, x: lax.exp(-0.5 * lax.log(x))),
    (rounding, "special", "float32", "lax_default_ties_away", lambda lax, x: lax.round(x)),
    (absolute, "range", "int32", "through_float32", lambda lax, x: abs(x * 1.0).astype(x.dtype)),
]:
    op.add_faulty(kind, dtype, name, elementwise(function))
