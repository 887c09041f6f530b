"""The shapes of inputs that broadcast against each other."""

import itertools
from collections.abc import Iterator
from random import Random

from jaxval.catalog import common
from jaxval.catalog.record import Shapes, Sketch
from jaxval.core.attributes import Attrs, AttrValue
from jaxval.core.call import Shape
from jaxval.core.errors import require

_PAIRS = (
    ((2, 3, 7, 11), (2, 3, 7, 11)),  # room for every pair of special values
    ((4099,), (4099,)),
    ((70001,), (70001,)),
    ((259, 263), (259, 1)),
    ((2, 3, 261), (261,)),
    ((2, 8, 4, 32), (8, 1, 1)),
    ((3, 259), (1,)),
    ((1,), (2, 261)),
    ((1, 19), (19, 1)),
    ((2, 1, 5, 1, 3), (3, 1, 4, 3)),
    ((5, 5, 5), (5, 1, 5)),
)


def output_shape(*shapes: Shape, **unused: AttrValue) -> Shape:
    """NumPy's rule, for symbolic sizes too."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        longer = [size for size in sizes if size != 1] or [1]
        require(
            all(size == longer[0] for size in longer),
            f"shapes {' and '.join(map(str, shapes))} do not broadcast",
        )
        result.append(longer[0])
    return tuple(reversed(result))


def check(shapes: Shapes, attrs: Attrs) -> None:
    output_shape(*shapes)


def growth(shapes: Shapes, attrs: Attrs) -> Shapes:
    return tuple(tuple(int(size != 1) for size in shape) for shape in shapes)


def sketches() -> Iterator[Sketch]:
    yield from map(Sketch, _PAIRS)
    for shapes in (((0, 3), (1, 3)), ((4, 3), ()), ((), ())):
        yield Sketch(shapes, needs="empty")


def variations(random: Random) -> Iterator[Sketch]:
    """Every way for two axes to broadcast, in shapes of up to six axes."""
    ways = ((True, True), (True, False), (False, True))
    for pattern in (*itertools.product(ways, repeat=2), *itertools.product(ways, repeat=2)):
        kept = [*random.choices(ways, k=random.randint(0, 4)), *pattern]
        sizes = [random.randint(2, 3) if len(kept) < 5 else 2 for _ in kept]
        long = random.choice(common.PAST_A_TILE + common.AROUND_TILES)
        sizes[random.randrange(len(sizes))] = long
        shapes = [tuple(n if way[i] else 1 for n, way in zip(sizes, kept)) for i in range(2)]
        yield Sketch(tuple(_with_fewer_axes(shape, random) for shape in shapes))
    for size in (1, 2, 3, 7, 8, 9, 16, 17, 256, 1279):
        yield Sketch(((size,), (size,)))


def _with_fewer_axes(shape: Shape, random: Random) -> Shape:
    while len(shape) > 1 and shape[0] == 1 and random.random() < 0.7:
        shape = shape[1:]
    return shape
