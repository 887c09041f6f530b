"""From a PyTorch function to a graph. Importing any module here imports PyTorch.

`recording` runs the function on tensors that hold no values, and sees each ATen operator. One that
has `translations` becomes steps. Any other is broken up by `formulas` or by PyTorch itself. Views
and updates in place need neither, as `memory` follows them by their strides.
"""
