"""From a failure to a saved case: its inputs, shrunk if the kernel may run, and a reproducer."""

import functools
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np

from jaxval.cases.generate import make_call
from jaxval.cases.saved import SavedCase
from jaxval.catalog import Operator
from jaxval.catalog.blocks import sliced, sliced_channels
from jaxval.core.call import Call
from jaxval.core.case import DYNAMIC, IN_PLACE
from jaxval.core.dtypes import element_type
from jaxval.core.encoding import JsonObject, compact
from jaxval.core.errors import UsageError
from jaxval.core.handovers import BROADCAST, REPEATS
from jaxval.core.quantized import HostTensor, QArray, values_of, with_values
from jaxval.core.result import Result
from jaxval.reproducer.choice import tested_script, untested_script
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings
from jaxval.runner.trial import TrialMaker, retried
from jaxval.targets import configuration
from jaxval.targets.device import Device
from jaxval.targets.direct import Target, copied, own_kernel
from jaxval.targets.handing import as_handed
from jaxval.targets.interface import Interface
from jaxval.targets.naming import kernel_name
from jaxval.verdict.blocks import as_tuple
from jaxval.verdict.diagnosis import Leads

_ATTEMPTS, _SECONDS = 400, 4.0
_MOST_PARTS_ZEROED = 16
"""An input is zeroed in halves, then in quarters, and so on down to so many parts."""


def unshrunk(
    settings: Settings, failure: Result, interface: Interface, environment: JsonObject
) -> SavedCase:
    """The case as it was generated. The kernel is neither imported nor called."""
    saved = _generated(settings, failure, environment)
    operator = settings.operators()[failure.op]
    kernel = settings.kernel_for(failure.op)
    kernel = own_kernel(operator) if kernel is None else kernel
    device = Device(**environment["device"], library=interface.arrays)
    # A script that is not tested needs no more of a kernel than its name.
    target = Target(operator, kernel, interface, device)  # type: ignore[arg-type]
    with configuration.adopted(saved.configuration):
        saved = described(saved, operator)
        return replace(saved, reproducer=untested_script(target, saved))


def shrunk(session: Session, failure: Result) -> SavedCase:
    """The smallest call found that fails for the same reason, and by the same cause."""
    assert failure.case
    program = failure.case.program
    # Exports and donated buffers hold for their own shapes only.
    may_reshape = program.mode not in (DYNAMIC, IN_PLACE)
    with session.surroundings():
        saved = _generated(session.settings, failure, session.environment)
        new_trial = functools.partial(session.trial, program)
        saved = minimized(saved, new_trial, session.settings.pins, may_reshape)
        return with_script(saved, session.target(failure.op), may_call=not session.health.is_lost)


def minimized(
    saved: SavedCase,
    new_trial: TrialMaker,
    fixed: Collection[str],
    may_reshape: bool,
    seconds: float = _SECONDS,
) -> SavedCase:
    """`saved` with a smaller call, and what that gave. The attributes in `fixed` stay."""
    failure, first = saved.result, new_trial(Leads())

    def fails_alike(call: Call) -> bool:
        nonlocal saved
        # Once the process is unusable every smaller case fails too, and that proves nothing.
        if first.caller.health.is_lost:
            return False
        result, output = retried(new_trial, failure, call)
        if not _is_same_fault(failure, result):
            return False
        saved = replace(saved, result=result, call=call, outputs=_arrays(output))
        return True

    # The second judge needs its inputs as they were drawn, and a large tensor takes too long.
    kind = failure.handover and failure.handover.kind
    if fails_alike(saved.call) and not failure.is_statistical and kind not in REPEATS:
        # The elements of a view may share their memory, and then cannot be zeroed one by one.
        may_zero = not (kind == BROADCAST or first.operator.strides)
        _shrink(first.operator, saved.call, fails_alike, fixed, may_reshape, may_zero, seconds)
    return saved


def with_script(saved: SavedCase, target: Target, may_call: bool) -> SavedCase:
    saved = described(saved, target.operator)
    script = tested_script if may_call else untested_script
    return replace(saved, reproducer=script(target, saved))


def _generated(settings: Settings, failure: Result, environment: JsonObject) -> SavedCase:
    assert failure.case
    operator = settings.operators()[failure.op]
    call = make_call(operator, failure.case)
    if failure.handover:
        call = as_handed(operator, call, failure.handover, failure.case.program.mode == IN_PLACE)
    kernel = settings.kernel_for(failure.op)
    return SavedCase(
        failure,
        call,
        (),
        settings.model_for(failure.op, failure.dtype),
        None if kernel is None else kernel_name(kernel),
        environment["arrays"],
        address=kernel if isinstance(kernel, str) else settings.address,
        configuration=configuration.among(environment["flags"]),
    )


def described(saved: SavedCase, operator: Operator) -> SavedCase:
    """`saved`, with what only its operator can say about the final call."""
    call, defaults = saved.call, operator.defaults
    words = [operator.describe_sizes(call.shapes) or compact(call.shapes)]
    for name, value in call.attrs.items():
        if name not in defaults or value != defaults[name]:
            words.append(f"{name}={compact(value)}")
    return replace(
        saved,
        attachment=operator.attachment(call, saved.model, saved.result),
        input_names=tuple(map(operator.input_name, range(len(call.inputs)))),
        description=", ".join(words),
    )


def _is_same_fault(original: Result, result: Result) -> bool:
    if (result.status, result.reason) != (original.status, original.reason):
        return False
    if original.cause and result.cause != original.cause:
        return False
    return original.mismatch is not None or _last_words(result) == _last_words(original)


def _last_words(result: Result) -> str:
    """The end of a message without its numbers, which tells one exception from another."""
    return "".join(filter(str.isalpha, result.detail.rpartition("\n")[2]))


def _arrays(output: object) -> tuple[HostTensor, ...]:
    """Copies, or nothing if it is not arrays of numbers."""
    outputs = as_tuple(copied(output))
    are_arrays = all(isinstance(each, np.ndarray | QArray) for each in outputs)
    # To unpickle an object of the kernel's, a worker's parent would import the kernel.
    return outputs if are_arrays and not any(values_of(y).dtype.hasobject for y in outputs) else ()


def _shrink(
    operator: Operator,
    call: Call,
    fails: Callable[[Call], bool],
    fixed: Collection[str],
    may_reshape: bool,
    may_zero: bool,
    seconds: float,
) -> None:
    """Cuts axes, then drops attributes that are not `fixed`, then zeroes elements."""
    deadline, attempts = time.monotonic() + seconds, 0

    def accepts(candidate: Call) -> bool:
        nonlocal attempts
        if attempts >= _ATTEMPTS or time.monotonic() > deadline:
            return False
        if any(candidate.inputs[i] is not call.inputs[i] for i in operator.drawn_inputs):
            return False
        try:
            operator.bind(candidate.inputs, candidate.attrs)
        except UsageError:
            return False
        attempts += 1
        return fails(candidate)

    while may_reshape:
        before = call
        for position, shape in enumerate(call.shapes):
            for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
                while smaller := next(filter(accepts, _cut(operator, call, position, axis)), None):
                    call = smaller
        for name, default in operator.defaults.items():
            if name not in fixed and name != "arithmetic" and call.attrs[name] != default:
                call = next(filter(accepts, [call.with_attrs(**{name: default})]), call)
        if call is before:
            break
    for position, shape in enumerate(call.shapes if may_zero else ()):
        size = step = int(np.prod(shape))
        while step > max(size // _MOST_PARTS_ZEROED, 1):
            step = (step + 1) // 2
            for start in range(0, size, step):
                zeroed = _zeroed(call, position, slice(start, start + step))
                call = next(filter(accepts, zeroed), call)


def _cut(operator: Operator, call: Call, position: int, axis: int) -> Iterator[Call]:
    """Shorter versions of one axis, on its own or with the axes of other inputs that match it."""
    size = call.shapes[position][axis]
    if size == 1:
        return
    # A fault in a tile's remainder needs a size just past a power of two.
    half, below_power = (size + 1) // 2, 2 ** ((size - 1).bit_length() - 1)
    ends = [(0, 1), (0, half), (size - half, size), (0, below_power + 1), (0, size - 1), (1, size)]
    partners = [
        (i, other)
        for i, shape in enumerate(call.shapes)
        for other, length in enumerate(shape)
        if i != position and length == size
    ]
    varying = operator.quantization_axes(call.attrs).items()
    channels = {(i, each % max(len(call.shapes[i]), 1)) for i, each in varying}
    companions = [[], *([pair] for pair in partners)]
    if len(partners) > 1:
        companions.append(partners)
    for part in (slice(*pair) for pair in dict.fromkeys(ends) if pair[1] - pair[0] < size):
        for others in companions:
            inputs = list(call.inputs)
            for i, along in ((position, axis), *others):
                cut = sliced_channels if (i, along) in channels else sliced
                inputs[i] = cut(inputs[i], along, part)
            yield call.with_inputs(*inputs)


def _zeroed(call: Call, position: int, part: slice) -> Iterator[Call]:
    tensor = call.inputs[position]
    values = np.array(values_of(tensor), order="C")
    zero = 0
    if isinstance(tensor, QArray):
        codes = element_type(values.dtype)
        zero = np.clip(np.min(tensor.qinfo.zero_point), codes.lowest, codes.highest)
    if (values.reshape(-1)[part] != zero).any():
        values.reshape(-1)[part] = zero
        inputs = list(call.inputs)
        inputs[position] = with_values(tensor, values)
        yield call.with_inputs(*inputs)
