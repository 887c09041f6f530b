"""Programs on tensors, and their evaluation in NumPy float64 with a bound on every element.

A front end, or a `formula`, builds a `Graph` from the steps in `vocabulary`. `prepare` rewrites it
and finds each step's `leeway`. `enclose` then runs it through the `rules`.
Nothing here imports JAX. docs/bounds-specs.md has the derivations.
"""
