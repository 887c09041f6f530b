"""What the records of several families share."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from random import Random
from typing import Any

from jaxval.catalog.record import FillsByType
from jaxval.core.call import Shape
from jaxval.core.dtypes import FLOATS, QUANTIZED
from jaxval.core.errors import require

Reference = Callable[..., Any]
"""An operator in NumPy."""
Dimensions = dict[str, Any]
"""The sizes of a sketch, by the letters of its axes, and whatever else its `arrange` reads."""

NUMBERS = (*FLOATS, "int32", *QUANTIZED)
LAYOUTS = {2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}
"""By the number of spatial axes."""

# Past a tile of 256: just past, by residues that differ for each smaller tile, and past two.
PAST_A_TILE = (257, 259, 261, 263, 270, 287, 300, 383, 511, 513)
WHOLE_TILES = 256
AROUND_TILES = (8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 255, 256)
LONG_SIZES = (PAST_A_TILE, AROUND_TILES)

SUM_FILLS = (
    *("normal", "integers", "positive", "sparse", "large", "nan", "infinite", "tiny"),
    *("cancelling", "offset", "spikes", "subnormal", "limits"),
)
SUM_CODE_FILLS = (
    *("uniform", "centered", "high", "same", "ties", "saturating", "low", "narrow"),
    *("shifted", "coarse", "sparse", "outside", "overflowing"),
)
FOR_SUMS = FillsByType(SUM_FILLS, SUM_CODE_FILLS)
FOR_MAXIMA = FillsByType(
    ("normal", "negative", "sparse", "nan", "infinite", "limits", "binades", "subnormal"),
    ("uniform", "sparse", "low", "same", "saturating", "ties", "shifted", "coarse", "overflowing"),
)
FOR_EXTREMES_OF_ROWS = FillsByType(
    ("normal", "last", "tied", "nan", "negative", "neighbours", "infinite", "limits", "subnormal"),
    ("uniform", "last", "tied", "low", "same", "saturating", "ties", "shifted"),
    ("uniform", "last", "tied", "neighbours", "limits"),
)
FOR_FACTORS = FillsByType(
    (
        *("factors", "exact_factors", "few_factors", "zero_factors", "nan_factors"),
        *("infinite_factors", "wide_factors", "positive_factors"),
    ),
    ("factors", "few_factors", "same", "saturating", "zero_factors"),
)
FOR_MOVES = FillsByType(("normal", "special", "binades", "subnormal"), ("uniform", "low", "high"))


def is_known(*sizes: object) -> bool:
    """False if any size is symbolic, and so cannot be checked."""
    return all(isinstance(size, int) for size in sizes)


def require_rank(name: str, shape: Shape, layout: str) -> None:
    require(len(shape) == len(layout), f"{name} must have the axes {layout}, got shape {shape}")


def require_axes(argument: str, axes: Iterable[int], shape: Shape) -> None:
    axes, rank = tuple(axes), len(shape)
    for axis in axes:
        require(-rank <= axis < rank, f"{argument} has {axis}, out of range for shape {shape}")
    require(len({axis % rank for axis in axes}) == len(axes), f"{argument} {axes} repeats an axis")


def require_divisible(divisor_name: str, divisor: int, name: str, size: int) -> None:
    does_divide = not is_known(size, divisor) or size == 0 or (divisor and size % divisor == 0)
    require(does_divide, f"{divisor_name} must divide {name}, {size}")


def shape_in(layout: str, sizes: Mapping[str, int]) -> Shape:
    return tuple(sizes[axis] for axis in layout)


def small_sizes(random: Random, axes: str, largest: int = 6) -> dict[str, int]:
    return {axis: random.randint(1, 3 if axis == "N" else largest) for axis in axes}


def long_shapes(
    random: Random, ranks: Iterable[int], small: Shape = (2, 3)
) -> Iterator[tuple[Shape, int]]:
    """Shapes of `small` sizes in which each axis in turn passes or nears a tile, with that axis."""
    for rank, choices in itertools.product(ranks, LONG_SIZES):
        for axis in range(rank):
            yield tuple(random.choice(choices if i == axis else small) for i in range(rank)), axis


def long_sizes(random: Random, axes: str, largest: int) -> Iterator[dict[str, int]]:
    """The same for axes that have letters."""
    for axis, choices in itertools.product(axes, LONG_SIZES):
        yield small_sizes(random, axes, largest) | {axis: random.choice(choices)}
