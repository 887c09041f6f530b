"""Inference runtimes as kernels: each call builds a model of one operator, and runs it."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from jaxval import catalog
from jaxval.core import quantized
from jaxval.core.attributes import Attrs, AttrValue, weight_layout
from jaxval.core.call import Call, OutputSpec
from jaxval.core.dtypes import QUANTIZED, element_type
from jaxval.core.errors import choose, require
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, Tensor, values_of, with_values

Outputs = HostTensor | tuple[HostTensor, ...]

TARGETS = {
    "litert": ("litert", "reference"),
    "litert-optimized": ("litert", "optimized"),
    "litert-xnnpack": ("litert", "xnnpack"),
    "onnxruntime": ("onnxruntime", "cpu"),
}
"""The module of this package that holds each Runtime, and its name there."""
# The packages that each of those modules needs. The extra that installs them has its name.
_IMPORTS = {"litert": ("ai_edge_litert",), "onnxruntime": ("onnxruntime", "onnx")}
PACKAGES = {
    name: ("ai-edge-litert" if module == "litert" else module,)
    for name, (module, _) in TARGETS.items()
}
"""By target, the distribution whose version its results depend on."""
# These say how an output is judged, not what is computed.
_JUDGING = ("arithmetic", "mixed_precision")


class Constant(NamedTuple):
    """An input that is stored in the model. Its scales run along `axis`."""

    values: np.ndarray
    qinfo: QuantInfo | None = None
    axis: int = 0


def is_installed(target: str) -> bool:
    module, _ = TARGETS[choose("target", target, TARGETS)]
    return all(map(find_spec, _IMPORTS[module]))


def require_installed(target: str) -> None:
    module, _ = TARGETS[choose("target", target, TARGETS)]
    needed = " and ".join(_IMPORTS[module])
    require(is_installed(target), f"target {target} needs {needed}: pip install 'jaxval[{module}]'")


def load_runtime(target: str) -> "Runtime":
    require_installed(target)
    module, name = TARGETS[target]
    return getattr(import_module(f"jaxval.targets.{module}"), name)


def runtime_kernel_name(target: str, op: str) -> str:
    """The kernel as MODULE:FUNCTION, which `--kernel` takes."""
    module, name = TARGETS[target]
    return f"jaxval.targets.{module}:{name}.{op}"


@dataclass(frozen=True)
class Runtime[Node]:
    """Has a NumPy kernel for each operator, as in `runtime.conv2d(x, w)`."""

    builders: Mapping[str, Callable[..., Node]]
    """From inputs and attributes to a node. Each names the attributes that it can express."""
    execute: Callable[[Node, Sequence[OutputSpec]], Sequence[np.ndarray]]
    float_only: Collection[str]
    """The operators that have no 8-bit form."""
    opt_in: tuple[str, ...]
    channels_first: bool
    """The layout of the builders that name none. Tensors in the other are transposed for them."""
    rare_codes: tuple[str, ...] = ()
    """The codes that it also takes, and gets only if asked."""

    def __getattr__(self, op: str) -> Callable[..., Outputs]:
        if op not in catalog.operators():
            raise AttributeError(f"there is no operator {op!r}")

        def kernel(*inputs: Tensor, **attrs: AttrValue) -> Outputs:
            return self._run(op, inputs, attrs)

        return kernel

    def dtypes(self, op: str) -> tuple[str, ...]:
        usual = ("float32",) if op in self.float_only else ("float32", *QUANTIZED)
        return tuple(dtype for dtype in usual if dtype in catalog.lookup(op).dtypes)

    def held(self, op: str) -> Attrs:
        """The attributes that the runtime has only at their defaults."""
        if op not in self.builders:
            return {}
        free = (*_named_by(self.builders[op]), "layout", "arithmetic")
        return {n: value for n, value in catalog.lookup(op).defaults.items() if n not in free}

    def _run(self, op: str, given: tuple[Tensor, ...], attrs: Attrs) -> Outputs:
        if op not in self.builders:
            raise NotImplementedError(f"this target has no {op}, only {', '.join(self.builders)}")
        operator, builder = catalog.lookup(op), self.builders[op]
        call = operator.bind(given, attrs)
        (spec, *others), named = operator.output_specs(call), _named_by(builder)
        self._require_support(op, call, spec)
        inputs = [quantized.on_host(tensor) for tensor in call.inputs]
        layout = native = call.attrs.get("layout", "")
        if layout and "layout" not in named:
            space = layout[1:].replace("C", "")
            native = f"NC{space}" if self.channels_first else f"N{space}C"
            inputs[0] = rearranged(inputs[0], layout, native)
            if len(inputs) > 1:
                inputs[1] = rearranged(inputs[1], weight_layout(layout), weight_layout(native))
            spec = spec._replace(shape=tuple(spec.shape[layout.index(axis)] for axis in native))
        attrs = call.attrs | {"out_qinfo": spec.qinfo}
        node = builder(*inputs, **{name: attrs[name] for name in named if name in attrs})
        first, *rest = self.execute(node, (spec, *others))
        values = values_of(rearranged(first, native, layout))
        output = QArray(values, spec.qinfo) if spec.qinfo else values
        return (output, *rest) if rest else output

    def _require_support(self, op: str, call: Call, spec: OutputSpec) -> None:
        rare = () if op in self.float_only else self.rare_codes
        supported(call.dtype in (*self.dtypes(op), *rare), f"{op} on {call.dtype}")
        supported(not any(0 in shape for shape in call.shapes), "an empty tensor")
        attrs = call.attrs
        if isinstance(call.lead, QArray) and spec.qinfo == call.lead.qinfo:
            attrs = attrs | {"out_qinfo": None}  # the default, which means the same
        for name, default in self.held(op).items():
            supported(name in _JUDGING or attrs[name] == default, f"{op} with another {name}")
        tensors = [(x.qinfo, quantized.type_of(x)) for x in call.inputs if isinstance(x, QArray)]
        for qinfo, codes in [*tensors, (spec.qinfo, element_type(spec.dtype))]:
            zeros = np.ravel(qinfo.zero_point if qinfo else ())
            are_codes = np.all((codes.lowest <= zeros) & (zeros <= codes.highest))
            supported(are_codes, "a zero point that is no code")
            supported(not (codes.is_symmetric and zeros.any()), f"{codes.name} with a zero point")
            is_taken = not qinfo or codes.name in (*QUANTIZED, *rare)
            supported(is_taken, f"{op} with {codes.name}")


def supported(condition: object, what: str) -> None:
    """Unless `condition` holds, the case is `unsupported`."""
    if not condition:
        raise NotImplementedError(f"the runtime does not take {what}")


def same_padding(sizes: Sequence[int], extents: Sequence[int], stride: Sequence[int]) -> list[int]:
    """For each axis, the padding in all that gives a window for each step of `stride`."""
    axes = zip(sizes, extents, stride)
    return [max((size - 1) // step * step + cells - size, 0) for size, cells, step in axes]


def halves(totals: Sequence[int]) -> list[tuple[int, int]]:
    """Padding before and after, with the odd cell after."""
    return [(int(total) // 2, int(total - total // 2)) for total in totals]


def rearranged(tensor: HostTensor, layout: str, new_layout: str) -> HostTensor:
    if layout == new_layout:
        return tensor
    return with_values(tensor, values_of(tensor).transpose([*map(layout.index, new_layout)]))


@functools.cache
def _named_by(builder: Callable[..., object]) -> tuple[str, ...]:
    parameters = inspect.signature(builder).parameters.values()
    return tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
