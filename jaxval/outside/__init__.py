"""Kernels outside Python: cases go out as files, and outputs come back as files."""
