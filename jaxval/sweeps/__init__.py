"""Every input of a unary operator: a screen on the device picks candidates, and NumPy judges.

`passes` walks a `domain`, and `feed` calls the kernel. For 32-bit inputs, `screen` scores the
outputs on the device, and `clearance` says which blocks that settles. `measure` judges the others,
`tally` keeps count, and `result` and `text` show it.
"""
