"""The inputs of a sweep, in the order of their bit patterns."""

from dataclasses import dataclass

import numpy as np

from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.dtypes import ElementType, element_type
from jaxval.core.quantized import Array, values_of, with_values


@dataclass(frozen=True)
class Domain:
    """Input number i has the bit pattern i * stride, wrapped to the width of the dtype."""

    dtype: str
    stride: int = 1

    @property
    def element(self) -> ElementType:
        return element_type(self.dtype)

    @property
    def storage(self) -> np.dtype:
        return self.element.storage

    @property
    def size(self) -> int:
        return len(range(0, 2**self.element.bits, self.stride))

    def at(self, numbers: np.ndarray) -> np.ndarray:
        bits = numbers.astype(np.uint32, copy=False) * np.uint32(self.stride)
        return bits.astype(f"u{self.storage.itemsize}", copy=False).view(self.storage)

    def run(self, start: int, count: int) -> np.ndarray:
        return self.at(np.arange(count, dtype=np.uint32) + np.uint32(start))

    def special_values(self) -> np.ndarray:
        format, low, high = self.element.format, self.element.lowest, self.element.highest
        if format is None:
            return np.unique([low, max(low, -1), 0, 1, high]).astype(self.storage)
        sizes = np.array([0, format.smallest, format.tiny, 1, format.max, np.inf])
        return np.append(np.stack([sizes, -sizes], 1), np.nan).astype(self.storage)


def on_values(template: Call, values: Array) -> Call:
    """The call `template`, on other values under the same quantization."""
    return template.with_inputs(with_values(template.inputs[0], values))


def is_elementwise(operator: Operator, template: Call) -> bool:
    """Whether the reference gives for a vector what it gives for each element alone."""
    # Unsorted and all different, so that a scan, a sort or a reduction changes them.
    x = np.array([3, 1, 4, 0, 5, 9, 2, 6]).astype(values_of(template.inputs[0]).dtype)

    def results(values: np.ndarray) -> np.ndarray:
        call = on_values(template, values)
        operator.check(call.shapes, call.attrs)
        (spec,) = operator.output_specs(call)
        return operator.real_result(call).astype(np.float64).reshape(spec.shape)

    try:
        together, apart = results(x), np.concatenate([results(each) for each in x[:, None]])
    except ValueError:
        return False
    is_alike = together.shape == apart.shape == x.shape
    return is_alike and np.allclose(together, apart, rtol=1e-12, atol=0, equal_nan=True)
