"""The inputs of a model: the user's, checked against its signature, or generated from that."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxval.core.call import Shape
from jaxval.core.dtypes import element_type, is_float
from jaxval.core.errors import UsageError, choose, require
from jaxval.frontends.models.network import Port

type Given = Mapping[int | str, np.ndarray]
"""The user's inputs, by position or by name."""

MOST_ELEMENTS = 2**28
"""In one generated input."""
_OPEN_SIZE, _CHANNELS = 64, 3
_DEVIATIONS_IN_A_SPAN = 6


def feeds_for(ports: Sequence[Port], given: Given, seed: int) -> dict[str, np.ndarray]:
    """By key."""
    by_name = {port.name: port for port in ports}
    feeds: dict[str, np.ndarray] = {}
    sizes: dict[int | str, int] = {}
    for name, x in given.items():
        if isinstance(name, int):
            require(name < len(ports), f"the model's only inputs are {', '.join(by_name)}")
        port = ports[name] if isinstance(name, int) else by_name[choose("input", name, by_name)]
        require(port.key not in feeds, f"the input {port.name} is given twice")
        feeds[port.key] = _checked(port, np.asarray(x))
        sizes |= {size: n for size, n in zip(port.shape or (), np.shape(x)) if _is_named(size)}
    rng = np.random.default_rng(seed % 2**64)
    for port in ports:
        if port.key not in feeds:
            feeds[port.key] = _generated(port, _shape(port, sizes), rng)
    return feeds


def _is_named(size: int | str) -> bool:
    return isinstance(size, str) and bool(size)


def _checked(port: Port, x: np.ndarray) -> np.ndarray:
    """NumPy saves float64 and int64 by default, so an input need only be of the right kind."""
    if port.shape is not None:
        pairs = zip(port.shape, x.shape)
        fits = x.ndim == len(port.shape) and all(isinstance(a, str) or a == b for a, b in pairs)
        wanted = ", ".join(str(size) or "?" for size in port.shape)
        require(fits, f"the input {port.name} must have shape ({wanted}), got {x.shape}")
    with np.errstate(all="ignore"):
        converted = x.astype(port.dtype)
    is_kept = is_float(x.dtype) if is_float(port.dtype) else np.array_equal(converted, x)
    require(is_kept, f"the input {port.name} must have dtype {port.dtype}, got {x.dtype}")
    return converted


def _shape(port: Port, sizes: dict[int | str, int]) -> Shape:
    if port.shape is None:
        raise UsageError(f"the model gives its input {port.name} no shape: pass one with --input")

    def chosen(axis: int, size: int | str) -> int:
        if isinstance(size, int):
            return size
        guess = 1 if axis == 0 else _CHANNELS if "channel" in size.lower() else _OPEN_SIZE
        return sizes.setdefault(size, guess) if size else guess

    shape = port.usual or tuple(chosen(*pair) for pair in enumerate(port.shape))
    count = math.prod(shape)
    require(
        count <= MOST_ELEMENTS,
        f"the input {port.name} has {count:,} elements, of {MOST_ELEMENTS:,} at most",
    )
    return shape


def _generated(port: Port, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Integers that are neither indices nor codes may be a mask or a length, so they are ones."""
    if is_float(port.dtype):
        low, high = port.span or (-_DEVIATIONS_IN_A_SPAN / 2, _DEVIATIONS_IN_A_SPAN / 2)
        spread = rng.standard_normal(shape, np.float32) * ((high - low) / _DEVIATIONS_IN_A_SPAN)
        return np.asarray(spread + (low + high) / 2).astype(port.dtype)
    element = element_type(port.dtype)
    if port.below:
        return np.asarray(rng.integers(0, min(port.below, int(element.highest)), shape), port.dtype)
    if element.bits in (8, 16):
        return np.asarray(rng.integers(*element.integer_range, shape, endpoint=True), port.dtype)
    return np.ones(shape, port.dtype)
