"""Elementwise operators on several tensors, which broadcast as in NumPy."""

import inspect
from collections.abc import Callable
from functools import partial

import numpy as np

from jaxval.core.dtypes import element_type
from jaxval.core.quantized import HostTensor, QArray, QuantInfo
from jaxval.core.signatures import named
from jaxval.reference import litert, onnxruntime
from jaxval.reference.arrays import quietly, truncated
from jaxval.reference.quantization import from_steps, on_real_values, real, stored_like

Function = Callable[[np.ndarray, np.ndarray], np.ndarray]


FUNCTIONS: dict[str, Function] = {}
"""By name, the formula of each arithmetic operator below."""
COMPARISONS: dict[str, Function] = {}
"""The same for the comparisons."""
FRACTIONAL = ("div", "pow")
"""On integers, these give the real result truncated toward zero. The others wrap."""
_NAMED: dict[str, dict[str, Callable[..., np.ndarray]]] = {
    "litert": {"add": litert.add, "mul": litert.mul},
    "single-rounding": {
        "add": partial(litert.add, rescale=litert.rescale_single),
        "mul": partial(litert.mul, rescale=litert.rescale_single),
    },
    "onnxruntime": {"add": onnxruntime.add, "mul": onnxruntime.mul},
}


def _binary(name: str, doc: str, function: Function) -> Callable[..., HostTensor]:
    @quietly
    def operator(
        x: HostTensor,
        y: HostTensor,
        *,
        out_qinfo: QuantInfo | None = None,
        arithmetic: str | None = None,
    ) -> HostTensor:
        if arithmetic and isinstance(x, QArray) and isinstance(y, QArray):
            out_qinfo = out_qinfo or x.qinfo
            return from_steps(x, _NAMED[arithmetic][name](x, y, out_qinfo), out_qinfo)
        a, b = real(x), real(y)
        if a.dtype.kind in "iu" and name in FRACTIONAL:
            return _whole_part(name, a, b)
        return stored_like(x, function(a, b), out_qinfo)

    FUNCTIONS[name] = function
    return named(operator, name, doc)


def _whole_part(name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """float64 tells whether a result is in range, but lacks the last bits of a 64-bit one."""
    rough = FUNCTIONS[name](x.astype(np.float64), y.astype(np.float64))
    lowest, highest = element_type(x.dtype).integer_range
    if name == "div":
        exact = (x - np.fmod(x, y)) // y
    else:  # under a negative exponent, only 1 and -1 leave anything
        exact = np.power(x, np.where(y < 0, y & 1, y)) * ((y >= 0) | (np.abs(x) == 1))
    return np.where((rough >= lowest) & (rough <= highest), exact, truncated(rough, x.dtype))


def _comparison(name: str, doc: str, function: Function) -> Callable[..., np.ndarray]:
    def operator(x: HostTensor, y: HostTensor) -> np.ndarray:
        return np.asarray(function(real(x), real(y)))

    COMPARISONS[name] = function
    return named(operator, name, doc)


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # NumPy takes a lone exponent of 1/2 for sqrt, which differs from pow at -inf.
    return np.where((x == -np.inf) & (y == 0.5), np.inf, np.power(x, y))


add = _binary("add", "x + y. int32 wraps.", np.add)
sub = _binary("sub", "x - y. int32 wraps.", np.subtract)
mul = _binary("mul", "x * y. int32 wraps.", np.multiply)
div = _binary(
    "div", "x / y. int32 truncates, and is unspecified where that is no int32.", np.divide
)
minimum = _binary("minimum", "The smaller of x and y. NaN propagates.", np.minimum)
maximum = _binary("maximum", "The larger of x and y. NaN propagates.", np.maximum)
pow = _binary("pow", "x ** y. int32 truncates, and is unspecified where that is no int32.", _power)
equal = _comparison("equal", "x == y. False for NaN.", np.equal)
not_equal = _comparison("not_equal", "x != y. True for NaN.", np.not_equal)
less = _comparison("less", "x < y. False for NaN.", np.less)
less_equal = _comparison("less_equal", "x <= y. False for NaN.", np.less_equal)
greater = _comparison("greater", "x > y. False for NaN.", np.greater)
greater_equal = _comparison("greater_equal", "x >= y. False for NaN.", np.greater_equal)


@on_real_values(takes_mixed_precision=True)
def squared_difference(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(x - y) ** 2. int32 wraps."""
    return np.square(x - y)


@on_real_values()
def prelu(x: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """slope * x where x < 0, and x elsewhere. `slope` broadcasts to the shape of x."""
    return np.where(x < 0, slope * x, x)


@on_real_values()
def select(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x where the condition holds, and y elsewhere."""
    return np.where(condition, x, y)


FUNCTIONS["squared_difference"] = inspect.unwrap(squared_difference)
FUNCTIONS["prelu"] = inspect.unwrap(prelu)
