"""For each primitive: from what is known of its operands to what is known of its results."""

from collections.abc import Callable
from typing import Any

from jaxval.graph.rules import (
    arithmetic,
    bits,
    casts,
    comparisons,
    elementary,
    indexing,
    movement,
    ordering,
    products,
    reductions,
    windows,
)

_FAMILIES = (
    *(arithmetic, bits, casts, comparisons, elementary, indexing),
    *(movement, ordering, products, reductions, windows),
)
RULES: dict[str, Callable[..., Any]] = {
    name: rule for family in _FAMILIES for name, rule in family.RULES.items()
}
"""Each takes the step, the context and the operands."""
