"""Steps that move elements to places known beforehand. Errors and roundings move with them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxval.graph.program import Step
from jaxval.graph.rules.common import Rule
from jaxval.graph.values import Context, Value, combined, unknown


def padded(x: Any, fill: Any, config: Sequence[tuple[int, int, int]]) -> Any:
    """XLA's padding: (before, after, between) for each axis. Negative edges crop."""
    if not any(map(any, config)):
        return x
    shape, inner, kept = [], [], []
    for size, (before, after, gap) in zip(x.shape, config):
        start, length = max(before, 0), max((size - 1) * (gap + 1) + 1, 0)
        shape.append(start + length + max(after, 0))
        inner.append(slice(start, start + length, gap + 1))
        kept.append(slice(max(-before, 0), shape[-1] + min(after, 0)))
    result = np.full(shape, fill, x.dtype)
    result[tuple(inner)] = x
    return result[tuple(kept)]


def _moved(function: Callable[..., Any]) -> Rule:
    return lambda step, context, *operands: combined(functools.partial(function, step), operands)


def _broadcast(step: Step, x: Any) -> Any:
    sizes = dict(zip(step.params["broadcast_dimensions"], x.shape))
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(step.shape))]), step.shape)


def _reshape(step: Step, x: Any) -> Any:
    order = step.params.get("dimensions")
    return (x if order is None else x.transpose(order)).reshape(step.shape)


def _slice(step: Step, x: Any) -> Any:
    params = step.params
    strides = params["strides"] or (1,) * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _split(step: Step, context: Context, x: Value) -> list[Value]:
    """Also `unstack`, whose pieces each lose the axis."""
    axis = step.params["axis"]
    stops = np.cumsum(step.params.get("sizes", [1] * len(step.outputs)))

    def piece(start: int, stop: int, shape: tuple[int, ...]) -> Value:
        index = (*[slice(None)] * axis, slice(start, stop))
        return x.map(lambda array: array[index].reshape(shape))

    return list(map(piece, [0, *stops], stops, (slot.shape for slot in step.outputs)))


def _iota(step: Step, context: Context) -> Value:
    axis = step.params["dimension"]
    line = np.arange(step.shape[axis]).reshape(-1, *[1] * (len(step.shape) - axis - 1))
    if not step.is_float:
        return Value(line.astype(step.dtype))
    is_held = len(line) <= 2**step.format.precision
    return Value(line.astype(np.float64), pending=None if is_held else step.format)


def _empty(step: Step, context: Context) -> Value:
    return unknown(np.zeros(step.shape, np.float64 if step.is_float else step.dtype))


def _default_platform(step: Step, context: Context) -> Value:
    """The branches of `platform_dependent` all compute the same, so the plainest will do."""
    platforms = step.params["platforms"]
    plain = (i for i, names in enumerate(platforms) if names is None or "cpu" in names)
    return Value(np.array(next(plain, 0), step.dtype))


_IDENTITIES = (
    *("copy", "copy_p", "stop_gradient", "device_put", "optimization_barrier", "name", "real"),
    *("sharding_constraint", "reshard", "layout_constraint"),
)
RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES, lambda step, context, *operands: list(operands)),
    "broadcast_in_dim": _moved(_broadcast),
    "reshape": _moved(_reshape),
    "squeeze": _moved(lambda step, x: x.reshape(step.shape)),
    "transpose": _moved(lambda step, x: x.transpose(step.params["permutation"])),
    "rev": _moved(lambda step, x: np.flip(x, step.params["dimensions"])),
    "slice": _moved(_slice),
    "tile": _moved(lambda step, x: np.tile(x, step.params["reps"])),
    "pad": _moved(lambda step, x, fill: padded(x, fill, step.params["padding_config"])),
    "concatenate": _moved(lambda step, *xs: np.concatenate(xs, step.params["dimension"])),
    "stack": _moved(lambda step, *xs: np.stack(xs, step.params["axis"])),
    "split": _split,
    "unstack": _split,
    "iota": _iota,
    "empty": _empty,
    "empty2": _empty,
    "platform_index": _default_platform,
}
