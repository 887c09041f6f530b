"""The cases of a run, listed up front and cut into batches, and what they leave out."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from jaxval.catalog import Operator
from jaxval.catalog.record import QUANTIZATION
from jaxval.catalog.record.contract import NARROWING
from jaxval.core.case import CALL, DYNAMIC, IN_PLACE, Case, Program, Series
from jaxval.core.dtypes import element_type
from jaxval.core.encoding import compact
from jaxval.core.errors import require
from jaxval.core.memory import require_memory
from jaxval.runner.known import require_no_stray_space
from jaxval.runner.settings import Settings
from jaxval.suites.generated import list_series
from jaxval.targets.interface import Interface
from jaxval.targets.runtimes import load_runtime

Batch = tuple[Case, ...]
"""Cases of one operator, with those of each program side by side."""

_PROGRAMS_IN_A_BATCH = 16
_ELEMENTS_IN_A_BATCH = 2**22
_FEW_FILLS = 4
_SHAPES_OF_AN_EXPORT = 3
# The float64 draw, its temporaries, and the copy that the kernel gets.
_BYTES_TO_GENERATE = 32
# On the device, on the host, and the copy that a diagnosis keeps.
_COPIES_OF_THE_OUTPUT = 3
# These say how an output is judged or stored, not what is computed.
_UNTOLD = (*QUANTIZATION, *NARROWING, "mixed_precision")
_ASSUMED = {
    "finite": "inputs with NaN or infinities, which are assumed never to come",
    "contiguous": "views, as the inputs are assumed to be contiguous",
}


@dataclass(frozen=True)
class Plan:
    """Each group of programs, with their fills, becomes one batch."""

    groups: tuple[tuple[Series, ...], ...]
    seed: int
    interfaces: Mapping[str, Interface] = field(default_factory=dict, compare=False)
    """By operator, what the kernel takes."""

    @property
    def size(self) -> int:
        return sum(len(series.fills) for group in self.groups for series in group)

    def batches(self) -> Iterator[Batch]:
        for group in self.groups:
            yield tuple(case for series in group for case in series.cases(self.seed))

    def cases(self) -> Iterator[Case]:
        return itertools.chain.from_iterable(self.batches())

    def shard(self, index: int, count: int) -> "Plan":
        """Part `index`, from 1. It holds whole batches if it can, so packs are as in one run."""
        groups = self.groups
        if len(groups) < count:
            groups = tuple((series,) for group in groups for series in group)
        require(len(groups) >= count, f"{len(groups)} programs are too few for {count} shards")
        return replace(self, groups=groups[index - 1 :: count])

    def only(self, is_wanted: Callable[[Program], bool]) -> "Plan":
        """The wanted programs, in batches that are full again."""
        wanted = [series for group in self.groups for series in group if is_wanted(series.program)]
        if len(wanted) == sum(map(len, self.groups)):
            return self
        return replace(self, groups=_scheduled(wanted))


def make_plan(settings: Settings, interfaces: Mapping[str, Interface]) -> Plan:
    everything: list[Series] = []
    operators = settings.operators()
    for name, interface in interfaces.items():
        operator = operators[name]
        scopes = settings.scopes(operator)
        listed = [series for scope in scopes for series in list_series(operator, interface, scope)]
        if listed:
            _require_room(operator, max(listed, key=lambda series: series.program.elements))
        everything += listed
    require(everything, f"the {settings.suite} suite has no case for this selection")
    plan = Plan(_scheduled(everything), settings.seed, interfaces)
    require_no_stray_space(settings.known, (case.id for case in plan.cases()))
    return plan.shard(*settings.shard) if settings.shard else plan


def _require_room(operator: Operator, series: Series) -> None:
    program = series.program
    attrs = operator.defaults | dict(program.attrs)
    output = operator.output_shape(*program.shapes, **attrs)
    itemsize = element_type(program.dtype).storage.itemsize
    estimate = program.elements * _BYTES_TO_GENERATE + int(
        operator.more_work(program.shapes, attrs)
    )
    estimate += _COPIES_OF_THE_OUTPUT * itemsize * math.prod(output)
    require_memory(f"case {program.id}", estimate)


def _scheduled(listed: list[Series]) -> tuple[tuple[Series, ...], ...]:
    """Batches, with each operator's spread evenly over the run.

    A GPU autotunes one program at a time, so the workers should not all wait for it at once.
    """
    by_operator: dict[str, list[Series]] = {}
    for series in listed:
        by_operator.setdefault(series.program.op, []).append(series)
    placed = []
    for groups in (list(_grouped(each)) for each in by_operator.values()):
        placed += [(index / len(groups), group) for index, group in enumerate(groups)]
    return tuple(group for _, group in sorted(placed, key=lambda pair: pair[0]))


def _grouped(listed: Iterable[Series]) -> Iterator[tuple[Series, ...]]:
    """A pack runs as often as its program with the most fills, so like goes with like."""

    def kind(series: Series) -> tuple[bool, bool, bool]:
        in_place, is_dynamic = series.program.mode == IN_PLACE, series.program.mode == DYNAMIC
        has_few_fills = not (in_place or is_dynamic) and len(series.fills) <= _FEW_FILLS
        return in_place, is_dynamic, has_few_fills

    for _, alike in itertools.groupby(sorted(listed, key=kind), kind):
        group: list[Series] = []
        elements = 0
        for series in alike:
            size = series.program.elements * len(series.fills)
            most = _most_in_a_batch(series.program)
            if group and (len(group) >= most or elements + size > _ELEMENTS_IN_A_BATCH):
                yield tuple(group)
                group, elements = [], 0
            group.append(series)
            elements += size
        yield tuple(group)


def _most_in_a_batch(program: Program) -> int:
    if program.mode in (CALL, IN_PLACE):  # these are not packed, so a large batch gains nothing
        return _PROGRAMS_IN_A_BATCH // 2
    if program.mode == DYNAMIC:  # the shapes of one export stay together
        return _PROGRAMS_IN_A_BATCH - _PROGRAMS_IN_A_BATCH % _SHAPES_OF_AN_EXPORT
    return _PROGRAMS_IN_A_BATCH


def left_out(settings: Settings, interfaces: Mapping[str, Interface]) -> list[str]:
    """A line for each omission. With several operators, each line starts with its own."""
    operators, lines = settings.operators(), list(settings.left_out)
    pinned = {*settings.pins, "layout"} if settings.layouts else {*settings.pins}
    lines += (_ASSUMED[name] for name in settings.assume)
    for name, interface in interfaces.items():
        lacking = load_runtime(settings.target).held(name) if settings.target else {}
        prefix = f"{name}: " if len(interfaces) > 1 else ""
        lines += [prefix + line for line in _omissions(operators[name], interface, lacking, pinned)]
    return lines


def _omissions(
    operator: Operator, interface: Interface, lacking: Mapping[str, object], pinned: set[str]
) -> Iterator[str]:
    held = {
        name: default
        for name, default in operator.defaults.items()
        if (name in lacking or name not in interface.attributes) and name not in (*pinned, *_UNTOLD)
    }
    yield from operator.left_out()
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
