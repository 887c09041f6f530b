"""Elementwise operators on several tensors, which broadcast as in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxval.core.dtypes import code_range
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference import litert, onnxruntime
from jaxval.reference.arrays import Tensor, quietly, widened
from jaxval.reference.quantization import from_steps, quantize, real_values

Function = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # NumPy takes a lone exponent of 1/2 for sqrt, which differs from pow at -inf.
    return np.where((x == -np.inf) & (y == 0.5), np.inf, np.power(x, y))


FUNCTIONS: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "pow": _power,
    "squared_difference": lambda x, y: np.square(x - y),
    "prelu": lambda x, slope: np.where(x < 0, slope * x, x),
}
COMPARISONS: dict[str, Function] = {
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
}
FRACTIONAL = ("div", "pow")
"""On integers, these give the real result truncated toward zero. The others wrap."""
_NAMED = {
    "litert": {"add": litert.add, "mul": litert.mul},
    "onnxruntime": {"add": onnxruntime.add, "mul": onnxruntime.mul},
}


def numbers(x: Tensor) -> np.ndarray:
    """What a tensor stands for: float64, or its integers."""
    return real_values(x) if isinstance(x, QArray) else widened(x)


def _like(first: Tensor, result: np.ndarray, out_qinfo: QuantInfo | None) -> Tensor:
    if isinstance(first, QArray):
        return quantize(result, out_qinfo or first.qinfo, first.values.dtype)
    return np.asarray(result)


@quietly
def _apply(name: str, x: Tensor, y: Tensor, out_qinfo: QuantInfo | None) -> Tensor:
    a, b = numbers(x), numbers(y)
    if a.dtype.kind == "i" and name in FRACTIONAL:
        real = FUNCTIONS[name](a.astype(np.float64), b.astype(np.float64))
        return np.asarray(np.clip(np.nan_to_num(real), *code_range(a.dtype))).astype(a.dtype)
    return _like(x, FUNCTIONS[name](a, b), out_qinfo)


def _named(operator: Callable[..., Any], name: str, summary: str) -> Callable[..., Any]:
    operator.__name__ = operator.__qualname__ = name
    operator.__doc__ = summary
    return operator


def _operator(name: str, summary: str) -> Callable[..., Tensor]:
    def operator(
        x: Tensor, y: Tensor, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
    ) -> Tensor:
        if arithmetic is None:
            return _apply(name, x, y, out_qinfo)
        out_qinfo = out_qinfo or x.qinfo
        return from_steps(_NAMED[arithmetic][name](x, y, out_qinfo), out_qinfo, x.values.dtype)

    return _named(operator, name, summary)


def _comparison(name: str, summary: str) -> Callable[..., np.ndarray]:
    def operator(x: Tensor, y: Tensor) -> np.ndarray:
        return np.asarray(COMPARISONS[name](numbers(x), numbers(y)))

    return _named(operator, name, summary)


add = _operator("add", "x + y. int32 wraps.")
sub = _operator("sub", "x - y. int32 wraps.")
mul = _operator("mul", "x * y. int32 wraps.")
div = _operator("div", "x / y. int32 truncates, and is unspecified where that is no int32.")
minimum = _operator("minimum", "The smaller of x and y. NaN propagates.")
maximum = _operator("maximum", "The larger of x and y. NaN propagates.")
pow = _operator("pow", "x ** y. int32 truncates, and is unspecified where that is no int32.")
equal = _comparison("equal", "x == y. False for NaN.")
not_equal = _comparison("not_equal", "x != y. True for NaN.")
less = _comparison("less", "x < y. False for NaN.")
less_equal = _comparison("less_equal", "x <= y. False for NaN.")
greater = _comparison("greater", "x > y. False for NaN.")
greater_equal = _comparison("greater_equal", "x >= y. False for NaN.")


def squared_difference(
    x: Tensor,
    y: Tensor,
    *,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """(x - y) ** 2. int32 wraps."""
    return _apply("squared_difference", x, y, out_qinfo)


def prelu(
    x: Tensor, slope: Tensor, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
) -> Tensor:
    """slope * x where x < 0, and x elsewhere. `slope` broadcasts to the shape of x."""
    return _apply("prelu", x, slope, out_qinfo)


def select(
    condition: np.ndarray,
    x: Tensor,
    y: Tensor,
    *,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """x where the condition holds, and y elsewhere."""
    return _like(x, np.where(condition, numbers(x), numbers(y)), out_qinfo)
