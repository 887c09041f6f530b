"""A kernel as a target, and the plain way to call it: on arrays of its own library."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from jaxval import catalog
from jaxval.catalog import Operator
from jaxval.catalog.record.computation import Computation
from jaxval.core.attributes import AttrValue
from jaxval.core.call import Call
from jaxval.core.errors import UsageError, Violation
from jaxval.core.quantized import Array, HostTensor, QArray, Tensor, on_host, values_of, with_values
from jaxval.targets.device import Device
from jaxval.targets.interface import Interface
from jaxval.targets.naming import Kernel

_NO_LIMIT = 2**20


@dataclass(frozen=True)
class Target:
    """A kernel, with the operator that it stands for and the device that it runs on."""

    operator: Operator
    kernel: Kernel
    interface: Interface
    device: Device

    def invoke(self, call: Call, **replaced: AttrValue) -> Any:
        with no_skipping(), compiling_every_shape():
            return self.interface.invoke(self.kernel, self.operator, call, **replaced)


@contextlib.contextmanager
def no_skipping() -> Iterator[None]:
    """A kernel that skipped its test would end it green, whatever had failed before."""
    pytest = sys.modules.get("pytest")
    ways_out = (pytest.skip.Exception, pytest.xfail.Exception) if pytest else ()
    try:
        yield
    except ways_out as error:
        raise RuntimeError("a kernel cannot skip its test: skip it outside") from error


def call_directly(target: Target, call: Call, in_place: bool = False) -> Any:
    """The kernel's output on the host. It gets copies, so `call` stays as it is."""
    inputs = target.interface.widened(call.inputs)
    handed = [to_device(tensor, target.device) for tensor in inputs]
    with np.errstate(all="ignore"):
        returned = target.invoke(call.with_inputs(*handed))
    output = fetch(returned)
    if in_place and _address(values_of(returned)) != _address(values_of(handed[0])):
        raise Violation("not in place", "the output does not lie in the first input's buffer")
    for i in range(1 if in_place else 0, len(handed)):
        if _was_changed(values_of(handed[i]), values_of(inputs[i])):
            detail = f"the kernel changed or gave away its input {target.operator.input_name(i)}"
            raise Violation("changed its input", detail)
    return output


def to_device(tensor: HostTensor, device: Device) -> Any:
    """A copy of a NumPy tensor, in the device's library."""
    values: Any = np.array(values_of(tensor), order="C")
    if device.library == "jax":
        values = sys.modules["jax"].device_put(values, device.handle)
    elif device.library == "torch":
        torch = sys.modules["torch"]
        # PyTorch does not know NumPy's bfloat16 and float8, so the bits travel as integers.
        bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
        values = bits.view(getattr(torch, values.dtype.name)).to(device.handle)
    return with_values(tensor, values)


def fetch(output: object) -> Any:
    """Arrays as NumPy ones. Anything else stays, for the verdict to name."""
    if isinstance(output, tuple):
        return tuple(map(fetch, output))
    is_array = hasattr(output, "dtype") and hasattr(output, "__array__")
    return on_host(cast(Tensor, output)) if is_array or isinstance(output, QArray) else output


def _was_changed(handed: Array, original: np.ndarray) -> bool:
    if hasattr(handed, "is_deleted"):  # a JAX array cannot be changed, but it can be donated
        return handed.is_deleted()
    now, bits = on_host(handed), f"u{original.itemsize}"
    return now.dtype != original.dtype or not np.array_equal(now.view(bits), original.view(bits))


def _address(array: object) -> int | None:
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return array.data_ptr() if hasattr(array, "data_ptr") else None


def compiling_every_shape() -> contextlib.AbstractContextManager[object]:
    """Keeps `torch.compile` from running the original function in place of the compiled one.

    By default it goes eager after 8 recompiles, and after an error if those are suppressed.
    """
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is None:
        return contextlib.nullcontext()
    limits = ("recompile_limit", "accumulated_recompile_limit")
    if not hasattr(dynamo.config, limits[0]):  # before PyTorch 2.7
        limits = ("cache_size_limit", "accumulated_cache_size_limit")
    return dynamo.config.patch(**dict.fromkeys(limits, _NO_LIMIT), suppress_errors=False)


def forget_compiled() -> None:
    """Otherwise a function that has reached the limit earlier in this process stays eager."""
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()


def own_kernel(operator: Computation, suffix: str = "") -> Kernel:
    """What is tested if no kernel is named. `suffix` picks a variant, such as `_runtime`."""
    if operator.implementation and not suffix:
        return operator.implementation
    if catalog.is_chain(operator.name):
        return _fused(operator.name)
    from jaxval import ops  # it loads JAX

    found = getattr(ops, operator.name + suffix, None)
    if not callable(found):  # a submodule may have its name
        raise UsageError(f"{operator.name} has no implementation of its own: name a kernel")
    return found


@functools.cache
def _fused(name: str) -> Kernel:
    from jaxval.catalog.fusion import Chain

    return Chain(name).composed(own_kernel)
