"""Turns a user's function into a graph, and that into an operator's record."""
