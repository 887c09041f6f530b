"""Times calls side by side."""

import statistics
import time

import jax


def side_by_side(*calls, seconds=0.3):
    """The median seconds a call of each, taken in turns. Calls are queued, to hide dispatch."""
    repeats = []
    for call in calls:
        _timed(call, 1)
        repeats.append(max(min(int(seconds / 5 / _timed(call, 1)), 30), 1))
    rounds = [[_timed(call, count) for call, count in zip(calls, repeats)] for _ in range(5)]
    return [statistics.median(column) for column in zip(*rounds)]


def _timed(call, count):
    started = time.perf_counter()
    for _ in range(count):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - started) / count
