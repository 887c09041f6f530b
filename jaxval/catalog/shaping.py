"""Operators that rearrange a tensor of any rank."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.bounds.selection import enclose_moved, requantizable
from jaxval.cases.sizes import ANY, AROUND_AN_AXIS, shape_around
from jaxval.cases.space import FLAG, Class, Point, Rule, Space, among, each, one, only_with
from jaxval.catalog import axes, blocks, common
from jaxval.catalog.movement import moving_operator
from jaxval.catalog.record import Attrs, Invalid, Shapes
from jaxval.core import attributes
from jaxval.core.attributes import Choice, optional, parse_ends, parse_int, parse_ints
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.core.quantized import values_of
from jaxval.reference import shaping
from jaxval.reference.quantization import real

_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")


def _shape(point: Point, per_axis: str) -> Shape:
    """If the attribute `per_axis` is pinned, that decides the rank."""
    pin = point.fixed.get(per_axis)
    return shape_around(point, rank=None if pin is None else len(pin))


def _space(per_axis: str, classes: tuple[object, ...], **others: tuple[object, ...]) -> Space:
    factors = {**AROUND_AN_AXIS, "length": ANY, per_axis: classes, **others}
    paths = (per_axis, "rank", *others) if others else (per_axis, "length", "rows")
    # A pair of classes says little if it is met on axes of one cell.
    layers = [{per_axis: each.label} for each in classes if others and isinstance(each, Class)]
    return Space(lambda point: (_shape(point, per_axis),), factors, paths, layers=layers)


def _require_one_each(name: str, shapes: Shapes, attrs: Attrs) -> None:
    (shape,), entries = shapes, attrs[name]
    message = f"{name} must have an entry for each axis of shape {shape}, got {entries}"
    require(len(entries) == len(shape), message)


def _untouched(is_untouched: Callable[[Attrs, int], bool]) -> Callable[..., list[blocks.Block]]:
    """A `split` along the axes that an operator leaves as they are."""

    def split(call: Call, pieces: int) -> list[blocks.Block]:
        free = (axis for axis in range(len(call.shapes[0])) if is_untouched(call.attrs, axis))
        return blocks.along_any(call, pieces, free)

    return split


def _padding(pair: Callable[[int, int, int], Shape]) -> Rule:
    """`pair` takes an axis, the rank and the size. Many kernels mirror or wrap only once."""

    def rule(point: Point) -> tuple[Shape, ...]:
        shape, mode = shape_around(point), point["mode"]
        spare = {"reflect": -1, "symmetric": 0, "wrap": 0}.get(mode, 4)
        return tuple(
            tuple(max(min(width, size + spare), 0) for width in pair(axis, len(shape), size))
            for axis, size in enumerate(shape)
        )

    return rule


def _on(is_padded: Callable[[int, int], bool], pair: Shape) -> Rule:
    return _padding(lambda axis, rank, size: pair if is_padded(axis, rank) else (0, 0))


_PADDINGS = (
    one(_padding(lambda axis, rank, size: ((2, 1), (1, 3), (0, 2))[(rank - axis) % 3]), "uneven"),
    among("even", *(_on(lambda axis, rank: True, (width, width)) for width in (1, 2))),
    among("on one side", *(_on(lambda axis, rank: True, pair) for pair in ((0, 3), (2, 0)))),
    among(
        "of the last axis",
        *(_on(lambda a, rank: a == rank - 1, p) for p in ((3, 1), (0, 2))),
        is_least=True,
    ),
    among(
        "of the others",
        _on(lambda axis, rank: axis < rank - 1, (1, 2)),
        _on(lambda axis, rank: 0 < axis < rank - 1, (1, 2)),
    ),
    one(_padding(lambda axis, rank, size: (size + 4, size + 1)), "as wide as the axis"),
)


def _check_pad(shapes: Shapes, attrs: Attrs) -> None:
    _require_one_each("padding", shapes, attrs)
    for size, pair in zip(shapes[0], attrs["padding"]):
        can_pad = attrs["mode"] == "constant" or size != 0 or not any(pair)
        require(can_pad, f"mode {attrs['mode']} cannot pad an empty axis of shape {shapes[0]}")


def _check_pad_value(call: Call) -> None:
    value, type = call.attrs["value"], element_type(call.dtype)
    fits = not type.is_integer or (value.is_integer() and type.lowest <= value <= type.highest)
    require(fits, f"value must be a number that {type.name} holds, got {value}")


def _concatenated_shapes(point: Point) -> Shapes:
    """In `parts`, None stands for the length."""
    shape = axes.shape_at_axis(point)
    axis = point["axis"] % len(shape)
    lengths = (shape[axis] if part is None else part for part in point["parts"])
    return tuple((*shape[:axis], length, *shape[axis + 1 :]) for length in lengths)


_PARTS = (
    each("two", (None, 2), (3, None)),
    each("equal", (None, None), (None,) * 4),
    each("three to five", (1, None, 8), (None, 2, None, 1, 3)),
    one((None,), "one"),
    each("12 or 67", (None,) * 12, (None, *[1, 2] * 33)),
    one((None, 0, 2), "an empty one", needs="empty", is_apart=True),
)


def _check_concatenate(shapes: Shapes, attrs: Attrs) -> None:
    axes.check_axis(shapes, attrs)
    axis = attrs["axis"] % len(shapes[0])
    others = [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes]
    are_alike = all(each == others[0] for each in others)
    require(are_alike, f"the shapes {shapes} may differ only along axis {attrs['axis']}")


def _concatenate_bound(call: Call, model: Model) -> Enclosure:
    def join(*parts: np.ndarray) -> np.ndarray:
        return values_of(shaping.concatenate(*parts, axis=call.attrs["axis"]))

    return requantizable(enclose_moved(join(*map(real, call.inputs))), call.inputs, join)


def _sliced_shape(point: Point) -> Shape:
    """It has at least as many axes as any pin."""
    return shape_around(point, rank=max(point["rank"], _pinned_axes(point)))


def _pinned_axes(point: Point) -> int:
    return max(len(point.fixed.get(name) or ()) for name in ("begin", "end", "stride"))


def _sliced_sizes(point: Point) -> Shape:
    shape = _sliced_shape(point)
    return shape[: _pinned_axes(point) or (max(len(shape) - 1, 1) if point["leading"] else None)]


def _steps(*steps: int) -> Rule:
    return lambda point: tuple(steps[i % len(steps)] for i in range(len(_sliced_sizes(point))))


def _ends(is_begin: bool) -> tuple[Class, ...]:
    def rule(spelled: Callable[[int, int], int | None]) -> Rule:
        """`spelled` takes a place, which is -1 before the axis, and the size of the axis."""

        def ends(point: Point) -> tuple[int | None, ...]:
            found = []
            for size, step in zip(_sliced_sizes(point), point["stride"] or itertools.repeat(1)):
                low, high = min(size // 3, 3), size - 1 - min(size // 4, 2)
                first, last = (low, high + 1) if step > 0 else (high, low - 1)
                found.append(spelled(first if is_begin else last, size))
            return tuple(found)

        return ends

    return (
        one(rule(lambda at, size: at if at >= 0 else None), "from the start"),
        one(rule(lambda at, size: at - size if at < size else None), "from the end"),
        one(rule(lambda at, size: None), "open"),
        one(rule(lambda at, size: size + 3 if 2 * at >= size else -size - 3), "outside"),
    )


_SLICE_SPACE = Space(
    lambda point: (_sliced_shape(point),),
    {
        **AROUND_AN_AXIS,
        "length": ANY,
        "leading": FLAG,
        "stride": (
            among("1", None, _steps(1)),
            each("longer", _steps(2, 3), _steps(1, 2)),
            one(_steps(-1), "-1"),
            each("of both signs", _steps(-2, 1, -1), _steps(2, -3)),
        ),
        "begin": _ends(is_begin=True),
        "end": _ends(is_begin=False),
    },
    ("stride", "begin", "end", "rank"),
)


def _check_slice(shapes: Shapes, attrs: Attrs) -> None:
    begin, end, stride = attrs["begin"], attrs["end"], attrs["stride"]
    require(len(begin) <= len(shapes[0]), f"begin {begin} has more axes than shape {shapes[0]}")
    for name, entries in (("end", end), ("stride", begin if stride is None else stride)):
        require(len(entries) == len(begin), f"{name} must have as many entries as begin {begin}")
    require(0 not in (stride or ()), f"stride {stride} must not be zero")


def _orders(label: str, fits: Callable[[Shape], bool], negative: bool = False) -> Class:
    def rule(point: Point) -> Shape:
        rank = point["rank"]
        orders = list(filter(fits, itertools.permutations(range(rank))))
        require(orders, f"rank {rank} has no such permutation")
        order = orders[7 * point.turn("permutation") % len(orders)]
        return tuple(axis - rank * (axis % 2 if negative else 0) for axis in order)

    return one(rule, label)


def _moved(order: Shape) -> list[int]:
    """The places, counted from the end, that hold another axis."""
    return [place - len(order) for place, axis in enumerate(order) if place != axis]


_PERMUTATIONS = (
    _orders("the last two swapped", lambda order: _moved(order) == [-2, -1]),
    _orders("the last stays", lambda order: max(_moved(order), default=-1) < -1),
    # One that is its own inverse does not tell a permutation from its inverse.
    _orders("a cycle", lambda order: any(order[j] != i for i, j in enumerate(order))),
    _orders("channels moved", lambda o: o[0] == 0 and o[1:] in _turned(len(o))),
    _orders("with negative axes", lambda order: bool(_moved(order)), negative=True),
    _orders("none moves", lambda order: not _moved(order)),
    None,
)


def _turned(rank: int) -> tuple[Shape, ...]:
    """The axes after the batch, with the first moved to the end, or the last to the front."""
    return ((*range(2, rank), 1), (rank - 1, *range(1, rank - 1))) if rank > 2 else ()


def _check_transpose(shapes: Shapes, attrs: Attrs) -> None:
    if attrs["permutation"] is not None:
        _require_one_each("permutation", shapes, attrs)
        common.require_axes("permutation", attrs["permutation"], shapes[0])


def _split_transpose(call: Call, pieces: int) -> list[blocks.Block]:
    order = shaping.axis_order(len(call.shapes[0]), call.attrs["permutation"])
    parts = blocks.along_any(call, pieces, order)
    return [part._replace(axis=order.index(part.axis)) for part in parts]


def _repeats(times: int, axis: int) -> Rule:
    return lambda point: tuple(
        times if other == axis % point["rank"] else 1 for other in range(point["rank"])
    )


def _by_turns(*times: int) -> Rule:
    return lambda point: tuple(itertools.islice(itertools.cycle(times), point["rank"]))


_REPEATS = (
    among("of all axes", _by_turns(2, 3), _by_turns(3, 2)),
    among("of the last", _repeats(2, -1), _repeats(5, -1)),
    one(_repeats(2, 0), "of the first", is_least=True),
    among("of an inner axis", _repeats(4, 1), _repeats(3, -2)),
    one(_repeats(1, 0), "none"),
    among("259", _repeats(259, 0), _repeats(259, -1)),
)


def _split_reverse(call: Call, pieces: int) -> list[blocks.Block]:
    (shape,) = call.shapes
    parts = blocks.along_any(call, pieces, range(len(shape)))
    if not parts or parts[0].axis in axes.others(shape, call.attrs["axes"]):
        return parts
    size, ends = shape[parts[0].axis], blocks.cuts(shape[parts[0].axis], pieces)
    mirrored = (slice(size - each.stop, size - each.start) for each in ends)
    return [part._replace(positions=positions) for part, positions in zip(parts, mirrored)]


OPERATORS = [
    moving_operator(
        shaping.pad,
        output_shape=shaping.pad_shape,
        attributes={
            "padding": attributes.parse_padding(),
            "mode": Choice(*_MODES),
            "value": attributes.parse_real(finite=False),
        },
        check=_check_pad,
        check_values=_check_pad_value,
        invalid=(
            Invalid("padding", ((2, 3),), {"padding": ((1, 1),)}),
            Invalid("padding", ((2,),), {"padding": ((-1, 1),)}),
            Invalid("Did you mean 'reflect'", ((2,),), {"padding": ((1, 1),), "mode": "reflected"}),
            Invalid("empty axis", ((0,),), {"padding": ((1, 1),), "mode": "edge"}),
            Invalid("value", ((2,),), {"padding": ((1, 1),), "value": 0.5}, "int32"),
        ),
        space=_space(
            "padding",
            _PADDINGS,
            mode=_MODES,
            value=(
                0.0,
                *only_with("mode", "constant", -3.0, 7.0),
                *only_with("mode", "constant", -math.inf, is_apart=True, is_for_floats=True),
            ),
        ),
        split=_untouched(lambda attrs, axis: not any(attrs["padding"][axis])),
    ),
    moving_operator(
        shaping.concatenate,
        bound=_concatenate_bound,
        output_shape=shaping.concatenate_shape,
        attributes={"axis": parse_int()},
        check=_check_concatenate,
        invalid=(
            *axes.INVALID_AXIS,
            Invalid("may differ only", ((2, 3), (3, 3)), {"axis": 1}),
            Invalid("may differ only", ((2, 3), (2,)), {"axis": 1}),
        ),
        space=axes.along_an_axis({"parts": _PARTS}, _concatenated_shapes),
        fills=replace(common.FOR_MOVES, codes=("uniform", "same", "ties", "saturating", "shifted")),
        split=axes.split_together,
    ),
    moving_operator(
        shaping.strided_slice,
        output_shape=shaping.strided_slice_shape,
        attributes={"begin": parse_ends, "end": parse_ends, "stride": optional(parse_ints())},
        check=_check_slice,
        invalid=(
            Invalid("stride", ((4,),), {"begin": (0,), "end": (2,), "stride": (0,)}),
            Invalid("end", ((4, 4),), {"begin": (0,), "end": (2, 2)}),
            Invalid("begin", ((4,),), {"begin": (0, 0), "end": (2, 2)}),
            Invalid("begin", ((4,),), {"begin": (0.5,), "end": (2,)}),
        ),
        space=_SLICE_SPACE,
        growth=lambda shapes, attrs: (
            tuple(int(axis >= len(attrs["begin"])) for axis in range(len(shapes[0]))),
        ),
        split=_untouched(lambda attrs, axis: axis >= len(attrs["begin"])),
    ),
    moving_operator(
        shaping.transpose,
        output_shape=shaping.transpose_shape,
        attributes={"permutation": optional(parse_ints())},
        check=_check_transpose,
        invalid=(
            Invalid("permutation", ((2, 3),), {"permutation": (0, 0)}),
            Invalid("permutation", ((2, 3),), {"permutation": (0,)}),
        ),
        space=_space("permutation", _PERMUTATIONS),
        split=_split_transpose,
    ),
    moving_operator(
        shaping.tile,
        output_shape=shaping.tile_shape,
        attributes={"repeats": parse_ints(minimum=0)},
        check=functools.partial(_require_one_each, "repeats"),
        invalid=(
            Invalid("repeats", ((2, 3),), {"repeats": (2,)}),
            Invalid("repeats", ((2, 3),), {"repeats": (2, -1)}),
        ),
        space=_space("repeats", _REPEATS),
        split=_untouched(lambda attrs, axis: attrs["repeats"][axis] == 1),
    ),
    moving_operator(
        shaping.reverse,
        attributes={"axes": parse_ints()},
        check=axes.check_axes,
        invalid=axes.INVALID_AXES,
        space=axes.along_axes({}),
        split=_split_reverse,
    ),
]
