"""Elementwise operators on several tensors, which broadcast."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.bounds import conversion, elementwise, selection
from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model, accumulator
from jaxval.cases.generate import Request, filled_alike, filled_over, tensor, tensors
from jaxval.cases.joint_fills import facing
from jaxval.cases.sizes import ELEMENTWISE, RANKS, SMALL, shape_around
from jaxval.cases.space import Class, Space, among
from jaxval.catalog import blocks, common
from jaxval.catalog.arithmetics import RUNTIME_ARITHMETICS, SINGLE_ROUNDING
from jaxval.catalog.record import Attrs, FillsByType, Invalid, Operator, Shapes
from jaxval.core.attributes import AttrValue
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, values_of, with_values
from jaxval.reference import binary
from jaxval.reference.quantization import real

Bound = Callable[[Call, Model], Enclosure]

_FLOAT_FILLS = (
    *("normal", "moderate", "close", "pairs", "binades", "ties", "subnormal", "limits"),
    "special",
)
_CODE_FILLS = (
    *("uniform", "same", "centered", "ties", "saturating", "high", "extremes", "shifted"),
    *("coarse", "outside", "low", "narrow", "customary"),
)
_INTEGER_FILLS = ("uniform", "small", "close", "pairs")
_ARITHMETICS = (*RUNTIME_ARITHMETICS, SINGLE_ROUNDING)
_MISMATCHED = Invalid("do not broadcast", ((2, 3), (2,)))


def _of_rank_3(part: Callable[[Shape], Shape]) -> Callable[[Shape], Shape]:
    def checked(whole: Shape) -> Shape:
        require(len(whole) > 2, "it takes three axes")
        return part(whole)

    return checked


def _operand(label: str, *parts: Callable[[Shape], Shape], **traits: Any) -> Class:
    """Each of the `parts` gives the shape of an operand from that of the result."""
    rules = (lambda point, part=part: part(shape_around(point)) for part in parts)
    return among(label, *rules, **traits)


_WHOLE = _operand("whole", lambda s: s)
_BROADCAST = (
    _operand("a row", lambda s: s[-1:], lambda s: (1,) * (len(s) - 1) + s[-1:]),
    _operand("a column", lambda s: (*s[:-1], 1)),
    _operand("one element", lambda s: (1,), lambda s: (1,) * max(len(s), 1)),
    _operand("one on an inner axis", _of_rank_3(lambda s: (s[0], 1, *s[2:]))),
)
_OPERAND = (
    _WHOLE,
    *_BROADCAST,
    _operand("the odd axes", lambda s: tuple(n if i % 2 else 1 for i, n in enumerate(s))),
    _operand("one for the batch", _of_rank_3(lambda s: s[1:]), _of_rank_3(lambda s: (1, *s[1:]))),
    _operand("one for each channel", _of_rank_3(lambda s: (s[1], *[1] * (len(s) - 2)))),
    _operand("a scalar", lambda s: (), needs="empty", is_apart=True),
)


def _space(operands: dict[str, tuple[Class, ...]], **others: tuple[object, ...]) -> Space:
    factors = {**ELEMENTWISE, **operands, **others}
    paths = (*list(operands)[-2:], "rank", "rows")
    return Space(
        lambda point: tuple(point[name] for name in operands),
        factors,
        paths,
        {"rank": RANKS[-1], "length": SMALL},
    )


_EVEN_AXES = _operand("the even axes", lambda s: tuple(1 if i % 2 else n for i, n in enumerate(s)))
_X_AND_Y = {"x": (_WHOLE, *_BROADCAST, _EVEN_AXES), "y": _OPERAND}


def _output_shape(*shapes: Shape, **unused: AttrValue) -> Shape:
    """NumPy's rule, for symbolic sizes too."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        longer = [size for size in sizes if size != 1] or [1]
        are_equal = all(size == longer[0] for size in longer)
        require(are_equal, f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(longer[0])
    return tuple(reversed(result))


def _check_shapes(shapes: Shapes, attrs: Attrs) -> None:
    _output_shape(*shapes)


_record = functools.partial(
    Operator,
    output_shape=_output_shape,
    dtypes=common.NUMBERS,
    check=_check_shapes,
    invalid=(_MISMATCHED, Invalid("x has dtype float8", ((3,), (3,)), dtype="float8_e5m2")),
    space=_space(_X_AND_Y),
    fills=FillsByType(_FLOAT_FILLS, _CODE_FILLS, _INTEGER_FILLS),
    growth=lambda shapes, attrs: tuple(tuple(int(size != 1) for size in s) for s in shapes),
    split=blocks.elementwise,
)


def _arithmetic(name: str, of_reals: Bound, **fields: Any) -> Operator:
    reference = getattr(binary, name)

    def bound(call: Call, model: Model) -> Enclosure:
        if not element_type(call.dtype).is_integer:
            return of_reals(call, model)
        if name not in binary.FRACTIONAL:
            return exactly(reference(*call.inputs))
        reals = (np.asarray(x, np.float64) for x in call.inputs)
        return conversion.enclose_truncated(binary.FUNCTIONS[name](*reals), call.dtype)

    return _record(reference=reference, bound=bound, **fields)


def _of_inputs(enclose: Callable[..., Enclosure], *leading: object) -> Bound:
    return lambda call, model: enclose(*leading, *call.inputs, model)


def _split_sum(call: Call, pieces: int) -> list[blocks.Block]:
    """ONNX Runtime orders its operands by their shapes, which a cut would change."""
    is_whole = call.attrs["arithmetic"] == "onnxruntime"
    return [] if is_whole else blocks.elementwise(call, pieces)


def _extreme(name: str) -> Operator:
    def bound(call: Call, model: Model) -> Enclosure:
        x, y = call.inputs
        return elementwise.enclose_choice(name, x, y, record.output_qinfo(call), model)

    record = _arithmetic(name, bound)
    return record


def _squared_difference_bound(call: Call, model: Model) -> Enclosure:
    x, y = call.inputs
    format = model.coarsened(accumulator(call.dtype, call.attrs["mixed_precision"]))
    return elementwise.enclose_squared_difference(x, y, format, model)


def _division_inputs(request: Request) -> tuple[HostTensor, ...]:
    """No integer quotient is unspecified: it would end many a process with SIGFPE."""
    if not element_type(request.draw.dtype).is_integer:
        return filled_alike(request)
    x, y = map(values_of, filled_alike(request))
    if request.fill == "uniform":
        y = y >> request.draw.rng.integers(0, 31, y.shape, np.int32)
    return np.asarray(np.maximum(x, 1 - 2**31)), np.where(y == 0, np.int32(7), y)


def _power_inputs(request: Request) -> tuple[HostTensor, ...]:
    """Powers that mostly exist, and that reach both ends of the range."""
    fill, rng, type = request.fill, request.draw.rng, request.draw.type
    base, exponent = filled_over((-4.0, 4.0))(request)
    if fill in ("pairs", "special", "centered"):
        return base, exponent
    if isinstance(base, QArray) and type.is_symmetric:
        return with_values(base, np.asarray(np.maximum(base.values, ~base.values))), exponent
    if isinstance(base, QArray):
        # With the lowest code for zero, no base is negative.
        return QArray(base.values, QuantInfo(base.qinfo.scale, type.lowest)), exponent
    y = values_of(exponent)
    if type.format is None:
        # Every power fits, and no exponent is negative, which NumPy refuses.
        highest = int(rng.choice([2, 3, 5, 9, 19, 30]))
        y = np.minimum(rng.integers(0, 2 * highest, y.shape, np.int32), highest)
        return np.asarray(np.fmod(base, int(type.highest ** (1 / highest)) + 1)), np.asarray(y)
    if fill == "ties":
        return base, np.asarray(rng.integers(-6, 7, y.shape), y.dtype)
    x = np.asarray(np.abs(base))
    if fill == "normal":
        return x, y
    reach = rng.uniform(math.log(type.format.smallest) - 1, math.log(type.highest) + 1, y.shape)
    with np.errstate(all="ignore"):
        return x, np.asarray(reach / np.log(facing(x, y.shape).astype(np.float64))).astype(y.dtype)


def _check_slope(shapes: Shapes, attrs: Attrs) -> None:
    x, slope = shapes
    fits = _output_shape(x, slope) == x
    require(fits, f"slope must broadcast to the shape of x, {x}, got {slope}")


def _comparison_inputs(request: Request) -> tuple[HostTensor, HostTensor]:
    """Equal values are too rare to be left to chance."""
    x, y = filled_alike(request)
    if isinstance(x, QArray) and isinstance(y, QArray) and request.fill == "outside":
        y = QArray(y.values, QuantInfo(x.qinfo.scale, y.qinfo.zero_point))
    for codes in (x, y):
        if isinstance(codes, QArray):  # zero is the one value that any two quantizations share
            codes.values.flat[:1] = np.clip(
                codes.qinfo.zero_point, *request.draw.type.integer_range
            )
    if isinstance(x, QArray) or request.fill in ("pairs", "close"):
        return x, y
    return x, np.where(request.draw.rng.random(y.shape) < 0.3, facing(x, y.shape), y)


def _comparison(name: str) -> Operator:
    return _record(
        reference=getattr(binary, name),
        bound=_of_inputs(elementwise.enclose_comparison, binary.COMPARISONS[name]),
        output_dtype=lambda dtype, attrs: "bool",
        fills=FillsByType(
            _FLOAT_FILLS, ("centered", "same", "uniform", "narrow", "outside"), _INTEGER_FILLS
        ),
        inputs=_comparison_inputs,
    )


def _select_bound(call: Call, model: Model) -> Enclosure:
    condition, x, y = call.inputs
    chosen = selection.enclose_moved(binary.select(condition, real(x), real(y)))
    if not isinstance(x, QArray):
        return chosen
    return replace(chosen, multiplier=np.where(condition, x.qinfo.scale, y.qinfo.scale))


def _select_inputs(request: Request) -> tuple[HostTensor, ...]:
    condition = tensor(request.fill, replace(request.draw, dtype="bool"))
    return condition, *tensors(request.fill, request.draws[1:])


OPERATORS = [
    _arithmetic(
        "add",
        _of_inputs(elementwise.enclose_addition, "add"),
        arithmetics=_ARITHMETICS,
        split=_split_sum,
    ),
    _arithmetic("sub", _of_inputs(elementwise.enclose_addition, "sub")),
    _arithmetic("mul", _of_inputs(elementwise.enclose_mul), arithmetics=_ARITHMETICS),
    _arithmetic("div", _of_inputs(elementwise.enclose_quotient), inputs=_division_inputs),
    _extreme("minimum"),
    _extreme("maximum"),
    _arithmetic(
        "pow",
        _of_inputs(elementwise.enclose_power),
        fills=FillsByType(
            ("normal", "moderate", "ties", "pairs", "near_one", "binades", "special"),
            ("uniform", "centered", "saturating", "same", "shifted", "coarse"),
            ("uniform", "small"),
        ),
        inputs=_power_inputs,
    ),
    _arithmetic(
        "squared_difference",
        _squared_difference_bound,
        space=_space(_X_AND_Y, **common.MIXED_PRECISION),
    ),
    _arithmetic(
        "prelu",
        _of_inputs(elementwise.enclose_prelu),
        check=_check_slope,
        invalid=(_MISMATCHED, Invalid("slope must broadcast to", ((3,), (2, 3)))),
        space=_space({"x": (_WHOLE,), "slope": _OPERAND}),
        inputs=filled_over((-2.0, 2.0)),
    ),
    *map(_comparison, binary.COMPARISONS),
    _record(
        reference=binary.select,
        bound=_select_bound,
        input_dtypes=lambda dtype: {0: "bool"},
        invalid=(Invalid("do not broadcast", ((2,), (2, 3), (2, 3))),),
        space=_space({"condition": _OPERAND, "x": _X_AND_Y["x"], "y": _X_AND_Y["x"]}),
        fills=FillsByType(
            ("normal", "special", "binades", "pairs"), _CODE_FILLS, ("uniform", "pairs")
        ),
        inputs=_select_inputs,
    ),
]
