"""A second set of faulty kernels, written without sight of the case generator."""

from tests.blind_corpus.second import elementwise, layouts, memory, rows, specs, windows

ENTRIES = [
    *windows.ENTRIES,
    *layouts.ENTRIES,
    *rows.ENTRIES,
    *elementwise.ENTRIES,
    *memory.ENTRIES,
    *specs.ENTRIES,
]
