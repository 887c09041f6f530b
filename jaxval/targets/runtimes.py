"""Inference runtimes as kernels: each call builds a model of one operator, and runs it."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from jaxval import catalog
from jaxval.core.attributes import weight_layout
from jaxval.core.call import OutputSpec
from jaxval.core.dtypes import QUANTIZED, code_range
from jaxval.core.errors import choose, require
from jaxval.core.quantized import QArray, on_host, values_of, with_values


class _Entry(NamedTuple):
    extra: str
    """Also the name of its module in this package."""
    attribute: str
    imports: tuple[str, ...]


TARGETS = {
    "litert": _Entry("litert", "reference", ("ai_edge_litert",)),
    "litert-optimized": _Entry("litert", "optimized", ("ai_edge_litert",)),
    "litert-xnnpack": _Entry("litert", "xnnpack", ("ai_edge_litert",)),
    "onnxruntime": _Entry("onnxruntime", "cpu", ("onnxruntime", "onnx")),
}
# These say how an output is judged, not what is computed.
_JUDGING = ("arithmetic", "mixed_precision")


def is_installed(target: str) -> bool:
    return all(map(find_spec, TARGETS[choose("target", target, TARGETS)].imports))


def load_runtime(target: str) -> "Runtime":
    installed, entry = is_installed(target), TARGETS[target]
    require(
        installed,
        f"target {target} needs {' and '.join(entry.imports)}: pip install 'jaxval[{entry.extra}]'",
    )
    return getattr(import_module(f"jaxval.targets.{entry.extra}"), entry.attribute)


def runtime_kernel_name(target: str, op: str) -> str:
    """The kernel as MODULE:FUNCTION, which `--kernel` takes."""
    entry = TARGETS[target]
    return f"jaxval.targets.{entry.extra}:{entry.attribute}.{op}"


@dataclass(frozen=True)
class Runtime:
    """Has a NumPy kernel for each operator, as in `runtime.conv2d(x, w)`."""

    builders: Mapping[str, Callable[..., Any]]
    """From inputs and attributes to a node. One names only the attributes that it can express."""
    execute: Callable[[Any, OutputSpec], np.ndarray]
    float_only: Collection[str]
    """The operators that have no 8-bit form."""
    opt_in: tuple[str, ...]
    packages: tuple[str, ...]
    channels_first: bool
    """The layout of the builders that name none. Tensors in the other are transposed for them."""

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op not in catalog.operators():
            raise AttributeError(f"there is no operator {op!r}")

        def kernel(*inputs: Any, **attrs: Any) -> Any:
            return self._run(op, inputs, attrs)

        return kernel

    def dtypes(self, op: str) -> tuple[str, ...]:
        return ("float32",) if op in self.float_only else ("float32", *QUANTIZED)

    def held(self, op: str) -> dict[str, Any]:
        """The attributes that the runtime has only at their defaults."""
        if op not in self.builders:
            return {}
        free = (*_named_by(self.builders[op]), "layout", "arithmetic")
        return {n: value for n, value in catalog.lookup(op).defaults.items() if n not in free}

    def _run(self, op: str, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        if op not in self.builders:
            raise NotImplementedError(f"this target has no {op}, only {', '.join(self.builders)}")
        operator, builder = catalog.lookup(op), self.builders[op]
        call = operator.bind(inputs, attrs)
        (spec,), named = operator.output_specs(call), _named_by(builder)
        supported(call.dtype in self.dtypes(op), f"{op} on {call.dtype}")
        supported(all(map(all, call.shapes)), "an empty tensor")
        inputs, attrs = tuple(map(on_host, call.inputs)), dict(call.attrs)
        if spec.qinfo and isinstance(call.lead, QArray) and spec.qinfo == call.lead.qinfo:
            attrs["out_qinfo"] = None
        for name, default in self.held(op).items():
            supported(name in _JUDGING or attrs[name] == default, f"{op} with another {name}")
        for tensor in (*inputs, spec):
            _require_zero_code(tensor)
        attrs["out_qinfo"] = spec.qinfo
        layout = native = attrs.get("layout", "")
        if layout and "layout" not in named:
            space = layout[1:].replace("C", "")
            native = f"NC{space}" if self.channels_first else f"N{space}C"
            orders = (layout, native), (weight_layout(layout), weight_layout(native))
            inputs = (*map(rearranged, inputs, *zip(*orders)), *inputs[2:])
            spec = spec._replace(shape=tuple(spec.shape[layout.index(axis)] for axis in native))
        output = self.execute(builder(*inputs, **{name: attrs[name] for name in named}), spec)
        output = rearranged(output, native, layout)
        return QArray(output, spec.qinfo) if spec.qinfo else output


def supported(condition: object, what: str) -> None:
    if not condition:
        raise NotImplementedError(f"the runtime does not take {what}")


def rearranged(tensor: Any, layout: str, new_layout: str) -> Any:
    if layout == new_layout:
        return tensor
    return with_values(tensor, values_of(tensor).transpose([*map(layout.index, new_layout)]))


@functools.cache
def _named_by(builder: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(builder).parameters.values()
    return tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)


def _require_zero_code(tensor: Any) -> None:
    if qinfo := getattr(tensor, "qinfo", None):
        low, high = code_range(
            tensor.storage if isinstance(tensor, OutputSpec) else tensor.values.dtype
        )
        supported(low <= qinfo.zero_point <= high, "a zero point that is no code")
