"""Elementwise operators on several tensors, which broadcast as in NumPy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxval.core.dtypes import is_float
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.ops.accumulate import stored_like
from jaxval.ops.elementwise import Function, in_float32, published
from jaxval.ops.jitted import jitted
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


def _operands(*tensors: Any) -> list[jax.Array]:
    return jnp.broadcast_arrays(*(real_values(x) if isinstance(x, QArray) else x for x in tensors))


def _binary(name: str, doc: str, function: Function) -> Callable[..., Any]:
    def operator(
        x: Any, y: Any, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
    ) -> jax.Array:
        if arithmetic is not None:
            return _NAMED[arithmetic][name](x, y, out_qinfo or x.qinfo)
        return stored_like(x, function(*_operands(x, y)), out_qinfo)

    return published(operator, name, doc)


def _comparison(name: str, doc: str, function: Function) -> Callable[..., Any]:
    def operator(x: Any, y: Any) -> jax.Array:
        return function(*_operands(x, y))

    return published(operator, name, doc)


def _power(x: jax.Array, y: jax.Array) -> jax.Array:
    if is_float(x.dtype):
        return lax.pow(x, y)
    # jnp.power reads only the low bits of an exponent. Of a large or negative one, parity counts.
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
equal = _comparison("equal", "x == y.", lax.eq)
not_equal = _comparison("not_equal", "x != y.", lax.ne)
less = _comparison("less", "x < y.", lax.lt)
less_equal = _comparison("less_equal", "x <= y.", lax.le)
greater = _comparison("greater", "x > y.", lax.gt)
greater_equal = _comparison("greater_equal", "x >= y.", lax.ge)


@jitted
def squared_difference(
    x: Any,
    y: Any,
    *,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """(x - y) ** 2. int32 wraps."""

    def function(x: jax.Array, y: jax.Array) -> jax.Array:
        return lax.square(lax.sub(x, y))

    chosen = in_float32(function) if mixed_precision else function
    return stored_like(x, chosen(*_operands(x, y)), out_qinfo)


@jitted
def prelu(
    x: Any, slope: Any, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
) -> jax.Array:
    """slope * x where x < 0, and x elsewhere. `slope` broadcasts to the shape of x."""
    values, slopes = _operands(x, slope)
    return stored_like(x, lax.select(values < 0, lax.mul(slopes, values), values), out_qinfo)


@jitted
def select(
    condition: Any,
    x: Any,
    y: Any,
    *,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """x where the condition holds, and y elsewhere."""
    return stored_like(x, lax.select(*_operands(condition, x, y)), out_qinfo)
