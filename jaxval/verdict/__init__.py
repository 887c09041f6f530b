"""Judges one output, matches it with the named arithmetics, and diagnoses it."""
