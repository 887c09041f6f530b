"""Between what a tensor stores and the values that an operator computes on."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.attributes import AttrValue
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, dtype_of
from jaxval.core.signatures import wrapping
from jaxval.quant.affine import float32_codes, float32_values, nearest_codes, real_values
from jaxval.quant.wide import round32

Function = Callable[..., jax.Array]


def float_accumulator(dtype: np.dtype, mixed_precision: bool) -> np.dtype:
    return np.dtype(np.float32) if mixed_precision else dtype


def working_values(x: DeviceTensor, mixed_precision: bool = True) -> jax.Array:
    """What `x` stands for, in the type to compute in: float64 for codes, and integers as given."""
    if isinstance(x, QArray):
        return real_values(x)
    if not element_type(x.dtype).is_float:
        return x
    return lax.convert_element_type(x, float_accumulator(x.dtype, mixed_precision))


def stored_like(x: DeviceTensor, result: jax.Array, out_qinfo: QuantInfo | None) -> jax.Array:
    """`result` in the dtype of `x`: the nearest codes, if that is quantized."""
    if isinstance(x, QArray):
        return nearest_codes(result, out_qinfo or x.qinfo, x.values.dtype)
    return lax.convert_element_type(result, x.dtype)


def storing(formula: Function) -> Function:
    """Makes an operator from a `formula` that gives a real result.

    The operator stores it in the dtype of the first input that is no mask, and so it also takes
    `out_qinfo` and `arithmetic`.
    """

    def operator(
        *inputs: DeviceTensor, out_qinfo: QuantInfo | None, arithmetic: None, **attrs: AttrValue
    ) -> jax.Array:
        lead = next((x for x in inputs if dtype_of(x) != "bool"), inputs[0])
        return stored_like(lead, formula(*inputs, **attrs), out_qinfo)

    return wrapping(formula, operator, out_qinfo=None, arithmetic=None)


def on_working_values(formula: Function) -> Function:
    """`storing`, for a `formula` on the working values of `x`. It adds `mixed_precision` too."""

    def operator(
        x: DeviceTensor, *others: jax.Array, mixed_precision: bool, **attrs: AttrValue
    ) -> jax.Array:
        return formula(working_values(x, mixed_precision), *others, **attrs)

    return storing(wrapping(formula, operator, mixed_precision=True))


def in_float32(function: Function) -> Function:
    """`function`, with narrower floats computed in float32 and rounded once."""

    def widened(*arrays: jax.Array) -> jax.Array:
        given = element_type(arrays[0].dtype)
        if not given.is_float or given.bits >= 32:
            return function(*arrays)
        result = function(*(lax.convert_element_type(x, np.float32) for x in arrays))
        return lax.convert_element_type(result, given.storage)

    return widened


def map_codes(
    function: Function, x: QArray, out_qinfo: QuantInfo | None, arithmetic: str | None
) -> jax.Array:
    """The codes of `function` (float64 to float64) of what the codes of `x` stand for.

    It is computed once for each code that there is, and then looked up.
    """
    storage, out_qinfo = x.values.dtype, out_qinfo or x.qinfo
    bits = element_type(storage).bits
    # A code's place in the table is its bits, read as an unsigned integer.
    unsigned = element_type(f"uint{bits}").storage
    every = QArray(lax.bitcast_convert_type(lax.iota(unsigned, 2**bits), storage), x.qinfo)
    if arithmetic is None:
        table = nearest_codes(function(real_values(every)), out_qinfo, storage)
    else:
        table = float32_codes(round32(function(float32_values(every))), out_qinfo, storage)
    return looked_up(table, lax.bitcast_convert_type(x.values, unsigned))


def looked_up(table: jax.Array, places: jax.Array) -> jax.Array:
    """`table[places]`, for places that are all in it."""
    # Without the barrier XLA fuses the table into the lookup and recomputes it for each element.
    table, index = jnp.asarray(lax.optimization_barrier(table)), places.astype(np.int32)
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
