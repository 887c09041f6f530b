"""Every input of a unary operator: a screen on the device picks candidates, and NumPy judges."""
