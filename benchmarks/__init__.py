"""Each module is run from the checkout's root, as `python -m benchmarks.NAME`."""
