"""Writes the cases of a suite as .npy files with a manifest, and on request as a C header."""

import json
import sys
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxval.cases.saved import describe_tensor
from jaxval.catalog import Operator
from jaxval.core.call import OutputSpec
from jaxval.core.case import DYNAMIC, IN_PLACE, JIT, RUNTIME, Case
from jaxval.core.encoding import JsonObject, to_json
from jaxval.core.errors import choose, require
from jaxval.core.quantized import HostTensor
from jaxval.core.version import VERSION
from jaxval.outside import calls, manifest
from jaxval.outside.header.selection import Room, Selection
from jaxval.outside.header.writing import HEADER, header_text
from jaxval.runner.journal import require_unused
from jaxval.runner.plan import Plan, left_out, make_plan
from jaxval.runner.settings import Settings
from jaxval.targets.interface import Interface


class ExportedHeader(NamedTuple):
    path: Path
    cases: int
    flash: int
    """In bytes, as is `ram`."""
    ram: int
    left_out: list[str]


def export_cases(
    folder: Path,
    settings: Settings,
    attributes: Collection[str] | None = None,
    most_inputs: int | None = None,
) -> int:
    """Returns the number of cases. They vary only the `attributes` named, or all common ones."""
    require_unused(folder)
    plan, notes = _planned(settings, attributes, most_inputs)
    _write_folder(folder, settings, plan.cases(), plan.size, notes)
    return plan.size


def export_header(
    folder: Path,
    settings: Settings,
    room: Room,
    attributes: Collection[str] | None = None,
    most_inputs: int | None = None,
) -> ExportedHeader:
    """As `export_cases`, for the cases that fit in `room`, with a header that holds them."""
    require_unused(folder)
    plan, notes = _planned(settings, attributes, most_inputs)
    selection = Selection(settings, plan, room, notes)
    cases, notes = [each.case for each in selection.cases], notes + selection.left_out
    _write_folder(folder, settings, cases, len(cases), notes)
    notes += selection.blunted
    (folder / HEADER).write_text(header_text(selection, notes), "ascii", newline="\n")
    return ExportedHeader(folder / HEADER, len(cases), selection.flash, selection.arena, notes)


def _planned(
    settings: Settings, attributes: Collection[str] | None, most_inputs: int | None
) -> tuple[Plan, list[str]]:
    """With a line for each thing that it leaves out."""
    settings = replace(settings, judges_memory=False)
    plan = make_plan(settings, _interfaces(settings, attributes, most_inputs))
    return plan, left_out(settings, plan.interfaces)


def _write_folder(
    folder: Path, settings: Settings, cases: Iterable[Case], count: int, notes: list[str]
) -> None:
    asked = {name: getattr(settings, name) for name in manifest.NAMED}
    operators = settings.operators()
    for name in (manifest.INPUTS, manifest.OUTPUTS):
        (folder / name).mkdir(parents=True)
    header = {
        "format": manifest.FORMAT,
        "jaxval": VERSION,
        "suite": settings.suite,
        "seed": settings.seed,
        "count": count,
        "guard": manifest.GUARD,
        "poison": manifest.POISON,
        "asked": asked | {"left_out": notes},
    }
    # The manifest takes its name last, so an export that is cut short cannot be judged.
    unfinished = folder / f"{manifest.MANIFEST}.part"
    with (
        unfinished.open("x", encoding="utf-8") as entries,
        (folder / manifest.CASE_LIST).open("x", encoding="utf-8", newline="\n") as lines,
    ):
        entries.write(json.dumps(header).removesuffix("}") + ', "cases": [')
        for number, case in enumerate(cases):
            entry = _write_case(folder, f"{number:05}", operators[case.program.op], case)
            entries.write((",\n" if number else "\n") + json.dumps(entry))
            lines.write(f"format={manifest.FORMAT} {manifest.case_line(entry)}\n")
        entries.write("\n]}\n")
    unfinished.rename(folder / manifest.MANIFEST)


def _interfaces(
    settings: Settings, attributes: Collection[str] | None, most_inputs: int | None
) -> dict[str, Interface]:
    """A kernel that is simply called and compiles nothing, like one written in NumPy."""
    operators = settings.operators()
    known = dict.fromkeys(name for op in operators.values() for name in op.attribute_names)
    asked = known if attributes is None else attributes
    supported = {choose("attribute", name, known) for name in asked}
    for mode in (JIT, IN_PLACE, DYNAMIC, RUNTIME):
        require(mode not in settings.opt_in, f"{mode} is not for kernels outside Python")
    most_inputs = sys.maxsize if most_inputs is None else most_inputs
    interfaces = {}
    for name, op in operators.items():
        needed = sum(not op.is_optional(i) for i in range(len(op.input_parameters)))
        require(most_inputs >= needed, f"{op.name} has at least {needed} inputs")
        rare = op.extras if attributes is None else ()
        varied = frozenset(supported.intersection(op.attribute_names).difference(rare))
        interfaces[name] = Interface(varied, "numpy", most_inputs=most_inputs)
    return interfaces


def _write_case(folder: Path, stem: str, operator: Operator, case: Case) -> JsonObject:
    call = calls.call_of(operator, case)
    specs = operator.output_specs(call)
    inputs = zip(calls.input_names(operator, call), call.inputs)
    # A kernel that has never heard of a rare attribute need not hear of its default.
    unused = [name for name in operator.extras if call.attrs[name] == operator.defaults[name]]
    attrs = {name: value for name, value in call.attrs.items() if name not in unused}
    names = calls.output_names(len(specs))
    return {
        "id": case.id,
        "op": operator.name,
        "dtype": case.program.dtype,
        "attrs": to_json(attrs),
        "inputs": [_write_input(folder, stem, name, tensor) for name, tensor in inputs],
        "outputs": [_describe_output(stem, name, spec) for name, spec in zip(names, specs)],
        "checksum": manifest.checksum(call),
        "case": case.to_json(),
    }


def _write_input(folder: Path, stem: str, name: str, tensor: HostTensor) -> JsonObject:
    file, values = f"{manifest.INPUTS}/{stem}_{name}.npy", manifest.little_endian(tensor)
    np.save(folder / file, values, allow_pickle=False)
    offset = (folder / file).stat().st_size - values.nbytes
    return {"name": name, "file": file, "offset": offset, **describe_tensor(tensor)}


def _describe_output(stem: str, name: str, spec: OutputSpec) -> JsonObject:
    path = f"{manifest.OUTPUTS}/{stem}_{name}"
    return {
        "name": name,
        "file": f"{path}.npy",
        "raw": f"{path}.bin",
        "guarded": f"{path}.guarded",
        "dtype": spec.dtype,
        "shape": list(spec.shape),
        **({"qinfo": to_json(spec.qinfo)} if spec.qinfo else {}),
    }
