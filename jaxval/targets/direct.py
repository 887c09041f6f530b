"""A kernel as a target, and the way of arrays to its device and back."""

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
from jaxval.core.errors import UsageError
from jaxval.core.quantized import HostTensor, QArray, Tensor, on_host, values_of, with_values
from jaxval.targets.device import Device
from jaxval.targets.guards import in_torch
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


def to_device(tensor: HostTensor, device: Device) -> Any:
    """A copy of a NumPy tensor, in the device's library."""
    values: Any = np.array(values_of(tensor), order="C")
    if device.library == "jax":
        values = sys.modules["jax"].device_put(values, device.handle)
    elif device.library == "torch":
        values = in_torch(values).to(device.handle)
    return with_values(tensor, values)


def fetch(output: object) -> Any:
    """Arrays as NumPy ones. Anything else stays, for the verdict to name."""
    if isinstance(output, tuple):
        return tuple(map(fetch, output))
    is_array = hasattr(output, "dtype") and hasattr(output, "__array__")
    return on_host(cast(Tensor, output)) if is_array or isinstance(output, QArray) else output


def copied(output: Any) -> Any:
    """Of an output on the host, since a kernel may write to the same buffer in its next call."""
    if isinstance(output, tuple):
        return tuple(map(copied, output))
    is_array = isinstance(output, np.ndarray | QArray)
    return with_values(output, np.array(values_of(output))) if is_array else output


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
