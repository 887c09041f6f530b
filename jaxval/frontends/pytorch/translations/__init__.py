"""What the basic ATen operators compute, written in JAX so that tracing gives their steps."""

from jaxval.frontends.pytorch.translations import (
    indexing,
    movement,
    pointwise,
    pools,
    products,
    reductions,
)

TRANSLATIONS = {
    name: translation
    for family in (indexing, movement, pointwise, pools, products, reductions)
    for name, translation in family.TRANSLATIONS.items()
}
"""By the name of an operator, or of one overload as in `max.dim`."""
