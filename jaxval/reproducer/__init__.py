"""Writes a failing case as a script that needs no jaxval.

`choice` tries each of the ways in `kernels` for a script to get its kernel. `script` puts the text
together from `literals` and `runtime`. To copy source, `copying` gathers what the kernel needs of
the user's modules, `syntax` finds the text, and `slicing` keeps the statements that matter.
"""
