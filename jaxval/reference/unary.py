"""Elementwise operators."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference import acl
from jaxval.reference.arrays import Tensor, quietly, widened
from jaxval.reference.quantization import quantize, real_values

Function = Callable[[np.ndarray], np.ndarray]

FUNCTIONS: dict[str, Function] = {
    "exp": quietly(np.exp),
    "log": quietly(np.log),
    "rsqrt": quietly(lambda x: 1 / np.sqrt(x)),
    "neg": quietly(np.negative),
    "abs": quietly(np.abs),
    "sin": quietly(np.sin),
    "round": quietly(np.round),
}
# ACL rounds the root to float32 before it takes the reciprocal.
_ACL_FUNCTIONS = FUNCTIONS | {"rsqrt": quietly(lambda x: 1 / np.sqrt(x.astype(np.float32)))}


class Operator(Protocol):
    def __call__(
        self, x: Tensor, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
    ) -> Tensor: ...


def output_shape(x_shape: Sizes, **unused: Any) -> Sizes:
    return tuple(x_shape)


def _operator(name: str, summary: str) -> Operator:
    def operator(
        x: Tensor, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
    ) -> Tensor:
        if not isinstance(x, QArray):
            return np.asarray(FUNCTIONS[name](widened(x)))
        if arithmetic in acl.ARITHMETICS:
            return acl.elementwise(_ACL_FUNCTIONS[name], x, out_qinfo or x.qinfo)
        return quantize(FUNCTIONS[name](real_values(x)), out_qinfo or x.qinfo, x.values.dtype)

    operator.__name__ = operator.__qualname__ = name
    operator.__doc__ = summary
    return operator


exp = _operator("exp", "e to the power of x.")
log = _operator("log", "The natural logarithm.")
rsqrt = _operator("rsqrt", "1 / sqrt(x).")
neg = _operator("neg", "-x. The lowest int32 wraps to itself.")
abs = _operator("abs", "|x|. The lowest int32 wraps to itself.")
sin = _operator("sin", "The sine of x radians.")
round = _operator("round", "The nearest integer, with ties to even.")
