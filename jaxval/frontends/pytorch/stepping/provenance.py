"""Notices values that no ATen operator has computed: those of Triton, an extension or NumPy."""

import gc
import weakref
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from jaxval.frontends.pytorch.stepping.tensors import has_memory, stored_bytes, values

_WRITTEN = "memory that was written outside of ATen's operators"
_BROUGHT_BACK = "values that left PyTorch and came back"
_HANDED_OUT = "memory that was handed to code outside of PyTorch"
_UNSEEN = "a tensor that was made out of sight, in another thread or by an extension"
_BLOCK = 2**16
"""In bytes. A step on a slice of a large storage checks only the blocks that it reaches."""
# In every float type it makes a harmless number, which no kernel would leave throughout a tensor.
_UNWRITTEN = 0x3B


@dataclass
class _Storage:
    is_new: bool
    """Whether the model has made it in this run."""
    is_parameter: bool = False
    checksums: dict[int, int] = field(default_factory=dict)
    """By block."""


class Provenance:
    """Keeps a checksum of all memory that an operator has read or written.

    Args:
        held: the tensors that the model and its arguments hold before it runs.
        report: is told of each computation that was not seen.
    """

    def __init__(self, held: Iterable[Tensor], report: Callable[[str], None]) -> None:
        self._storages, self._report = WeakIdKeyDictionary(), report
        self._floats_have_left = self._numbers_have_left = False
        self._strangers: list[weakref.ref[torch.UntypedStorage]] = []
        """What no operator has made, and the model was not known to hold."""
        self.has_updated = False
        """Whether an operator has written to a tensor that is older than the run."""
        for tensor in filter(has_memory, held):
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            self._storages[tensor.untyped_storage()] = _Storage(False, is_parameter)
            if not is_parameter:
                self.check(tensor)

    def check(self, tensor: Tensor) -> None:
        """The tensor is read, so it must be as the last operator left it."""
        if not has_memory(tensor):
            return
        if tensor.untyped_storage() not in self._storages:
            self.arrives(tensor, is_new=False)
            self._strangers += [weakref.ref(tensor.untyped_storage())] * (tensor.numel() > 1)
        if self._renewed(tensor):
            self._report(_WRITTEN)

    def arrives(self, tensor: Tensor, is_new: bool) -> None:
        """It comes from outside. That makes it a constant, unless values have left before."""
        if self._floats_have_left or (self._numbers_have_left and tensor.numel() > 1):
            self._report(_BROUGHT_BACK)
        self._storages.setdefault(tensor.untyped_storage(), _Storage(is_new))

    def wrote(self, tensor: Tensor, is_new: bool) -> None:
        if has_memory(tensor):
            is_new = self._storages.setdefault(tensor.untyped_storage(), _Storage(is_new)).is_new
            self._renewed(tensor)
        self.has_updated |= not is_new

    def allocated(self, tensor: Tensor) -> None:
        """Memory that is used again may hold the very values that a kernel is about to write."""
        if has_memory(tensor):
            stored_bytes(tensor.untyped_storage()).fill_(_UNWRITTEN)
        self.wrote(tensor, is_new=True)

    def reshaped(self, tensor: Tensor, has_moved: bool) -> None:
        """In place. One that `has_moved` may have a storage of another size."""
        if has_memory(tensor):
            storage = self._storages.setdefault(tensor.untyped_storage(), _Storage(is_new=False))
            self.has_updated |= not storage.is_new
            if has_moved:
                storage.checksums.clear()

    def gave_a_number(self) -> None:
        self._numbers_have_left = True

    def exported(self, tensor: Tensor, how: str) -> None:
        self.check(tensor)
        storage = self._storages.get(tensor.untyped_storage()) if has_memory(tensor) else None
        if how == "data_ptr" and storage and storage.is_new:
            self._report(_HANDED_OUT)
        self._floats_have_left |= tensor.is_floating_point()
        self._numbers_have_left = True

    def finish(self, returned: Iterable[Tensor], has_state: bool) -> None:
        """A constant outlives the run, unless the model `has_state`, and is not what it returns."""
        outputs = [y for y in returned if has_memory(y)]
        for tensor in outputs:
            self.check(tensor)
        if self._strangers:
            gc.collect()  # the judge's cycles may still hold one
        gone = [None] * (not has_state) + [y.untyped_storage() for y in outputs]
        if any(stranger() is each for stranger in self._strangers for each in gone):
            self._report(_UNSEEN)
        # Parameters are large, so they are checked only when they are read.
        for storage, known in list(self._storages.items()):
            if known.checksums and not known.is_parameter:
                self.check(stored_bytes(storage))

    def _renewed(self, tensor: Tensor) -> bool:
        """Takes its checksums again, and tells whether any has changed."""
        if not tensor.numel():
            return False
        memory = tensor.untyped_storage()
        storage, data = self._storages[memory], stored_bytes(memory)
        start = int(tensor.storage_offset())
        end = start + 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
        blocks = range(start * tensor.itemsize // _BLOCK, -(-end * tensor.itemsize // _BLOCK))
        reached = values(data[blocks.start * _BLOCK : blocks.stop * _BLOCK])
        new = {b: zlib.crc32(reached[i * _BLOCK :][:_BLOCK].data) for i, b in enumerate(blocks)}
        has_changed = any(storage.checksums.get(block, crc) != crc for block, crc in new.items())
        storage.checksums |= new
        return has_changed
