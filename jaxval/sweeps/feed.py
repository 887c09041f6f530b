"""Calls the kernel on long runs of inputs, which stay on the device where they can."""

import sys
from typing import Any

import jax
import numpy as np

from jaxval.core.call import Call, OutputSpec
from jaxval.core.errors import KERNEL_ERRORS
from jaxval.core.quantized import Array, dtype_of
from jaxval.sweeps.domain import Domain, on_values
from jaxval.sweeps.screen import device_inputs
from jaxval.targets.direct import Target, call_directly, fetch
from jaxval.verdict.contract import checked_arrays


class KernelFailed(Exception):
    """The kernel raised `__cause__`, or broke its contract."""


def host_outputs(target: Target, call: Call) -> np.ndarray:
    try:
        output = call_directly(target, call)
        # A kernel may hand back the same buffer on every call.
        return checked_arrays(output, target.operator.output_specs(call))[0].copy()
    except KERNEL_ERRORS as error:
        raise KernelFailed from error


def screening_device(target: Target) -> jax.Device:
    """The JAX device nearest to the kernel's outputs."""
    if target.device.library == "jax":
        return target.device.handle
    is_beside = target.device.platform == jax.default_backend() == "gpu"
    return jax.devices("gpu" if is_beside else "cpu")[0]


def device_outputs(
    target: Target, template: Call, domain: Domain, start: int, count: int
) -> jax.Array:
    """The outputs for `count` inputs from number `start`, on the screening device."""
    device = screening_device(target)
    with jax.default_device(device):
        inputs = _inputs(target, domain, start, count)
        try:
            with np.errstate(all="ignore"):
                output = target.invoke(on_values(template, inputs))
            if not _is_array_like(output, count, domain.dtype):
                checked_arrays(fetch(output), (OutputSpec((count,), domain.dtype),))
            return _as_jax(output, device).block_until_ready()
        except KERNEL_ERRORS as error:
            raise KernelFailed from error


def _inputs(target: Target, domain: Domain, start: int, count: int) -> Array:
    library = target.device.library
    if library == "numpy":
        return domain.run(start, count)
    if library == "jax":
        return device_inputs(domain, count, np.uint32(start))
    torch = sys.modules["torch"]
    numbers = torch.arange(start, start + count, device=target.device.handle)
    return (numbers * domain.stride).to(torch.int32).view(getattr(torch, domain.dtype))


def _is_array_like(output: Array, count: int, dtype: str) -> bool:
    return tuple(getattr(output, "shape", ())) == (count,) and dtype_of(output) == dtype


def _as_jax(output: Any, device: jax.Device) -> jax.Array:
    """Other libraries' arrays are copied, since the kernel may reuse them."""
    if isinstance(output, jax.Array):
        return jax.device_put(output, device)
    if getattr(output, "is_cuda", False) and device.platform == "gpu":
        return jax.dlpack.from_dlpack(output.detach().contiguous().clone())
    return jax.device_put(np.array(fetch(output)), device)
