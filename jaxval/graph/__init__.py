"""Evaluates a traced JAX function in NumPy float64, with an error bound for every element.

`tracing` turns a jaxpr into a `Program`, `analysis` marks where a kernel may rearrange it, and
`evaluate` runs it through `rules`. Only `tracing` imports JAX. docs/functions.md has the
derivations.
"""
