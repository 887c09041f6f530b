"""Picks the most self-contained reproducer that really shows the failure."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from jaxval.cases.saved import SavedCase
from jaxval.reproducer.kernels import KernelSource, by_name, copied
from jaxval.reproducer.script import fits, recorded_script, script_text
from jaxval.reproducer.stablehlo import exported
from jaxval.reproducer.trying import Outcome, outcome_of
from jaxval.targets import configuration
from jaxval.targets.device import describe_environment
from jaxval.targets.direct import Target

Way = Callable[[Target, SavedCase], KernelSource]


def tested_script(target: Target, saved: SavedCase) -> str:
    """For a process that may call the kernel. Empty if there is no way to write one."""
    if not fits(target.operator, saved):
        return ""
    ways: list[Way] = [exported, by_name] if target.interface.own else [copied, by_name, exported]
    while ways:
        way = ways.pop(0)
        if not (source := _source(way, target, saved)):
            continue
        text = _script(source, target, saved)
        # Importing the kernel again would prove nothing: it is the same object.
        outcome = Outcome.FAILS_ALIKE if way is by_name else outcome_of(text, saved)
        if outcome is Outcome.FAILS_ALIKE and source.is_public:
            return text
        if outcome is Outcome.PASSES and way is copied:
            ways.remove(by_name)  # the fault is in state that a fresh import would lack too
    return recorded_script(target.operator, saved)


def untested_script(target: Target, saved: SavedCase) -> str:
    """For a process that must not call the kernel, and may know it only by name."""
    if not fits(target.operator, saved):
        return ""
    ways: list[Way] = [exported, by_name] if target.interface.own else [by_name]
    if callable(target.kernel):
        ways.append(copied)
    for way in ways:
        if (source := _source(way, target, saved)) and source.is_public:
            return _script(replace(source, is_doubtful=way is copied), target, saved)
    return ""


def _source(way: Way, target: Target, saved: SavedCase) -> KernelSource | None:
    # A kernel may hold any object at all, and the next way may still work.
    with contextlib.suppress(Exception):
        return way(target, saved)
    return None


def _script(source: KernelSource, target: Target, saved: SavedCase) -> str:
    device, environment = target.device, describe_environment(target.device)
    # The script sets the switches of the run. Those of this process do not count.
    flags, switches = environment["flags"], configuration.among(environment["flags"])
    facts = [f"{name} {version}" for name, version in environment["versions"].items()]
    facts += [f"{name}={value}" for name, value in flags.items() if name not in switches]
    setting = f"{device.name}\n{', '.join(facts)}"
    return script_text(target.operator, saved, source, device.platform, setting)
