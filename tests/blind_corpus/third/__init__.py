"""A third set of faulty kernels, written without sight of jaxval's cases. Model-labelled."""

from tests.blind_corpus.third import (
    convolutions,
    elementwise,
    images,
    movement,
    norms,
    products,
    quantized,
    reductions,
    specs,
    weighting,
)

ENTRIES = [
    *convolutions.FAULTS,
    *images.FAULTS,
    *products.FAULTS,
    *weighting.FAULTS,
    *norms.FAULTS,
    *reductions.FAULTS,
    *movement.FAULTS,
    *elementwise.FAULTS,
    *quantized.FAULTS,
    *specs.ENTRIES,
]
