"""Calls a kernel on arrays of its own library, which lie in memory as a handover says."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxval.catalog import Operator
from jaxval.core import handovers as ways
from jaxval.core.call import Call, Shapes
from jaxval.core.dtypes import is_float
from jaxval.core.errors import Violation
from jaxval.core.handovers import Handover, Layout, dense_strides, layout_of
from jaxval.core.memory import growing_at_most
from jaxval.core.quantized import HostTensor, values_of, with_values
from jaxval.targets import guards
from jaxval.targets.direct import Target, fetch, to_device


def viewed_inputs(
    operator: Operator, handover: Handover, shapes: Shapes, in_place: bool = False
) -> dict[int, Layout]:
    """By position, the inputs that `handover` makes a view of."""
    if handover.kind not in ways.VIEWS:
        return {}
    kept = set(operator.strides)
    if handover.kind == ways.BROADCAST:  # it takes other values, and cannot be written to
        kept |= operator.given_inputs | written_inputs(operator, in_place)
    chosen = (i for i in range(len(shapes)) if handover.applies_to(i) and i not in kept)
    layouts = {i: layout for i in chosen if (layout := layout_of(handover.kind, shapes[i]))}
    # Each far view takes gigabytes.
    return dict([*layouts.items()][:1]) if handover.kind == ways.FAR else layouts


def written_inputs(operator: Operator, in_place: bool) -> frozenset[int]:
    return operator.mutable_inputs | {0} if in_place else operator.mutable_inputs


def layouts_of(
    operator: Operator, handover: Handover, shapes: Shapes, in_place: bool = False
) -> list[Layout]:
    given = {} if handover.kind == ways.CONTIGUOUS else operator.strides
    views = viewed_inputs(operator, handover, shapes, in_place)
    return [
        views.get(i) or Layout(given.get(i) or dense_strides(shape))
        for i, shape in enumerate(shapes)
    ]


def as_handed(operator: Operator, call: Call, handover: Handover, in_place: bool = False) -> Call:
    """`call`, with the values that a broadcast view of it has."""
    if handover.kind != ways.BROADCAST:
        return call
    inputs = list(call.inputs)
    for i, layout in viewed_inputs(operator, handover, call.shapes, in_place).items():
        first = values_of(inputs[i]).take([0], layout.strides.index(0))
        inputs[i] = with_values(inputs[i], np.broadcast_to(first, call.shapes[i]).copy())
    return call.with_inputs(*inputs)


def earlier_values(operator: Operator, inputs: Sequence[HostTensor]) -> list[np.ndarray]:
    """What the buffers held before they were reused. The result for these is not judged."""
    given = operator.given_inputs
    return [x if i in given else _other(x) for i, x in enumerate(map(values_of, inputs))]


@np.errstate(all="ignore")
def _other(values: np.ndarray) -> np.ndarray:
    """Within the range of `values` if they vary. Floats get another sum and other extremes too."""
    other = np.flip(values)
    if is_float(values.dtype) and values.size:
        first = values.flat[0]
        other = other.astype(np.float32 if values.itemsize < 4 else np.float64)
        other /= 2
        other += float(first) / 2 if np.any(values != first) else 0
    return np.asarray(other, values.dtype)


@np.errstate(all="ignore")
def call_directly(
    target: Target, call: Call, in_place: bool = False, handover: Handover = ways.PLAIN
) -> Any:
    """The kernel's output on the host. It gets copies, so `call` stays as it is."""
    inputs = target.interface.widened(call.inputs)

    def run(*arrays: Any) -> Any:
        returned = target.invoke(call.with_inputs(*map(with_values, inputs, arrays)))
        if in_place and not _lies_in(values_of(returned), arrays[0]):
            raise Violation("not in place", "the output does not lie in the first input's buffer")
        return returned

    calling = _call_in_jax if target.device.library == "jax" else _call_guarded
    return fetch(calling(target, run, inputs, in_place, handover))


def _call_in_jax(
    target: Target,
    run: Callable[..., Any],
    inputs: Sequence[HostTensor],
    in_place: bool,
    handover: Handover,
) -> Any:
    arrays = in_jax(target, inputs, handover)
    returned = run(*arrays)
    for i, array in enumerate(arrays):
        if array.is_deleted() and i not in target.operator.mutable_inputs:
            name = target.operator.input_name(i)
            raise Violation("changed its input", f"the kernel gave away its input {name}")
    return returned


def in_jax(target: Target, inputs: Sequence[HostTensor], handover: Handover) -> list[Any]:
    """XLA has no strides, but it takes the axes of an argument in any order."""
    arrays = [to_device(values_of(tensor), target.device) for tensor in inputs]
    shapes = tuple(array.shape for array in arrays)
    for i, (strides, _) in viewed_inputs(target.operator, handover, shapes).items():
        arrays[i] = guards.in_xla_layout(arrays[i], strides)
    return arrays


def _call_guarded(
    target: Target,
    run: Callable[..., Any],
    inputs: Sequence[HostTensor],
    in_place: bool,
    handover: Handover,
) -> Any:
    operator, kind, values = target.operator, handover.kind, list(map(values_of, inputs))
    device = _torch_device(target)
    shapes, written = tuple(x.shape for x in values), written_inputs(operator, in_place)
    layouts = layouts_of(operator, handover, shapes, in_place)
    if kind == ways.FAR:
        far = viewed_inputs(operator, handover, shapes)
        return _call_far_apart(target, run, values, layouts, set(far))
    poison = 0 if kind in (ways.CLEARED, ways.GUARDS_CLEARED) else handover.poison
    first = earlier_values(operator, inputs) if kind == ways.REUSED else values
    guarded = [
        guards.Guarded(operator.input_name(i), x, device, *layout, poison, i in written)
        for i, (x, layout) in enumerate(zip(first, layouts))
    ]
    if kind == ways.REUSED:
        return guards.call_twice(run, guarded, values)
    allocated = {ways.POISONED: poison, ways.CLEARED: 0, ways.GUARDS_CLEARED: handover.poison}
    return guards.call_guarded(run, guarded, allocated.get(kind))


def _call_far_apart(
    target: Target,
    run: Callable[..., Any],
    values: list[np.ndarray],
    layouts: list[Layout],
    far: set[int],
) -> Any:
    device = _torch_device(target)
    make = functools.partial(guards.far_apart, device=device)
    try:
        arrays = [
            make(x, strides=layout.strides)
            if i in far
            else guards.Guarded("", x, device, *layout).array
            for i, (x, layout) in enumerate(zip(values, layouts))
        ]
        # `torch.slice_scatter`, for one, copies a view's whole storage. That must fail, not kill.
        is_on_host = target.device.platform == "cpu" or device is None
        with growing_at_most(ways.FAR_REACH) if is_on_host else contextlib.nullcontext():
            return fetch(run(*arrays))
    finally:
        arrays = []  # or their memory could not be released
        release_memory(target)


def _torch_device(target: Target) -> Any:
    return target.device.handle if target.device.library == "torch" else None


def release_memory(target: Target) -> None:
    """PyTorch keeps what it has freed on a GPU, and other processes may need it."""
    if target.device.library == "torch" and target.device.platform == "gpu":
        sys.modules["torch"].cuda.empty_cache()


def _lies_in(output: object, buffer: Any) -> bool:
    is_array = isinstance(output, np.ndarray) or hasattr(output, "data_ptr")
    return is_array and guards.address(output) == guards.address(buffer)
