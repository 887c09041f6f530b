"""Writes a failing case as a script that needs no jaxval."""
