"""Puts a reproducer together: the kernel, the inputs, the allowed outputs and the check."""

import ast
import inspect
import math
import re
import textwrap
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from jaxval.bounds import picks, rotation
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import grid_of
from jaxval.cases.saved import SavedCase
from jaxval.catalog import Operator
from jaxval.core.call import OutputSpec
from jaxval.core.case import IN_PLACE
from jaxval.core.dtypes import is_float
from jaxval.core.encoding import to_json
from jaxval.core.errors import Violation
from jaxval.core.privacy import public
from jaxval.core.quantized import QArray
from jaxval.core.result import ERROR
from jaxval.reproducer import kernels, runtime
from jaxval.reproducer.handing import handing_source
from jaxval.reproducer.kernels import KernelSource
from jaxval.reproducer.literals import array_source, comment, dtype_source, value_source
from jaxval.reproducer.syntax import Unwritable
from jaxval.targets import configuration, guards
from jaxval.targets.device import Device, describe_environment
from jaxval.verdict.blocks import enclosures
from jaxval.verdict.elements import allowed_ranges, compare_elements
from jaxval.verdict.second import false_alarm_share

_MOST_ELEMENTS = 2**21
_MODULES = """
    ast base64 contextlib functools inspect jax linecache math ml_dtypes mmap re sys threading
    types zlib
"""
# A script gets each import whose key occurs in its text.
_IMPORTS = {
    **{f"{module}.": f"import {module}" for module in _MODULES.split()},
    "importlib.": "import importlib.util",
    "np.": "import numpy as np",
    "NamedTuple)": "from typing import NamedTuple",
    "Path(": "from pathlib import Path",
}
_ENDING = 'if __name__ == "__main__":\n    sys.exit(0 if main() else 1)'
_DOUBTFUL_ENDING = """if __name__ == "__main__":
    if not main():
        sys.exit(1)
    if not sys.argv[1:]:
        print("This copy was never tried, and may lack state that the kernel had.")
        print("To confirm a fix, give the kernel as an argument: FILE.py:FUNCTION")
        sys.exit(3)"""


def fits(operator: Operator, saved: SavedCase, most: int = _MOST_ELEMENTS) -> bool:
    outputs = sum(math.prod(spec.shape) for spec in operator.output_specs(saved.call))
    copies = 1 + saved.result.draws // 2
    return saved.call.elements + copies * outputs <= most


def recorded_script(operator: Operator, saved: SavedCase) -> str:
    """A script that holds the kernel's output, and no kernel. Empty if there is no output."""
    if not (saved.outputs and fits(operator, saved)):
        return ""
    try:
        return script_text(operator, saved, kernels.recorded(saved))
    except Unwritable:  # an array of objects, say
        return ""


def script_text(
    operator: Operator, saved: SavedCase, source: KernelSource, device: Device | None = None
) -> str:
    """`device` is where the inputs go, if the kernel is called."""
    specs, inputs = operator.output_specs(saved.call), _lines(map(value_source, source.inputs))
    with np.errstate(all="ignore"):
        pairs = zip(enclosures(operator, saved.call, specs, saved.model), specs)
        outputs = _lines(_allowed(*pair, saved, len(specs), source.is_bare) for pair in pairs)
    before, after = _switches(saved, source.library)
    rest = [
        *source.statements,
        "" if source.is_bare else after,
        f"INPUTS = [{inputs}]\nOUTPUTS = [{outputs}]",
        "\n".join(_main(operator, saved, source, device.platform if device else "")),
        _DOUBTFUL_ENDING if source.is_doubtful else _ENDING,
    ]
    definitions = _runtime_used_by("\n".join([source.copy, *rest]))
    ours = "\n".join([*definitions, *rest])
    imports = {line for sign, line in _IMPORTS.items() if re.search(rf"\b{re.escape(sign)}", ours)}
    is_needed = (
        before or source.is_bare or (source.library == "torch" and 'sys.modules["torch"]' in ours)
    )
    imports |= {f"import {source.library}"} if is_needed else set()
    ordered = "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))
    heading = comment(_heading(operator.name, saved, source, device))
    top = "\n\n".join([heading, "from __future__ import annotations", ordered])
    return "\n\n\n".join(filter(None, [top, before, *definitions, source.copy, *rest])) + "\n"


def _heading(op: str, saved: SavedCase, source: KernelSource, device: Device | None) -> str:
    # A partial's keywords and an exception's message are values, so they may be anything.
    kernel = re.sub(r"(:[\w.<>]+)\(.*", r"\1", saved.kernel or "the JAX operator", flags=re.DOTALL)
    result, setting = saved.result, f" on {_setting(device)}" if device else ""
    lines = [
        # The first two lines are ours alone, since Python reads an encoding from a comment there.
        "Exits with 1 while the fault is there, and with 0 once it is fixed.",
        source.origin,
        "",
        f"{kernel} as {op}{setting}",
        f"{ERROR}: {result.id}\n{result.reason}" if result.status == ERROR else str(result),
    ]
    return public("\n".join(lines))


def _setting(device: Device) -> str:
    environment = describe_environment(device)
    # The script sets the switches of the run. Those of this process do not count.
    flags, switches = environment["flags"], configuration.among(environment["flags"])
    facts = [f"{name} {version}" for name, version in environment["versions"].items()]
    facts += [f"{name}={value}" for name, value in flags.items() if name not in switches]
    return f"{device.name}\n{', '.join(facts)}"


def _switches(saved: SavedCase, library: str) -> tuple[str, str]:
    """Statements that set the switches: of the kernel's library, and of any other once loaded."""
    others = [
        f"if {other} := sys.modules.get({other!r}):\n    " + "\n    ".join(lines)
        for other in ("jax", "torch")
        if other != library and (lines := configuration.statements(saved.configuration, other))
    ]
    return "\n".join(configuration.statements(saved.configuration, library)), "\n".join(others)


def _allowed(
    enclosure: Enclosure, spec: OutputSpec, saved: SavedCase, outputs: int, is_bare: bool
) -> str:
    """The arguments of `runtime.is_right` for one of so many outputs."""
    returned = kernels.in_numpys_types(spec.storage) if is_bare else spec.storage
    # A narrow float may have no infinity and no NaN to write the ends with.
    is_wide = is_float(returned) and returned.itemsize > 1
    storage = returned if is_wide else np.dtype(np.float64)

    def source(values: np.ndarray | float, dtype: DTypeLike = storage) -> str:
        plain = np.where(np.isnan(values), np.nan, values)  # the one NaN that can be spelled
        return array_source(np.broadcast_to(plain, spec.shape).astype(dtype))

    grid = grid_of(spec.storage)
    (first_low, first_high, _), *others = allowed_ranges(enclosure, grid, saved.model)
    ranges = [(first_low, first_high)]
    for low, high, where in others:
        adds = where & ~((first_low <= low) & (high <= first_high))
        if np.any(adds):
            ranges.append((np.where(adds, low, first_low), np.where(adds, high, first_high)))
    listed = _lines(f"({source(low)}, {source(high)})" for low, high in ranges)
    wide = ", np.int64" if spec.may_be_int64 and spec.storage == np.int32 else ""
    wide += ", np.uint8" if spec.may_be_bits else ""
    dtypes, expected = dtype_source(returned) + wide, source(enclosure.value, np.float64)
    fields = [f"dtypes=[{dtypes}]", f"expected={expected}", f"allowed=[{listed}]"]
    if np.any(signs := _zero_signs(enclosure, spec, saved)):
        fields.append(f"zero_sign={source(signs, np.int8)}")
    if saved.result.draws and (drawn := enclosure.drawing.draws(saved.result.draws)):
        chance = false_alarm_share(outputs, spec, math.prod(spec.shape))
        errors = f"y - {source(drawn.value, np.float64)}, {array_source(drawn.errors)}"
        fields.append(f"stands_out=lambda y: unexplained({errors}, {chance})")
    elif enclosure.picks:
        keys, axis = enclosure.picks
        fields.append(
            f"stands_out=lambda y: mispicked(y, {expected}, {array_source(keys)}, {axis})"
        )
    return f"dict({_lines(fields)})"


def _zero_signs(enclosure: Enclosure, spec: OutputSpec, saved: SavedCase) -> np.ndarray:
    """1 or -1 where the verdict takes a zero of that sign only, and 0 elsewhere."""
    signs = np.zeros(spec.shape, np.int8)
    for zero, other_sign in ((0.0, -1), (-0.0, 1)):
        zeros = np.full(spec.shape, zero, spec.storage)
        if (wrong := compare_elements(zeros, enclosure, spec, saved.model).wrong) is not None:
            signs[wrong] += other_sign
    return signs


def _main(
    operator: Operator, saved: SavedCase, source: KernelSource, platform: str
) -> Iterator[str]:
    """The source of `main`, with no more checks than this failure needs."""
    specs, library = operator.output_specs(saved.call), source.library
    codes = [".values" if isinstance(tensor, QArray) else "" for tensor in saved.call.inputs]
    on_host = "from_torch" if library == "torch" else "np.asarray"
    arrays, calling = handing_source(operator, saved, source, platform, codes)
    yield "def main():"
    if "guarded" in calling:
        yield textwrap.indent(f"guarded = [{_lines(arrays)}]", "    ")
        arrays = [f"guarded[{i}].array" for i in range(len(arrays))]
    inputs = (f"QArray({x}, INPUTS[{i}].qinfo)" if codes[i] else x for i, x in enumerate(arrays))
    yield textwrap.indent(f"inputs = [{_lines(inputs)}]", "    ")
    if saved.result.reason == "not in place":
        yield f"    buffer = address(inputs[0]{codes[0]})"
    running = f"outputs = {calling if len(specs) > 1 else f'[{calling}]'}"
    if saved.result.reason == "SystemExit":  # its own status may be 0
        yield f"    try:\n        {running}\n    except SystemExit as stop:"
        yield '        sys.exit(f"the kernel raised {stop!r}")'
    elif "guarded" in calling:
        yield f"    try:\n        {running}\n    except Violation as violation:"
        yield "        sys.exit(violation.detail)"
    else:
        yield f"    {running}"
    if operator.as_outputs:
        yield "    if hasattr(outputs, 'qinfo'):"
        if saved.result.reason == "wrong qinfo":
            found = "(np.any(outputs.qinfo.zero_point), float(outputs.qinfo.tensor_scale or 1))"
            wanted = False, float(np.float32(saved.call.attrs.get("tensor_scale") or 1))
            yield f"        if {found} != {wanted}:"
            yield '            sys.exit("the output has a wrong zero point or tensor scale")'
        yield "        outputs = outputs.values, outputs.qinfo.scale"
    for condition, message in _contract(saved, specs, codes, on_host):
        yield f"    if {condition}:\n        sys.exit({message!r})"
    yield "    outputs = [y.values if hasattr(y, 'qinfo') else y for y in outputs]"
    yield "    pairs = zip(outputs, OUTPUTS, strict=True)"
    yield f"    return all([is_right({on_host}(y), **allowed) for y, allowed in pairs])"


def _contract(
    saved: SavedCase, specs: tuple[OutputSpec, ...], codes: list[str], on_host: str
) -> Iterator[tuple[str, str]]:
    """For a failure other than wrong values: the condition that shows it, and what to say."""
    reason, case = saved.result.reason, saved.result.case
    if reason == "wrong type":
        kinds = "hasattr(y, 'dtype')" + (" or hasattr(y, 'qinfo')" if specs[0].qinfo else "")
        yield f"not all({kinds} for y in outputs)", "the output is not an array"
    if reason == "not in place":
        output = "outputs[0].values if hasattr(outputs[0], 'qinfo') else outputs[0]"
        yield f"address({output}) != buffer", "the output is not in the first input's buffer"
    for i, spec in enumerate(specs if reason == "wrong qinfo" else ()):
        if spec.qinfo:
            qinfo, wanted = f"outputs[{i}].qinfo", tuple(to_json(spec.qinfo).values())
            got = f"(np.float32({qinfo}.scale).tolist(), np.int32({qinfo}.zero_point).tolist())"
            message = f"the output's scale and zero point are not {wanted}"
            yield f"hasattr(outputs[{i}], 'qinfo') and {got} != {wanted}", message
    first = 1 if case and case.program.mode == IN_PLACE else 0
    for i in range(first, len(codes)) if reason == "changed its input" else ():
        now, before = f"{on_host}(inputs[{i}]{codes[i]})", f"INPUTS[{i}]{codes[i]}"
        yield f"{now}.tobytes() != {before}.tobytes()", f"the kernel changed input {i}"


def _runtime_used_by(text: str) -> list[str]:
    """The definitions for reproducers that `text` names, and those that they use."""
    modules = (runtime, rotation, picks, guards)
    source = "".join([*map(inspect.getsource, modules), inspect.getsource(Violation)])
    words = set(re.findall(r"\w+", text))
    definitions: dict[str, str] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.AnnAssign):
            name = ast.unparse(node.target) if isinstance(node, ast.AnnAssign) else node.name
            decorators = [f"@{ast.unparse(each)}" for each in getattr(node, "decorator_list", ())]
            definitions[name] = "\n".join([*decorators, ast.get_source_segment(source, node) or ""])
    for _ in definitions:  # one may use another
        for name in words & definitions.keys():
            words |= set(re.findall(r"\w+", definitions[name]))
    return [definition for name, definition in definitions.items() if name in words]


def _lines(items: Iterable[str]) -> str:
    """The inside of a list or a call, an item a line."""
    return "".join(f"\n{item},".replace("\n", "\n    ") for item in items) + "\n"
