"""Matrix products. A fully connected layer is one whose second operand is transposed."""

import functools
import itertools
import math
from collections.abc import Iterator
from random import Random

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.bounds.products import enclose_code_products, enclose_products, product_accumulator
from jaxval.cases.generate import Request
from jaxval.cases.joint_fills import product_inputs
from jaxval.catalog import blocks, common, products
from jaxval.catalog.activation import activated
from jaxval.catalog.arithmetics import ALL_ARITHMETICS, check_activation
from jaxval.catalog.common import Dimensions
from jaxval.catalog.record import Arranged, Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core.activations import parse_activation
from jaxval.core.attributes import parse_flag
from jaxval.core.call import Call
from jaxval.core.dtypes import FLOAT8, FLOATS, QUANTIZED, element_type
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor
from jaxval.reference import linear

_AS_A_LAYER = {"transpose_a": False, "transpose_b": True}
_SMALL = {"M": 4, "K": 7, "N": 5}


def _transposes(attrs: Attrs) -> Attrs:
    return {name: attrs.get(name, in_layer) for name, in_layer in _AS_A_LAYER.items()}


def _row_axis(attrs: Attrs) -> int:
    return -1 if _transposes(attrs)["transpose_a"] else -2


def _column_axis(attrs: Attrs) -> int:
    return -2 if _transposes(attrs)["transpose_b"] else -1


def _terms(shapes: Shapes, attrs: Attrs) -> int:
    return shapes[0][-2 if attrs.get("transpose_a") else -1]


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
    if element_type(call.dtype).is_quantized:
        total = enclose_code_products(call.inputs, combine, -1)
    else:
        count = _terms(call.shapes, attrs)
        total = enclose_products(call.inputs, combine, -1, count, format, model)
    return activated(total, call, model)


def _inputs(request: Request) -> tuple[HostTensor, ...]:
    axis = _column_axis(request.attrs)

    def columns(b: np.ndarray) -> np.ndarray:
        b = b[None] if b.ndim == 1 else np.moveaxis(b, axis, -2)
        return b.reshape(math.prod(b.shape[:-1]), b.shape[-1])

    return product_inputs(request, axis, columns)


def _arrange(sizes: Dimensions, attrs: Attrs, fixed: frozenset[str]) -> Arranged:
    """`sizes` has M rows, K terms and N columns, where None makes a vector, and the `batches`."""
    rows, depth, columns = (sizes[axis] for axis in "MKN")
    of_a, of_b = sizes.get("batches", ((), ()))
    transpose_a, transpose_b = _transposes(attrs).values()
    a = (depth, 1 if rows is None else rows) if transpose_a else (rows, depth)
    b = (1 if columns is None else columns, depth) if transpose_b else (depth, columns)
    a, b = ((depth,) if None in pair else (*batch, *pair) for pair, batch in ((a, of_a), (b, of_b)))
    if "transpose_a" in attrs:
        return (a, b), attrs
    return (a, b[-2:], *products.bias_shapes(sizes, fixed, b[-2])), attrs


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


def _sketches(first: Attrs, second: Attrs) -> Iterator[Sketch]:
    """`first` and `second` are two ways to depart from the defaults, which may be combined."""
    both = first | second
    yield Sketch(_SMALL | {"batches": ((2, 1), (3,))}, second)
    yield Sketch(_SMALL)
    yield Sketch(_SMALL | {"batches": ((3,), ())}, first)
    yield Sketch({"M": 6, "K": 6, "N": 6, "batches": ((2, 2), (2, 2)), "bias": False}, both)
    # Tensor cores, and so TF32, take over only where the sizes are large and aligned.
    yield Sketch({"M": 32, "K": 512, "N": 32})
    yield Sketch({"M": 259, "K": 3, "N": 261})
    yield Sketch({"M": 257, "K": 263, "N": 2}, first)
    yield Sketch({"M": 2, "K": 259, "N": 263}, second)
    yield Sketch({"M": 2, "K": 4099, "N": 3})
    yield Sketch({"M": 1, "K": 2, "N": 3, "batches": ((259,), (259,))})
    yield Sketch(_SMALL | {"M": None, "K": 33, "batches": ((), (2,))})
    yield Sketch(_SMALL | {"N": None, "batches": ((2,), ())})
    yield Sketch(_SMALL, {"mixed_precision": False})
    yield Sketch(_SMALL | {"batches": ((2,), ())}, second, "per_channel")
    yield Sketch({"M": 3, "K": 9, "N": 9}, first, "per_channel")
    yield Sketch(_SMALL | {"M": 0}, needs="empty")


def _layer_sketches() -> Iterator[Sketch]:
    yield from _sketches({"activation": "relu"}, {})
    for activation in ("relu6", "gelu"):
        yield Sketch(_SMALL, {"activation": activation}, fills=products.ACTIVATION_FILLS)


def _variations(random: Random, is_layer: bool) -> Iterator[Sketch]:
    def sketch(**chosen: int) -> Sketch:
        batch = [random.randint(2, 3) for _ in range(random.randrange(2 if chosen else 4))]
        batches = [
            tuple(random.choice([size, size, 1]) for size in batch[random.choice([0, 0, 1]) :])
            for _ in range(2)
        ]
        sizes: Dimensions = {axis: random.randint(1, 9) for axis in "MKN"}
        sizes |= chosen | {"batches": batches, "bias": random.random() < 0.7}
        if is_layer:
            activation = None if chosen else products.random_activation(random)
            return Sketch(sizes, {"activation": activation})
        return Sketch(sizes, {f"transpose_{name}": random.random() < 0.5 for name in "ab"})

    for axis, choices, _ in itertools.product("MKN", common.LONG_SIZES, range(3)):
        yield sketch(**{axis: random.choice(choices)})
    for _ in range(3):
        yield sketch(**{axis: random.choice(common.AROUND_TILES[:12]) for axis in "MKN"})
    for _ in range(24):
        yield sketch()
    for activation in products.ACTIVATIONS if is_layer else ():
        yield Sketch(_SMALL, {"activation": activation}, fills=products.ACTIVATION_FILLS)


_product = functools.partial(
    Operator,
    bound=_bound,
    output_shape=lambda a, b, *bias, **attrs: linear.output_shape(a, b, **_transposes(attrs)),
    channel_axis=_column_axis,
    arrange=_arrange,
    fills=products.FILLS,
    inputs=_inputs,
    terms=_terms,
    growth=_growth,
    split=_split,
)
OPERATORS = [
    _product(
        reference=linear.matmul,
        dtypes=(*FLOATS, *QUANTIZED, *FLOAT8),
        output_dtype=lambda dtype, attrs: "float32" if dtype in FLOAT8 else dtype,
        attributes={"transpose_a": parse_flag, "transpose_b": parse_flag},
        check=_check_matmul,
        invalid=(
            Invalid("summed axes", ((2, 3), (4, 2))),
            Invalid("summed axes", ((2, 3), (3, 4)), {"transpose_b": True}),
            Invalid("do not broadcast", ((2, 4, 3), (3, 3, 4))),
            Invalid("transpose_a needs a matrix", ((3,), (3, 4)), {"transpose_a": True}),
            Invalid("at least one axis", ((), (3, 4))),
        ),
        sketches=lambda: _sketches({"transpose_a": True}, {"transpose_b": True}),
        variations=lambda random: _variations(random, is_layer=False),
    ),
    _product(
        reference=linear.fully_connected,
        input_dtypes=products.bias_dtype,
        attributes={"activation": parse_activation},
        arithmetics=ALL_ARITHMETICS,
        check=_check_layer,
        invalid=(
            Invalid("input channels", ((2, 3), (3, 4))),
            Invalid("w must have the axes OI", ((2, 3), (1, 4, 3))),
            Invalid("bias", ((2, 3), (4, 3), (3,))),
            Invalid("Did you mean 'relu'", ((2, 3), (4, 3)), {"activation": "ReLU"}),
        ),
        sketches=_layer_sketches,
        variations=lambda random: _variations(random, is_layer=True),
    ),
]
