"""The space of a spec's named dimensions, and what its programs cost without tracing each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxval.cases import sizes as classes
from jaxval.cases.inputs import Sizes
from jaxval.cases.space import Class, Point, equal_to
from jaxval.core.errors import UsageError
from jaxval.graph.program import Graph
from jaxval.graph.work import work_terms

# Matrix products run so much faster than the other steps.
# The spec is first traced with each name at one of these, and then with each in turn a bit larger.
_BASES = (16, 64, 128, 6, 256, 1024)
_INCREASES = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class Sizing:
    """What a few traces show of how a spec grows."""

    traces: list[tuple[Sizes, Graph]]
    """The first is at the base, and each other has one name larger."""
    multiples: dict[str, int]
    """What the size of each name must be a multiple of."""
    powers: dict[tuple[float, ...], float]
    """The work at the base that grows by these powers of the names."""

    @classmethod
    def of(cls, names: Sequence[str], trace: Callable[[Sizes], Graph]) -> "Sizing":
        base, program = _first_traced([dict.fromkeys(names, size) for size in _BASES], trace)
        traces, multiples, terms = [(base, program)], {}, list(work_terms(program))
        exponents = []
        for name in names:
            larger = [{**base, name: base[name] + more} for more in _INCREASES]
            try:
                traces.append(_first_traced(larger, trace))
            except UsageError:  # it is tied to another name, say
                multiples[name] = 1
                exponents.append([1.0] * len(terms))
                continue
            sizes, grown = traces[-1]
            multiples[name], ratio = sizes[name] - base[name], sizes[name] / base[name]
            others = list(work_terms(grown))
            if len(others) != len(terms):  # a loop over it was unrolled
                others = [term * ratio for term in terms]
            exponents.append(
                [math.log(b / a, ratio) if a * b else 0 for a, b in zip(terms, others)]
            )
        powers: dict[tuple[float, ...], float] = {}
        for term, *each in zip(terms, *exponents):
            key = tuple(round(exponent, 1) for exponent in each)
            powers[key] = powers.get(key, 0) + term
        return cls(traces, multiples, powers)

    def factors(self) -> dict[str, tuple[Class, ...]]:
        """The last names are mostly widths, so they come first and take a large class first."""
        names = list(reversed(self.multiples))
        found = {}
        for i, name in enumerate(names):
            alike = [equal_to(other) for other in names[:i][-2:]]
            found[name] = (*classes.LENGTHS, *alike)
        return found

    def sizes(self, point: Point) -> dict[str, int]:
        return {name: -(-point[name] // step) * step for name, step in self.multiples.items()}

    def work(self, point: Point) -> float:
        base = self.traces[0][0]
        ratios = [size / base[name] for name, size in self.sizes(point).items()]
        return sum(
            term * math.prod(map(pow, ratios, exponents)) for exponents, term in self.powers.items()
        )


def _first_traced(
    candidates: Sequence[Sizes], trace: Callable[[Sizes], Graph]
) -> tuple[Sizes, Graph]:
    refusals = []
    for sizes in candidates:
        try:
            return sizes, trace(sizes)
        except UsageError as refusal:
            refusals.append(refusal)
    raise refusals[0]
