"""The policies for rounding a real number to an integer."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxval.core.errors import choose

POLICIES = ("half_away", "half_even", "to_zero")
"""The values that `rounding` may take."""


def round_to_integer(x: jax.Array, rounding: str = "half_away") -> jax.Array:
    """`x` rounded to whole numbers, in its own dtype.

    `rounding` is `half_away` or `half_even` for the nearest one, with ties away from zero or to
    even, or `to_zero` to truncate.
    """
    if choose("rounding", rounding, POLICIES) == "to_zero":
        return jnp.trunc(x)
    if rounding == "half_even":
        return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)
