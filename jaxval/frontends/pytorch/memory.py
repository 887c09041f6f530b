"""What each of PyTorch's storages holds, as a slot of the graph that is being built."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from jaxval.core.dtypes import numpy_dtype
from jaxval.core.quantized import on_host
from jaxval.frontends.primitives import Untranslatable
from jaxval.frontends.pytorch.splicing import Splicer
from jaxval.frontends.pytorch.strides import Layout, in_memory_order, viewed
from jaxval.graph.program import Slot


@dataclass
class _Contents:
    slot: Slot
    layout: Layout
    """How the elements of `slot` fill the storage."""
    varies: bool
    """Whether it depends on an input. If not, the real storage has PyTorch's values for it."""
    views: dict[Layout, Slot] = field(default_factory=dict)


class Memory:
    """A storage that has no contents here is a constant: a parameter, say.

    Args:
        copies: by storage and layout, the constants in NumPy. The traces of a spec share them.
    """

    def __init__(self, splicer: Splicer, copies: WeakIdKeyDictionary) -> None:
        self._splicer, self._builder, self._copies = splicer, splicer.builder, copies
        self._contents, self._new = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._constants: dict[int, tuple[np.ndarray, Slot]] = {}
        self._originals: list[tuple[Tensor, Tensor]] = []

    def varies(self, tensor: Tensor) -> bool:
        contents = self._contents.get(tensor.untyped_storage())
        return bool(contents and contents.varies)

    def is_new(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._new

    def note_new(self, tensor: Tensor) -> None:
        """The spec has made it, so what the spec writes to it can stay."""
        self._new[tensor.untyped_storage()] = True

    def read(self, tensor: Tensor) -> Slot:
        layout, storage = layout_of(tensor), tensor.untyped_storage()
        if not tensor.numel():
            return self._builder.constant(np.zeros(layout.shape, layout.dtype))
        if (contents := self._contents.get(storage)) is None:
            return self._constant(tensor, layout)
        if layout == contents.layout:
            return contents.slot
        if layout not in contents.views:
            whole = self._whole(contents, layout.dtype)
            contents.views[layout] = (
                viewed(self._builder, whole, layout)
                if layout.is_nested
                else self._splicer.one(lambda x, at: x[at], whole, self._addresses(layout))
            )
        return contents.views[layout]

    def create(self, tensor: Tensor, slot: Slot, varies: bool) -> None:
        """Lets a new tensor show `slot`. If its strides leave gaps, those hold zeros."""
        self.note_new(tensor)
        if not (layout := layout_of(tensor)).fills(length := len(flat := _storage_of(tensor))):
            zero = self._builder.constant(np.zeros((), layout.dtype))
            self._write(flat, self._builder.move("broadcast", [zero], (length,), axes=()), varies)
        self._write(tensor, slot, varies)

    def overwrite(self, target: Tensor, source: Tensor) -> None:
        """As `target.copy_(source)`, for tensors of one shape and dtype."""
        storage, varies = target.untyped_storage(), self.varies(source)
        if storage not in self._new:
            self._originals.append((target.data, target.clone()))
        if storage in self._contents or source.untyped_storage() in self._contents:
            self._write(target, self.read(source), varies)
        if not varies:
            target.data.copy_(source)
            self._copies.pop(storage, None)

    def undo(self) -> list[Tensor]:
        """Puts back, and lists, what the spec has overwritten of older tensors."""
        for target, original in reversed(self._originals):
            target.copy_(original)
            self._copies.pop(target.untyped_storage(), None)
        return [target for target, _ in self._originals]

    def _write(self, tensor: Tensor, slot: Slot, varies: bool) -> None:
        """From now on, `tensor` and whatever shares its memory show `slot`."""
        layout, flat = layout_of(tensor), _storage_of(tensor)
        if not tensor.numel():
            return
        if not layout.fills(len(flat)):
            operands = self.read(flat), self._addresses(layout), slot
            slot = self._splicer.one(lambda x, at, new: x.at[at].set(new), *operands)
            layout, varies = layout_of(flat), varies or self.varies(tensor)
        self._contents[tensor.untyped_storage()] = _Contents(slot, layout, varies)

    def _constant(self, tensor: Tensor, layout: Layout) -> Slot:
        copies = self._copies.setdefault(tensor.untyped_storage(), {})
        if layout not in copies:
            copies[layout] = np.array(on_host(tensor.detach()))
        array = copies[layout]
        if id(array) not in self._constants:
            self._constants[id(array)] = array, self._builder.constant(array)
        return self._constants[id(array)][1]

    def _whole(self, contents: _Contents, dtype: np.dtype) -> Slot:
        whole = in_memory_order(self._builder, contents.slot, contents.layout)
        return whole if whole.dtype == dtype else self._splicer.one(lambda x: x.view(dtype), whole)

    def _addresses(self, layout: Layout) -> Slot:
        return self._builder.constant(layout.addresses())


def layout_of(tensor: Tensor) -> Layout:
    shape = tuple(tensor.shape)
    strides = tuple(stride * (size > 1) for size, stride in zip(shape, tensor.stride()))
    return Layout(shape, strides, int(tensor.storage_offset()), dtype_of(tensor.dtype))


def _storage_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def dtype_of(dtype: torch.dtype) -> np.dtype:
    try:
        if not dtype.is_complex:
            return numpy_dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        pass
    raise Untranslatable(f" on {dtype}")
