"""What a run does not try, mostly since the kernel's signature has no place for it."""

from collections.abc import Iterator, Mapping

from jaxval.catalog import Operator
from jaxval.catalog.record import QUANTIZATION
from jaxval.core.encoding import JsonObject, compact
from jaxval.runner.machine import has_idle_gpu
from jaxval.runner.settings import Settings
from jaxval.targets.interface import Interface
from jaxval.targets.runtimes import load_runtime

# These say how an output is judged or stored, not what is computed.
_UNTOLD = (*QUANTIZATION, "mixed_precision")


def left_out(settings: Settings, interfaces: Mapping[str, Interface]) -> list[str]:
    """A line for each omission. With several operators, each line starts with its own."""
    operators, lines = settings.operators(), list(settings.left_out)
    pinned = {*settings.pins, "layout"} if settings.layouts else {*settings.pins}
    for name, interface in interfaces.items():
        lacking = load_runtime(settings.target).held(name) if settings.target else {}
        prefix = f"{name}: " if len(interfaces) > 1 else ""
        lines += [prefix + line for line in _omissions(operators[name], interface, lacking, pinned)]
    return lines


def unused_gpu(settings: Settings, environment: JsonObject) -> list[str]:
    """A line if the run is on the CPU only because its library was built for no other device."""
    library, is_on_cpu = environment["arrays"], environment["device"]["platform"] == "cpu"
    is_meant = settings.device or library == "numpy" or not is_on_cpu or not has_idle_gpu()
    return [] if is_meant else [f"this machine's GPU, which the installed {library} cannot use"]


def _omissions(
    operator: Operator, interface: Interface, lacking: Mapping[str, object], pinned: set[str]
) -> Iterator[str]:
    held = {
        name: default
        for name, default in operator.defaults.items()
        if (name in lacking or name not in interface.attributes) and name not in (*pinned, *_UNTOLD)
    }
    if held:
        yield "held at the default: " + ", ".join(f"{n}={compact(v)}" for n, v in held.items())
    if unused := operator.input_parameters[interface.most_inputs :]:
        yield "never given: " + ", ".join(parameter.name for parameter in unused)
    for parameter, attribute in interface.near_misses:
        yield f"the kernel's {parameter} is never set. Did you mean {attribute}?"
    for name in interface.numeric_inputs:
        yield f"the kernel's {name} gets no array while it has a default other than None"
    for name in sorted(interface.bound & held.keys()):
        yield f"the kernel's partial binds {name}: pin it too, unless that is to its default"
