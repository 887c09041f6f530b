"""The calls that an operator accepts, and the shapes and dtypes that it returns for them."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxval.catalog.arithmetics import takes_codes
from jaxval.core import attributes as parsing
from jaxval.core.attributes import Attrs, AttrValue, Choice, Parser, optional, parse_qinfo
from jaxval.core.call import Call, OutputSpec, Shape, Shapes
from jaxval.core.dtypes import (
    BLOCKED_TYPES,
    CODE_TYPES,
    FLOATS,
    QUANTIZED,
    RARE_CODES,
    element_type,
)
from jaxval.core.errors import UsageError, require, unknown
from jaxval.core.quantized import QArray, QuantInfo, dtype_of, has_blocks

QUANTIZATION = ("out_qinfo", "arithmetic")
"""The attributes that matter only where the output holds codes."""
NARROWING = {"saturate": True, "round_mode": "up"}
"""Those that matter only in a cast to a narrow float, which no suite has unless `to` is pinned."""


class Invalid(NamedTuple):
    """A call that must be refused, by a message that holds `names`."""

    names: str
    shapes: Shapes
    attrs: Mapping[str, AttrValue] = {}
    dtype: str = "float32"


@dataclass(frozen=True, kw_only=True, eq=False)
class Contract:
    reference: Callable[..., Any]
    """Its signature is the operator's: inputs by position, attributes keyword-only."""
    name: str = ""
    """By default, that of `reference`."""

    dtypes: tuple[str, ...] = (*FLOATS, *QUANTIZED)
    rare_dtypes: tuple[str, ...] | None = None
    """Those that a kernel gets only if asked. By default, one that takes codes takes any."""
    call_only_dtypes: tuple[str, ...] = ()
    """Those that a call may have too, though no suite does."""
    suits: Callable[[str, Attrs], bool] = lambda dtype, attrs: True
    """Whether one of `dtypes` goes with these attributes."""
    input_dtypes: Callable[[str], Mapping[int, str]] = lambda dtype: {}
    """By position, the inputs whose dtype is not the call's."""
    other_dtypes: Callable[[str], Mapping[int, str]] = lambda dtype: {}
    """By position, a second dtype that an input may have. No suite gives it to a kernel."""
    int64_inputs: Callable[[str], Collection[int]] = lambda library: ()
    """The int32 inputs that a kernel of this library is handed as int64."""
    channel_axis: Callable[[Attrs], int] | None = None
    """For an input, weights and a bias: the axis along which the weights' quantization may vary."""
    row_axis: Callable[[Attrs], int] | None = None
    """The axis along which that of the first input may vary."""
    per_axis: bool = False
    """Whether codes, going in or out, may have scales and zero points along `axis`."""

    attributes: Mapping[str, Parser] = field(default_factory=dict)
    """The parser of each. `out_qinfo`, `arithmetic` and `mixed_precision` need none."""
    extras: tuple[str, ...] = ()
    """Attributes that most kernels lack: `**attrs` gets one only if it is not at its default."""
    arithmetics: tuple[str, ...] = ()
    """The values that the attribute `arithmetic` may take."""

    check: Callable[[Shapes, Attrs], None] = lambda shapes, attrs: None
    """Raises a UsageError if shapes and attributes do not go together."""
    check_values: Callable[[Call], None] = lambda call: None
    """The same for what shapes do not tell, such as an index out of range. Inputs may be traced."""
    invalid: tuple[Invalid, ...] = ()
    """Calls that jaxval's own tests require it to refuse."""

    output_shape: Callable[..., Shape] = lambda x, *others, **attrs: x
    """Takes the shapes of the inputs, and the attributes. By default, the first input's."""
    output_dtype: Callable[[str, Attrs], str] = lambda dtype, attrs: dtype
    gives_indices: bool = False
    """Whether a kernel may return int64 for its int32 output."""
    outputs: Callable[[Call], tuple[OutputSpec, ...]] | None = None
    """Gives the shape and dtype of each output, if there are several."""
    as_outputs: Callable[[object, Call], object] | None = None
    """Takes apart what a kernel returns for a call, if a QArray stands for values and scales."""

    def __post_init__(self) -> None:
        if not self.name:
            object.__setattr__(self, "name", getattr(self.reference, "__name__", ""))

    @functools.cached_property
    def suite_dtypes(self) -> tuple[str, ...]:
        """Those that a suite can have: `dtypes`, and then the rare ones."""
        usual = RARE_CODES if set(QUANTIZED) <= set(self.dtypes) else ()
        rare = usual if self.rare_dtypes is None else self.rare_dtypes
        return tuple(dict.fromkeys((*self.dtypes, *rare)))

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The signature of `reference`."""
        return inspect.signature(self.reference)

    @functools.cached_property
    def input_parameters(self) -> tuple[inspect.Parameter, ...]:
        """The parameters that take arrays."""
        return tuple(p for p in self.signature.parameters.values() if p.kind < p.KEYWORD_ONLY)

    @functools.cached_property
    def attribute_names(self) -> tuple[str, ...]:
        """The names of the keyword-only parameters."""
        return tuple(p.name for p in self.signature.parameters.values() if p.kind == p.KEYWORD_ONLY)

    @functools.cached_property
    def defaults(self) -> Attrs:
        """The attributes that have a default, with it."""
        parameters = (self.signature.parameters[name] for name in self.attribute_names)
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    @functools.cached_property
    def parsers(self) -> Mapping[str, Parser]:
        """`attributes`, with the parsers that all operators share."""
        return {
            "out_qinfo": optional(parse_qinfo) if "out_qinfo" in self.defaults else parse_qinfo,
            "arithmetic": optional(Choice(*self.arithmetics)),
            "mixed_precision": parsing.parse_flag,
            **self.attributes,
        }

    @property
    def layouts(self) -> tuple[str, ...]:
        """The values that the attribute `layout` may take, if there is one."""
        parser = self.attributes.get("layout")
        return parser.names if isinstance(parser, Choice) else ()

    def input_name(self, position: int) -> str:
        """What messages call an input."""
        return self.input_parameters[min(position, len(self.input_parameters) - 1)].name

    def is_optional(self, position: int) -> bool:
        """Whether an input may be left out."""
        parameters = self.input_parameters
        return position < len(parameters) and parameters[position].default is None

    def quantization_axes(self, attrs: Attrs) -> dict[int, int]:
        """By position, the axis along which a factor's scale and zero point may vary."""
        rules = self.row_axis, self.channel_axis
        return {position: axis(attrs) for position, axis in enumerate(rules) if axis}

    def arithmetics_for(self, *dtypes: str) -> tuple[str, ...]:
        """Those of `arithmetics` that define a call on these inputs."""
        return tuple(name for name in self.arithmetics if takes_codes(name, dtypes))

    def gives_codes(self, dtype: str, attrs: Attrs) -> bool:
        """Whether the output is quantized."""
        return self.output_dtype(dtype, attrs) in (*CODE_TYPES, *BLOCKED_TYPES)

    def output_qinfo(self, call: Call) -> QuantInfo | None:
        """The quantization of the output, if it has one. By default, that of the input."""
        if not self.gives_codes(call.dtype, call.attrs):
            return None
        return call.attrs.get("out_qinfo") or call.lead.qinfo

    def output_specs(self, call: Call) -> tuple[OutputSpec, ...]:
        """The shape, dtype and quantization of each output."""
        if self.outputs:
            return self.outputs(call)
        shape = self.output_shape(*call.shapes, **call.attrs)
        dtype = self.output_dtype(call.dtype, call.attrs)
        axis = call.attrs["axis"] if self.per_axis else -1
        return (OutputSpec(tuple(shape), dtype, self.output_qinfo(call), axis, self.gives_indices),)

    def fits_in_place(self, dtype: str, shapes: Shapes, attrs: Attrs) -> bool:
        """Whether the output could take over the buffer of the first input."""
        return (
            not self.outputs
            and self.output_dtype(dtype, attrs) == self.input_dtypes(dtype).get(0, dtype)
            and self.output_shape(*shapes, **attrs) == shapes[0]
        )

    def admits(self, shapes: Shapes, attrs: Attrs) -> bool:
        """Whether `check` passes."""
        try:
            self.check(shapes, attrs)
        except UsageError:
            return False
        return True

    def parse(self, attrs: Mapping[str, AttrValue]) -> Attrs:
        """Checks each attribute on its own, and makes it hashable."""
        for name in attrs:
            if name not in self.attribute_names:
                raise unknown(f"{self.name} attribute", name, self.attribute_names)
        parsers, plain = self.parsers, parsing.parse_plain
        return {name: parsers.get(name, plain)(name, value) for name, value in attrs.items()}

    def bind(
        self, args: tuple[object, ...], kwargs: Mapping[str, object], wide: bool = False
    ) -> Call:
        """The call that these arguments make, if it is valid. `wide` admits float64."""
        by_name = {p.name: kwargs[p.name] for p in self.input_parameters if p.name in kwargs}
        given = self.parse({name: kwargs[name] for name in kwargs if name not in by_name})
        try:
            inputs = list(self.signature.bind(*args, **by_name, **given).args)
        except TypeError as error:
            raise UsageError(f"{self.name}: {error}") from None
        while len(inputs) > 1 and inputs[-1] is None and self.is_optional(len(inputs) - 1):
            inputs.pop()
        call = Call(tuple(inputs), self.defaults | given)
        self._check_dtype(call, wide)
        self._check_each_input(call)
        self.check(call.shapes, call.attrs)
        self.check_values(call)
        return call

    def _check_dtype(self, call: Call, wide: bool) -> None:
        require(call.inputs, f"{self.name} needs at least one input")
        for position, x in enumerate(call.inputs):
            if not isinstance(x, QArray) and not hasattr(x, "dtype"):
                name = self.input_name(position)
                raise UsageError(f"{name} must be an array or a QArray, got {type(x).__name__}")
            if has_blocks(x) and dtype_of(x) not in self.call_only_dtypes:
                name = self.input_name(position)
                raise UsageError(f"{self.name} takes no scales by block: dequantize {name} first")
        dtype = call.dtype
        is_taken = dtype in (*self.suite_dtypes, *self.call_only_dtypes)
        if not is_taken and not (wide and dtype == "float64"):
            name = self.input_name([x is call.lead for x in call.inputs].index(True))
            taken = ", ".join(self.suite_dtypes)
            message = f"{name} has dtype {dtype}, but {self.name} takes {taken}"
            if dtype in CODE_TYPES.values():
                message += f". {element_type(dtype).bits}-bit codes go in a QArray"
            raise UsageError(message)
        for name in QUANTIZATION:
            if call.attrs.get(name) is not None and not self.gives_codes(dtype, call.attrs):
                raise UsageError(f"{name} is for quantized inputs, not {dtype}")
        if (arithmetic := call.attrs.get("arithmetic")) in self.arithmetics:
            dtypes = [dtype_of(x) for x in call.inputs if isinstance(x, QArray)]
            given = " with ".join(dict.fromkeys(dtypes))
            require(takes_codes(arithmetic, dtypes), f"arithmetic {arithmetic} is not for {given}")

    def _check_each_input(self, call: Call) -> None:
        others, seconds = self.input_dtypes(call.dtype), self.other_dtypes(call.dtype)
        for position, x in enumerate(call.inputs):
            name, expected = self.input_name(position), others.get(position, call.dtype)
            is_weights = position == 1 and self.channel_axis and isinstance(x, QArray)
            # Real models pair unsigned activations with signed weights.
            may_differ = is_weights and (element_type(expected).is_quantized or has_blocks(x))
            if dtype_of(x) not in (expected, seconds.get(position)) and not may_differ:
                if expected in BLOCKED_TYPES:
                    lead = self.input_name(0)
                    raise UsageError(f"{lead} has blocks, so {name} must too: or dequantize {lead}")
                raise UsageError(f"{name} must have dtype {expected}, got {dtype_of(x)}")
            if isinstance(x, QArray) and x.qinfo.per_channel and not self.per_axis:
                if position not in (axes := self.quantization_axes(call.attrs)):
                    raise UsageError(f"{name} must have a single scale, not one for each channel")
                _check_channels(name, x, axes[position], "output channel" if position else "row")


def _check_channels(name: str, w: QArray, axis: int, what: str) -> None:
    scales = len(w.qinfo.scale)
    require(
        w.ndim > 1 and -w.ndim <= axis < w.ndim and w.shape[axis] == scales,
        f"the scale of {name} has {scales} entries, not one for each {what} of shape {w.shape}",
    )
