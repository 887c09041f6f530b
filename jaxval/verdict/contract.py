"""Checks everything about what a kernel returned, apart from its values."""

import numpy as np

from jaxval.core.call import OutputSpec
from jaxval.core.dtypes import element_type
from jaxval.core.errors import Violation
from jaxval.core.quantized import QArray

Arrays = tuple[np.ndarray, ...]


def checked_arrays(output: object, specs: tuple[OutputSpec, ...]) -> Arrays:
    """The plain arrays in `output`, if their number, types, shapes and dtypes are right."""
    outputs = output if isinstance(output, tuple) and len(specs) > 1 else (output,)
    if len(outputs) != len(specs):
        raise Violation("wrong type", f"got {len(outputs)} outputs, expected {len(specs)}")
    return tuple(map(_checked_array, outputs, specs))


def as_returned(outputs: tuple[object, ...]) -> object:
    """Outputs as a kernel returns them: several as a tuple, and a single one bare."""
    return outputs if len(outputs) > 1 else outputs[0]


def _checked_array(output: object, spec: OutputSpec) -> np.ndarray:
    if isinstance(output, np.ndarray):
        array = output
    elif spec.qinfo and isinstance(output, QArray):
        array = output.values
    else:
        raise Violation("wrong type", f"wrong type: got {type(output).__name__}, expected an array")
    if array.shape != spec.shape:
        raise Violation("wrong shape", f"wrong shape: got {array.shape}, expected {spec.shape}")
    if spec.may_be_int64 and array.dtype == np.int64:
        # An index that is too large must stay wrong, and not wrap around to the right one.
        int32 = element_type("int32")
        array = np.asarray(np.clip(array, int32.lowest, int32.highest), np.int32)
    if spec.may_be_bits and array.dtype == np.uint8:
        array = array.view(spec.storage)
    if array.dtype != spec.storage:
        raise Violation("wrong dtype", f"wrong dtype: got {array.dtype}, expected {spec.storage}")
    if isinstance(output, QArray) and output.qinfo != spec.qinfo:
        raise Violation("wrong qinfo", f"wrong qinfo: got {output.qinfo}, expected {spec.qinfo}")
    return array
