"""Traces a PyTorch spec, and notes what it updates."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from jaxval.core.errors import require
from jaxval.core.grounds import listing
from jaxval.frontends.fronts import Flat
from jaxval.frontends.holdings import Holdings
from jaxval.frontends.pytorch.functions import Interceptor, without_fused_kernels
from jaxval.frontends.pytorch.memory import Memory
from jaxval.frontends.pytorch.recording import Recorder
from jaxval.frontends.pytorch.running import RealSpec, plainly
from jaxval.frontends.pytorch.splicing import Splicer
from jaxval.graph.program import Graph, Slot

_OUT_OF_REACH = "a tensor that jaxval cannot find. Make it a parameter or a buffer of the module"


@dataclass
class TorchFront:
    holdings: Holdings
    device: str | None
    """Where the spec's inputs lie, if anything says so."""
    narrows: bool
    int64_inputs: Collection[int]
    """The inputs that are int32 outside the spec, as they are for a JAX kernel."""
    gradients: bool
    trusts_constants: bool = True
    """If not, masks and indices that depend on no input are trusted only within a formula."""
    library: str = "PyTorch"
    written_inputs: set[int] = field(default_factory=set)
    written_state: set[str] = field(default_factory=set)
    """The inputs, and what the spec holds, that it has been seen to update."""
    is_settled: bool = False
    """Whether it is too late to learn of another input that is written."""
    _copies: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    _known: dict[str, Graph] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_copies": None, "_known": {}}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _copies=WeakIdKeyDictionary())

    @property
    def parameters(self) -> tuple[str, ...]:
        """Those whose gradients are judged. A JAX kernel shows none."""
        return tuple(self.holdings.parameters) if self.gradients and not self.narrows else ()

    def left_out(self) -> Iterator[str]:
        if self.written_state:
            yield f"the new values of {listing(sorted(self.written_state))}"
        if self.gradients and self.narrows and self.holdings.parameters:
            yield "the gradients of the spec's parameters, which a JAX kernel does not show"

    def trace(self, flat: Flat, structs: Sequence[jax.ShapeDtypeStruct]) -> Graph:
        splicer = Splicer(self._known)
        memory = Memory(splicer, self._copies)
        slots = [splicer.builder.slot(x.shape, np.dtype(x.dtype)) for x in structs]
        with plainly(), self.holdings.kept(values=False) as rebound:
            inputs = [self._input(i, slot, splicer, memory) for i, slot in enumerate(slots)]
            before = list(map(memory.read, inputs))
            try:
                returned = self._recorded(flat, inputs, splicer, memory)
                outputs = [self._narrowed(memory.read(y), splicer) for y in returned]
                after = list(map(memory.read, inputs))
            finally:
                written = [self.holdings.name_of(x) for x in memory.undo()]
        require(all(written), f"the spec updates {_OUT_OF_REACH}")
        self.written_state |= rebound | set(filter(None, written))
        self._note_updates(before, after)
        return splicer.builder.finish(slots, outputs)

    def real(self, flat: Flat, arrays: Sequence[np.ndarray], is_large: bool = False) -> RealSpec:
        wide = [x.astype(np.int64) if i in self.int64_inputs else x for i, x in enumerate(arrays)]
        return RealSpec(flat, self.holdings, self.devices(is_large), wide)

    def devices(self, is_large: bool) -> list[str]:
        """Where the real spec may run, the best first. A small call is not worth opening a GPU."""
        if self.device or not torch.cuda.is_available():
            return [self.device or "cpu"]
        return ["cuda", "cpu"] if is_large else ["cpu", "cuda"]

    def _recorded(
        self, flat: Flat, inputs: list[Tensor], splicer: Splicer, memory: Memory
    ) -> list[Tensor]:
        # Autograd's own threads would have no line of the spec to name.
        with (
            torch.autograd.set_multithreading_enabled(False),
            without_fused_kernels(),
            Interceptor(memory),
            Recorder(splicer, memory, self.trusts_constants) as recorder,
        ):
            returned = flat(*inputs)
        for y in returned:
            require(isinstance(y, Tensor), f"the spec returns a {type(y).__name__}, not a tensor")
        are_found = all(map(self.holdings.name_of, recorder.parameters))
        require(are_found or not self.gradients, f"the spec has a gradient for {_OUT_OF_REACH}")
        return returned

    def _note_updates(self, before: list[Slot], after: list[Slot]) -> None:
        for i, (old, new) in enumerate(zip(before, after)):
            require(old.shape == new.shape, f"the spec changes the shape of its input {i}")
            if old != new and all(old.shape) and i not in self.written_inputs:
                require(not self.is_settled, f"the spec updates its input {i} at some sizes only")
                self.written_inputs.add(i)

    def _input(self, position: int, slot: Slot, splicer: Splicer, memory: Memory) -> Tensor:
        if position in self.int64_inputs:
            slot = splicer.one(lambda x: x.astype(np.int64), slot)
        dtype = getattr(torch, slot.dtype.name, None)
        require(dtype, f"PyTorch has no {slot.dtype}")
        tensor = torch.empty(slot.shape, dtype=dtype, device=self.device or "cpu")
        memory.create(tensor, slot, varies=True)
        return tensor

    def _narrowed(self, slot: Slot, splicer: Splicer) -> Slot:
        dtype = jax.dtypes.canonicalize_dtype(slot.dtype) if self.narrows else slot.dtype
        return slot if dtype == slot.dtype else splicer.one(lambda x: x.astype(dtype), slot)
