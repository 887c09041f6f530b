"""What the records of convolutions and matrix products share."""

from collections.abc import Mapping

from jaxval.cases.space import OPTIONAL, Point
from jaxval.catalog import activation
from jaxval.catalog.record import FillsByType
from jaxval.core.call import Shape
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require

TERMS_PER_ELEMENT = 32
"""So many products of a sum cost as much as one element does."""
LAYER = {"bias": OPTIONAL, "activation": (None, *activation.CLASSES)}
"""The factors of what follows the sums."""
FILLS = FillsByType(
    (
        *("normal", "integers", "sparse", "positive", "large", "nan", "infinite", "tiny"),
        *("sparse_weights", "cancelling", "large_weights", "special_weights", "skipped_nan"),
        *("subnormal", "limits"),
    ),
    (
        *("uniform", "centered", "cancelling_bias", "narrow", "saturating", "ties", "same"),
        *("extremes", "large_bias", "coarse", "outside", "overflowing", "customary"),
    ),
)


def bias_dtype(dtype: str) -> Mapping[int, str]:
    type = element_type(dtype)
    return {2: "int64" if type.bits > 8 else "int32"} if type.is_quantized else {}


def other_bias_dtype(dtype: str) -> Mapping[int, str]:
    return {2: "int32"} if element_type(dtype).is_quantized else {}


def require_bias(shapes: tuple[Shape, ...], channels: int) -> None:
    for shape in shapes[2:]:
        require(shape == (channels,), f"bias must have shape ({channels},), got {shape}")


def bias_shapes(point: Point, channels: int) -> list[Shape]:
    return [(channels,)] if point["bias"] else []
