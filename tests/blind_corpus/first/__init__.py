"""Faulty kernels written without a look at the case generator."""

from tests.blind_corpus.entry import Entry
from tests.blind_corpus.first import elementwise, layout, memory, products, rows, specs, windows

ENTRIES = [
    entry
    for module in (windows, products, layout, rows, elementwise, memory, specs)
    for entry in vars(module).values()
    if isinstance(entry, Entry)
]
