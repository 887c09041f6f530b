"""Matrix products. A fully connected layer is one whose second operand is transposed."""

import functools
import math

import numpy as np

from jaxval.bounds.block_products import enclose_block_products
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.bounds.products import enclose_code_products, enclose_products, product_accumulator
from jaxval.cases.generate import Request
from jaxval.cases.joint_fills import product_inputs
from jaxval.cases.sizes import ANY, EMPTY, HUGE, LONG, MODERATE, VOCABULARIES, WIDTHS
from jaxval.cases.space import FLAG, Point, Space, each, equal_to, one
from jaxval.catalog import accumulators, blocks, common, products
from jaxval.catalog.activation import activated
from jaxval.catalog.arithmetics import ALL_ARITHMETICS, SINGLE_ROUNDING, check_activation
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes
from jaxval.core.activations import parse_activation
from jaxval.core.attributes import parse_flag
from jaxval.core.call import Call
from jaxval.core.dtypes import (
    BLOCKED_TYPES,
    FLOAT8,
    FLOAT32,
    FLOATS,
    FORMATS,
    QUANTIZED,
    element_type,
)
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor, dtype_of, has_blocks
from jaxval.reference import linear

_AS_A_LAYER = {"transpose_a": False, "transpose_b": True}


def _transposes(attrs: Attrs) -> Attrs:
    return {name: attrs.get(name, in_layer) for name, in_layer in _AS_A_LAYER.items()}


def _row_axis(attrs: Attrs) -> int:
    return -1 if _transposes(attrs)["transpose_a"] else -2


def _column_axis(attrs: Attrs) -> int:
    return -2 if _transposes(attrs)["transpose_b"] else -1


def _terms(shapes: Shapes, attrs: Attrs) -> int:
    return shapes[0][-2 if attrs.get("transpose_a") else -1]


def _more_work(shapes: Shapes, attrs: Attrs) -> float:
    output = linear.output_shape(*shapes[:2], **_transposes(attrs))
    return math.prod(output) * _terms(shapes, attrs) / products.TERMS_PER_ELEMENT


def _check_matmul(shapes: Shapes, attrs: Attrs) -> None:
    for name, shape in zip("ab", shapes):
        require(shape, f"{name} must have at least one axis")
        is_possible = len(shape) > 1 or not attrs[f"transpose_{name}"]
        require(is_possible, f"transpose_{name} needs a matrix, but {name} has shape {shape}")
    a, b = shapes
    of_a, of_b = _terms(shapes, attrs), b[-1 if attrs["transpose_b"] or len(b) == 1 else -2]
    require(of_a == of_b, f"the summed axes of a {a} and b {b} differ: {of_a} and {of_b}")
    do_broadcast = all(i == j or 1 in (i, j) for i, j in zip(a[-3::-1], b[-3::-1]))
    require(do_broadcast, f"the batch axes of a {a} and b {b} do not broadcast")


def _check_blocks(call: Call) -> None:
    (a, b), is_plain_float = call.inputs, call.dtype in (*FLOATS, "float64")
    is_valid = not has_blocks(b) or has_blocks(a) or is_plain_float
    require(is_valid, f"b has blocks, so a must have blocks too or be floats, not {dtype_of(a)}")


def _check_layer(shapes: Shapes, attrs: Attrs) -> None:
    x, w, *_ = shapes
    common.require_rank("w", w, "OI")
    require(x[-1:] == w[1:], f"w (OI) has {w[1]} input channels, but x has shape {x}")
    products.require_bias(shapes, w[0])
    check_activation(attrs)


def _bound(call: Call, model: Model) -> Enclosure:
    attrs = call.attrs
    combine = functools.partial(linear.multiply, **_transposes(attrs))
    format = product_accumulator(call.dtype, attrs["mixed_precision"], model)
    if has_blocks(call.inputs[1]):
        formats = format, FORMATS.get(call.dtype, FLOAT32)
        count = _terms(call.shapes, attrs)
        return enclose_block_products(call.inputs, combine, count, *formats, model)
    if element_type(call.dtype).is_quantized:
        total = enclose_code_products(call.inputs, combine, -1, _column_axis(attrs))
    else:
        count = _terms(call.shapes, attrs)
        total = enclose_products(call.inputs, combine, -1, count, format, model)
    return activated(total, call, model)


def _columns(request: Request, b: np.ndarray) -> np.ndarray:
    b = b[None] if b.ndim == 1 else np.moveaxis(b, _column_axis(request.attrs), -2)
    return b.reshape(math.prod(b.shape[:-1]), b.shape[-1])


def _inputs(request: Request) -> tuple[HostTensor, ...]:
    columns = functools.partial(_columns, request)
    return product_inputs(request, _column_axis(request.attrs), columns)


def _matmul_shapes(point: Point) -> Shapes:
    """None for the rows or the columns makes a vector."""
    rows, terms, columns = point["rows"], point["terms"], point["columns"]
    a = (terms, rows) if point["transpose_a"] else (rows, terms)
    b = (columns, terms) if point["transpose_b"] else (terms, columns)
    pairs = zip((a, b), point["batches"])
    return tuple((terms,) if None in pair else (*batch, *pair) for pair, batch in pairs)


def _layer_shapes(point: Point) -> Shapes:
    rows, terms, columns = point["rows"], point["terms"], point["columns"]
    x = (terms,) if rows is None else (*point["batches"], rows, terms)
    return x, (columns, terms), *products.bias_shapes(point, columns)


def _split(call: Call, pieces: int) -> list[blocks.Block]:
    (a, b, *bias), attrs = call.shapes, call.attrs
    if min(len(a), len(b)) == 1:
        return []
    if batches := blocks.elementwise(call, pieces, whole=2):
        return batches
    output = linear.output_shape(a, b, **_transposes(attrs))
    # Every block widens the operand that is not cut again, so blocks stay about square.
    pieces = min(pieces, 2) if max(output[-2:]) > 512 else 1
    if output[-2] >= output[-1]:
        return blocks.along(call, pieces, {0: _row_axis(attrs)}, len(output) - 2)
    axes = {1: _column_axis(attrs)} | ({2: 0} if bias else {})
    return blocks.along(call, pieces, axes, len(output) - 1)


def _growth(shapes: Shapes, attrs: Attrs) -> Shapes:
    """The rows grow, and the batch axes that are not broadcast."""
    a, b, *bias = shapes
    of_a, of_b = ([int(i < len(s) - 2 and size > 1) for i, size in enumerate(s)] for s in (a, b))
    if len(a) > 1:
        of_a[_row_axis(attrs)] = 1
    return tuple(of_a), tuple(of_b), *[(0,)] * len(bias)


_PATHS = ("rows", "terms", "columns")
_VECTOR = one(None, "a vector")
_SIZES = {
    "terms": ANY,
    "columns": (*MODERATE[:2], equal_to("terms"), *MODERATE[2:], WIDTHS, VOCABULARIES),
    "rows": (*MODERATE, _VECTOR, equal_to("columns"), LONG, HUGE, EMPTY),
    **common.SCALES,
    **common.MIXED_PRECISION,
}
_MATMUL_FACTORS = {
    **_SIZES,
    "columns": (*_SIZES["columns"], _VECTOR),
    "batches": (
        one(((), ()), "none"),
        each("alike", ((3,), (3,)), ((2, 2), (2, 2)), ((1,), (1,))),
        each("only of a", ((3,), ()), ((2, 3), ()), ((2,), (1,))),
        each("only of b", ((), (2,)), ((1,), (3,)), ((), (3, 2))),
        each("broadcast", ((2, 1), (3,)), ((2, 3), (2, 1)), ((1, 3), (2, 3)), ((2, 1, 2), (3, 1))),
        one(((259,), (259,)), "259"),
    ),
    "transpose_a": FLAG,
    "transpose_b": FLAG,
}
_MATMUL_SPACE = Space(_matmul_shapes, _MATMUL_FACTORS, (*_PATHS, "transpose_a", "transpose_b"))
_INVALID_MATMULS = (
    Invalid("summed axes", ((2, 3), (4, 2))),
    Invalid("summed axes", ((2, 3), (3, 4)), {"transpose_b": True}),
    Invalid("do not broadcast", ((2, 4, 3), (3, 3, 4))),
    Invalid("transpose_a needs a matrix", ((3,), (3, 4)), {"transpose_a": True}),
    Invalid("at least one axis", ((), (3, 4))),
)
_LAYER_FACTORS = {
    **_SIZES,
    "batches": (one((), "none"), each("some", (3,), (2, 2), (1,))),
    **products.LAYER,
}


_product = functools.partial(
    Operator,
    bound=_bound,
    output_shape=lambda a, b, *bias, **attrs: linear.output_shape(a, b, **_transposes(attrs)),
    channel_axis=_column_axis,
    fills=products.FILLS,
    inputs=_inputs,
    terms=_terms,
    more_work=_more_work,
    growth=_growth,
    split=_split,
)
OPERATORS = [
    _product(
        reference=linear.matmul,
        dtypes=(*FLOATS, *QUANTIZED, *FLOAT8),
        call_only_dtypes=BLOCKED_TYPES,
        output_dtype=lambda dtype, attrs: "float32" if dtype in FLOAT8 + BLOCKED_TYPES else dtype,
        check_values=_check_blocks,
        attributes={"transpose_a": parse_flag, "transpose_b": parse_flag},
        check=_check_matmul,
        invalid=_INVALID_MATMULS,
        space=_MATMUL_SPACE,
    ),
    _product(
        reference=linear.fully_connected,
        input_dtypes=products.bias_dtype,
        other_dtypes=products.other_bias_dtype,
        attributes={"activation": parse_activation},
        arithmetics=(*ALL_ARITHMETICS, SINGLE_ROUNDING),
        check=_check_layer,
        invalid=(
            Invalid("input channels", ((2, 3), (3, 4))),
            Invalid("w must have the axes OI", ((2, 3), (1, 4, 3))),
            Invalid("bias", ((2, 3), (4, 3), (3,))),
            Invalid("Did you mean 'relu'", ((2, 3), (4, 3)), {"activation": "ReLU"}),
        ),
        space=Space(_layer_shapes, _LAYER_FACTORS, (*_PATHS, "bias")),
    ),
    accumulators.record(
        _product(
            reference=linear.integer_matmul,
            row_axis=_row_axis,
            attributes={"transpose_a": parse_flag, "transpose_b": parse_flag},
            check=_check_matmul,
            invalid=_INVALID_MATMULS,
            space=_MATMUL_SPACE,
        ),
        _columns,
    ),
]
