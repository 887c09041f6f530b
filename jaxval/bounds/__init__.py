"""How far a right kernel may be from the exact value. docs/bounds.md has the derivations.

Everything here works on float64, and expects NumPy's floating-point warnings to be off.
"""
