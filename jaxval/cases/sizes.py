"""The classes of the size of a dimension, and tensors of any rank that are made of them."""

from collections.abc import Iterable

from jaxval.cases.space import Point, among, each, one
from jaxval.core.call import Shape
from jaxval.core.errors import require

SMALL = among("2 to 7", 3, 5, 2, 7, 4, 6)
FEW = among("2 or 3", 2, 3)
ONE = one(1, is_least=True)
VECTORS = among("8, 16 or 32", 16, 8, 32, goes_together=True)
# Tensor cores, and so TF32, take over only where all the sizes are large and aligned.
TILES = among("64, 128 or 256", 64, 128, 256, goes_together=True)
FOURS = among("another multiple of 4", 24, 12, 96, 20, 48, 80, 28, 56)
BESIDE = among("next to a power of two", 17, 33, 9, 31, 65, 15, 129, 63, goes_together=True)
# Their residues differ for each smaller tile.
PAST_A_TILE = among("257 to 513", 259, 257, 263, 300, 383, 513, 270, goes_together=True)
WIDTHS = each("a model's width", 1024, 768, 4096, 5120)
LONG = each("1,031 to 8,195", 4099, 1031, 8195)
VOCABULARIES = each("32,000 to 65,536", 65536, 50257, 32000)
HUGE = among("past 2^16 or 2^17", 2**17 + 3, 2**16 + 3)
EMPTY = one(0, needs="empty", is_apart=True)

MODERATE = (SMALL, ONE, VECTORS, TILES, FOURS, BESIDE, PAST_A_TILE)
ANY = (*MODERATE, WIDTHS, LONG, HUGE)
LENGTHS = (*ANY, VOCABULARIES)
"""For the axis that an operator works along."""
BATCHES = (FEW, ONE, among("8 to 33", 8, 17, 32, 9, 33), PAST_A_TILE, HUGE, EMPTY)


def _as_long(point: Point) -> int:
    require(point["length"] > 1, "sizes of 1 are a class of their own")
    return point["length"]


def _square(point: Point) -> int:
    require(point["rank"] == 2, "only a matrix is square")
    return _as_long(point)


_AS_LONG, _SQUARE = one(_as_long, "as length"), one(_square, "as length, in a matrix")
RANKS = (2, 3, 4, 1, among("5 or 6", 5, 6))
AROUND_AN_AXIS = {
    "rank": RANKS,
    "length": LENGTHS,
    "rows": (SMALL, ONE, VECTORS, TILES, BESIDE, PAST_A_TILE, _AS_LONG, HUGE, EMPTY),
    "columns": (FEW, ONE, VECTORS, BESIDE, PAST_A_TILE),
}
"""The factors that `shape_around` reads."""
# Many elementwise kernels take only vectors, and pairs of classes would give those few programs.
_FLAT = one(1, programs=12)
# Each value counts for itself here, so even the usual tensor has room for many.
ELEMENTWISE = {
    "rank": (2, 3, 4, _FLAT, RANKS[-1], one(0, needs="empty", is_apart=True)),
    "length": (PAST_A_TILE, *(other for other in ANY if other is not PAST_A_TILE)),
    "rows": (SMALL, ONE, VECTORS, PAST_A_TILE, _SQUARE, EMPTY),
    "columns": (FEW, ONE, VECTORS),
}


def shape_around(point: Point, axes: Iterable[int] = (-1,), rank: int | None = None) -> Shape:
    """The last of `axes` has the `length`, and the first other axis the `rows`.

    The last axis that is left then has the `columns`. The rank grows to suit pinned axes.
    """
    rank = point["rank"] if rank is None else rank
    if not rank:
        return ()
    rank = max([rank, *(-axis if axis < 0 else axis + 1 for axis in axes)])
    marked = sorted(axis % rank for axis in axes)
    places = dict(zip(marked[-1:], ["length"]))
    places |= zip((axis for axis in range(rank) if axis not in marked), ["rows"])
    places |= zip((axis for axis in reversed(range(rank)) if axis not in places), ["columns"])
    return tuple(point[places[axis]] if axis in places else 2 + axis % 2 for axis in range(rank))
