"""Small PyTorch functions and modules of the kind that serve as references for kernels.

Model-written, without sight of the PyTorch front end. None is random, has data-dependent shapes,
reads an input with `.item()` or modifies an input.
"""

from . import blocks, elementwise, indexing, layers, losses, mutation, products, reductions, spatial
from .entry import Entry

_FAMILIES = (elementwise, reductions, products, spatial, layers, losses, indexing, mutation, blocks)

SPECS: dict[str, Entry] = {
    f"{family.__name__.rpartition('.')[2]}/{name}": entry
    for family in _FAMILIES
    for name, entry in family.SPECS.items()
}
