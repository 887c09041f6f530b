"""Turns a plain traced function into a public operator."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxval import catalog
from jaxval.core.attributes import AttrValue
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, dtype_of
from jaxval.core.signatures import named
from jaxval.quant.wide import with_64_bits

PublicOperator = Callable[..., Any]
"""Returns an array, a QArray or a tuple of them, as its arguments decide."""


def jitted(function: Callable[..., object], name: str = "") -> PublicOperator:
    """Checks the arguments against the catalogue, then runs `function` under `jax.jit`.

    The operator has the parameters and defaults of its reference, and `function` is handed every
    attribute. It has the docstring of its reference too, unless `function` has one.

    Attributes are static, except `out_qinfo`. Where codes go in or out, `function` may use 64-bit
    types. It returns bare codes, which come back to the caller as a QArray. Of several outputs,
    only the first holds codes.
    """
    record = catalog.lookup(name or function.__name__)
    takes_qinfo = "out_qinfo" in record.attribute_names

    def traced(
        inputs: tuple[DeviceTensor, ...],
        out_qinfo: QuantInfo | None,
        static: tuple[tuple[str, AttrValue], ...],
    ) -> object:
        attrs = dict(static, out_qinfo=out_qinfo) if takes_qinfo else dict(static)
        has_codes = out_qinfo or any(isinstance(x, QArray) for x in inputs)
        body = with_64_bits(function) if has_codes else function
        return body(*inputs, **attrs)

    traced.__name__ = record.name
    program = jax.jit(traced, static_argnums=2, inline=True)

    @functools.wraps(function)
    def operator(*args: object, **kwargs: AttrValue) -> object:
        call = record.bind(args, kwargs)
        static = tuple(item for item in call.attrs.items() if item[0] != "out_qinfo")
        # JAX would cut such integers to 32 bits on the way in.
        is_wide = any(dtype_of(x) in ("int64", "uint64") for x in call.inputs)
        run = with_64_bits(program) if is_wide else program
        output = run(call.inputs, call.attrs.get("out_qinfo"), static)
        qinfo = record.output_qinfo(call)
        if qinfo and isinstance(output, tuple):
            return QArray(output[0], qinfo), *output[1:]
        return QArray(output, qinfo) if qinfo else output

    operator.__signature__ = _completed(function, record.signature)  # type: ignore[attr-defined]
    doc = function.__doc__ or record.reference.__doc__ or ""
    return exported(named(operator, record.name, doc))


def exported[F: Callable[..., object]](operator: F) -> F:
    """Lists `operator` in the `__all__` of its module, from which `jaxval.ops` takes it."""
    vars(sys.modules[operator.__module__]).setdefault("__all__", []).append(operator.__name__)
    return operator


def _completed(function: Callable[..., object], reference: inspect.Signature) -> inspect.Signature:
    """The signature of `reference`, annotated as `function` is for the parameters it names."""
    own = inspect.signature(function)
    parameters = [
        each.replace(annotation=own.parameters.get(name, each).annotation)
        for name, each in reference.parameters.items()
    ]
    return own.replace(parameters=parameters)
