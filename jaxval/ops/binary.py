"""Elementwise operators on several tensors, which broadcast as in NumPy."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxval.core.dtypes import element_type
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo
from jaxval.core.signatures import named
from jaxval.ops.jitted import PublicOperator, jitted
from jaxval.ops.values import Function, in_float32, stored_like, storing
from jaxval.quant import litert, onnxruntime
from jaxval.quant.affine import real_values

__all__ = [
    "add",
    "div",
    "equal",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "maximum",
    "minimum",
    "mul",
    "not_equal",
    "pow",
    "prelu",
    "select",
    "squared_difference",
    "sub",
]

# Any base but 0, 1 and -1 overflows int32 at this exponent.
_OVERFLOWING_EXPONENT = 32
_NAMED = {
    "litert": {"add": litert.add, "mul": litert.mul},
    "onnxruntime": {"add": onnxruntime.add, "mul": onnxruntime.mul},
}


def _operands(*tensors: DeviceTensor) -> list[jax.Array]:
    return jnp.broadcast_arrays(*(real_values(x) if isinstance(x, QArray) else x for x in tensors))


def _binary(name: str, doc: str, function: Function) -> PublicOperator:
    def operator(
        x: DeviceTensor,
        y: DeviceTensor,
        *,
        out_qinfo: QuantInfo | None = None,
        arithmetic: str | None = None,
    ) -> DeviceTensor:
        if arithmetic and isinstance(x, QArray) and isinstance(y, QArray):
            return _NAMED[arithmetic][name](x, y, out_qinfo or x.qinfo)
        return stored_like(x, function(*_operands(x, y)), out_qinfo)

    return jitted(named(operator, name, doc))


def _comparison(name: str, doc: str, function: Function) -> PublicOperator:
    def operator(x: DeviceTensor, y: DeviceTensor) -> jax.Array:
        return function(*_operands(x, y))

    return jitted(named(operator, name, doc))


def _power(x: jax.Array, y: jax.Array) -> jax.Array:
    if element_type(x.dtype).is_float:
        return lax.pow(x, y)
    # jnp.power reads only the low bits of an exponent, so a large or negative one is replaced by a
    # small one of the same parity. That is right for 1 and -1, and other bases are given 0.
    is_small = (y >= 0) & (y < _OVERFLOWING_EXPONENT)
    power = jnp.power(x, jnp.where(is_small, y, _OVERFLOWING_EXPONENT + (y & 1)))
    return jnp.where(is_small | (lax.abs(x) == 1), power, 0)


add = _binary("add", "x + y. int32 wraps.", lax.add)
sub = _binary("sub", "x - y. int32 wraps.", lax.sub)
mul = _binary("mul", "x * y. int32 wraps.", lax.mul)
div = _binary("div", "x / y. int32 truncates.", in_float32(lax.div))
minimum = _binary("minimum", "The smaller of x and y. NaN propagates.", lax.min)
maximum = _binary("maximum", "The larger of x and y. NaN propagates.", lax.max)
pow = _binary("pow", "x ** y. int32 truncates.", in_float32(_power))
equal = _comparison("equal", "x == y. False for NaN.", lax.eq)
not_equal = _comparison("not_equal", "x != y. True for NaN.", lax.ne)
less = _comparison("less", "x < y. False for NaN.", lax.lt)
less_equal = _comparison("less_equal", "x <= y. False for NaN.", lax.le)
greater = _comparison("greater", "x > y. False for NaN.", lax.gt)
greater_equal = _comparison("greater_equal", "x >= y. False for NaN.", lax.ge)


@jitted
@storing
def squared_difference(
    x: DeviceTensor, y: DeviceTensor, *, mixed_precision: bool = True
) -> jax.Array:
    """(x - y) ** 2. int32 wraps."""

    def function(x: jax.Array, y: jax.Array) -> jax.Array:
        return lax.square(lax.sub(x, y))

    chosen = in_float32(function) if mixed_precision else function
    return chosen(*_operands(x, y))


@jitted
@storing
def prelu(x: DeviceTensor, slope: DeviceTensor) -> jax.Array:
    """slope * x where x < 0, and x elsewhere. `slope` broadcasts to the shape of x."""
    values, slopes = _operands(x, slope)
    return lax.select(values < 0, lax.mul(slopes, values), values)


@jitted
@storing
def select(condition: jax.Array, x: DeviceTensor, y: DeviceTensor) -> jax.Array:
    """x where the condition holds, and y elsewhere."""
    return lax.select(*_operands(condition, x, y))
