"""Delays Ctrl-C while the variables are in a state that must not be left behind."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Section(threading.local):
    """A context that Ctrl-C waits for. A second Ctrl-C does not wait."""

    depth = 0
    waiting: Callable[[], None] | None = None

    def then(self, action: Callable[[], None]) -> None:
        """Runs `action` now, or when the context ends if one is open."""
        if self.depth:
            self.waiting = action
        else:
            action()

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth and (handle := self.waiting) is not None:
            self.waiting = None
            handle()


uninterrupted = _Section()


@contextlib.contextmanager
def delaying() -> Iterator[None]:
    """A context in which `uninterrupted` has its effect. Only the main thread gets signals."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, frame: Any) -> None:
        if uninterrupted.depth and uninterrupted.waiting is None:
            uninterrupted.waiting = lambda: previous(number, frame)
        else:
            uninterrupted.waiting = None
            previous(number, frame)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:  # A callback may have set its own.
            signal.signal(signal.SIGINT, previous)
