"""The programs that convolutions are tested on.

Sizes count windows along the spatial axes, and channels (I, O) in each of G groups. They also hold
the `taps` and a `bias` flag. The windows of a transposed convolution are its input cells.
"""

import itertools
from collections.abc import Iterator
from random import Random

from jaxval.catalog import common, windows
from jaxval.catalog.common import LAYOUTS, Dimensions
from jaxval.catalog.products import ACTIVATION_FILLS, ACTIVATIONS, random_activation
from jaxval.catalog.record import Attrs, Sketch
from jaxval.core.call import Shape

_SMALL = {"N": 2, "D": 2, "H": 3, "W": 4, "I": 3, "O": 5, "taps": (2, 3, 4)}
_SLIM = {"N": 1, "D": 1, "H": 1, "W": 2, "I": 2, "O": 2, "taps": (2, 1, 2)}
_UNEVEN = {"stride": (3, 2, 1), "padding": ((1, 0), (2, 1), (1, 3)), "dilation": (2, 1, 3)}
_SAME = {"padding": ((1, 1),) * 3}
# (taps, stride, padding, dilation, outputs). In the last two the filter is as large as the input.
_SPECIAL = (
    *((1, 1, (0, 0), 1, 3), (1, 2, (0, 0), 1, 3), (1, 1, (1, 1), 1, 4), (3, 1, (1, 1), 1, 4)),
    *((3, 2, (1, 1), 1, 2), (3, 2, (0, 1), 1, 2), (2, 2, (0, 0), 1, 2), (3, 1, (2, 2), 2, 3)),
    *((3, 1, (0, 0), 1, 1), (3, 1, (1, 1), 1, 3)),
)
# Parameters past the usual ranges, which shortcuts such as max(x, a * x) get wrong.
_ODD_ACTIVATIONS = (
    *(("leaky_relu", 1.5, 0.0), ("leaky_relu", -0.25, 0.0), ("linear", -2.0, 0.5)),
    *(("elu", 2.0, 0.0), ("lu_bounded_relu", 5.0, 1.0), ("bounded_relu", 0.3, 0.0)),
)


def volumes() -> Iterator[Sketch]:
    for i, layout in enumerate(LAYOUTS[3]):
        chosen, other = {"layout": layout}, {"layout": LAYOUTS[3][1 - i]}
        yield Sketch(_SMALL, chosen | _UNEVEN)
        cube = {"N": 1, "D": 3, "H": 3, "W": 3, "I": 4, "O": 4, "taps": (3, 3, 3), "bias": not i}
        yield Sketch(cube, chosen | _SAME | {"activation": "relu" if i else None})
        # Tensor cores, and so TF32, take over only where channels are many and aligned.
        channels = {"I": 64, "O": 64} if i else {"I": 512, "O": 8}
        yield Sketch({"N": 1, "D": 2, "H": 2, "W": 4, "taps": (3, 3, 3)} | channels, chosen)
        strided = {"stride": (2, 1, 2), "padding": ((0, 2),) * 3} if i else {}
        yield Sketch(_SMALL | {"I": 8, "O": 16, "taps": (1, 1, 1)}, other | strided)
    yield Sketch(_SMALL | {"bias": False}, {"stride": (1, 2, 3), "dilation": (3, 2, 2)})
    yield Sketch(_SLIM | {"I": 263, "O": 259, "taps": (1, 1, 1)}, {"layout": "NCDHW"})
    yield Sketch(_SLIM | {"N": 259, "W": 1, "O": 261})
    yield Sketch(_SLIM | {"D": 261, "W": 1, "I": 259, "taps": (2, 1, 1)})
    yield Sketch(_SLIM | {"H": 263, "taps": (1, 3, 1)}, {"layout": "NCDHW"} | _SAME)
    along_rows = {"stride": (1, 1, 2), "padding": ((0, 0), (0, 0), (1, 0))}
    yield Sketch(_SLIM | {"W": 263, "O": 17}, along_rows)
    yield Sketch(_SLIM | {"I": 1, "O": 3, "taps": (5, 7, 9)}, {"padding": ((2, 2), (3, 3), (4, 4))})
    yield Sketch(_SMALL | {"taps": (2, 1, 2)}, {"mixed_precision": False})
    for activation in ACTIVATIONS:
        yield Sketch(_SMALL, _UNEVEN | {"activation": activation}, fills=ACTIVATION_FILLS)
    for layout in LAYOUTS[3]:
        yield Sketch(_SMALL, _UNEVEN | {"layout": layout, "activation": "relu6"}, "per_channel")
    yield Sketch(_SMALL | {"N": 0}, needs="empty")


def planes(transposed: bool) -> Iterator[Sketch]:
    small, slim = _SMALL | {"taps": (3, 4)}, _SLIM | {"taps": (1, 2)}
    planar, same = {"layout": "NCHW"}, {"padding": ((1, 1), (1, 1))}
    uneven: Attrs = {"stride": (3, 2), "padding": ((2, 1), (0, 3)), "dilation": (2, 3)}
    halving: Attrs = {"stride": (2, 2), "padding": ((0, 1), (0, 1))}
    if transposed:
        uneven["output_padding"], halving["output_padding"] = (2, 1), (1, 0)
    square = {"N": 1, "H": 6, "W": 6, "I": 4, "O": 4, "taps": (3, 3)}
    depthwise = square | {"I": 1, "O": 1}
    yield Sketch(small | {"G": 2}, uneven)
    yield Sketch(small, planar | uneven)
    yield Sketch(square | {"bias": False}, same)
    yield Sketch(square | {"G": 3, "O": 2}, planar | halving | {"activation": "relu"})
    yield Sketch(depthwise | {"G": 16}, same | {"activation": "relu6"})
    yield Sketch(small | {"G": 5, "I": 1, "O": 3}, {"stride": (1, 2), "dilation": (2, 1)})
    yield Sketch(depthwise | {"G": 259, "H": 1, "W": 2}, planar | halving)
    # Tensor cores, and so TF32, take over only where channels are many and aligned.
    yield Sketch(square | {"H": 2, "W": 4, "I": 512, "O": 8})
    yield Sketch(square | {"H": 4, "W": 4, "I": 64, "O": 64}, planar | same)
    pointwise = small | {"I": 8, "O": 16, "taps": (1, 1)}
    yield Sketch(pointwise, {"stride": (2, 3), "padding": ((0, 2), (1, 0))})
    yield Sketch(slim | {"I": 263, "O": 259, "taps": (1, 1)}, planar)
    yield Sketch(slim | {"N": 259, "W": 1, "O": 261, "taps": (1, 1)})
    yield Sketch(slim | {"H": 263, "W": 1, "G": 2, "I": 131, "taps": (3, 1)}, planar | same)
    yield Sketch(slim | {"W": 261, "O": 17}, {"stride": (1, 2), "padding": ((0, 0), (1, 0))})
    yield Sketch(slim | {"H": 2, "I": 1, "O": 3, "taps": (7, 9)}, {"padding": ((3, 3), (4, 4))})
    yield Sketch(small | {"taps": (2, 2)}, {"stride": (2, 2), "mixed_precision": False})
    with_parameters = (("leaky_relu", 0.1, 0.0), ("lu_bounded_relu", 3.0, -1.5))
    for activation in ("gelu", "hard_swish", *with_parameters):
        yield Sketch(small, {"activation": activation}, fills=ACTIVATION_FILLS)
    yield Sketch(small | {"G": 2}, planar | uneven | {"activation": "relu6"}, "per_channel")
    yield Sketch(depthwise | {"G": 5, "O": 2}, same, "per_channel")
    yield Sketch(small | {"N": 0}, needs="empty")


def variations(random: Random, rank: int, transposed: bool) -> Iterator[Sketch]:
    axes, layouts = "NDHWIO" if rank == 3 else "NHWIO", LAYOUTS[rank]

    def sizes(largest: int) -> Dimensions:
        taps = tuple(random.randint(1, largest) for _ in range(rank))
        extras = {"taps": taps, "bias": random.random() < 0.7, "spare": random.randrange(3)}
        groups = {"G": random.choice([1, random.randint(2, 5)])} if rank == 2 else {}
        return common.small_sizes(random, axes, largest) | extras | groups

    def attrs() -> Attrs:
        extra = {"output_padding": (random.randrange(3), random.randrange(3))} if transposed else {}
        return _random_attrs(random, rank) | extra

    with_groups = axes + "G" if rank == 2 else axes
    for layout in layouts:
        chosen = {"layout": layout, "activation": None}
        for axis, choices in itertools.product(with_groups, common.LONG_SIZES):
            plain = {"dilation": (1,) * rank} if choices is common.PAST_A_TILE else {}
            stretched = sizes(2) | {"N": 1} | {axis: random.choice(choices)}
            yield Sketch(stretched, attrs() | chosen | plain)
    for long in range(rank):
        taps = tuple(random.choice(common.PAST_A_TILE[:4]) if i == long else 1 for i in range(rank))
        yield Sketch(_SLIM | {"taps": taps}, {"layout": random.choice(layouts)})
    yield from _special_geometries(random, rank)
    for _ in range(24):
        yield Sketch(sizes(4), attrs())
    # `volumes` has the usual activations already.
    for activation in (*ACTIVATIONS, *_ODD_ACTIVATIONS) if rank == 2 else _ODD_ACTIVATIONS:
        yield Sketch(sizes(4), attrs() | {"activation": activation}, fills=ACTIVATION_FILLS)


def _special_geometries(random: Random, rank: int) -> Iterator[Sketch]:
    """What kernels have a path of their own for, and tiles that are full or have a ragged end."""
    spatial, pair_of_taps = "DHW"[-rank:], {"taps": (1,) * (rank - 1) + (2,)}
    for i, layout in enumerate(LAYOUTS[rank]):
        chosen = {"layout": layout}
        for j, (taps, step, pair, spacing, outputs) in enumerate(_SPECIAL):
            channels = {axis: random.choice([1, 3, 4, 8]) for axis in "IO"}
            sizes = dict.fromkeys(spatial, outputs) | channels | {"N": 1 + (i + j) % 2}
            geometry = windows.on_every_axis(rank, stride=step, padding=pair, dilation=spacing)
            extras = {"taps": (taps,) * rank, "bias": (i + j) % 3 > 0, "spare": j % 2}
            yield Sketch(sizes | extras, chosen | geometry)
        ragged = {"N": 1, "D": 2, "H": 5, "W": 37, "I": 5, "O": 35} | pair_of_taps
        yield Sketch(ragged, chosen | {"activation": ("relu", "relu6")[i]})
        tall = ragged | {"H": 37, "W": 3, "O": 3, "bias": False}
        yield Sketch(tall, chosen | {"activation": "relu"})
        for axis in f"N{spatial}IO"[i::2]:
            yield Sketch(_SLIM | pair_of_taps | {axis: common.WHOLE_TILES}, chosen)
    yield Sketch(_SLIM | pair_of_taps | {"N": 259, "W": 263, "I": 1, "O": 1})


def _random_attrs(random: Random, rank: int) -> Attrs:
    def steps(largest: int) -> Shape:
        varied = tuple(random.randint(1, largest) for _ in range(rank))
        return random.choice([(1,) * rank, (2,) * rank, varied, varied])

    sides = tuple((random.randrange(3), random.randrange(3)) for _ in range(rank))
    return {
        "stride": steps(3),
        "dilation": steps(3),
        "padding": random.choice([((0, 0),) * rank, tuple((a, a) for a, _ in sides), sides, sides]),
        "activation": random_activation(random),
        "layout": random.choice(LAYOUTS[rank]),
    }
