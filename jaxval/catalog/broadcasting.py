"""Inputs that broadcast against each other: their shapes, and fills that relate their values."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from jaxval.cases.draw import Draw
from jaxval.cases.generate import Request, tensor
from jaxval.catalog import common
from jaxval.catalog.record import Attrs, Shapes, Sketch
from jaxval.core.call import Shape, storage_of
from jaxval.core.dtypes import FORMATS, QUANTIZED
from jaxval.core.errors import require
from jaxval.core.quantized import QArray

_PAIRS = (
    ((2, 3, 7, 11), (2, 3, 7, 11)),  # room for every pair of special values
    ((4099,), (4099,)),
    ((70001,), (70001,)),
    ((259, 263), (259, 1)),
    ((2, 3, 261), (261,)),
    ((2, 8, 4, 32), (8, 1, 1)),
    ((3, 259), (1,)),
    ((1,), (2, 261)),
    ((1, 19), (19, 1)),
    ((2, 1, 5, 1, 3), (3, 1, 4, 3)),
    ((5, 5, 5), (5, 1, 5)),
)


def output_shape(*shapes: Shape, **unused: Any) -> Shape:
    """NumPy's rule, for symbolic sizes too."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        longer = [size for size in sizes if size != 1] or [1]
        require(
            all(size == longer[0] for size in longer),
            f"shapes {' and '.join(map(str, shapes))} do not broadcast",
        )
        result.append(longer[0])
    return tuple(reversed(result))


def check(shapes: Shapes, attrs: Attrs) -> None:
    output_shape(*shapes)


def growth(shapes: Shapes, attrs: Attrs) -> Shapes:
    return tuple(tuple(int(size != 1) for size in shape) for shape in shapes)


def sketches() -> Iterator[Sketch]:
    yield from map(Sketch, _PAIRS)
    for shapes in (((0, 3), (1, 3)), ((4, 3), ()), ((), ())):
        yield Sketch(shapes, needs="empty")


def variations(random: Random) -> Iterator[Sketch]:
    """Every way for two axes to broadcast, in shapes of up to six axes."""
    ways = ((True, True), (True, False), (False, True))
    for pattern in (*itertools.product(ways, repeat=2), *itertools.product(ways, repeat=2)):
        kept = [*random.choices(ways, k=random.randint(0, 4)), *pattern]
        sizes = [random.randint(2, 3) if len(kept) < 5 else 2 for _ in kept]
        sizes[random.randrange(len(sizes))] = random.choice(
            common.PAST_A_TILE + common.AROUND_TILES
        )
        shapes = [tuple(n if way[i] else 1 for n, way in zip(sizes, kept)) for i in range(2)]
        yield Sketch(tuple(_with_fewer_axes(shape, random) for shape in shapes))
    for size in (1, 2, 3, 7, 8, 9, 16, 17, 256, 1279):
        yield Sketch(((size,), (size,)))


def _with_fewer_axes(shape: Shape, random: Random) -> Shape:
    while len(shape) > 1 and shape[0] == 1 and random.random() < 0.7:
        shape = shape[1:]
    return shape


def facing(x: np.ndarray, shape: Shape) -> np.ndarray:
    """An array of `shape` in which each element is one that it meets in `x`."""
    whole = np.broadcast_to(x, output_shape(x.shape, shape))
    if not whole.size:
        return np.zeros(shape, x.dtype)
    index: tuple[Any, ...] = (*[0] * (whole.ndim - len(shape)), *map(slice, shape))
    return np.array(whole[index])


def paired(request: Request, **hints: Any) -> tuple[Any, Any]:
    """Two inputs. Besides the usual fills:

    `pairs` sets every special value against every other, `close` makes y about ±x, and `same`
    gives both one quantization.
    """
    first, second = (replace(request.draw, shape=shape, **hints) for shape in request.shapes[-2:])
    if request.fill == "pairs":
        values = _special_values(first.dtype)
        others = np.repeat(values, len(values)) if first.shape == second.shape else values
        others = np.roll(others, first.rng.integers(len(others)))
        return np.resize(values, first.shape), np.resize(others, second.shape)
    if request.fill == "close":
        x = tensor("moderate" if first.dtype in FORMATS else "uniform", first)
        return x, _neighbours(facing(x, second.shape), second)
    x, y = tensor(request.fill, first), tensor(request.fill, second)
    if request.fill == "same" and first.dtype in QUANTIZED:
        y = QArray(y.values, x.qinfo)
    return x, y


def _special_values(dtype: str) -> np.ndarray:
    if dtype not in FORMATS:
        sizes = [1, 2, 3, 31, 2**15, 46341, 2**16 + 1, 2**24 + 1, 2**31 - 1]
        return np.array([0, -(2**31), *sizes, *np.negative(sizes)], dtype)
    format = FORMATS[dtype]
    reals = [0.0, format.smallest, format.tiny, 0.5, 1.0, 2.0, 3.0, format.max, np.inf]
    return np.array([np.nan, *reals, *np.negative(reals)], storage_of(dtype))


def _neighbours(values: np.ndarray, draw: Draw) -> np.ndarray:
    """`values` or their negatives, moved by a step or two of their dtype, or not at all."""
    signed = np.asarray(np.where(draw.rng.random(draw.shape) < 0.7, values, -values))
    bits = signed.view(f"i{signed.itemsize}")
    steps = draw.rng.choice([0, 0, 1, -1, 2], draw.shape).astype(bits.dtype)
    return np.asarray(bits + steps * (signed != 0)).view(values.dtype)
