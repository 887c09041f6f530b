"""What the records of several families share."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from random import Random
from typing import Any

from jaxval.catalog.record import Attrs
from jaxval.core.call import Shape
from jaxval.core.dtypes import QUANTIZED
from jaxval.core.errors import require

LAYOUTS = {2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}
"""By the number of spatial axes."""

# Past a tile of 256: just past, by residues that differ for each smaller tile, and past two.
PAST_A_TILE = (257, 259, 261, 263, 270, 287, 300, 383, 511, 513)
WHOLE_TILES = 256
AROUND_TILES = (8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 255, 256)

SUM_FILLS = (
    *("normal", "integers", "positive", "sparse", "large", "nan", "infinite", "tiny"),
    *("cancelling", "offset", "spikes", "subnormal", "limits"),
)
MAX_FILLS = ("normal", "negative", "sparse", "nan", "infinite", "limits", "binades", "subnormal")
SUM_CODE_FILLS = (
    *("uniform", "centered", "high", "same", "ties", "saturating", "low", "narrow"),
    *("shifted", "coarse", "sparse", "outside", "overflowing"),
)
MAX_CODE_FILLS = (
    "uniform",
    "sparse",
    "low",
    "same",
    "saturating",
    "ties",
    "shifted",
    "coarse",
    "overflowing",
)
INTEGER_FILLS = ("uniform", "limits", "small")


def by_dtype(
    floats: tuple[str, ...], codes: tuple[str, ...] = (), integers: tuple[str, ...] = INTEGER_FILLS
) -> Callable[[str, Attrs], tuple[str, ...]]:
    """A record's `fills`, where they depend on little but the dtype."""

    def fills(dtype: str, attrs: Attrs) -> tuple[str, ...]:
        if dtype not in QUANTIZED:
            return floats if "float" in dtype else integers
        return codes

    return fills


def is_known(*sizes: Any) -> bool:
    """False if any size is symbolic, and so cannot be checked."""
    return all(isinstance(size, int) for size in sizes)


def require_rank(name: str, shape: Shape, layout: str) -> None:
    require(len(shape) == len(layout), f"{name} must have the axes {layout}, got shape {shape}")


def require_axes(argument: str, axes: Iterable[int], shape: Shape) -> None:
    axes, rank = tuple(axes), len(shape)
    for axis in axes:
        require(-rank <= axis < rank, f"{argument} has {axis}, out of range for shape {shape}")
    require(len({axis % rank for axis in axes}) == len(axes), f"{argument} {axes} repeats an axis")


def require_divisible(divisor_name: str, divisor: Any, name: str, size: Any) -> None:
    require(
        not is_known(size, divisor) or size == 0 or (divisor and size % divisor == 0),
        f"{divisor_name} must divide {name}, {size}",
    )


def shape_in(layout: str, sizes: Mapping[str, Any]) -> Shape:
    return tuple(sizes[axis] for axis in layout)


def input_size(outputs: int, extent: int, stride: int, padding: Shape, spare: int) -> int:
    """A size that gives about `outputs` windows, with `spare` cells that no window reaches."""
    size = (outputs - 1) * stride + extent - sum(padding) + spare % stride
    return size if size >= 1 else size + stride * math.ceil((1 - size) / stride)


def small_sizes(random: Random, axes: str, largest: int = 6) -> dict[str, int]:
    return {axis: random.randint(1, 3 if axis == "N" else largest) for axis in axes}


def long_shapes(random: Random, ranks: Iterable[int]) -> Iterator[tuple[Shape, int]]:
    """Small shapes in which each axis in turn passes or nears a tile, with that axis."""
    for rank, choices in itertools.product(ranks, (PAST_A_TILE, AROUND_TILES)):
        for axis in range(rank):
            sizes = (random.choice(choices if i == axis else (2, 3)) for i in range(rank))
            yield tuple(sizes), axis
