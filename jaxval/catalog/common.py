"""What the records of several families share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxval.cases.space import one
from jaxval.catalog.record import FillsByType
from jaxval.core.call import Shape
from jaxval.core.dtypes import FLOATS, QUANTIZED
from jaxval.core.errors import require

Reference = Callable[..., Any]
"""An operator in NumPy."""

NUMBERS = (*FLOATS, "int32", *QUANTIZED)
LAYOUTS = {2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}
"""By the number of spatial axes."""

MIXED_PRECISION = {"mixed_precision": (True, one(False, is_apart=True))}
SCALES = {"scales": ("per tensor", one("per channel", needs="per_channel"))}

SUM_FILLS = (
    *("normal", "integers", "positive", "sparse", "large", "nan", "infinite", "tiny"),
    *("cancelling", "offset", "spikes", "subnormal", "limits"),
)
SUM_CODE_FILLS = (
    *("uniform", "centered", "high", "same", "ties", "saturating", "low", "narrow"),
    *("shifted", "coarse", "sparse", "outside", "overflowing", "customary"),
)
FOR_SUMS = FillsByType(SUM_FILLS, SUM_CODE_FILLS)
FOR_MAXIMA = FillsByType(
    ("normal", "negative", "sparse", "nan", "infinite", "limits", "binades", "subnormal"),
    (
        "uniform",
        "sparse",
        "low",
        "same",
        "saturating",
        "ties",
        "shifted",
        "coarse",
        "overflowing",
        "customary",
    ),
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
