"""Operators that rearrange a tensor of any rank."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.bounds.selection import enclose_moved, requantizable
from jaxval.catalog import axes, blocks, common
from jaxval.catalog.common import Reference
from jaxval.catalog.movement import moving_operator
from jaxval.catalog.record import Arranged, Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core import attributes
from jaxval.core.attributes import Choice, optional, parse_ends, parse_int, parse_ints
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.core.quantized import values_of
from jaxval.reference import shaping
from jaxval.reference.quantization import real

_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")
_SHAPES = (
    *((4, 5, 6), (5, 7), (9,), (2, 5, 6, 3), (4, 4, 4), (3, 2, 4, 3, 2), (3, 1, 4), (6, 6)),
    *((263, 259), (3, 261, 5), (8, 16, 32), (70001,)),
)
Drawer = Callable[[Random, Shape, int], Sketch]
"""Makes up a program for a shape. The number counts the programs, to take options in turn."""


def _operator(reference: Reference, draw: Drawer, **fields: Any) -> Operator:
    def sketches() -> Iterator[Sketch]:
        random = Random(reference.__name__)
        yield from (draw(random, shape, turn) for turn, shape in enumerate(_SHAPES))
        yield draw(random, (0, 3), 0)._replace(needs="empty")

    def variations(random: Random) -> Iterator[Sketch]:
        ranks = (1, 2, 2, 3, 3, 3, 4, 4) * 4
        shapes = [tuple(random.randint(2, 6) for _ in range(rank)) for rank in ranks]
        shapes += [shape for shape, _ in common.long_shapes(random, (1, 2, 3, 4))]
        return (draw(random, shape, turn) for turn, shape in enumerate(shapes))

    return moving_operator(reference, sketches=sketches, variations=variations, **fields)


def _of_rank(shape: Shape, least: int, most: int | None = None) -> Shape:
    """`shape` with a rank that suits pinned attributes. It keeps its longest axis."""
    while most is not None and len(shape) > most:
        shortest = shape.index(min(shape))
        shape = shape[:shortest] + shape[shortest + 1 :]
    return (2,) * (least - len(shape)) + shape


def _arrange_by(name: str, sizes: Shapes, attrs: Attrs, fixed: frozenset[str]) -> Arranged:
    """For an attribute that has an entry for each axis."""
    rank = len(sizes[0] if attrs[name] is None else attrs[name])
    return (_of_rank(sizes[0], rank, rank),), attrs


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


def _draw_pad(random: Random, shape: Shape, turn: int) -> Sketch:
    mode = _MODES[turn % len(_MODES)]
    # Many kernels mirror or wrap only once.
    most = [4 if mode in ("constant", "edge") else min(size - 1, 4) for size in shape]
    padding: list[Shape] = [(random.randint(0, width), random.randint(0, width)) for width in most]
    padding[-1] = (most[-1] // 2, most[-1])[:: random.choice((1, -1))]
    value = (0.0, -3.0, 7.0)[turn // len(_MODES) % 3] if mode == "constant" else 0.0
    return Sketch((shape,), {"padding": tuple(padding), "mode": mode, "value": value})


def _check_pad(shapes: Shapes, attrs: Attrs) -> None:
    _require_one_each("padding", shapes, attrs)
    for size, pair in zip(shapes[0], attrs["padding"]):
        can_pad = attrs["mode"] == "constant" or size != 0 or not any(pair)
        require(can_pad, f"mode {attrs['mode']} cannot pad an empty axis of shape {shapes[0]}")


def _check_pad_value(call: Call) -> None:
    value, int32 = call.attrs["value"], element_type("int32")
    fits = value.is_integer() and int32.lowest <= value <= int32.highest
    require(call.dtype != "int32" or fits, f"value must be an int32 to pad one, got {value}")


def _draw_concatenate(random: Random, shape: Shape, turn: int) -> Sketch:
    axis = turn % len(shape)
    lengths = [shape[axis], *random.choices((1, 2, 3, shape[axis]), k=(1, 2, 1, 0, 4)[turn % 5])]
    random.shuffle(lengths)
    return Sketch((shape, tuple(lengths)), {"axis": axis - len(shape) * random.randrange(2)})


def _arrange_concatenate(sizes: Shapes, attrs: Attrs, fixed: frozenset[str]) -> Arranged:
    (shape, lengths), axis = sizes, attrs["axis"]
    shape = _of_rank(shape, max(-axis, axis + 1))
    axis %= len(shape)
    # A pinned axis may not be the one that the lengths were drawn for.
    if shape[axis] not in lengths:
        lengths = (shape[axis], *(n % 7 + 1 for n in lengths[1:]))
    return tuple((*shape[:axis], length, *shape[axis + 1 :]) for length in lengths), attrs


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


def _draw_slice(random: Random, shape: Shape, turn: int) -> Sketch:
    def part(size: int) -> tuple[int | None, int | None, int]:
        low = random.randint(0, min(size // 3, 3))
        high = size - 1 - random.randrange(size // 3 + 1) % 4
        step = random.choice(((1,), (1, 2, 3), (-1, -2, 1), (2, -3, -1))[turn % 4])
        first, last = (low, high + 1) if step > 0 else (high, low - 1)
        # Each end counts from the start or from the end, lies outside, or is left open.
        outside = (-size - 3, size + 3)[:: 1 if step > 0 else -1]
        begin = random.choice((first, first, first - size, first - size, outside[0], None))
        ends = (last, last, last - size, last - size) if 0 <= last < size else ()
        return begin, random.choice((*ends, outside[1], None)), step

    # Every third program leaves the last axis out.
    sliced = shape[:-1] if turn % 3 == 0 and len(shape) > 1 else shape
    begin, end, stride = zip(*map(part, sliced))
    return Sketch((shape,), {"begin": begin, "end": end, "stride": stride if turn % 4 else None})


def _arrange_slice(sizes: Shapes, attrs: Attrs, fixed: frozenset[str]) -> Arranged:
    names = [name for name in ("begin", "end", "stride") if attrs[name] is not None]
    count = len(attrs[next((name for name in names if name in fixed), "begin")])
    mended = {
        name: (*attrs[name], *[1 if name == "stride" else None] * count)[:count]
        for name in names
        if name not in fixed
    }
    return (_of_rank(sizes[0], count),), attrs | mended


def _check_slice(shapes: Shapes, attrs: Attrs) -> None:
    begin, end, stride = attrs["begin"], attrs["end"], attrs["stride"]
    require(len(begin) <= len(shapes[0]), f"begin {begin} has more axes than shape {shapes[0]}")
    for name, entries in (("end", end), ("stride", begin if stride is None else stride)):
        require(len(entries) == len(begin), f"{name} must have as many entries as begin {begin}")
    require(0 not in (stride or ()), f"stride {stride} must not be zero")


def _draw_transpose(random: Random, shape: Shape, turn: int) -> Sketch:
    orders = list(itertools.permutations(range(len(shape))))
    # One that is its own inverse does not tell a permutation from its inverse.
    cycles = [order for order in orders if any(order[j] != i for i, j in enumerate(order))]
    order = random.choice(cycles if cycles and turn % 3 != 1 else orders[1:] or orders)
    signed = tuple(axis - len(shape) if turn % 4 == 3 and axis % 2 else axis for axis in order)
    return Sketch((shape,), {"permutation": None if turn % 8 == 6 else signed})


def _check_transpose(shapes: Shapes, attrs: Attrs) -> None:
    if attrs["permutation"] is not None:
        _require_one_each("permutation", shapes, attrs)
        common.require_axes("permutation", attrs["permutation"], shapes[0])


def _split_transpose(call: Call, pieces: int) -> list[blocks.Block]:
    order = shaping.axis_order(len(call.shapes[0]), call.attrs["permutation"])
    parts = blocks.along_any(call, pieces, order)
    return [part._replace(axis=order.index(part.axis)) for part in parts]


def _draw_tile(random: Random, shape: Shape, turn: int) -> Sketch:
    is_long = max(shape) > 64
    repeats = [random.choice((1,) if is_long else (1, 1, 2, 3)) for _ in shape]
    repeats[turn % len(shape)] = 259 if shape == (5, 7) else 2 if is_long else random.randint(2, 4)
    return Sketch((shape,), {"repeats": tuple(repeats)})


def _draw_reverse(random: Random, shape: Shape, turn: int) -> Sketch:
    rank = len(shape)
    chosen = random.sample(range(rank), rank if max(shape) > 256 else turn % rank + 1)
    signed = tuple(axis - rank * random.randrange(2) for axis in chosen)
    return Sketch((shape, signed), {"axes": signed})


def _split_reverse(call: Call, pieces: int) -> list[blocks.Block]:
    (shape,) = call.shapes
    parts = blocks.along_any(call, pieces, range(len(shape)))
    if not parts or parts[0].axis in axes.others(shape, call.attrs["axes"]):
        return parts
    size, ends = shape[parts[0].axis], blocks.cuts(shape[parts[0].axis], pieces)
    mirrored = (slice(size - each.stop, size - each.start) for each in ends)
    return [part._replace(positions=positions) for part, positions in zip(parts, mirrored)]


OPERATORS = [
    _operator(
        shaping.pad,
        _draw_pad,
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
        arrange=functools.partial(_arrange_by, "padding"),
        split=_untouched(lambda attrs, axis: not any(attrs["padding"][axis])),
    ),
    _operator(
        shaping.concatenate,
        _draw_concatenate,
        bound=_concatenate_bound,
        output_shape=shaping.concatenate_shape,
        attributes={"axis": parse_int()},
        check=_check_concatenate,
        invalid=(
            *axes.INVALID_AXIS,
            Invalid("may differ only", ((2, 3), (3, 3)), {"axis": 1}),
            Invalid("may differ only", ((2, 3), (2,)), {"axis": 1}),
        ),
        arrange=_arrange_concatenate,
        fills=replace(common.FOR_MOVES, codes=("uniform", "same", "ties", "saturating", "shifted")),
        split=axes.split_together,
    ),
    _operator(
        shaping.strided_slice,
        _draw_slice,
        output_shape=shaping.strided_slice_shape,
        attributes={"begin": parse_ends, "end": parse_ends, "stride": optional(parse_ints())},
        check=_check_slice,
        invalid=(
            Invalid("stride", ((4,),), {"begin": (0,), "end": (2,), "stride": (0,)}),
            Invalid("end", ((4, 4),), {"begin": (0,), "end": (2, 2)}),
            Invalid("begin", ((4,),), {"begin": (0, 0), "end": (2, 2)}),
            Invalid("begin", ((4,),), {"begin": (0.5,), "end": (2,)}),
        ),
        arrange=_arrange_slice,
        growth=lambda shapes, attrs: (
            tuple(int(axis >= len(attrs["begin"])) for axis in range(len(shapes[0]))),
        ),
        split=_untouched(lambda attrs, axis: axis >= len(attrs["begin"])),
    ),
    _operator(
        shaping.transpose,
        _draw_transpose,
        output_shape=shaping.transpose_shape,
        attributes={"permutation": optional(parse_ints())},
        check=_check_transpose,
        invalid=(
            Invalid("permutation", ((2, 3),), {"permutation": (0, 0)}),
            Invalid("permutation", ((2, 3),), {"permutation": (0,)}),
        ),
        arrange=functools.partial(_arrange_by, "permutation"),
        split=_split_transpose,
    ),
    _operator(
        shaping.tile,
        _draw_tile,
        output_shape=shaping.tile_shape,
        attributes={"repeats": parse_ints(minimum=0)},
        check=functools.partial(_require_one_each, "repeats"),
        invalid=(
            Invalid("repeats", ((2, 3),), {"repeats": (2,)}),
            Invalid("repeats", ((2, 3),), {"repeats": (2, -1)}),
        ),
        arrange=functools.partial(_arrange_by, "repeats"),
        split=_untouched(lambda attrs, axis: attrs["repeats"][axis] == 1),
    ),
    _operator(
        shaping.reverse,
        _draw_reverse,
        attributes={"axes": parse_ints()},
        check=axes.check_axes,
        invalid=axes.INVALID_AXES,
        arrange=axes.arrange,
        split=_split_reverse,
    ),
]
