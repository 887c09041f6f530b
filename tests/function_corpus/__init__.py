"""Right and faulty kernels with their specs, model-labelled. benchmarks/functions.py scores all."""

from tests.function_corpus import activations, attention, matmul, norms, softmax
from tests.function_corpus.entry import Entry

ENTRIES: list[Entry] = [
    entry for family in (softmax, matmul, norms, attention, activations) for entry in family.ENTRIES
]
