"""Elementwise operators on several tensors, which broadcast as in NumPy."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxval.core.dtypes import element_type
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo
from jaxval.ops.jitted import PublicOperator, jitted
from jaxval.ops.values import Function, in_float32, stored_like, storing
from jaxval.quant import litert, onnxruntime
from jaxval.quant.affine import real_values


def _operands(*tensors: DeviceTensor) -> Sequence[jax.Array]:
    return jnp.broadcast_arrays(*(real_values(x) if isinstance(x, QArray) else x for x in tensors))


def _binary(name: str, function: Function) -> PublicOperator:
    def operator(
        x: DeviceTensor, y: DeviceTensor, *, out_qinfo: QuantInfo | None, arithmetic: str | None
    ) -> DeviceTensor:
        if arithmetic and isinstance(x, QArray) and isinstance(y, QArray):
            if arithmetic in litert.ARITHMETICS:
                return getattr(litert, name)(x, y, out_qinfo or x.qinfo, arithmetic)
            return getattr(onnxruntime, name)(x, y, out_qinfo or x.qinfo)
        return stored_like(x, function(*_operands(x, y)), out_qinfo)

    return jitted(operator, name)


def _comparison(name: str, function: Function) -> PublicOperator:
    def operator(x: DeviceTensor, y: DeviceTensor) -> jax.Array:
        return function(*_operands(x, y))

    return jitted(operator, name)


def _power(x: jax.Array, y: jax.Array) -> jax.Array:
    if element_type(x.dtype).is_float:
        return lax.pow(x, y)
    # jnp.power reads only the low bits of an exponent, so a large or negative one is replaced by a
    # small one of the same parity. That is right for 1 and -1, and other bases are given 0.
    bits = element_type(x.dtype).bits
    is_small = (y >= 0) & (y < bits)
    power = jnp.power(x, jnp.where(is_small, y, bits + (y & 1)))
    return jnp.where(is_small | (jnp.abs(x) == 1), power, 0)


add = _binary("add", lax.add)
sub = _binary("sub", lax.sub)
mul = _binary("mul", lax.mul)
div = _binary("div", in_float32(lax.div))
div.__doc__ = "x / y. int32 truncates."
minimum = _binary("minimum", lax.min)
maximum = _binary("maximum", lax.max)
pow = _binary("pow", in_float32(_power))
pow.__doc__ = "x ** y. int32 truncates."
equal = _comparison("equal", lax.eq)
not_equal = _comparison("not_equal", lax.ne)
less = _comparison("less", lax.lt)
less_equal = _comparison("less_equal", lax.le)
greater = _comparison("greater", lax.gt)
greater_equal = _comparison("greater_equal", lax.ge)


@jitted
@storing
def squared_difference(x: DeviceTensor, y: DeviceTensor, *, mixed_precision: bool) -> jax.Array:
    def function(x: jax.Array, y: jax.Array) -> jax.Array:
        return lax.square(lax.sub(x, y))

    chosen = in_float32(function) if mixed_precision else function
    return chosen(*_operands(x, y))


@jitted
@storing
def prelu(x: DeviceTensor, slope: DeviceTensor) -> jax.Array:
    values, slopes = _operands(x, slope)
    return lax.select(values < 0, lax.mul(slopes, values), values)


@jitted
@storing
def select(condition: jax.Array, x: DeviceTensor, y: DeviceTensor) -> jax.Array:
    return lax.select(*_operands(condition, x, y))
