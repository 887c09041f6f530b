"""Turns a plain traced function into a public operator."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxval import catalog
from jaxval.core.attributes import AttrValue
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, require_8_bits
from jaxval.quant.wide import with_64_bits

PublicOperator = Callable[..., Any]
"""Returns an array, a QArray or a tuple of them, as its arguments decide."""


def jitted(function: Callable[..., object]) -> PublicOperator:
    """Checks the arguments against the catalogue, then runs `function` under `jax.jit`.

    Attributes are static, except `out_qinfo`. Where codes go in or out, `function` may use 64-bit
    types. It returns bare codes, which come back to the caller as a QArray. Of several outputs,
    only the first holds codes.
    """

    def traced(
        inputs: tuple[DeviceTensor, ...],
        out_qinfo: QuantInfo | None,
        static: tuple[tuple[str, AttrValue], ...],
    ) -> object:
        attrs = dict(static, out_qinfo=out_qinfo) if out_qinfo else dict(static)
        if attrs.get("arithmetic"):
            require_8_bits(f"arithmetic {attrs['arithmetic']}", inputs)
        has_codes = out_qinfo or any(isinstance(x, QArray) for x in inputs)
        body = with_64_bits(function) if has_codes else function
        return body(*inputs, **attrs)

    traced.__name__ = function.__name__
    program = jax.jit(traced, static_argnums=2, inline=True)

    @functools.wraps(function)
    def operator(*args: object, **kwargs: AttrValue) -> object:
        record = catalog.lookup(function.__name__)
        call = record.bind(args, kwargs)
        static = tuple(item for item in call.attrs.items() if item[0] != "out_qinfo")
        output = program(call.inputs, call.attrs.get("out_qinfo"), static)
        qinfo = record.output_qinfo(call)
        if qinfo and isinstance(output, tuple):
            return QArray(output[0], qinfo), *output[1:]
        return QArray(output, qinfo) if qinfo else output

    return operator
