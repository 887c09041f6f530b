"""Runs a PyTorch model for real, and shows each ATen operator to a visitor.

`watching` sees the operators. An `invocation` is one of them without its values, and `meanings`
says what that computes: by the front end for specs, with formulas for the `fused` kernels, or
`by_value`. `provenance` notices what is computed where no operator shows it. `whole` runs the
model, once watched and once untouched.
"""
