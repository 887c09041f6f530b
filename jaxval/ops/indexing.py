"""Operators that read or write where a tensor of indices says.

Indices on the host are checked. Those on a device are not, since that would wait for it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxval.core.quantized import QuantInfo, values_of
from jaxval.ops.accumulate import stored_like, working_values
from jaxval.ops.jitted import jitted

__all__ = ["gather", "scatter"]


@jitted
def gather(x: Any, indices: jax.Array, *, axis: int = 0) -> jax.Array:
    """The slices of `x` at `indices` along `axis`. A negative index counts from the end."""
    return values_of(x).at[(*[slice(None)] * (axis % x.ndim), indices)].get(mode="clip")


@jitted
def scatter(
    x: Any,
    indices: jax.Array,
    updates: Any,
    *,
    axis: int = 0,
    reduction: str = "none",
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """Writes each update to its own place in `x`, but along `axis` to its index.

    `reduction` combines it with what is there. Without one, any of several updates may stay.
    """
    at = [lax.broadcasted_iota(indices.dtype, indices.shape, i) for i in range(x.ndim)]
    at[axis] = indices
    widens = mixed_precision and reduction in ("add", "mul")
    places = jnp.asarray(working_values(x, widens)).at[tuple(at)]
    write = getattr(places, {"none": "set", "mul": "multiply"}.get(reduction, reduction))
    return stored_like(x, write(working_values(updates, widens)), out_qinfo)
