"""What the records of convolutions and matrix products share."""

from collections.abc import Mapping
from random import Random

from jaxval.catalog.common import Dimensions
from jaxval.catalog.record import FillsByType
from jaxval.core.activations import Activation
from jaxval.core.call import Shape
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require

ACTIVATIONS = (
    *("relu", "relu6", "gelu", "logistic", "soft_relu", "hard_swish", "abs", "square", "sqrt"),
    *("identity", ("linear", 0.75, -1.25), ("bounded_relu", 2.5, 0.0), ("leaky_relu", 0.1, 0.0)),
    *(("lu_bounded_relu", 3.0, -1.5), ("elu", 0.5, 0.0), ("tanh", 1.5, 0.625)),
    ("swish", 1.25, 0.0),
)
FILLS = FillsByType(
    (
        *("normal", "integers", "sparse", "positive", "large", "nan", "infinite", "tiny"),
        *("sparse_weights", "cancelling", "large_weights", "special_weights", "skipped_nan"),
        *("subnormal", "limits"),
    ),
    (
        *("uniform", "centered", "cancelling_bias", "narrow", "saturating", "ties", "same"),
        *("extremes", "large_bias", "coarse", "outside", "overflowing"),
    ),
)
ACTIVATION_FILLS = (
    *("normal", "sparse", "large", "infinite", "nan", "tiny"),
    *("uniform", "centered", "narrow", "same", "saturating"),
)


def random_activation(random: Random) -> Activation:
    return random.choice([None] * 5 + ["relu", "relu6", random.choice(ACTIVATIONS)])


def bias_dtype(dtype: str) -> Mapping[int, str]:
    return {2: "int32"} if element_type(dtype).is_quantized else {}


def require_bias(shapes: tuple[Shape, ...], channels: int) -> None:
    for shape in shapes[2:]:
        require(shape == (channels,), f"bias must have shape ({channels},), got {shape}")


def bias_shapes(sizes: Dimensions, fixed: frozenset[str], channels: int) -> list[Shape]:
    """A program has a bias unless its sketch has none and the kernel can do without."""
    return [(channels,)] if sizes.get("bias", True) or "bias" in fixed else []
