"""Operators that move elements without computing on them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxval.core.attributes import Choice, Padding, Sizes, parse_ints
from jaxval.core.errors import require
from jaxval.core.quantized import DeviceTensor, QArray, dtype_of, type_of, values_of, with_values
from jaxval.ops.jitted import exported, jitted

# The order of a block's rows (i), its columns (j) and the channels, in the depth.
_DEPTHS = {"DCR": "ijC", "CRD": "Cij"}
_SPACE = {"H": "Hi", "W": "Wj"}


@jitted
def space_to_batch(x: DeviceTensor, *, block: Sizes, padding: Padding, layout: str) -> DeviceTensor:
    pads = dict(zip("HW", padding))
    padded = lax.pad(values_of(x), _zero(x), [(*pads.get(axis, (0, 0)), 0) for axis in layout])
    return _regrouped(padded, layout, _SPACE, {"N": "ijN"}, i=block[0], j=block[1])


@jitted
def batch_to_space(x: DeviceTensor, *, block: Sizes, crops: Padding, layout: str) -> DeviceTensor:
    whole = _regrouped(values_of(x), layout, {"N": "ijN"}, _SPACE, i=block[0], j=block[1])
    before, after = zip(*(dict(zip("HW", crops)).get(axis, (0, 0)) for axis in layout))
    return lax.slice(whole, before, [size - cut for size, cut in zip(whole.shape, after)])


@jitted
def space_to_depth(x: DeviceTensor, *, block: int, mode: str, layout: str) -> DeviceTensor:
    return _regrouped(values_of(x), layout, _SPACE, {"C": _DEPTHS[mode]}, i=block, j=block)


@jitted
def depth_to_space(x: DeviceTensor, *, block: int, mode: str, layout: str) -> DeviceTensor:
    return _regrouped(values_of(x), layout, {"C": _DEPTHS[mode]}, _SPACE, i=block, j=block)


@jitted
def channel_shuffle(x: DeviceTensor, *, groups: int, layout: str) -> DeviceTensor:
    return _regrouped(values_of(x), layout, {"C": "gC"}, {"C": "Cg"}, g=groups)


def _regrouped(
    x: jax.Array, layout: str, before: dict[str, str], after: dict[str, str], **size: int
) -> jax.Array:
    """Splits axes into the factors that `before` spells, and joins them as `after` does.

    Each letter is a factor: {"H": "Hi"} reads the height as H blocks of i rows. `size` gives each
    factor that is not named after its axis.
    """
    for axis, length in zip(layout, x.shape):
        size[axis] = length // math.prod(size[f] for f in before.get(axis, axis) if f != axis)
    source, target = ("".join(each.get(axis, axis) for axis in layout) for each in (before, after))
    factors = lax.reshape(x, [size[factor] for factor in source])
    moved = lax.transpose(factors, [source.index(factor) for factor in target])
    return lax.reshape(
        moved, [math.prod(size[f] for f in after.get(axis, axis)) for axis in layout]
    )


@exported
def space_to_batch_runtime(
    x: DeviceTensor,
    *,
    block: jax.Array,
    padding: jax.Array,
    output_shape: Sizes,
    layout: str = "NHWC",
) -> DeviceTensor:
    """`space_to_batch` with `block` (2,) and `padding` (2, 2) as int32 tensors.

    Only `output_shape` is compiled in. Concrete tensors are checked against it; traced ones cannot
    be.
    """
    layout = Choice("NHWC", "NCHW")("layout", layout)
    output_shape = parse_ints(4, minimum=0)("output_shape", output_shape)
    for name, tensor, shape in (("block", block, (2,)), ("padding", padding, (2, 2))):
        require(
            dtype_of(tensor) == "int32" and np.shape(tensor) == shape,
            f"{name} must be an int32 tensor of shape {shape}",
        )
    if not any(isinstance(tensor, jax.core.Tracer) for tensor in (block, padding)):
        constants = {"block": block.tolist(), "padding": padding.tolist(), "layout": layout}
        implied = jax.eval_shape(lambda x: space_to_batch(x, **constants), x).shape
        require(
            implied == output_shape,
            f"output_shape is {output_shape}, but block and padding give {implied}",
        )
    return with_values(x, _gather_blocks(x, block, padding, output_shape, layout))


@jax.jit(static_argnums=(3, 4))
def _gather_blocks(
    x: DeviceTensor, block: jax.Array, padding: jax.Array, output_shape: Sizes, layout: str
) -> jax.Array:
    values = values_of(x)
    size = dict(zip(layout, values.shape))
    at = {axis: lax.broadcasted_iota(np.int32, output_shape, i) for i, axis in enumerate(layout)}
    if values.size == 0:
        return lax.full(output_shape, _zero(x))
    position = at["N"] // size["N"]
    source = {
        "N": at["N"] % size["N"],
        "H": at["H"] * block[0] + position // block[1] - padding[0, 0],
        "W": at["W"] * block[1] + position % block[1] - padding[1, 0],
        "C": at["C"],
    }
    inside = [(source[axis] >= 0) & (source[axis] < size[axis]) for axis in "HW"]
    gathered = values.at[tuple(source[axis] for axis in layout)].get(mode="clip")
    return jnp.where(inside[0] & inside[1], gathered, _zero(x))


def _zero(x: DeviceTensor) -> ArrayLike:
    """The element that stands for zero, or the nearest code to it."""
    if not isinstance(x, QArray):
        return np.zeros((), x.dtype)
    return jnp.clip(x.qinfo.zero_point, *type_of(x).integer_range).astype(x.values.dtype)
