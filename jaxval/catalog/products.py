"""What the records of convolutions and matrix products share."""

from collections.abc import Mapping
from random import Random
from typing import Any

import numpy as np

from jaxval.core.activations import Activation
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import QUANTIZED
from jaxval.core.errors import require
from jaxval.reference.quantization import real_values

ACTIVATIONS = (
    *("relu", "relu6", "gelu", "logistic", "soft_relu", "hard_swish", "abs", "square", "sqrt"),
    *("identity", ("linear", 0.75, -1.25), ("bounded_relu", 2.5, 0.0), ("leaky_relu", 0.1, 0.0)),
    *(
        ("lu_bounded_relu", 3.0, -1.5),
        ("elu", 0.5, 0.0),
        ("tanh", 1.5, 0.625),
        ("swish", 1.25, 0.0),
    ),
)
ACTIVATION_FILLS = (
    *("normal", "sparse", "large", "infinite", "nan", "tiny"),
    *("uniform", "centered", "narrow", "same", "saturating"),
)


def random_activation(random: Random) -> Activation:
    return random.choice([None] * 5 + ["relu", "relu6", random.choice(ACTIVATIONS)])


def bias_dtype(dtype: str) -> Mapping[int, str]:
    return {2: "int32"} if dtype in QUANTIZED else {}


def require_bias(shapes: tuple[Shape, ...], channels: int) -> None:
    for shape in shapes[2:]:
        require(shape == (channels,), f"bias must have shape ({channels},), got {shape}")


def dequantized(call: Call, scale_axis: int) -> tuple[Any, ...]:
    x, w, *bias = call.inputs
    scale = x.qinfo.scale * np.asarray(w.qinfo.scale, np.float64)
    return real_values(x), real_values(w, scale_axis), *(b * np.resize(scale, len(b)) for b in bias)
