"""The likely causes that only a kernel on codes can have.

Each module plays one trait through, in the several ways that kernels have it. `sums` holds what
most of them change: the integer behind each output, and what that is multiplied by.
"""
