"""Every input of a unary operator: a screen on the device picks candidates, and NumPy judges.

`passes` calls the kernel on a `domain`. For 32-bit inputs, `screen` scores the outputs on the
device and says which blocks that settles. `measure` judges the others, and `result` shows it all.
"""
