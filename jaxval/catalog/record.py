"""The record that describes an operator to the rest of jaxval."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from random import Random
from typing import Any, NamedTuple

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.cases.generate import Request, filled_alike
from jaxval.cases.meanings import meaning
from jaxval.catalog.blocks import Block
from jaxval.core.attributes import Choice, Parser, optional, parse_plain, parse_qinfo
from jaxval.core.call import Attachment, Call, OutputSpec, Shape
from jaxval.core.dtypes import FLOATS, QUANTIZED
from jaxval.core.errors import UsageError, require, unknown
from jaxval.core.quantized import QArray, QuantInfo, dtype_of
from jaxval.reference.quantization import real_values

Attrs = dict[str, Any]
Shapes = tuple[Shape, ...]
ACL_ARITHMETICS = ("acl", "acl-2023", "acl-opencl")
QUANTIZATION = ("out_qinfo", "arithmetic")


class Sketch(NamedTuple):
    """A program before the user's pins are applied. The record's `arrange` reads `sizes`."""

    sizes: Any
    attrs: Mapping[str, Any] = {}
    needs: str = ""
    """What a user's kernel must opt in to, to be given this: `empty` or `per_channel`."""
    fills: tuple[str, ...] = ()
    """The only fills worth running, if not all are."""
    exhaustive: bool = False
    """Whether it gets every one of its `fills`, however large it is."""


class Invalid(NamedTuple):
    """A call that must be refused, by a message that holds `names`."""

    names: str
    shapes: Shapes
    attrs: Mapping[str, Any] = {}
    dtype: str = "float32"


def _dequantized(call: Call) -> tuple[Any, ...]:
    return tuple(real_values(x) if isinstance(x, QArray) else x for x in call.inputs)


def _alike(inputs: int = 1) -> Iterator[Sketch]:
    for shape in ((2, 3, 5, 7), (4099,), (259, 263), (1,), (3, 261, 5), (2, 8, 16, 32)):
        yield Sketch((shape,) * inputs)


def _usual_fills(dtype: str, attrs: Attrs) -> tuple[str, ...]:
    if dtype in QUANTIZED:
        return ("uniform", "centered", "ties", "saturating", "same", "narrow")
    if "float" in dtype:
        return ("normal", "integers", "positive", "sparse", "offset", "span", "ties", "near_one")
    return ("uniform", "limits", "small")


@dataclass(frozen=True, kw_only=True, eq=False)
class Operator:
    # What it computes.
    name: str
    reference: Callable[..., Any]
    """Its signature is the operator's: inputs by position, attributes keyword-only."""
    bound: Callable[[Call, Model], Enclosure | tuple[Enclosure, ...]]
    """What a right kernel may hold before its last rounding: real values, even for codes."""
    output_shape: Callable[..., Shape] = lambda x, *others, **attrs: x
    output_dtype: Callable[[str, Attrs], str] = lambda dtype, attrs: dtype
    outputs: Callable[[Call], tuple[OutputSpec, ...]] | None = None
    """For an operator with several outputs."""
    implementation: Callable[..., Any] | None = None
    """The JAX operator, if it is not `jaxval.ops.<name>`."""

    # What it accepts.
    dtypes: tuple[str, ...] = (*FLOATS, *QUANTIZED)
    input_dtypes: Callable[[str], Mapping[int, str]] = lambda dtype: {}
    """By position, the inputs whose dtype is not the call's."""
    other_dtypes: Callable[[str], Mapping[int, str]] = lambda dtype: {}
    """By position, a second dtype that an input may have. No suite gives it to a kernel."""
    int64_inputs: Callable[[str], Collection[int]] = lambda library: ()
    """The int32 inputs that a kernel of this library is handed as int64."""
    gives_indices: bool = False
    """Whether a kernel may return int64 for its int32 output."""
    attributes: Mapping[str, Parser] = field(default_factory=dict)
    extras: tuple[str, ...] = ()
    """Attributes that most kernels lack: `**attrs` gets one only if it is not at its default."""
    arithmetics: tuple[str, ...] = ()
    alike: tuple[str, ...] = ()
    """Those of its arithmetics that give the same codes, so that one is computed for all."""
    check: Callable[[Shapes, Attrs], None] = lambda shapes, attrs: None
    """Raises a UsageError if shapes and attributes do not go together."""
    check_values: Callable[[Call], None] = lambda call: None
    """The same for what shapes do not tell, such as an index out of range. Inputs may be traced."""
    channel_axis: Callable[[Attrs], int] | None = None
    """The axis of the second input along which its scale may vary."""
    per_axis: bool = False
    """Whether codes, going in or out, may have scales and zero points along `axis`."""
    invalid: tuple[Invalid, ...] = ()

    # How it is tested.
    sketches: Callable[[], Iterable[Sketch]] = _alike
    """The programs that every kernel gets. By default, all of a program's inputs have one shape."""
    variations: Callable[[Random], Iterable[Sketch]] = lambda random: ()
    """More, for kernels that compile nothing. `full` draws them several times."""
    arrange: Callable[[Any, Attrs, frozenset[str]], tuple[Shapes, Attrs]] = (
        lambda sizes, attrs, fixed: (sizes, attrs)
    )
    """Input shapes for a sketch's sizes, mending any attribute that is not `fixed`."""
    fills: Callable[[str, Attrs], tuple[str, ...]] = _usual_fills
    """For a dtype, the most telling first: large programs get only a few."""
    inputs: Callable[[Request], tuple[Any, ...]] = field(default_factory=filled_alike)
    terms: Callable[[Shapes, Attrs], int] = lambda shapes, attrs: 1
    """The most elements of the first input that go into one output."""
    dequantized: Callable[[Call], tuple[Any, ...]] = _dequantized
    real_reference: Callable[..., Any] | None = None
    """The operator from real values to real values, if `reference` is not that."""
    growth: Callable[[Shapes, Attrs], Shapes] | None = None
    """For dynamic shapes, the step by which each axis may grow. Zero keeps it fixed."""
    runtime: tuple[str, ...] = ()
    """The attributes that `<name>_runtime` takes as int32 tensors."""
    split: Callable[[Call, int], Iterator[Block]] = lambda call, pieces: iter(())
    """Cuts a call into up to so many that each give a part of the output."""
    describe_fill: Callable[[str, Shapes, str], str] = lambda fill, shapes, dtype: meaning(
        fill, dtype
    )
    describe_sizes: Callable[[Shapes], str] = lambda shapes: ""
    """The size of each dimension that has a name."""
    input_labels: tuple[str, ...] = ()
    """What a report calls the inputs, if not by their names in the signature."""
    attachment: Callable[[Call, Model], Attachment | None] = lambda call, model: None

    def __post_init__(self) -> None:
        if self.sketches is _alike:
            inputs = len(self.input_parameters)
            object.__setattr__(self, "sketches", functools.partial(_alike, inputs))

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.reference)

    @functools.cached_property
    def input_parameters(self) -> tuple[inspect.Parameter, ...]:
        return tuple(p for p in self.signature.parameters.values() if p.kind < p.KEYWORD_ONLY)

    @functools.cached_property
    def attribute_names(self) -> tuple[str, ...]:
        return tuple(p.name for p in self.signature.parameters.values() if p.kind == p.KEYWORD_ONLY)

    @functools.cached_property
    def defaults(self) -> Attrs:
        parameters = (self.signature.parameters[name] for name in self.attribute_names)
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    @functools.cached_property
    def parsers(self) -> Mapping[str, Parser]:
        shared = {
            "out_qinfo": optional(parse_qinfo) if "out_qinfo" in self.defaults else parse_qinfo,
            "arithmetic": optional(Choice(*self.arithmetics)),
        }
        return {**shared, **self.attributes}

    @property
    def layouts(self) -> tuple[str, ...]:
        parser = self.attributes.get("layout")
        return parser.names if isinstance(parser, Choice) else ()

    def kernel(self, suffix: str = "") -> Callable[..., Any]:
        if self.implementation and not suffix:
            return self.implementation
        found = getattr(import_module("jaxval.ops"), self.name + suffix, None)
        if found is None:
            raise UsageError(f"{self.name} has no implementation of its own: name a kernel")
        return found

    def parse(self, attrs: Mapping[str, Any]) -> Attrs:
        """Checks each attribute on its own, and makes it hashable."""
        for name in attrs:
            if name not in self.attribute_names:
                raise unknown(f"{self.name} attribute", name, self.attribute_names)
        parsers = self.parsers
        return {name: parsers.get(name, parse_plain)(name, value) for name, value in attrs.items()}

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], wide: bool = False) -> Call:
        """The call that these arguments make, if it is valid. `wide` admits float64."""
        by_name = {p.name: kwargs[p.name] for p in self.input_parameters if p.name in kwargs}
        given = self.parse({name: kwargs[name] for name in kwargs if name not in by_name})
        try:
            bound = self.signature.bind(*args, **by_name, **given)
        except TypeError as error:
            raise UsageError(f"{self.name}: {error}") from None
        inputs = list(bound.args)
        while len(inputs) > 1 and inputs[-1] is None and self.is_optional(len(inputs) - 1):
            inputs.pop()
        call = Call(tuple(inputs), self.defaults | given)
        self._check_inputs(call, wide)
        self.check(call.shapes, call.attrs)
        self.check_values(call)
        return call

    def input_name(self, position: int) -> str:
        if position < len(self.input_labels):
            return self.input_labels[position]
        return self.input_parameters[min(position, len(self.input_parameters) - 1)].name

    def output_qinfo(self, call: Call) -> QuantInfo | None:
        if not self.gives_codes(call.dtype, call.attrs):
            return None
        return call.attrs.get("out_qinfo") or call.lead.qinfo

    def gives_codes(self, dtype: str, attrs: Attrs) -> bool:
        return self.output_dtype(dtype, attrs) in QUANTIZED

    def fits_in_place(self, dtype: str, shapes: Shapes, attrs: Attrs) -> bool:
        """Whether the output could take over the buffer of the first input."""
        return (
            not self.outputs
            and self.output_dtype(dtype, attrs) == self.input_dtypes(dtype).get(0, dtype)
            and self.output_shape(*shapes, **attrs) == shapes[0]
        )

    def output_specs(self, call: Call) -> tuple[OutputSpec, ...]:
        if self.outputs:
            return self.outputs(call)
        shape = self.output_shape(*call.shapes, **call.attrs)
        dtype = self.output_dtype(call.dtype, call.attrs)
        axis = call.attrs["axis"] if self.per_axis else -1
        return (OutputSpec(tuple(shape), dtype, self.output_qinfo(call), axis, self.gives_indices),)

    def real_result(self, call: Call) -> np.ndarray:
        """The reference's result on what the inputs stand for, before any quantization."""
        attrs = {name: value for name, value in call.attrs.items() if name not in QUANTIZATION}
        result = (self.real_reference or self.reference)(*self.dequantized(call), **attrs)
        return np.asarray(result[0] if isinstance(result, tuple) else result)

    def is_optional(self, position: int) -> bool:
        return (
            position < len(self.input_parameters)
            and self.input_parameters[position].default is None
        )

    def _check_inputs(self, call: Call, wide: bool) -> None:
        require(call.inputs, f"{self.name} needs at least one input")
        for position, tensor in enumerate(call.inputs):
            if not isinstance(tensor, QArray) and not hasattr(tensor, "dtype"):
                name = self.input_name(position)
                raise UsageError(
                    f"{name} must be an array or a QArray, got {type(tensor).__name__}"
                )
        dtype = call.dtype
        if dtype not in self.dtypes and not (wide and dtype == "float64"):
            position = [x is call.lead for x in call.inputs].index(True)
            raise UsageError(
                f"{self.input_name(position)} has dtype {dtype}, but {self.name} takes "
                f"{', '.join(self.dtypes)}" + ". 8-bit codes go in a QArray" * ("int8" in dtype)
            )
        if not self.gives_codes(dtype, call.attrs):
            for name in QUANTIZATION:
                require(
                    call.attrs.get(name) is None, f"{name} is for quantized inputs, not {dtype}"
                )
        others, seconds = self.input_dtypes(dtype), self.other_dtypes(dtype)
        for position, tensor in enumerate(call.inputs):
            name, expected = self.input_name(position), others.get(position, dtype)
            # Real models pair unsigned activations with signed weights.
            mixed = (
                position == 1 and self.channel_axis and {expected, dtype_of(tensor)} <= {*QUANTIZED}
            )
            if dtype_of(tensor) not in (expected, seconds.get(position)) and not mixed:
                raise UsageError(f"{name} must have dtype {expected}, got {dtype_of(tensor)}")
            if isinstance(tensor, QArray) and tensor.qinfo.per_channel and not self.per_axis:
                self._check_channels(name, tensor, position, call.attrs)

    def _check_channels(self, name: str, tensor: QArray, position: int, attrs: Attrs) -> None:
        if position != 1 or self.channel_axis is None:
            raise UsageError(f"{name} must have a single scale, not one for each channel")
        require(not np.ndim(tensor.qinfo.zero_point), f"{name} must have a single zero point")
        axis, scales = self.channel_axis(attrs), len(tensor.qinfo.scale)
        require(
            tensor.ndim > 1 and -tensor.ndim <= axis < tensor.ndim and tensor.shape[axis] == scales,
            f"the scale of {name} has {scales} entries, not one for each output channel "
            f"of shape {tensor.shape}",
        )
