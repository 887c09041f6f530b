"""The front end itself."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from jaxval.core.errors import require
from jaxval.core.grounds import listing
from jaxval.core.quantized import on_host
from jaxval.frontends.fronts import IN_FLOAT64, ON_VIEWS, Flat, Front
from jaxval.frontends.holdings import Holdings
from jaxval.frontends.pytorch.functions import Interceptor
from jaxval.frontends.pytorch.memory import Memory
from jaxval.frontends.pytorch.recording import Recorder
from jaxval.frontends.pytorch.splicing import Splicer
from jaxval.graph.program import Graph, Slot
from jaxval.targets.guards import in_torch


@dataclass
class TorchFront(Front):
    holdings: Holdings = field()
    device: str = field()
    """Where the spec's inputs lie."""
    narrows: bool = field()
    """Whether int64 is int32 outside the spec, as it is for a JAX kernel."""
    int64_inputs: Collection[int] = ()
    """The inputs that are narrowed so."""
    gradients: bool = False
    library = "PyTorch"
    written_inputs: set[int] = field(default_factory=set)
    written_state: set[str] = field(default_factory=set)
    """The inputs, and the tensors that the spec holds, that it has been seen to update."""
    _copies: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    _known: dict[str, Graph] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_copies": None, "_known": {}}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _copies=WeakIdKeyDictionary())

    @property
    def parameters(self) -> tuple[str, ...]:
        """Those whose gradients are judged. A JAX kernel shows none."""
        return self.holdings.parameters if self.gradients and not self.narrows else ()

    def left_out(self) -> Iterator[str]:
        if self.written_state:
            yield f"the new values of {listing(sorted(self.written_state))}"
        if self.gradients and self.narrows and self.holdings.parameters:
            yield "the gradients of the spec's parameters, which a JAX kernel does not show"

    def trace(self, flat: Flat, structs: Sequence[jax.ShapeDtypeStruct]) -> Graph:
        splicer = Splicer(self._known)
        memory = Memory(splicer, self._copies)
        slots = [splicer.builder.slot(x.shape, np.dtype(x.dtype)) for x in structs]
        with torch.inference_mode(False), torch.no_grad(), self.holdings.kept(values=False):
            inputs = [self._input(i, slot, splicer, memory) for i, slot in enumerate(slots)]
            before = list(map(memory.read, inputs))
            try:
                # Autograd's own threads would have no line of the spec to name.
                with (
                    torch.autograd.set_multithreading_enabled(False),
                    sdpa_kernel(SDPBackend.MATH),
                    Interceptor(memory),
                    Recorder(splicer, memory),
                ):
                    returned = flat(*inputs)
                for y in returned:
                    require(isinstance(y, Tensor), f"it returns a {type(y).__name__}, not a tensor")
                outputs = [self._narrowed(memory.read(y), splicer) for y in returned]
            finally:
                self.written_state.update(self.holdings.names_of(memory.undo()))
            changed = (i for i, x in enumerate(inputs) if x.numel() and memory.read(x) != before[i])
            self.written_inputs.update(changed)
        return splicer.builder.finish(slots, outputs)

    def run(self, flat: Flat, arrays: Sequence[np.ndarray], way: str) -> list[np.ndarray]:
        with torch.inference_mode(False), torch.no_grad(), self.holdings.kept():
            inputs = [in_torch(np.array(x, order="C")).to(self.device) for x in arrays]
            inputs = [x.long() if i in self.int64_inputs else x for i, x in enumerate(inputs)]
            handed = map(
                {IN_FLOAT64: _in_float64, ON_VIEWS: _with_gaps}.get(way, torch.clone), inputs
            )
            with _widening(self.holdings) if way == IN_FLOAT64 else contextlib.nullcontext():
                returned = flat(*handed)
            return [np.array(on_host(y.detach())) for y in returned]

    def _input(self, position: int, slot: Slot, splicer: Splicer, memory: Memory) -> Tensor:
        if position in self.int64_inputs:
            slot = splicer.one(lambda x: x.astype(np.int64), slot)
        dtype = getattr(torch, slot.dtype.name, None)
        require(dtype, f"PyTorch has no {slot.dtype}")
        tensor = torch.empty(slot.shape, dtype=dtype, device=self.device)
        memory.create(tensor, slot, varies=True)
        return tensor

    def _narrowed(self, slot: Slot, splicer: Splicer) -> Slot:
        dtype = jax.dtypes.canonicalize_dtype(slot.dtype) if self.narrows else slot.dtype
        return slot if dtype == slot.dtype else splicer.one(lambda x: x.astype(dtype), slot)


@contextlib.contextmanager
def _widening(holdings: Holdings) -> Iterator[None]:
    originals = [(x, x.data) for x in holdings.tensors.values()]
    try:
        for tensor, data in originals:
            tensor.data = _in_float64(data)
        with _InFloat64():
            yield
    finally:
        for tensor, data in originals:
            tensor.data = data


class _InFloat64(TorchDispatchMode):
    """Gives every float that type, whatever the spec asks for."""

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        def wide(dtype: torch.dtype) -> torch.dtype:
            return torch.float64 if dtype.is_floating_point else dtype

        arguments = tree_map_only(torch.dtype, wide, (args, kwargs or {}))
        args, kwargs = tree_map_only(Tensor, _in_float64, arguments)
        return tree_map_only(Tensor, _in_float64, op(*args, **kwargs))


def _in_float64(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _with_gaps(x: Tensor) -> Tensor:
    return torch.cat([x, x], -1)[..., : x.shape[-1]] if x.dim() else x
