"""Writes a failing case as a script that needs no jaxval.

`choice` tries each way for a script to get its kernel: a copy of its source or its name
(`kernels`), or StableHLO (`stablehlo`). `script` puts the text together from `literals` and
`runtime`, and `trying` runs it to see that it shows the failure.

To copy source, `copying` finds the expression that makes the kernel, `modules` gathers the user's
modules that it needs, and `slicing` keeps only the statements that matter. `syntax` finds the text.
"""
