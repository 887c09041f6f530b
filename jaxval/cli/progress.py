"""Shows how far a long command has come: a bar on a terminal, and a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
# Seconds between the lines of a log: the shorter pause holds once another tenth is done.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 3, 30


@contextlib.contextmanager
def progress(verb: str, noun: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes how many are done, and of how many."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(verb, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    last_time, last_done = time.monotonic(), 0

    def log(done: int, total: int) -> None:
        nonlocal last_time, last_done
        pause = _SHORTEST_PAUSE if done - last_done >= total / 10 else _LONGEST_PAUSE
        if done < total and time.monotonic() - last_time >= pause:
            last_time, last_done = time.monotonic(), done
            line = f"{verb} {done:,} of {total:,} {noun} ({done / total:.0%})"
            print(line, file=sys.stderr, flush=True)

    yield log


def with_progress(results: Iterable[T], total: int) -> Iterator[T]:
    with progress("judged", "cases") as report:
        for done, result in enumerate(results, 1):
            report(done, total)
            yield result
