"""Calls a kernel on one really large tensor, made on the device by repeating a case's rows."""

import math
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil

from jaxval.catalog.rows import repeatable_inputs
from jaxval.core.call import Call
from jaxval.core.quantized import values_of, with_values
from jaxval.targets.device import Device
from jaxval.targets.direct import Target, copied, fetch, to_device
from jaxval.targets.guards import as_list
from jaxval.targets.handing import release_memory

_PAST_THE_LIMIT = 1.02
_EVENLY_SPACED = 16
# Only NumPy tells what a kernel allocates. Any other is taken to need this much for each element.
_CPU_BYTES, _GPU_COPIES = 32, 2
_MOST_CPU_SECONDS, _TRIAL_SHARE = 20, 64


class Giant(NamedTuple):
    elements: int
    """Of its largest tensor."""
    samples: list[tuple[int, object]]
    """The first row of some of the repeats, with their output on the host."""


def giants(
    target: Target, call: Call, run: Callable[..., Any], limits: Sequence[int]
) -> Iterator[Giant]:
    """One past the first limit, which shows what the kernel needs, then the largest that fits."""
    positions, specs = repeatable_inputs(target.operator, call), target.operator.output_specs(call)
    inputs, device = target.interface.widened(call.inputs), target.device
    tensors = [(values_of(inputs[i]).size, values_of(inputs[i]).itemsize) for i in positions]
    tensors += [(math.prod(spec.shape), spec.storage.itemsize) for spec in specs]
    period = max(size for size, _ in tensors)

    @np.errstate(all="ignore")
    def called(repeats: int) -> Giant:
        arrays = [to_device(values_of(x), device) for x in inputs]
        for i in positions:
            arrays[i] = _repeated(arrays[i], repeats, device)
        outputs, rows = as_list(run(*arrays)), specs[0].shape[0]
        starts = [rows * index for index in _sampled(repeats, tensors, limits)]
        return Giant(period * repeats, [(at, _rows(outputs, at, rows)) for at in starts])

    if not positions:
        return
    first, *larger = (math.ceil(limit * _PAST_THE_LIMIT / period) for limit in limits)
    try:
        if device.library == "numpy":  # it may loop in Python
            _, seconds, _ = _measured(lambda: called(math.ceil(first / _TRIAL_SHARE)))
            if seconds * _TRIAL_SHARE > _MOST_CPU_SECONDS:
                raise TimeoutError
        if not larger:
            yield called(first)
            return
        giant, seconds, traced = _measured(lambda: called(first))
        yield giant
        each: float
        if device.platform != "cpu":
            each, seconds = _GPU_COPIES * sum(size * width for size, width in tensors), 0
        elif device.library == "numpy":
            each = traced / first
        else:
            each = _CPU_BYTES * sum(size for size, _ in tensors)
        most = min(_free_bytes(device) / each, first * _MOST_CPU_SECONDS / max(seconds, 1e-9))
        if fitting := [repeats for repeats in larger if repeats <= most]:
            yield called(fitting[-1])
    finally:
        release_memory(target)


def _measured(work: Callable[[], Giant]) -> tuple[Giant, float, int]:
    """With the seconds that it took, and the most bytes that NumPy held meanwhile."""
    was_tracing, started = tracemalloc.is_tracing(), time.monotonic()
    tracemalloc.start()
    try:
        return work(), time.monotonic() - started, tracemalloc.get_traced_memory()[1]
    finally:
        if not was_tracing:
            tracemalloc.stop()


def _free_bytes(device: Device) -> float:
    """A fifth is left for what else runs."""
    if device.platform == "cpu":
        free = psutil.virtual_memory().available
    elif device.library == "torch":
        free = sys.modules["torch"].cuda.mem_get_info()[0]
    else:
        stats = (device.handle and device.handle.memory_stats()) or {}
        free = stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0)
    return 0.8 * free


def _repeated(array: Any, repeats: int, device: Device) -> Any:
    tile = sys.modules["jax.numpy" if device.library == "jax" else device.library].tile
    return tile(array, (repeats, *[1] * (array.ndim - 1)))


def _sampled(repeats: int, tensors: Sequence[tuple[int, int]], limits: Sequence[int]) -> list[int]:
    """All along the tensor, and on both sides of each limit, in elements and in bytes."""
    chosen = set(np.linspace(0, repeats - 1, _EVENLY_SPACED).astype(int).tolist())
    for size, width in tensors:
        crossings = (limit // (size * unit) for limit in limits for unit in (1, width))
        chosen.update(index + after for index in crossings for after in (0, 1))
    return sorted(index for index in chosen if index < repeats)


def _rows(outputs: list[Any], start: int, count: int) -> object:
    """Copies, which do not keep the whole alive."""
    parts = tuple(with_values(y, values_of(y)[start : start + count]) for y in outputs)
    return copied(fetch(parts if len(parts) > 1 else parts[0]))
