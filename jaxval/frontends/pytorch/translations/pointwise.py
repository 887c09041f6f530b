"""Operators that treat each element by itself."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxval.core.dtypes import is_float
from jaxval.frontends.pytorch.translations.common import Like, Translation, cast, each, working

_IN_LAX = """
    exp exp2 expm1 log log1p sqrt rsqrt erf erfc sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh
"""
_IN_NUMPY = "log2 log10 atan2 hypot remainder fmod bitwise_and bitwise_or bitwise_xor bitwise_not"
_COMPARISONS = {
    "eq": jnp.equal,
    "lt": jnp.less,
    "gt": jnp.greater,
    "ne": jnp.not_equal,
    "le": jnp.less_equal,
    "ge": jnp.greater_equal,
}
_ROOTS = {0.5: lax.sqrt, -0.5: lax.rsqrt}


def _in(choose: Callable[..., np.dtype], function: Callable[..., Array]) -> Translation:
    """`function`, with all its operands in the dtype that `choose` gives."""

    def translation(like: Like, *operands: Any, **options: Any) -> Array:
        dtype = choose(like, *operands)
        converted = {id(x): x if x is None else cast(x, dtype) for x in operands}
        return function(*(converted[id(x)] for x in operands), **options)

    return translation


def _computing(function: Callable[..., Array]) -> Translation:
    """A tensor of another dtype first takes that of the result, which may round it."""

    def translation(like: Like, *operands: Any, **options: Any) -> Array:
        promoted = {id(x): cast(x, like.dtype) if isinstance(x, Array) else x for x in operands}
        widening = _in(lambda *_: working(like.dtype), function)
        return widening(like, *(promoted[id(x)] for x in operands), **options)

    return translation


def _common_dtype(like: Like, *operands: Any) -> np.dtype:
    """An operand with no axes counts only if it is of a higher kind, and a Python number least."""

    def rank(x: Any) -> tuple[int, int]:
        dtype = jnp.result_type(x)
        return 2 if is_float(dtype) else dtype.kind != "b", isinstance(x, Array) + bool(np.ndim(x))

    deciding = [x for x in operands if rank(x) == max(map(rank, operands))]
    return np.dtype(np.float32) if type(deciding[0]) is float else jnp.result_type(*deciding)


_exact = functools.partial(_in, lambda like, *operands: like.dtype)
_comparing = functools.partial(_in, _common_dtype)
_logical = functools.partial(_in, lambda like, *operands: np.dtype(bool))


def _adding(combine: Callable[[Array, Array], Array]) -> Translation:
    def translation(like: Like, a: Array, b: Any, alpha: float = 1) -> Array:
        if alpha == 1:
            return _computing(combine)(like, a, b)
        return _computing(lambda a, b, alpha: combine(a, alpha * b))(like, a, b, alpha)

    return translation


def _divide(a: Array, b: Array, *, rounding_mode: str | None = None) -> Array:
    if not is_float(a.dtype):
        return (
            jnp.floor_divide(a, b)
            if rounding_mode == "floor"
            else lax.div(*jnp.broadcast_arrays(a, b))
        )
    quotient = jnp.divide(a, b)
    return getattr(jnp, rounding_mode)(quotient) if rounding_mode else quotient


def _power(like: Like, base: Any, exponent: Any) -> Array:
    x = cast(base, working(like.dtype))
    if not isinstance(exponent, Array):
        if exponent in _ROOTS:
            return _ROOTS[exponent](x)
        if float(exponent).is_integer() and abs(exponent) < 2**31:
            return lax.integer_pow(x, int(exponent))
    return jnp.power(x, cast(exponent, x.dtype))


def _clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    x = x if low is None else jnp.maximum(x, low)
    return x if high is None else jnp.minimum(x, high)


def _where(like: Like, mask: Array, a: Any, b: Any) -> Array:
    return jnp.where(mask, cast(a, like.dtype), cast(b, like.dtype))


def _sign(x: Array) -> Array:
    """By comparisons, which leave the slope of `abs` open at its kink. NaN gives zero."""
    one = np.ones((), x.dtype)
    return jnp.where(x > 0, one, jnp.where(x < 0, -one, 0 * one))


def _sign_bit(x: Array) -> Array:
    return (x < 0) | (x == 0) & jnp.signbit(x)


TRANSLATIONS: dict[str, Translation] = {
    **{name: _computing(getattr(lax, name)) for name in _IN_LAX.split()},
    **{name: _computing(getattr(jnp, name)) for name in _IN_NUMPY.split()},
    **{name: _exact(getattr(jnp, name)) for name in ("abs", "floor", "ceil", "trunc")},
    **{name: _comparing(function) for name, function in _COMPARISONS.items()},
    **{name: _comparing(getattr(jnp, name)) for name in ("isnan", "isinf")},
    **{f"logical_{n}": _logical(getattr(jnp, f"logical_{n}")) for n in ("and", "or", "xor", "not")},
    "add": _adding(jnp.add),
    "sub": _adding(jnp.subtract),
    "rsub": lambda like, a, b, alpha: _adding(jnp.subtract)(like, b, a, alpha),
    "mul": _computing(jnp.multiply),
    "div": _computing(_divide),
    "floor_divide": _computing(functools.partial(_divide, rounding_mode="floor")),
    "reciprocal": _computing(lambda x: 1 / x),
    "pow": _power,
    "sigmoid": _computing(lax.logistic),
    "neg": _exact(jnp.negative),
    "round.default": _exact(jnp.round),
    "maximum": _exact(jnp.maximum),
    "minimum": _exact(jnp.minimum),
    "relu": _exact(lambda x: jnp.maximum(x, 0)),
    "clamp": _exact(_clamp),
    "clamp_min": _exact(jnp.maximum),
    "clamp_max": _exact(jnp.minimum),
    "where.self": _where,
    "masked_fill": lambda like, x, mask, value: _where(like, mask, value, x),
    **each("sign sgn", _exact(_sign)),
    "signbit": _comparing(_sign_bit),
    "nextafter": _exact(jnp.nextafter),
    **each("bitwise_left_shift __lshift__", _exact(jnp.left_shift)),
    **each("bitwise_right_shift __rshift__", _exact(jnp.right_shift)),
}
