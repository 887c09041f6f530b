"""For each step: from what is known of its operands to what is known of its results."""

from jaxval.graph.rules import (
    arithmetic,
    bits,
    casts,
    comparisons,
    elementary,
    grouped,
    indexing,
    movement,
    ordering,
    products,
    reductions,
    softmax,
    windows,
)
from jaxval.graph.rules.common import Rule

_FAMILIES = (
    *(arithmetic, bits, casts, comparisons, elementary, grouped, indexing),
    *(movement, ordering, products, reductions, softmax, windows),
)
RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
