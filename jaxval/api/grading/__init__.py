"""Checks a kernel against a spec when both are known only by name, as `jaxval run --spec` does.

One worker loads both and judges the cases. The caller imports neither, and no array library.
"""
