"""Puts a reproducer together: the kernel, the inputs, the allowed outputs and the check."""

import ast
import inspect
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import grid_of
from jaxval.bounds.verdict import allowed_ranges, assess
from jaxval.cases.saved import SavedCase
from jaxval.catalog import Operator
from jaxval.core.call import OutputSpec
from jaxval.core.case import IN_PLACE
from jaxval.core.dtypes import is_float
from jaxval.core.encoding import to_json
from jaxval.core.quantized import QArray
from jaxval.reproducer import kernels, runtime
from jaxval.reproducer.kernels import KernelSource
from jaxval.reproducer.literals import array_source, comment, dtype_source
from jaxval.runner.examine import enclosures

MOST_ELEMENTS = 2**21
_IMPORTS = {
    "base64.": "import base64",
    "importlib.": "import importlib",
    "sys.": "import sys",
    "zlib.": "import zlib",
    "NamedTuple": "from typing import NamedTuple",
    "bfloat16": "import ml_dtypes",
    "ml_dtypes.": "import ml_dtypes",
    "jax.device_put": "import jax",
    "np.": "import numpy as np",
}


def fits(operator: Operator, saved: SavedCase) -> bool:
    outputs = sum(math.prod(spec.shape) for spec in operator.output_specs(saved.call))
    return saved.call.elements + outputs <= MOST_ELEMENTS


def recorded_script(operator: Operator, saved: SavedCase) -> str:
    """A script that holds the kernel's output, and no kernel. Empty if there is no output."""
    if not (saved.outputs and fits(operator, saved)):
        return ""
    return script_text(operator, saved, kernels.recorded(saved))


def script_text(
    operator: Operator,
    saved: SavedCase,
    source: KernelSource,
    platform: str = "",
    setting: str = "",
) -> str:
    """`platform` is where the inputs go, and `setting` describes the device for the reader."""
    code, specs = source.embedding, operator.output_specs(saved.call)
    inputs = _lines(map(code.expression, saved.call.inputs))
    with np.errstate(all="ignore"):
        pairs = zip(enclosures(operator, saved.call, specs, saved.model), specs)
        outputs = _lines(_allowed(*pair, saved) for pair in pairs)
    body = [
        *code.statements,
        f"INPUTS = [{inputs}]\nOUTPUTS = [{outputs}]",
        "\n".join(_main(saved, specs, source.library, platform)),
        'if __name__ == "__main__":\n    sys.exit(0 if main() else 1)',
    ]
    body = [*_runtime_used_by("\n".join(body)), *body]
    text = "\n\n\n".join(body)
    imports = {*code.imports, *(line for sign, line in _IMPORTS.items() if sign in text)}
    heading = [
        # The first two lines are ours alone, since Python reads an encoding from a comment there.
        "Exits with 1 while the fault is there, and with 0 once it is fixed.",
        source.origin,
        "",
        f"{saved.kernel or 'the JAX operator'} as {operator.name}{setting and ' on '}{setting}",
        str(saved.result),
    ]
    ordered = "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))
    future = "from __future__ import annotations"
    return "\n\n".join([comment("\n".join(heading)), future, ordered]) + f"\n\n\n{text}\n"


def _allowed(enclosure: Enclosure, spec: OutputSpec, saved: SavedCase) -> str:
    """The arguments of `runtime.is_right` for one output."""
    storage = spec.storage if is_float(spec.storage) else np.dtype(np.float64)

    def source(values: Any, dtype: Any = storage) -> str:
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
    fields = [
        f"dtype={dtype_source(spec.storage)}",
        f"expected={source(enclosure.value, np.float64)}",
        f"allowed=[{listed}]",
    ]
    if np.any(signs := _zero_signs(enclosure, spec, saved)):
        fields.append(f"zero_sign={source(signs, np.int8)}")
    return f"dict({_lines(fields)})"


def _zero_signs(enclosure: Enclosure, spec: OutputSpec, saved: SavedCase) -> Any:
    """1 or -1 where the verdict takes a zero of that sign only."""
    positive, negative = (
        assess(np.full(spec.shape, zero, spec.storage), enclosure, spec, saved.model).wrong
        for zero in (0.0, -0.0)
    )
    return np.int8(0 if negative is None else negative) - (0 if positive is None else positive)


def _main(
    saved: SavedCase, specs: tuple[OutputSpec, ...], library: str, platform: str
) -> Iterator[str]:
    """The source of `main`, with no more checks than this failure needs."""
    chosen = f"jax.devices({platform!r})[0]" if platform else "None"
    handed = {
        "numpy": "{}.copy()",
        "jax": f"jax.device_put({{}}.copy(), {chosen})",
        "torch": f"to_torch({{}}.copy(), {'cuda' if platform == 'gpu' else 'cpu'!r})",
    }[library]
    if library == "jax" and saved.result.reason == "not in place":
        handed = f"jax.device_put({handed}, may_alias=False)"
    on_host = "from_torch" if library == "torch" else "np.asarray"
    codes = [".values" * isinstance(tensor, QArray) for tensor in saved.call.inputs]
    yield "def main():"
    yield "    inputs = ["
    for i, values in enumerate(codes):
        copy = handed.format(f"INPUTS[{i}]{values}")
        yield f"        {f'QArray({copy}, INPUTS[{i}].qinfo)' if values else copy},"
    yield "    ]"
    if saved.result.reason == "not in place":
        yield f"    buffer = address(inputs[0]{codes[0]})"
    yield f"    outputs = {'run(*inputs)' if len(specs) > 1 else '[run(*inputs)]'}"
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
        kinds = (
            "hasattr(y, 'dtype') or hasattr(y, 'qinfo')"
            if specs[0].qinfo
            else "hasattr(y, 'dtype')"
        )
        yield f"not all({kinds} for y in outputs)", "the output is not an array"
    if reason == "not in place":
        output = "outputs[0].values if hasattr(outputs[0], 'qinfo') else outputs[0]"
        yield f"address({output}) != buffer", "the output is not in the first input's buffer"
    for i, spec in enumerate(specs if reason == "wrong qinfo" else ()):
        if spec.qinfo:
            qinfo, wanted = f"outputs[{i}].qinfo", tuple(to_json(spec.qinfo).values())
            differs = (
                f"(np.float32({qinfo}.scale).tolist(), np.int32({qinfo}.zero_point).tolist()) "
                f"!= {wanted}"
            )
            message = f"the output's scale and zero point are not {wanted}"
            yield f"hasattr(outputs[{i}], 'qinfo') and {differs}", message
    first = int(bool(case and case.program.mode == IN_PLACE))
    for i in range(first, len(codes)) if reason == "changed its input" else ():
        now, before = f"{on_host}(inputs[{i}]{codes[i]})", f"INPUTS[{i}]{codes[i]}"
        yield f"{now}.tobytes() != {before}.tobytes()", f"the kernel changed input {i}"


def _runtime_used_by(text: str) -> Iterator[str]:
    words = set(re.findall(r"\w+", text))
    words |= {"QuantInfo"} if "QArray" in words else set()
    source = inspect.getsource(runtime)
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in words:
            yield ast.get_source_segment(source, node) or ""


def _lines(items: Iterable[str]) -> str:
    """The inside of a list or a call, an item a line."""
    return "".join(f"\n{item},".replace("\n", "\n    ") for item in items) + "\n"
