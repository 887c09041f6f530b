"""The two ways through a domain: all in NumPy, or screened on the device first."""

import collections
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxval.bounds.model import Model
from jaxval.core.call import Call, OutputSpec
from jaxval.core.errors import KERNEL_ERRORS
from jaxval.core.quantized import Array, dtype_of
from jaxval.runner.machine import usable_cores
from jaxval.sweeps.domain import Domain, on_values
from jaxval.sweeps.measure import Measured, SweepTally
from jaxval.sweeps.screen import (
    Blocks,
    Function,
    cleared,
    device_inputs,
    float64_function,
    make_screen,
)
from jaxval.targets.device import Device
from jaxval.targets.direct import Target, fetch
from jaxval.targets.handing import call_directly
from jaxval.verdict.contract import checked_arrays

Piece = Callable[[], SweepTally]
"""A part of NumPy's work, which any thread may do."""

_BLOCK_SPAN = 2**14
"""Bit patterns in a block: 1/512 of a binade, over which a bound changes little."""
_SHORTEST_BLOCK = 64
_RUN = {"cpu": 2**20, "gpu": 2**26}
"""How many inputs the kernel gets in one call."""
_NUMPY_PIECE = 2**16
_BLOCKS_COUNTED = 256
"""The failures in so many failing blocks are counted. The verdict needs only one."""


class KernelFailed(Exception):
    """The kernel raised `__cause__`, or broke its contract."""


@dataclass
class Pass:
    """One kernel on one domain, under the attributes and quantization of `template`."""

    target: Target
    template: Call
    domain: Domain
    model: Model
    seed: int
    _failing_blocks: int = 0

    def tallies(self, may_screen: bool) -> Iterator[SweepTally]:
        """The kernel runs in the calling thread, and NumPy beside it on every core."""
        block = _BLOCK_SPAN >> (self.domain.stride - 1).bit_length()
        is_worthwhile = self.domain.element.bits == 32 and block >= _SHORTEST_BLOCK
        function = None
        if may_screen and is_worthwhile:
            function = float64_function(self.target.operator, self.template)
        return _side_by_side(self._screened(function, block) if function else self._unscreened())

    def measured(self, inputs: np.ndarray, outputs: np.ndarray) -> Measured:
        return Measured(self.target.operator, on_values(self.template, inputs), outputs, self.model)

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        call = on_values(self.template, inputs)
        try:
            output = call_directly(self.target, call)
            # A kernel may hand back the same buffer on every call.
            return checked_arrays(output, self.target.operator.output_specs(call))[0].copy()
        except KERNEL_ERRORS as error:
            raise KernelFailed from error

    def _device_outputs(self, device: jax.Device, start: int, count: int) -> jax.Array:
        """The outputs for `count` inputs from number `start`, kept on the device if they can be."""
        dtype = self.domain.dtype
        with jax.default_device(device):
            call = on_values(self.template, self._device_inputs(start, count))
            try:
                with np.errstate(all="ignore"):
                    output = self.target.invoke(call)
                if tuple(getattr(output, "shape", ())) != (count,) or dtype_of(output) != dtype:
                    checked_arrays(fetch(output), (OutputSpec((count,), dtype),))
                return _as_jax(output, device).block_until_ready()
            except KERNEL_ERRORS as error:
                raise KernelFailed from error

    def _device_inputs(self, start: int, count: int) -> Array:
        domain, device = self.domain, self.target.device
        if device.library == "numpy":
            return domain.run(start, count)
        if device.library == "jax":
            return device_inputs(domain, count, np.uint32(start))
        torch = sys.modules["torch"]
        numbers = torch.arange(start, start + count, device=device.handle)
        return (numbers * domain.stride).to(torch.int32).view(getattr(torch, domain.dtype))

    def _unscreened(self) -> Iterator[Piece]:
        size = self.domain.size
        count = min(_RUN["cpu"], 1 << (size - 1).bit_length())
        for start in range(0, size, count):
            inputs = self.domain.run(start, count)
            yield from self._counting(inputs[: size - start], self.outputs(inputs)[: size - start])

    def _screened(self, function: Function, block: int) -> Iterator[Piece]:
        domain, rng = self.domain, np.random.default_rng(self.seed % 2**64)
        one = np.ones(1, domain.storage)
        signed_zero = self.measured(one, one).enclosure.signed_zero
        screen = make_screen(function, domain, block, self.model.subnormals == "any", signed_zero)
        device = _nearest_jax_device(self.target.device)
        count = min(_RUN.get(device.platform, _RUN["cpu"]), 1 << (domain.size - 1).bit_length())
        for start in range(0, domain.size, count):
            outputs = self._device_outputs(device, start, count)
            random = rng.integers(block, size=count // block, dtype=np.uint32)
            blocks = screen(np.uint32(start), outputs, random)
            yield from self._confirming(blocks, start, block, outputs)

    def _confirming(
        self, blocks: Blocks, start: int, block: int, outputs: jax.Array
    ) -> Iterator[Piece]:
        """Judges the samples of a run's blocks, then every input of those left in doubt."""
        size = self.domain.size
        firsts = start + block * np.arange(len(blocks.score))
        numbers = firsts[:, None] + blocks.columns
        # The last run wraps around, to inputs that are no part of the sweep.
        whole = int(np.count_nonzero(firsts + block <= size))
        is_doubtful = firsts < size
        if whole:
            inside = Blocks(*(each[:whole] for each in blocks))
            tally, is_doubtful[:whole] = self._sampled(inside, numbers[:whole], block)
            yield lambda: tally
        doubtful = np.flatnonzero(is_doubtful)
        for rows, fetched in _fetched_rows(outputs, block, doubtful):
            numbers = (firsts[rows, None] + np.arange(block)).reshape(-1)
            numbers = numbers[numbers < size]
            yield from self._counting(self.domain.at(numbers), fetched[: len(numbers)])

    def _sampled(
        self, blocks: Blocks, numbers: np.ndarray, block: int
    ) -> tuple[SweepTally, np.ndarray]:
        """The tally of the blocks that their samples settle, and a mask of the others."""
        samples = self.measured(self.domain.at(numbers.reshape(-1)), blocks.outputs.reshape(-1))
        is_failing = samples.is_wrong.reshape(numbers.shape).any(1)
        is_uncounted = is_failing & (self._failing_blocks + is_failing.cumsum() > _BLOCKS_COUNTED)
        self._failing_blocks += int(is_failing.sum())
        is_settled = cleared(blocks, samples) | is_uncounted
        tally = SweepTally(
            tried=block * int(is_settled.sum()),
            nearest=int(blocks.nearest[is_settled].sum()),
            flushed=int(blocks.flushed[is_settled].sum()),
            wrong=int(is_uncounted.sum()),
            uncounted=block * int(is_uncounted.sum()),
        )
        tally.note(samples)
        return tally, ~is_settled

    def _counting(self, inputs: np.ndarray, outputs: np.ndarray) -> Iterator[Piece]:
        def count(part: slice) -> SweepTally:
            tally = SweepTally()
            tally.count(self.measured(inputs[part], outputs[part]))
            return tally

        for start in range(0, len(inputs), _NUMPY_PIECE):
            yield functools.partial(count, slice(start, start + _NUMPY_PIECE))


def _nearest_jax_device(device: Device) -> jax.Device:
    if device.library == "jax":
        return device.handle
    is_beside = device.platform == jax.default_backend() == "gpu"
    return jax.devices("gpu" if is_beside else "cpu")[0]


def _fetched_rows(
    outputs: jax.Array, block: int, rows: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some blocks of `outputs` on the host, in batches of one size so that they compile once."""
    batch = _RUN["cpu"] // block
    for start in range(0, len(rows), batch):
        chosen = rows[start : start + batch]
        fetched = _take_rows(outputs, np.resize(chosen, batch).astype(np.int32), block)
        yield chosen, np.asarray(fetched).reshape(-1)


@functools.partial(jax.jit, static_argnums=2)
def _take_rows(outputs: jax.Array, rows: jax.Array, block: int) -> jax.Array:
    return outputs.reshape(-1, block)[rows]


def _side_by_side(pieces: Iterable[Piece]) -> Iterator[SweepTally]:
    threads = usable_cores()
    with ThreadPoolExecutor(threads) as pool:
        running: collections.deque[Future[SweepTally]] = collections.deque()
        for piece in pieces:
            running.append(pool.submit(piece))
            while running and (len(running) > 2 * threads or running[0].done()):
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _as_jax(output: Any, device: jax.Device) -> jax.Array:
    """Other libraries' arrays are copied, since the kernel may reuse them."""
    if isinstance(output, jax.Array):
        return jax.device_put(output, device)
    if getattr(output, "is_cuda", False) and device.platform == "gpu":
        return jax.dlpack.from_dlpack(output.detach().contiguous().clone())
    return jax.device_put(np.array(fetch(output)), device)
