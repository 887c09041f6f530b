"""Functions of one code, computed once for each code that there is and then looked up."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.dtypes import element_type
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.ops.values import Function
from jaxval.quant.affine import float32_codes, float32_values, nearest_codes, real_values
from jaxval.quant.wide import round32


def map_codes(
    function: Function, x: QArray, out_qinfo: QuantInfo | None, arithmetic: str | None
) -> jax.Array:
    """The codes of `function` (float64 to float64) of what the codes of `x` stand for."""
    storage, out_qinfo = x.values.dtype, out_qinfo or x.qinfo
    bits = element_type(storage).bits
    # A code's place in the table is its bits, read as an unsigned integer.
    unsigned = element_type(f"uint{bits}").storage
    every = QArray(lax.bitcast_convert_type(lax.iota(unsigned, 2**bits), storage), x.qinfo)
    if arithmetic is None:
        table = nearest_codes(function(real_values(every)), out_qinfo, storage)
    else:
        table = float32_codes(round32(function(float32_values(every))), out_qinfo, storage)
    # Without the barrier XLA fuses the table into the lookup and recomputes it for each element.
    table = lax.optimization_barrier(table)
    index = lax.bitcast_convert_type(x.values, unsigned).astype(np.int32)
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
