"""Formats with a scale for each block. A kernel gets the elements and the scales as arrays."""

import functools
import math

import numpy as np

from jaxval.bounds.block_codes import enclose_blocks
from jaxval.bounds.block_products import enclose_block_products
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.bounds.products import product_accumulator
from jaxval.cases import block_fills, sizes
from jaxval.cases.space import OPTIONAL, Point, Space, among, each, one, only_with
from jaxval.catalog import blocks, common, products
from jaxval.catalog.record import Attrs, FillsByType, Invalid, Operator, Shapes
from jaxval.core.attributes import AttrValue, Choice, DtypeChoice, optional, parse_int, parse_real
from jaxval.core.block_formats import (
    BLOCK_FORMATS,
    RULES,
    block_format,
    extents,
    operand_formats,
    parse_tensor_scale,
    scale_shape,
)
from jaxval.core.call import Call, OutputSpec, Shape
from jaxval.core.dtypes import E8M0, FLOATS, FORMATS
from jaxval.core.errors import Violation, require
from jaxval.core.quantized import BlockInfo, QArray, dtype_of, is_traced
from jaxval.reference import block_scaling, linear

_FORMAT = Choice(*BLOCK_FORMATS)
_BITS = (4, 8, 2)
_LENGTHS = (
    among("whole blocks", 256, 128, 384, 512, goes_together=True),
    among("a multiple of 32", 64, 32, 96, 160),
    *(sizes.SMALL, sizes.ONE, sizes.FOURS, sizes.BESIDE, sizes.PAST_A_TILE, sizes.LONG),
    each("a model's width", 4096, 768),
)
_ROWS = (sizes.SMALL, sizes.ONE, sizes.VECTORS, sizes.TILES, sizes.BESIDE, sizes.PAST_A_TILE)
_PRODUCT_SIZES = {"terms": _LENGTHS, "columns": _ROWS, "rows": (*_ROWS, sizes.EMPTY)}
_by_rows = functools.partial(linear.multiply, transpose_a=False, transpose_b=True)


def _check_quantizer(shapes: Shapes, attrs: Attrs) -> None:
    format = block_format(attrs["format"])
    format.check(attrs["rule"], attrs["tensor_scale"] is not None)
    format.block(shapes[0], attrs["axis"])


def _quantizer_outputs(call: Call) -> tuple[OutputSpec, ...]:
    format, (shape,) = block_format(call.attrs["format"]), call.shapes
    scales = scale_shape(shape, format.block(shape, call.attrs["axis"]))
    return (
        OutputSpec(shape, format.element, name="the elements", may_be_bits=True),
        OutputSpec(scales, format.scale, name="the scales", may_be_bits=format.scale not in FLOATS),
    )


def _quantizer_bound(call: Call, model: Model) -> tuple[Enclosure, ...]:
    attrs = dict(call.attrs)
    return enclose_blocks(call.lead, block_format(attrs.pop("format")), **attrs, model=model)


def _elements_and_scales(returned: object, call: Call) -> object:
    """The rest of a QArray's quantization decides its values too, so it must be the call's."""
    if not (isinstance(returned, QArray) and isinstance(qinfo := returned.qinfo, BlockInfo)):
        return returned
    (shape,), rank = call.shapes, returned.ndim
    if returned.shape != shape:
        raise Violation("wrong shape", f"wrong shape: got {returned.shape}, expected {shape}")
    block = block_format(call.attrs["format"]).block(shape, call.attrs["axis"])
    outer = 1 if qinfo.tensor_scale is None else qinfo.tensor_scale
    for name, (found, wanted) in {
        "block": [np.minimum(extents(x, rank), shape) for x in (qinfo.block, block)],
        "zero_point": (qinfo.zero_point, 0),
        "tensor_scale": (outer, np.float32(call.attrs["tensor_scale"] or 1)),
    }.items():
        if not is_traced(found) and np.any(np.not_equal(found, wanted)):
            raise Violation("wrong qinfo", f"wrong qinfo: {name} is {found}, expected {wanted}")
    return returned.values, qinfo.scale


def _require_shape(name: str, shape: Shape, wanted: Shape, what: str) -> None:
    require(shape == wanted, f"{name} must have shape {wanted}, {what}, got {shape}")


def _scale_shapes(shapes: Shapes, format: str) -> Shapes:
    pairs = zip(shapes[:2], operand_formats(format))
    return tuple(scale_shape(shape, named.block(shape, -1)) for shape, named in pairs)


def _scaled_shapes(point: Point) -> Shapes:
    operands = (point["rows"], point["terms"]), (point["columns"], point["terms"])
    return *operands, *_scale_shapes(operands, point["format"])


def _check_scaled(shapes: Shapes, attrs: Attrs) -> None:
    a, b, *scales = shapes
    common.require_rank("a", a, "MK")
    common.require_rank("b", b, "NK")
    require(a[1] == b[1], f"the summed axes of a {a} and b {b} differ: {a[1]} and {b[1]}")
    for name, shape, wanted in zip("ab", scales, _scale_shapes(shapes, attrs["format"])):
        _require_shape(f"{name}_scale", shape, wanted, f"for the blocks of {attrs['format']}")


def _check_scaled_dtypes(call: Call) -> None:
    format = block_format(call.attrs["format"])
    names, dtypes = ("a", "b", "a_scale", "b_scale"), (format.element,) * 2 + (format.scale,) * 2
    for name, x, dtype in zip(names, call.inputs, dtypes):
        require(
            dtype_of(x) == dtype, f"in {format.name}, {name} has dtype {dtype}, got {dtype_of(x)}"
        )


def _scaled_bound(call: Call, model: Model) -> Enclosure:
    (a, b, a_scale, b_scale), attrs = call.inputs, call.attrs
    operands = block_scaling.scaled_operands(a, b, a_scale, b_scale, attrs["format"])
    formats = product_accumulator(call.dtype, True, model), FORMATS[attrs["to"]]
    alpha = float(np.float32(attrs["alpha"]))
    return enclose_block_products(operands, _by_rows, a.shape[1], *formats, model, alpha)


def _split_scaled(call: Call, pieces: int) -> list[blocks.Block]:
    (rows, _), (columns, _) = call.shapes[:2]
    if rows >= columns or block_format(call.attrs["format"]).is_square:
        return blocks.along(call, min(pieces, 2) if rows > 512 else 1, {0: 0, 2: 0}, 0)
    return blocks.along(call, min(pieces, 2) if columns > 512 else 1, {1: 0, 3: 0}, 1)


def _parse_bits(argument: str, value: AttrValue) -> int:
    require(parse_int()(argument, value) in _BITS, f"{argument} must be 2, 4 or 8, got {value!r}")
    return int(value)


def _weight_shapes(columns: int, terms: int, attrs: Attrs) -> Shapes:
    """Of the packed codes, and of their groups."""
    lengths = 8 // attrs["bits"], attrs["group_size"]
    return tuple(scale_shape((columns, terms), (length,)) for length in lengths)


def _weight_only_shapes(point: Point) -> Shapes:
    codes, groups = _weight_shapes(point["columns"], point["terms"], point)
    x = *point["batches"], point["rows"], point["terms"]
    return x, codes, groups, *[groups] * bool(point["zero_point"])


def _check_weight_only(shapes: Shapes, attrs: Attrs) -> None:
    x, w, *per_group = shapes
    require(x, "x must have at least one axis")
    common.require_rank("w", w, "NK")
    codes, groups = _weight_shapes(w[0], x[-1], attrs)
    _require_shape("w", w, codes, f"for rows of {x[-1]} codes of {attrs['bits']} bits")
    for name, shape in zip(("scale", "zero_point"), per_group):
        _require_shape(name, shape, groups, f"for groups of {attrs['group_size']}")


def _weight_only_bound(call: Call, model: Model) -> Enclosure:
    (x, *weights), attrs = call.inputs, dict(call.attrs)
    accumulator = product_accumulator(call.dtype, attrs.pop("mixed_precision"), model)
    operands = x, block_scaling.grouped_weights(x.shape[-1], *weights, **attrs)
    formats = accumulator, FORMATS[call.dtype]
    return enclose_block_products(operands, _by_rows, x.shape[-1], *formats, model)


def _split_weight_only(call: Call, pieces: int) -> list[blocks.Block]:
    x, w, *_ = call.shapes
    if len(x) > 1 and x[0] > 1 and math.prod(x[:-1]) >= w[0]:
        return blocks.along(call, min(pieces, 2), {0: 0}, 0)
    of_weights = dict.fromkeys(range(1, len(call.inputs)), 0)
    return blocks.along(call, min(pieces, 2) if w[0] > 64 else 1, of_weights, len(x) - 1)


def _more_work(shapes: Shapes, attrs: Attrs) -> float:
    return math.prod(shapes[0]) * shapes[1][0] / products.TERMS_PER_ELEMENT


_product = functools.partial(
    Operator,
    output_shape=lambda a, b, *others, **attrs: (*a[:-1], b[0]),
    terms=lambda shapes, attrs: shapes[0][-1],
    more_work=_more_work,
)
_MXFP4 = {"format": "mxfp4"}
OPERATORS = [
    Operator(
        reference=block_scaling.quantize_blocks,
        bound=_quantizer_bound,
        dtypes=FLOATS,
        attributes={
            "format": _FORMAT,
            "axis": parse_int(),
            "rule": Choice(*RULES),
            "tensor_scale": optional(parse_tensor_scale),
        },
        extras=("tensor_scale",),
        check=_check_quantizer,
        output_dtype=lambda dtype, attrs: block_format(attrs["format"]).element,
        outputs=_quantizer_outputs,
        as_outputs=_elements_and_scales,
        invalid=(
            Invalid("Did you mean 'mxfp4'", ((32,),), {"format": "mxfp_4"}),
            Invalid("unknown rule 'ceil'", ((32,),), _MXFP4 | {"rule": "ceil"}),
            Invalid("rceil is for MX formats", ((32,),), {"format": "nvfp4", "rule": "rceil"}),
            Invalid("tensor_scale is for nvfp4", ((32,),), _MXFP4 | {"tensor_scale": 2}),
            Invalid("tensor_scale must be from", ((32,),), {"format": "nvfp4", "tensor_scale": 0}),
            Invalid("axis has -1", ((),), _MXFP4),
            Invalid("the last two axes", ((32,),), {"format": "fp8_128x128"}),
            Invalid("x has dtype int32", ((32,),), _MXFP4, "int32"),
        ),
        space=Space(
            lambda point: (sizes.shape_around(point, (point["axis"],)),),
            {
                "format": tuple(BLOCK_FORMATS),
                "rule": RULES,
                "tensor_scale": (None, *only_with("format", "nvfp4", 0.25, 0.011)),
                "axis": (-1, 0, -2),
                "rank": (2, 3, 1),
                "length": _LENGTHS,
                "rows": (*_ROWS, sizes.EMPTY),
                "columns": (sizes.FEW, sizes.ONE, sizes.BESIDE),
            },
            ("format", "rule", "length"),
        ),
        fills=FillsByType(
            (
                *("normal", "block_ties", "block_edges", "uneven_blocks", "zero_blocks"),
                *("binades", "special", "subnormal", "limits", "negative"),
            )
        ),
        inputs=block_fills.quantizer_inputs,
        terms=lambda shapes, attrs: block_format(attrs["format"]).length,
    ),
    _product(
        reference=block_scaling.scaled_matmul,
        bound=_scaled_bound,
        dtypes=tuple(dict.fromkeys(format.element for format in BLOCK_FORMATS.values())),
        suits=lambda dtype, attrs: dtype == block_format(attrs["format"]).element,
        input_dtypes=lambda dtype: dict.fromkeys((2, 3), E8M0),
        other_dtypes=lambda dtype: dict.fromkeys(
            (2, 3), "float8_e4m3fn" if dtype == "float4_e2m1fn" else "float32"
        ),
        attributes={"format": _FORMAT, "to": DtypeChoice(*FLOATS), "alpha": parse_real()},
        extras=("alpha",),
        check=_check_scaled,
        check_values=_check_scaled_dtypes,
        output_dtype=lambda dtype, attrs: attrs["to"],
        invalid=(
            Invalid("summed axes", ((2, 32), (3, 64), (2, 1), (3, 2)), _MXFP4, "float4_e2m1fn"),
            Invalid(
                "b_scale must have shape (3, 2)",
                ((2, 33), (3, 33), (2, 2), (3, 1)),
                _MXFP4,
                "float4_e2m1fn",
            ),
            Invalid(
                "a has dtype float4_e2m1fn",
                ((2, 32), (3, 32), (2, 1), (3, 1)),
                _MXFP4,
                "float8_e5m2",
            ),
        ),
        space=Space(
            _scaled_shapes,
            {
                "format": tuple(BLOCK_FORMATS),
                **_PRODUCT_SIZES,
                "to": FLOATS,
                "alpha": (1.0, 0.37),
            },
            ("format", "terms", "columns"),
        ),
        fills=FillsByType(
            (
                *("normal", "exact_blocks", "every_code", "distant_scales", "zero_blocks"),
                *("positive", "sparse", "nan"),
            )
        ),
        inputs=block_fills.scaled_inputs,
        split=_split_scaled,
    ),
    _product(
        reference=block_scaling.weight_only_matmul,
        bound=_weight_only_bound,
        dtypes=FLOATS,
        input_dtypes=lambda dtype: {1: "uint8", 3: "uint8"},
        other_dtypes=lambda dtype: {2: "float32", 3: dtype},
        attributes={"bits": _parse_bits, "group_size": parse_int(1)},
        check=_check_weight_only,
        invalid=(
            Invalid("w must have shape (3, 64)", ((2, 128), (3, 128), (3, 1))),
            Invalid("scale must have shape (3, 2)", ((2, 130), (3, 65), (3, 1))),
            Invalid("bits must be 2, 4 or 8", ((2, 128), (3, 48), (3, 1)), {"bits": 3}),
        ),
        space=Space(
            _weight_only_shapes,
            {
                "bits": _BITS,
                "group_size": (128, 32, among("16, 64 or 256", 64, 16, 256)),
                "zero_point": OPTIONAL,
                **_PRODUCT_SIZES,
                "batches": (one((), "none"), one((2,), "some")),
                **common.MIXED_PRECISION,
            },
            ("bits", "group_size", "zero_point", "rows"),
        ),
        fills=FillsByType(
            ("normal", "exact_blocks", "every_code", "zero_blocks", "positive", "nan", "infinite")
        ),
        inputs=block_fills.weight_only_inputs,
        split=_split_weight_only,
    ),
]
