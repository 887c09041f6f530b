"""The sizes that named dimensions take."""

from collections.abc import Iterator, Sequence
from random import Random

from jaxval.catalog.common import AROUND_TILES, PAST_A_TILE

_SMALL = (5, 7, 3, 6, 9, 2)
_ALIGNED = (64, 128, 32, 16)
# With more names than this large at once, the tensors would be too large.
_MOST_LARGE = 3
_LONG = 1031  # the first prime past four tiles of 256
_FULL_ROUNDS = 12


def assignments(names: Sequence[str], suite: str) -> Iterator[dict[str, int]]:
    """Small, whole tiles, just off whole tiles, then each name in turn past a tile, long and 1."""
    small = {name: _SMALL[i % len(_SMALL)] for i, name in enumerate(names)}
    yield small
    if not names:
        return
    last = list(reversed(names))[:_MOST_LARGE]
    yield dict.fromkeys(names, 8) | dict(zip(last, _ALIGNED))
    yield small | {name: size + (-1) ** i for i, (name, size) in enumerate(zip(last, _ALIGNED))}
    for i, name in enumerate(names):
        yield small | {name: PAST_A_TILE[i % len(PAST_A_TILE)]}
        yield dict.fromkeys(names, 8) | {name: 512}
        yield small | {name: _LONG}
        yield small | {name: 1}
    random = Random(0)
    for _ in range(_FULL_ROUNDS if suite == "full" else 0):
        chosen = random.sample(names, min(len(names), 2))
        yield small | {name: random.choice(AROUND_TILES + PAST_A_TILE) for name in chosen}
