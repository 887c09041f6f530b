"""Spreads NumPy's work on the parts of a large tensor over the cores."""

import contextvars
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

# Python runs between NumPy's calls, one thread at a time, so more threads would only wait.
MOST_THREADS = 8


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@functools.cache
def thread_count() -> int:
    """As many as NumPy's matrix products may use, so that the same settings limit both."""
    counts = (library["num_threads"] for library in _blas().info())
    return min(min(counts, default=MOST_THREADS // 2), MOST_THREADS)


def in_threads[A, B](function: Callable[[A], B], items: Sequence[A]) -> Iterator[B]:
    """As `map`. Only a few results are made ahead, so a caller may stop early."""
    if len(items) < 2 or thread_count() < 2:
        yield from map(function, items)
        return
    with _blas().limit(limits=1), ThreadPoolExecutor(thread_count()) as pool:
        started = (pool.submit(contextvars.copy_context().run, function, x) for x in items)
        running = deque(itertools.islice(started, 2 * thread_count()))
        while running:
            running.extend(itertools.islice(started, 1))
            yield running.popleft().result()
