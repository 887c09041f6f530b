"""The arguments of one call of an operator, and the description of what it returns."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxval.core.attributes import Attrs, AttrValue
from jaxval.core.dtypes import element_type
from jaxval.core.encoding import JsonObject
from jaxval.core.quantized import Affine, QuantInfo, Tensor, dtype_of

Shape = tuple[int, ...]
Shapes = tuple[Shape, ...]


@dataclass(frozen=True)
class Call:
    """Arrays by position, and every attribute by name, defaults included."""

    inputs: tuple[Any, ...]
    """Only the operator knows which of them are QArrays, and whether they are on the host."""
    attrs: Attrs

    @functools.cached_property
    def shapes(self) -> Shapes:
        return tuple(tuple(tensor.shape) for tensor in self.inputs)

    @functools.cached_property
    def lead(self) -> Any:
        """The input that gives the call its dtype and quantization: the first that is no mask."""
        return next((x for x in self.inputs if dtype_of(x) != "bool"), self.inputs[0])

    @functools.cached_property
    def dtype(self) -> str:
        return dtype_of(self.lead)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    def with_inputs(self, *inputs: Tensor) -> "Call":
        return Call(inputs, self.attrs)

    def with_attrs(self, **changes: AttrValue) -> "Call":
        return Call(self.inputs, self.attrs | changes)


class Attachment(NamedTuple):
    """What a saved case needs in order to be judged, if its operator is in no catalogue."""

    header: JsonObject
    arrays: dict[str, np.ndarray]


class OutputSpec(NamedTuple):
    """What one output of a call must be, apart from its values."""

    shape: Shape
    dtype: str
    qinfo: QuantInfo | None = None
    axis: int = -1
    """The axis along which a per-channel `qinfo` runs."""
    may_be_int64: bool = False
    """Whether an int32 output may come as int64, as PyTorch's and NumPy's indices do."""
    name: str = ""
    """What a report calls it, if there are several: `the gradient of x`."""
    axes: tuple[str, ...] = ()
    """The name of each axis. An axis without one has an empty string."""
    may_be_bits: bool = False
    """Whether a narrow float may come as uint8 bit patterns, one element to a byte."""

    @property
    def affine(self) -> Affine:
        return self.qinfo.along(self.axis, len(self.shape)) if self.qinfo else Affine(1.0, 0)

    @property
    def storage(self) -> np.dtype:
        return element_type(self.dtype).storage
