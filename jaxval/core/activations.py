"""The names of the fused activations and their default parameters."""

import math
from numbers import Real

from jaxval.core.attributes import AttrValue
from jaxval.core.errors import choose, require

Activation = str | tuple[str, float, float] | None

# The Arm Compute Library's activations and the tanh form of gelu. Each has two parameters, a and b.
# A name on its own stands for these values of them.
DEFAULT_PARAMETERS = {
    "identity": (0.0, 0.0),
    "linear": (1.0, 0.0),
    "relu": (0.0, 0.0),
    "bounded_relu": (6.0, 0.0),
    "lu_bounded_relu": (1.0, -1.0),
    "leaky_relu": (0.01, 0.0),
    "soft_relu": (0.0, 0.0),
    "elu": (1.0, 0.0),
    "logistic": (0.0, 0.0),
    "tanh": (1.0, 1.0),
    "abs": (0.0, 0.0),
    "square": (0.0, 0.0),
    "sqrt": (0.0, 0.0),
    "hard_swish": (0.0, 0.0),
    "swish": (1.0, 0.0),
    "gelu": (0.0, 0.0),
    "gelu_tanh": (0.0, 0.0),
}
CLAMPS = ("identity", "relu", "bounded_relu", "lu_bounded_relu")
"""Those that have `clamp_limits`."""


def parse_activation(argument: str, value: AttrValue) -> Activation:
    """Checks an activation and makes it hashable, keeping the form it was given in."""
    names = [*DEFAULT_PARAMETERS, "relu6"]
    if value is None:
        return None
    if isinstance(value, str):
        return choose(argument, value, names)
    require(
        isinstance(value, tuple | list)
        and len(value) == 3
        and all(isinstance(number, Real) and math.isfinite(number) for number in value[1:]),
        f"{argument} must be a name or (name, a, b) with finite a and b, got {value!r}",
    )
    name, a, b = choose(argument, value[0], names), float(value[1]), float(value[2])
    require(
        name != "lu_bounded_relu" or a >= b,
        f"{argument} lu_bounded_relu takes the upper limit a first, then b <= a, got {value!r}",
    )
    return name, a, b


def resolve_activation(activation: Activation) -> tuple[str, float, float]:
    """Any form of activation as (name, a, b), with the name a key of DEFAULT_PARAMETERS."""
    name = activation[0] if isinstance(activation, tuple) else activation or "identity"
    if name == "relu6":
        return "bounded_relu", 6.0, 0.0
    return activation if isinstance(activation, tuple) else (name, *DEFAULT_PARAMETERS[name])


def clamp_limits(activation: Activation) -> tuple[float, float]:
    """The lower and the upper limit of an activation that does nothing but clamp."""
    name, a, b = resolve_activation(activation)
    return {
        "identity": (-math.inf, math.inf),
        "relu": (0.0, math.inf),
        "bounded_relu": (0.0, a),
        "lu_bounded_relu": (b, a),
    }[name]
