"""Steps that move elements to places known beforehand. Errors and roundings move with them."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxval.bounds.grid import Array
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rules.common import Rule
from jaxval.graph.values import Value, combined, unknown


def padded(x: Array, fill: Array, config: Sequence[tuple[int, int, int]]) -> Array:
    """XLA's padding: (before, after, between) for each axis. Negative edges crop."""
    if not any(map(any, config)):
        return x
    shape, inner, kept = [], [], []
    for size, (before, after, gap) in zip(x.shape, config):
        start, length = max(before, 0), max((size - 1) * (gap + 1) + 1, 0)
        shape.append(start + length + max(after, 0))
        inner.append(slice(start, start + length, gap + 1))
        kept.append(slice(max(-before, 0), shape[-1] + min(after, 0)))
    result = np.full_like(x, fill, shape=shape, order="C")
    result[tuple(inner)] = x
    return result[tuple(kept)]


def _moved(function: Callable[..., Array]) -> Rule:
    return lambda step, context, *operands: combined(functools.partial(function, step), operands)


def _broadcast(step: Step, x: Array) -> Array:
    sizes = dict(zip(step.params["axes"], x.shape))
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(step.shape))]), step.shape)


def _reshape(step: Step, x: Array) -> Array:
    order = step.params["order"]
    return (x if order is None else x.transpose(order)).reshape(step.shape)


def _slice(step: Step, x: Array) -> Array:
    return x[tuple(map(slice, step.params["starts"], step.params["stops"], step.params["strides"]))]


def _split(step: Step, context: Context, x: Value) -> list[Value]:
    """A piece that lacks the axis takes one element of it."""
    axis, rank = step.params["axis"], len(step.inputs[0].shape)
    stops = np.cumsum([y.shape[axis] if len(y.shape) == rank else 1 for y in step.outputs])

    def piece(start: int, stop: int, shape: tuple[int, ...]) -> Value:
        index = (*[slice(None)] * axis, slice(start, stop))
        return x.map(lambda array: array[index].reshape(shape))

    return list(map(piece, [0, *stops], stops, (slot.shape for slot in step.outputs)))


def _iota(step: Step, context: Context) -> Value:
    axis, start = step.params["axis"], step.params.get("start", 0)
    line = np.arange(start, start + step.shape[axis]).reshape(
        -1, *[1] * (len(step.shape) - axis - 1)
    )
    if not step.is_float:
        return Value(line.astype(step.dtype))
    is_held = start + len(line) <= 2**step.format.precision
    return Value(line.astype(np.float64), pending=None if is_held else step.format)


def _empty(step: Step, context: Context) -> Value:
    return unknown(np.zeros(step.shape, np.float64 if step.is_float else step.dtype))


RULES: dict[str, Rule] = {
    "identity": lambda step, context, *operands: list(operands),
    "broadcast": _moved(_broadcast),
    "reshape": _moved(_reshape),
    "transpose": _moved(lambda step, x: x.transpose(step.params["permutation"])),
    "reverse": _moved(lambda step, x: np.flip(x, step.params["axes"])),
    "slice": _moved(_slice),
    "tile": _moved(lambda step, x: np.tile(x, step.params["repeats"])),
    "pad": _moved(lambda step, x, fill: padded(x, fill, step.params["padding"])),
    "concatenate": _moved(lambda step, *xs: np.concatenate(xs, step.params["axis"])),
    "stack": _moved(lambda step, *xs: np.stack(xs, step.params["axis"])),
    "split": _split,
    "iota": _iota,
    "empty": _empty,
    "constant_index": lambda step, context: Value(np.array(step.params["index"], step.dtype)),
}
