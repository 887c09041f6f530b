"""Tells a kernel that does not support a case from one that fails at it.

Both questions are settled by calling the kernel again, never by the words of its exception.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxval.core.call import Call
from jaxval.core.dtypes import is_float
from jaxval.core.errors import KERNEL_ERRORS
from jaxval.core.quantized import Array, HostTensor, QArray, values_of, with_values
from jaxval.core.result import Result
from jaxval.targets.direct import Target, to_device

_BY_VALUE = (
    "it takes other values of the same shapes and attributes. A kernel may decline dtypes, shapes, "
    "attributes and quantizations, but not the values in a tensor"
)


def declined_by_value(error: Result) -> Result:
    return error.with_note(_BY_VALUE)


def takes_other_values(
    run: Callable[[Call], object], declined: Call, accepted: Call | None
) -> bool:
    """Whether the kernel runs on the values of a call that it `accepted`, or on plain ones."""
    donors = [list(map(_plain, declined.inputs))]
    if accepted and accepted.shapes == declined.shapes:
        donors.insert(0, list(map(values_of, accepted.inputs)))
    for values in donors:
        with contextlib.suppress(*KERNEL_ERRORS):
            run(declined.with_inputs(*map(with_values, declined.inputs, values)))
            return True
    return False


def _plain(tensor: HostTensor) -> np.ndarray:
    """Ones, but for masks and integers: an index that is not among its own might not be valid."""
    values = values_of(tensor)
    if isinstance(tensor, QArray) or is_float(values.dtype):
        return np.ones_like(values)
    if values.dtype == bool or not values.size:
        return values
    return np.full_like(values, values.flat[np.argmin(np.abs(values.astype(np.float64)))])


def is_blind_to_codes(target: Target, call: Call) -> bool:
    """Whether the kernel takes a QArray for a plain array, and so has no code for one.

    It then fails in the same way at the same place on an object that holds no codes at all.
    """
    if target.device.library == "jax":
        _register_stand_in()
    handed = [to_device(tensor, target.device) for tensor in call.inputs]
    stand_ins = [_StandIn(x.values) if isinstance(x, QArray) else x for x in handed]
    real, other = (_raised(target, call.with_inputs(*each)) for each in (handed, stand_ins))
    if real is None or other is None or _course(real) != _course(other):
        return False
    if isinstance(real, AttributeError) and isinstance(real.obj, QArray):
        # A misspelt attribute is missing from both too. It must be one that a plain array has.
        return hasattr(real.obj.values, real.name or "")
    # An error about the argument's type names that type, so its two messages differ.
    return str(real) != str(other)


@dataclass(frozen=True, eq=False)
class _StandIn:
    """All that a QArray has in common with an array."""

    _codes: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._codes.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        raise TypeError("this is not a plain array")


@functools.cache
def _register_stand_in() -> None:
    sys.modules["jax"].tree_util.register_dataclass(_StandIn, ["_codes"], [])


def _raised(target: Target, call: Call) -> BaseException | None:
    try:
        with np.errstate(all="ignore"):
            target.invoke(call)
    except KERNEL_ERRORS as error:
        return error
    return None


def _course(error: BaseException) -> tuple[type, list[tuple[str, int]]]:
    """The type of an exception and the lines that led to it, without those of the two classes."""
    steps = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    own = (__file__, sys.modules[QArray.__module__].__file__)
    return type(error), [step for step in steps if step[0] not in own]
