"""Lets long work say how far it is, to whoever listens."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

Listener = Callable[[int, int], None]
"""Is told how many of how many blocks are done."""
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def tracked[T](blocks: Iterable[T], total: int) -> Iterator[T]:
    listeners = _listeners.get() if total > 1 else ()
    for done, block in enumerate(blocks, 1):
        for listener in listeners:
            listener(done, total)
        yield block
