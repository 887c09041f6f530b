"""Memory between poisoned guards, for the inputs of a kernel and for what it allocates.

Reproducers hold copies of these definitions, so they use nothing of jaxval's but `Violation`.
A `device` is PyTorch's, or None for NumPy.
"""

import contextlib
import math
import mmap
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxval.core.errors import Violation


class Guarded:
    """An input. Its `array` has the given strides and offset, in a buffer full of `poison`."""

    def __init__(
        self,
        name: str,
        values: np.ndarray,
        device: Any,
        strides: Sequence[int],
        offset: int = 0,
        poison: int = 0xFF,
        is_mutable: bool = False,
    ) -> None:
        self.name, self.is_mutable, self.device = name, is_mutable, device
        reaches = [stride * max(size - 1, 0) for stride, size in zip(strides, values.shape)]
        below, above = sum(max(-r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        guard, itemsize = guard_bytes(values.nbytes), values.itemsize
        start = guard + below * itemsize
        # A kernel that ignores the strides reads as far as a contiguous array would reach.
        end = start + (offset + max(above + 1, values.size)) * itemsize + guard
        self._where = start, values.dtype, values.shape, strides, offset
        self._memory = poisoned_bytes(end, poison, device)
        self.array = viewed(self._memory, *self._where)
        self.refill(values)

    def refill(self, values: np.ndarray) -> None:
        """As a program would, so that PyTorch counts a new version of the tensor."""
        copy_into(self.array, values)
        self._expected = self._memory.copy() if self.device is None else self._memory.clone()

    def holds(self, array: Any) -> bool:
        return lies_within(array, self._memory)

    def check(self) -> None:
        """It compares where the memory lies, so nothing leaves a GPU."""
        if not self.is_mutable and are_equal(self._memory, self._expected):
            return
        copy_into(viewed(self._expected, *self._where), viewed(self._memory, *self._where))
        if not are_equal(self._memory, self._expected):
            raise Violation("stray write", f"the kernel wrote outside its input {self.name}")
        if not self.is_mutable:
            raise Violation("changed its input", f"the kernel changed its input {self.name}")


def are_equal(a: Any, b: Any) -> bool:
    return np.array_equal(a, b) if str(a.device) == "cpu" else a.equal(b)


def guard_bytes(tensor_bytes: int) -> int:
    """As long as the tensor, from a page to 1 MiB. Whole pages keep it aligned."""
    return 4096 * min(1 + tensor_bytes // 4096, 256)


def poisoned_bytes(count: int, poison: int | None, device: Any) -> Any:
    """Aligned for any vector load. With no `poison`, they are left as they are."""
    if device is None:
        spare = np.ndarray(count + 64, np.uint8)
        memory = spare[-address(spare) % 64 :][:count]
    else:
        torch = sys.modules["torch"]
        memory = torch.empty(count, dtype=torch.uint8, device=device)
    if poison is not None:
        memory[:] = poison
    return memory


def viewed(
    memory: Any, start: int, dtype: Any, shape: Any, strides: Sequence[int], offset: int = 0
) -> Any:
    """An array in the bytes of `memory`. For PyTorch, its storage begins at `start`."""
    if isinstance(memory, np.ndarray):
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, memory, start + offset * dtype.itemsize, steps)
    torch = sys.modules["torch"]
    dtype = torch_dtype(dtype) if isinstance(dtype, np.dtype) else dtype
    tensor = torch.empty(0, dtype=dtype, device=memory.device)
    return tensor.set_(memory.untyped_storage()[start:], offset, shape, strides)


def far_apart(values: np.ndarray, device: Any, strides: Sequence[int]) -> Any:
    """A view with huge strides. There is room before it too, for an offset that turns negative."""
    start = 2**31 * values.itemsize
    end = sum(stride * (size - 1) for stride, size in zip(strides, values.shape)) + 1
    count = start + end * values.itemsize + guard_bytes(values.nbytes)
    if device is None or str(device) == "cpu":
        # Only the pages that are written to take memory. Python 3.12 has no name for NORESERVE.
        pages = mmap.mmap(-1, count, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_NOHUGEPAGE)
        memory: Any = np.frombuffer(pages, np.uint8)
        memory = memory if device is None else in_torch(memory)
    else:
        memory = poisoned_bytes(count, 0xFF, device)
    array = viewed(memory, start, values.dtype, values.shape, strides)
    copy_into(array, values)
    return array


def in_xla_layout(array: Any, strides: Sequence[int]) -> Any:
    """A JAX array, with its axes in memory in the order of `strides`."""
    from jax.experimental import layout

    order = tuple(sorted(range(array.ndim), key=lambda axis: -strides[axis]))
    return sys.modules["jax"].device_put(array, layout.Format(layout.Layout(order), array.sharding))


def in_torch(values: np.ndarray) -> Any:
    """PyTorch does not know NumPy's bfloat16 and float8, so the bits travel as integers."""
    import torch

    bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
    return bits.view(torch_dtype(values.dtype))


def torch_dtype(dtype: np.dtype) -> Any:
    """PyTorch has float4 only in pairs, so it gets the bits of each element in a byte."""
    import torch

    return torch.uint8 if dtype.name == "float4_e2m1fn" else getattr(torch, dtype.name)


def copy_into(array: Any, values: Any) -> None:
    if isinstance(array, np.ndarray):
        array[...] = values
        return
    if isinstance(values, np.ndarray):
        values = in_torch(np.require(values, requirements=("C", "W")))
    # PyTorch writes to no view whose elements share memory, as those of a broadcast do.
    distinct = tuple(slice(None if stride else 1) for stride in array.stride())
    array.detach()[distinct].copy_(values[distinct])


def laid_out(x: Any, strides: Sequence[int], offset: int) -> Any:
    """A copy of a tensor with those strides, unless they overlap where its values differ."""
    extent, overlaps = 1, False
    for stride, size in sorted(zip(strides, x.shape)):
        overlaps |= size > 1 and stride < extent
        extent += max(size - 1, 0) * stride
    view = x.new_zeros(offset + extent).as_strided(x.shape, strides, offset)
    copy_into(view, x)
    return x.clone() if overlaps and ((view != x) & (x == x)).any() else view


def address(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return array.data_ptr() if hasattr(array, "data_ptr") else array.unsafe_buffer_pointer()


def lies_within(array: Any, memory: Any) -> bool:
    return 0 <= address(array) - address(memory) < len(memory)


class Allocations:
    """What a kernel has allocated without setting its values, each between guards."""

    def __init__(self, poison: int) -> None:
        self._poison = poison
        self._held: list[tuple[Any, int]] = []

    def guarded(self, shape: Any, strides: Sequence[int], dtype: Any, device: Any) -> Any:
        elements = 1 + sum(stride * (size - 1) for stride, size in zip(strides, shape))
        guard = guard_bytes(count := elements * dtype.itemsize)
        memory = poisoned_bytes(count + 2 * guard, self._poison, device)
        self._held.append((memory, guard))
        # A kernel that allocates in a loop must not fill the memory with what it has let go of.
        while len(self._held) > 64 or sum(len(each) for each, _ in self._held[:-4]) > 2**28:
            self._check(*self._held.pop(0))
        return viewed(memory, guard, dtype, shape, strides)

    def forget(self, array: Any) -> None:
        """For one that was resized, and so has grown into its guard."""
        self._held = [each for each in self._held if not lies_within(array, each[0])]

    def check(self) -> None:
        for memory, guard in self._held:
            self._check(memory, guard)

    def _check(self, memory: Any, guard: int) -> None:
        if (memory[:guard] != self._poison).any() or (memory[-guard:] != self._poison).any():
            raise Violation("stray write", "the kernel wrote outside an array that it allocated")


@contextlib.contextmanager
def of_numpy(allocations: Allocations) -> Iterator[None]:
    originals = {name: vars(np)[name] for name in ("empty", "empty_like")}
    thread = threading.get_ident()

    def replacing(original: Callable[..., Any]) -> Callable[..., Any]:
        def allocate(*args: Any, **kwargs: Any) -> Any:
            made = original(*args, **kwargs)
            is_plain = type(made) is np.ndarray and made.size and not made.dtype.hasobject
            if not (is_plain and made.itemsize and threading.get_ident() == thread):
                return made
            strides = [stride // made.itemsize for stride in made.strides]
            return allocations.guarded(made.shape, strides, made.dtype, None)

        return allocate

    vars(np).update({name: replacing(original) for name, original in originals.items()})
    try:
        yield
    finally:
        vars(np).update(originals)


def of_torch(allocations: Allocations) -> contextlib.AbstractContextManager[object]:
    """The dispatcher also sees what C++ extensions and backward passes allocate."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    names = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
    allocating = {getattr(torch.ops.aten, name) for name in names.split()}

    class Poisoning(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # to skip it, PyTorch would import it
            return "torch._dynamo" in sys.modules

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            written = (*args[:1], *(kwargs or {}).values())
            sizes = [(x, x.numel()) for x in written if type(x) is torch.Tensor]
            made = func(*args, **kwargs or {})
            for resized in (x for x, size in sizes if x.numel() > size):
                allocations.forget(resized)
            if getattr(func, "overloadpacket", None) not in allocating or "out" in (kwargs or ()):
                return made
            is_plain = type(made) is torch.Tensor and made.layout == torch.strided
            if not (is_plain and made.numel() and made.device.type in ("cpu", "cuda")):
                return made
            if made.is_quantized or (kwargs or {}).get("pin_memory"):
                return made
            return allocations.guarded(made.shape, made.stride(), made.dtype, made.device)

    # Under a mode, an older torch.compile gives up on a function for good.
    is_safe = hasattr(TorchDispatchMode, "ignore_compile_internals")
    return (
        Poisoning() if is_safe or "torch._dynamo" not in sys.modules else contextlib.nullcontext()
    )


def call_guarded(run: Callable[..., Any], inputs: list[Guarded], poison: int | None = None) -> Any:
    """What `run` returns. With a `poison`, that is in what it allocates too."""
    allocations = Allocations(poison or 0)
    watching = of_numpy if inputs[0].device is None else of_torch
    with contextlib.nullcontext() if poison is None else watching(allocations):
        returned = run(*(each.array for each in inputs))
    allocations.check()
    for each in inputs:
        each.check()
    return returned


def call_twice(run: Callable[..., Any], inputs: list[Guarded], later: list[np.ndarray]) -> Any:
    """What `run` returns when the same buffers hold the `later` values."""
    first = call_guarded(run, inputs)
    outputs = [y.values if hasattr(y, "qinfo") else y for y in as_list(first)]
    arrays = (y for y in outputs if not np.isscalar(y) and math.prod(y.shape))
    own = [y for y in arrays if not any(x.holds(y) for x in inputs)]
    before = list(map(bits_of, own))
    for each, values in zip(inputs, later):
        each.refill(values)
    second = call_guarded(run, inputs)
    if list(map(bits_of, own)) != before:
        raise Violation("shared output", "a later call changed the output of an earlier one")
    return second


def as_list(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple) else [returned]


def bits_of(array: Any) -> bytes:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    integers = getattr(sys.modules["torch"], f"int{8 * array.element_size()}")
    return array.detach().view(integers).cpu().numpy().tobytes()
