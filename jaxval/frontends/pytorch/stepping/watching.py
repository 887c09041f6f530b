"""Sees each ATen operator that a model really runs, and shows it to a visitor."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tag, Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_map_only

from jaxval.core.call import Call
from jaxval.frontends.primitives import Untranslatable
from jaxval.frontends.pytorch.memory import dtype_of
from jaxval.frontends.pytorch.recording import Mode
from jaxval.frontends.pytorch.refusals import running_frames, spec_line
from jaxval.frontends.pytorch.stepping.invocation import (
    Arguments,
    Invocation,
    outputs_of,
    read_by,
    tensors_in,
    written_by,
)
from jaxval.frontends.pytorch.stepping.meanings import Meanings
from jaxval.frontends.pytorch.stepping.provenance import Provenance
from jaxval.frontends.pytorch.stepping.tensors import has_memory, is_subclassed, oddity, values
from jaxval.frontends.steps import Meaning, Spelling, Visitor

_ALLOCATIONS = (
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
)
_OTHER_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_reshape_alias")
_RESIZES = ("resize_", "resize_as_", "set_")
# No operator shows these methods, and a function mode would turn off PyTorch's fused layers.
_EXPORTS = ("numpy", "tolist", "__dlpack__", "data_ptr")
_CALLING_A_MODULE = torch.nn.Module._call_impl.__code__


@dataclass(frozen=True, eq=False)
class Place:
    """One step of a model."""

    name: str
    source: str
    layer: str


@dataclass(frozen=True, eq=False)
class Operation(Place):
    invocation: Invocation
    meaning: Meaning
    modes: Sequence[dispatch.TorchDispatchMode]
    """The user's, through which it has run."""
    is_pytorchs_own: bool

    @property
    def kind(self) -> str:
        return self.invocation.key

    @property
    def spelling(self) -> Spelling:
        return Spelling(self.invocation.spelled(), self.is_pytorchs_own)

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for mode in self.modes:
                    dispatch._push_mode(mode)
                    stack.callback(dispatch._pop_mode)
                return self.invocation.op(*args, **kwargs)

        with unseen(), torch._C._DisableAutocast():
            results = self.invocation.results(operands, kernel, is_real=True)
            outputs = (results[y.position] for y in self.invocation.outputs)
            return [torch.view_as_real(y) if y.is_complex() else y for y in outputs]


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """For our own work on tensors, which is none of a user's modes' business."""
    with dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class Watcher(Mode):
    """Holds no tensor, so memory is freed as in a plain run.

    Args:
        layers: the qualified names of the model's modules, by their ids.
        held: the tensors that the model and its arguments hold.
    """

    supports_higher_order_operators = True

    def __init__(self, visitor: Visitor, layers: Mapping[int, str], held: Iterable[Tensor]) -> None:
        super().__init__()
        self._visitor, self._layers, self._meanings = visitor, layers, Meanings()
        self._thread, self._is_busy = threading.get_ident(), False
        with unseen():
            self.provenance = Provenance(held, self._skip)
        self.effects: dict[str, None] = {}
        """What the model has done that a second call would do again, or otherwise."""
        self.is_compiled = False
        """Whether any step would have run under `torch.compile`."""
        self.coarsest = 0.0
        """The largest unit roundoff of any step's output."""

    def call(self, function: Callable[[], Any]) -> Any:
        """What `function()` returns."""
        with contextlib.ExitStack() as stack:
            # Autograd's own threads would have no line to name.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for name in _EXPORTS:
                stack.enter_context(_wrapping(Tensor, name, self._exporting))
            for name in ("__enter__", "__exit__"):
                stack.enter_context(_wrapping(dispatch.TorchDispatchMode, name, self._on_top))
            with self:
                return function()

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        arguments = args, kwargs or {}
        if not isinstance(op, OpOverload):
            self._skip(f"the higher-order operator {op.name()}")
            with self._busy():
                return op(*args, **arguments[1])
        modes = dispatch._get_current_dispatch_mode_stack()
        tensors = tensors_in(arguments)
        is_intercepted = bool(modes) or any(map(is_subclassed, tensors))
        if _is_composite(op, tensors) and not (is_intercepted and op.namespace == "aten"):
            with self:  # as autograd would have, were it not for inference mode
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **arguments[1])
        with self._busy():
            return self._step(op, arguments, modes, is_intercepted)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def _exporting(self, tensor: Tensor, method: str) -> contextlib.AbstractContextManager[None]:
        if not self._is_busy and threading.get_ident() == self._thread:
            with self._busy(), unseen():
                self.provenance.exported(tensor, method)
        return contextlib.nullcontext()

    def _on_top(self, mode: Any, method: str) -> contextlib.AbstractContextManager[object]:
        """A mode that the model enters is a kernel like any other, so it goes underneath."""
        is_covered = mode is not self and dispatch._get_current_dispatch_mode() is self
        return dispatch._pop_mode_temporarily() if is_covered else contextlib.nullcontext()

    def _step(
        self, op: OpOverload, arguments: Arguments, modes: Sequence[Any], is_intercepted: bool
    ) -> Any:
        name = op.overloadpacket.__name__
        is_aten = op.namespace == "aten"
        is_view = is_aten and (op.is_view or name in _OTHER_VIEWS)
        if is_aten and (Tag.inplace_view in op.tags or name in (*_ALLOCATIONS, *_RESIZES)):
            return self._without_values(op, arguments)
        with unseen():
            read, written = read_by(op, arguments), written_by(op, arguments)
            if is_aten and name.startswith("lift_fresh") and has_memory(read[0]):
                self.provenance.arrives(read[0], is_new=read[0].untyped_storage().resizable())
            before = None if is_view else self._operands(read, written)
        result = op(*arguments[0], **arguments[1])
        with unseen():
            if is_view and _is_that_view(op, arguments, result):
                self._pass_view(op, read)
                return result
            before = self._operands(read, []) if before is None else before
            self._note(op, read, written, result)
            # An assertion computes nothing, and neither does a size or a profiler's mark.
            has_tensors = bool(tensors_in(result) or written)
            if (has_tensors or _reads_values(op)) if is_aten else (has_tensors or read):
                self._show(op, arguments, before, result, modes, is_intercepted)
        return result

    def _operands(
        self, read: list[Tensor], written: list[Tensor]
    ) -> list[np.ndarray] | Untranslatable:
        """Before the operator runs. Only those that it will overwrite are copied."""
        for tensor in (*read, *written):
            self.provenance.check(tensor)
        try:
            return [np.array(values(x)) if _overlaps(x, written) else values(x) for x in read]
        except Untranslatable as why:
            return why

    def _note(self, op: OpOverload, read: list[Tensor], written: list[Tensor], result: Any) -> None:
        for tensor in written:
            self.provenance.wrote(tensor, is_new=False)
        for tensor in read:
            if not _overlaps(tensor, written):
                self.provenance.check(tensor)
        for tensor in tensors_in(result):
            if not _overlaps(tensor, [*read, *written]):
                self.provenance.wrote(tensor, is_new=True)
            if tensor.is_floating_point():
                with contextlib.suppress(NotImplementedError, TypeError):
                    self.coarsest = max(self.coarsest, torch.finfo(tensor.dtype).eps / 2)
        if isinstance(result, float):
            self.provenance.gave_a_number()
        if torch._C._current_graph_task_id() != -1:
            self.effects["runs a backward pass"] = None

    def _show(
        self,
        op: OpOverload,
        arguments: Arguments,
        operands: list[np.ndarray] | Untranslatable,
        result: object,
        modes: Sequence[Any],
        is_intercepted: bool,
    ) -> None:
        try:
            if op.namespace not in ("aten", "prims"):
                raise Untranslatable(", which is not one of ATen's")
            if isinstance(operands, Untranslatable):
                raise operands
            if op.__name__.startswith("as_strided") and not _fills_its_storage(arguments[0][0]):
                raise Untranslatable(" on a view")
            outputs = outputs_of(op, arguments, result)
            arrays = {
                i: values(y) for i, y in outputs.items() if not oddity(y) or i == min(outputs)
            }
            invocation = Invocation.of(op, arguments, {i: outputs[i] for i in arrays})
            invocation, meaning = self._meanings.of(invocation, operands)
        except Untranslatable as why:
            self._skip(f"the operator {op.overloadpacket}{why}")
            return
        is_own = not (is_intercepted or _is_overridden(op))
        if is_own and any(y.dtype.itemsize == 2 for y in invocation.outputs):
            # As for a spec: PyTorch rounds constants too, which would look like a wrong formula.
            meaning = meaning._replace(record=replace(meaning.record, own_excess=math.inf))
        step = Operation(invocation.name, *self._where(), invocation, meaning, modes, is_own)
        self._visitor.visit(step, operands, [arrays[y.position] for y in invocation.outputs])

    def _without_values(self, op: OpOverload, arguments: Arguments) -> Any:
        """It changes a shape in place, or allocates."""
        result, name = op(*arguments[0], **arguments[1]), op.overloadpacket.__name__
        with unseen():
            if name in _ALLOCATIONS:
                self.provenance.allocated(result)
            else:
                self.provenance.reshaped(result, has_moved=name in _RESIZES)
            self._pass_view(op, [result])
        return result

    def _pass_view(self, op: OpOverload, tensors: list[Tensor]) -> None:
        step = Place(op.overloadpacket.__name__, *self._where())
        self._visitor.pass_view(step, Call(tuple(map(_described, tensors)), {}))

    def _skip(self, why: str) -> None:
        self.effects["has steps that were not judged"] = None
        self._visitor.skip(why, self._where()[0])

    def _where(self) -> tuple[str, str]:
        """The source and the layer."""
        frames = list(running_frames())
        self.is_compiled |= any(frame.f_code.co_name == "compile_wrapper" for frame in frames)
        modules = (frame.f_locals["self"] for frame in frames if frame.f_code is _CALLING_A_MODULE)
        layer = next((self._layers[id(m)] for m in modules if id(m) in self._layers), "")
        return ", ".join(filter(None, [layer, spec_line("the model itself")])), layer


@contextlib.contextmanager
def _wrapping(
    owner: type, name: str, around: Callable[[Any, str], contextlib.AbstractContextManager[Any]]
) -> Iterator[None]:
    """For a while, each call of a method runs within `around(instance, name)`."""
    original, is_own = getattr(owner, name), name in vars(owner)

    def method(instance: object, *args: Any, **kwargs: Any) -> Any:
        with around(instance, name):
            return original(instance, *args, **kwargs)

    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original) if is_own else delattr(owner, name)


def _is_composite(op: OpOverload, tensors: list[Tensor]) -> bool:
    """Whether its only kernel is one that calls other operators."""

    def has(key: DispatchKey | str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

    if not (
        torch._C._dispatch_has_kernel(op.name()) and has(DispatchKey.CompositeImplicitAutograd)
    ):
        return False
    keys = (torch._C._dispatch_key_for_device(x.device.type) for x in tensors)
    return not (any(map(has, keys)) or any(x.is_nested for x in tensors))


def _is_overridden(op: OpOverload) -> bool:
    name = op.name().replace("::", "/")
    return any(f"{name}/{key}" in torch.library._impls for key in ("CPU", "CUDA"))


def _reads_values(op: OpOverload) -> bool:
    return Tag.data_dependent_output in op.tags or op.overloadpacket.__name__ == "is_nonzero"


def _fills_its_storage(tensor: Tensor) -> bool:
    """Then its values, in order, are those that strides into its storage would read."""
    is_whole = not has_memory(tensor) or tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor.is_contiguous() and is_whole


def _overlaps(tensor: Tensor, others: list[Tensor]) -> bool:
    shared = (x for x in others if has_memory(x) and has_memory(tensor))
    is_shared = any(x.untyped_storage() is tensor.untyped_storage() for x in shared)
    return is_shared or any(x is tensor for x in others)


def _is_that_view(op: OpOverload, arguments: Arguments, result: object) -> bool:
    """Whether the result is the memory that the operator should show. If not, its values count."""
    base, views = arguments[0][0], tensors_in(result)
    if not all(map(has_memory, tensors_in((arguments, views)))):
        return False
    if not all(y.untyped_storage() is base.untyped_storage() for y in views):
        return False
    if len(views) == 1 and views[0] is base:
        return True
    try:
        args, kwargs = tree_map_only(Tensor, _on_meta, arguments)
        due = tensors_in(op(*args, **kwargs))
    except (RuntimeError, NotImplementedError):
        return False
    return list(map(_addressing, due)) == list(map(_addressing, views))


def _on_meta(x: Tensor) -> Tensor:
    whole = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device="meta")
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def _addressing(x: Tensor) -> object:
    strides = [stride for size, stride in zip(x.shape, x.stride()) if size > 1]
    return x.shape, x.dtype, x.numel() and (strides, x.storage_offset())


def _described(x: Tensor) -> np.ndarray:
    """An array of its shape and dtype that takes no memory."""
    try:
        dtype = dtype_of(x.dtype.to_real())
    except Untranslatable:
        dtype = np.dtype(f"u{x.itemsize}")
    return np.broadcast_to(np.zeros((), dtype), () if x.is_nested else x.shape)
