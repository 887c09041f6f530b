"""Operators that read or write where a tensor of indices says.

Indices on the host are checked. Those on a device are not, since that would wait for it.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxval.core.quantized import DeviceTensor, values_of
from jaxval.ops.jitted import jitted
from jaxval.ops.values import storing, working_values


@jitted
def gather(x: DeviceTensor, indices: jax.Array, *, axis: int) -> DeviceTensor:
    leading = [slice(None)] * (axis % x.ndim)
    return values_of(x).at[*leading, indices].get(mode="clip")


@jitted
@storing
def scatter(
    x: DeviceTensor,
    indices: jax.Array,
    updates: DeviceTensor,
    *,
    axis: int,
    reduction: str,
    mixed_precision: bool,
) -> jax.Array:
    """Writes each update to `x` at the update's own position, except along `axis`.

    There, its entry of `indices` gives the position. `reduction` combines an update with what is
    there. Without one, any of several updates to one place may stay.
    """
    at = [lax.broadcasted_iota(indices.dtype, indices.shape, i) for i in range(x.ndim)]
    at[axis] = indices
    widens = mixed_precision and reduction in ("add", "mul")
    places = jnp.asarray(working_values(x, widens)).at[tuple(at)]
    write = getattr(places, {"none": "set", "mul": "multiply"}.get(reduction, reduction))
    return write(working_values(updates, widens))
