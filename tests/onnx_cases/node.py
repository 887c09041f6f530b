"""One ONNX case, and the call that stands for it."""

from typing import NamedTuple

import numpy as np

from jaxval import QArray, QuantInfo, catalog
from jaxval.core.dtypes import CODE_TYPES, DTYPES, FLOATS
from jaxval.core.quantized import dtype_of

CODES = {storage: name for name, storage in CODE_TYPES.items()}


class Lacking(Exception):
    """The case needs an attribute, a dtype or a rank that the catalogue does not have."""


def needs(condition, what):
    if condition:
        raise Lacking(what)


class Translation(NamedTuple):
    op: str
    inputs: tuple
    attrs: dict
    expected: tuple = ()
    rtol: float = 0.0
    atol: float = 0.0


def call(op, *inputs, **attrs):
    """Optional inputs that a case leaves out are dropped."""
    return Translation(op, tuple(x for x in inputs if x is not None), attrs)


def as_codes(x):
    """8-bit integers are codes of scale 1, for an operator that only selects or compares."""
    return QArray(x, QuantInfo(1.0)) if x.dtype.name in CODES else x


def ints(tensor):
    return None if tensor is None else tensor.tolist()


class Node:
    """A translator takes it and the inputs, and reads every attribute. It may rewrite `outputs`."""

    def __init__(self, case):
        from onnx import TensorProto, helper, numpy_helper

        def array(x):
            return numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x)

        (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
        present = map(array, inputs)
        self._case = case
        self._inputs = [next(present) if name else None for name in node.input]
        self._unread = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        self.outputs = list(map(array, outputs))

    def take(self, name, default=None):
        value = self._unread.pop(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def flag(self, name, default=False):
        return bool(self.take(name, default))

    def translated(self, translator):
        translation = translator(self, *self._inputs)
        needs(self._unread, f"attribute {min(self._unread, default='')}")
        operator = catalog.lookup(translation.op)
        dtypes = [dtype_of(x) for x in translation.inputs]
        lead = next((dtype for dtype in dtypes if dtype != "bool"), "bool")
        for dtype in dtypes:
            require_dtype(dtype, DTYPES + operator.unlisted_dtypes)
        require_dtype(lead, operator.all_dtypes + operator.unlisted_dtypes)
        specs = operator.output_specs(operator.bind(translation.inputs, translation.attrs))
        # Indices are int64 in ONNX. Outputs past the operator's own, as a norm's mean, are left.
        expected = [
            y.astype(np.int32) if (y.dtype, spec.dtype) == (np.int64, "int32") else y
            for y, spec in zip(self.outputs, specs)
        ]
        return translation._replace(
            expected=tuple(expected), rtol=self._case.rtol, atol=self._case.atol
        )


def require_dtype(dtype, valid):
    if dtype not in valid:
        is_narrow = "float" in dtype and dtype not in (*FLOATS, "float64")
        is_integer = "int" in dtype
        name = "float8 and float4" if is_narrow else "other integers" if is_integer else dtype
        raise Lacking(f"dtype: {'strings' if name == 'object_' else name}")
