"""The programs that pooling is tested on.

Sizes count outputs along the spatial axes, or cells if the window is global.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from random import Random

from jaxval.catalog import common, windows
from jaxval.catalog.common import LAYOUTS
from jaxval.catalog.record import Attrs, Sketch

KINDS = ("max", "avg", "l2")

# No two sides alike. In ceil mode the last window overhangs along one axis and is dropped along
# the other.
_UNEVEN = (
    {"window": (3, 4), "stride": (3, 2), "padding": ((1, 2), (2, 1))},
    {"window": (5, 2), "stride": (2, 3), "padding": ((0, 1), (1, 0))},
    {"window": (4, 3), "stride": (2, 3), "padding": ((3, 1), (0, 2))},
)
_SMALL = {"N": 2, "H": 3, "W": 4, "C": 3}
_FAST_PATHS: tuple[Attrs, ...] = (
    {"window": (3, 3), "padding": ((1, 1), (1, 1))},
    {"window": (2, 2), "stride": (2, 2)},
    {"window": (3, 3), "stride": (2, 2), "padding": ((1, 1), (1, 1)), "exclude_padding": False},
    {"window": (1, 1)},
    {"window": (2, 2), "stride": (3, 3), "ceil_mode": True},
    {"window": (3, 3), "stride": (2, 2), "ceil_mode": True, "exclude_padding": False},
)
# (window, stride, padding, outputs). In the last three the window covers the whole input.
_SPECIAL = (
    *((2, 2, (0, 0), 3), (3, 1, (1, 1), 4), (3, 2, (1, 1), 4), (3, 2, (0, 1), 3)),
    *((2, 1, (0, 0), 3), (1, 1, (0, 0), 3), (1, 2, (0, 0), 3)),
    *((4, 1, (0, 0), 1), (3, 1, (1, 1), 3), (5, 1, (2, 2), 2)),
)
_PLAIN_FILLS = ("normal", "integers", "negative", "uniform", "same")


def planes() -> Iterator[Sketch]:
    flags: list[Attrs] = [
        {"kind": kind, "ceil_mode": ceil, "exclude_padding": exclude, "layout": layout}
        for kind, ceil, layout in itertools.product(("avg", "max", "l2"), (True, False), LAYOUTS[2])
        for exclude in ((False, True) if kind == "avg" else (ceil == (layout == "NHWC"),))
    ]
    for i, attrs in enumerate(flags):
        yield Sketch(_SMALL, attrs | _UNEVEN[i % 3])
    for i, attrs in enumerate(_FAST_PATHS):
        aligned = {"N": 1 + i % 2, "H": 8, "W": 8, "C": 16 if i < 3 else 4, "spare": i // 3}
        in_turn = {"kind": KINDS[(i + 1) % 2], "layout": LAYOUTS[2][i // 2 % 2]}
        yield Sketch(aligned, in_turn | attrs)
    for i, kind in enumerate(KINDS):
        one, other = ({"kind": kind, "layout": LAYOUTS[2][(i + j) % 2]} for j in range(2))
        narrow = {"window": (2, 3), "padding": ((0, 1), (1, 1))}
        yield Sketch({"N": 259, "H": 1, "W": 263, "C": 1}, one | narrow)
        yield Sketch({"N": 1, "H": 263, "W": 1, "C": 261}, other | narrow)
        long = (259, 2) if i % 2 else (2, 263)
        yield Sketch({"N": 1, "H": 2, "W": 2, "C": 11}, one | {"window": long, "stride": (2, 1)})
        yield Sketch({"N": 2, "H": 17, "W": 19, "C": 5}, other | {"window": None})
    yield Sketch({"N": 1, "H": 259, "W": 263, "C": 1}, {"kind": "avg", "window": None})
    wide = {"kind": "max", "window": (1, 3), "stride": (1, 500), "layout": "NCHW"}
    yield Sketch({"N": 1, "H": 1, "W": 135, "C": 1}, wide)
    padded = {"kind": "avg", "window": (19, 17), "stride": (5, 4), "padding": ((9, 8), (7, 8))}
    yield Sketch(_SMALL, padded)
    for kind in ("avg", "l2"):
        yield Sketch(_SMALL, {"kind": kind, "mixed_precision": False} | _UNEVEN[1])
    yield Sketch(_SMALL | {"N": 0}, {"kind": "avg"} | _UNEVEN[0], needs="empty")


def volumes() -> Iterator[Sketch]:
    small, slim = _SMALL | {"D": 2}, {"N": 1, "D": 1, "H": 1, "W": 1, "C": 1}
    uneven = {"window": (2, 3, 4), "stride": (3, 2, 4), "padding": ((1, 0), (1, 2), (2, 1))}
    dilated = {"window": (3, 2, 3), "stride": (2, 1, 3), "padding": ((0, 1), (1, 0), (2, 3))}
    dilated |= {"dilation": (1, 3, 2)}
    narrow = {"window": (2, 1, 2), "padding": ((0, 1), (0, 0), (1, 1))}
    planar, ceil, counted = {"layout": "NCDHW"}, {"ceil_mode": True}, {"exclude_padding": False}
    maximum, mean, l2 = (Attrs(kind=kind) for kind in KINDS)
    yield Sketch(small, mean | uneven | ceil | counted)
    yield Sketch(small, mean | dilated | planar | ceil)
    yield Sketch(small, mean | dilated | counted)
    yield Sketch(small, maximum | dilated)
    yield Sketch(small, maximum | uneven | planar | ceil)
    yield Sketch(small, l2 | uneven | planar)
    halving = {"window": (2, 2, 2), "stride": (2, 2, 2)}
    yield Sketch(small | {"C": 16, "spare": 0}, maximum | halving)
    yield Sketch(small, mean | {"window": (3, 3, 3), "padding": ((1, 1),) * 3})
    yield Sketch(slim | {"N": 259, "W": 263}, maximum | narrow | planar)
    yield Sketch(slim | {"D": 261, "C": 259}, mean | narrow)
    yield Sketch(slim | {"H": 263, "C": 2}, l2 | narrow | counted)
    yield Sketch(slim | {"C": 11}, maximum | {"window": (259, 1, 2)})
    yield Sketch(small | {"D": 9, "H": 17, "W": 19}, mean | planar | {"window": None})
    yield Sketch(small, mean | narrow | {"mixed_precision": False})
    yield Sketch(small | {"N": 0}, mean | uneven, needs="empty")


def indexed() -> Iterator[Sketch]:
    for i, layout in enumerate(LAYOUTS[2]):
        yield Sketch(_SMALL, _UNEVEN[i] | {"layout": layout, "ceil_mode": not i})
        dilated = {"layout": layout, "dilation": (2 + i, 3 - i), "ceil_mode": bool(i)}
        yield Sketch(_SMALL, _UNEVEN[2 - i] | dilated)
    maxima = (sketch for sketch in planes() if sketch.attrs["kind"] == "max")
    yield from _of_maxima(sketch for sketch in maxima if sketch.sizes is not _SMALL)
    yield Sketch(_SMALL | {"N": 0}, _UNEVEN[0], needs="empty")


def indexed_variations(random: Random) -> Iterator[Sketch]:
    return _of_maxima(variations(random, 2, dilates=True, kinds=("max",)))


def _of_maxima(sketches: Iterable[Sketch]) -> Iterator[Sketch]:
    """Those with a window, less the attributes that `max_pool_with_indices` lacks."""
    return (each.without("kind", "exclude_padding") for each in sketches if each.attrs["window"])


def variations(
    random: Random, rank: int, dilates: bool, kinds: tuple[str, ...] = KINDS
) -> Iterator[Sketch]:
    axes = LAYOUTS[rank][0]
    attrs = functools.partial(_random_attrs, random, rank, dilates)
    for kind, layout in itertools.product(kinds, LAYOUTS[rank]):
        chosen = {"kind": kind, "layout": layout}
        for sizes in common.long_sizes(random, axes, 2):
            yield Sketch(sizes | {"spare": random.randrange(4)}, attrs() | chosen)
        long = random.choice(common.PAST_A_TILE)
        for i in range(rank):
            window = (2,) * i + (long,) + (1,) * (rank - 1 - i)
            yield Sketch({"N": 1, "D": 1, "H": 2, "W": 2, "C": 9}, chosen | {"window": window})
        cells = {"H": random.randint(1, 9), "W": random.randint(1, 9)}
        for sizes in (cells | {"C": random.choice(common.PAST_A_TILE)}, {"H": 65, "W": 67, "C": 2}):
            yield Sketch({"N": 1, "D": 2} | sizes, chosen | {"window": None})
    yield from _special_geometries(random, rank, kinds)
    for _ in range(20):
        sizes = common.small_sizes(random, axes, 6 if rank == 2 else 4)
        yield Sketch(sizes | {"spare": random.randrange(4)}, attrs())


def _special_geometries(random: Random, rank: int, kinds: tuple[str, ...]) -> Iterator[Sketch]:
    """What kernels have a path of their own for, under each kind, layout and divisor."""
    axes = LAYOUTS[rank][0]
    divisors = [(kind, flag) for kind in kinds for flag in (True, False) if flag or kind == "avg"]
    for i, ((kind, exclude), layout) in enumerate(itertools.product(divisors, LAYOUTS[rank])):
        chosen = {"kind": kind, "layout": layout, "exclude_padding": exclude}
        for j, (cells, step, pair, outputs) in enumerate(_SPECIAL):
            sizes = dict.fromkeys(axes, outputs) | {"N": 1 + j % 2}
            sizes |= {"C": random.choice([1, 3, 4, 8]), "spare": random.randrange(2)}
            geometry = windows.on_every_axis(rank, window=cells, stride=step, padding=pair)
            flags = {"ceil_mode": (i + i // 2 + j) % 2 == 0}
            yield Sketch(sizes, chosen | geometry | flags, fills=_PLAIN_FILLS)
        padded = windows.on_every_axis(rank, window=3, padding=(1, 1))
        for axis in axes[i % 2 :: 2]:
            whole_tiles = dict.fromkeys(axes, 2) | {axis: common.WHOLE_TILES}
            yield Sketch(whole_tiles, chosen | padded, fills=_PLAIN_FILLS)


def _random_attrs(random: Random, rank: int, dilates: bool) -> Attrs:
    def varied(largest: int) -> tuple[int, ...]:
        return tuple(random.randint(1, largest) for _ in range(rank))

    dilation = tuple(random.choice([1, 1, 2, 3]) if dilates else 1 for _ in range(rank))
    window = random.choice([(2,) * rank, (3,) * rank, *[varied(7 if rank == 2 else 4)] * 4])
    sides = [(random.randrange(cells), random.randrange(cells)) for cells in window]
    padding = random.choice([[(0, 0)] * rank, [(a, a) for a, _ in sides], sides, sides])
    return {
        "kind": random.choice([*KINDS, "avg"]),
        "window": window,
        "stride": random.choice([(1,) * rank, window, *[varied(4 if rank == 2 else 3)] * 4]),
        "padding": tuple(padding),
        "exclude_padding": random.random() < 0.5,
        "ceil_mode": random.random() < 0.5,
        "dilation": dilation,
        "layout": random.choice(LAYOUTS[rank]),
    }
