"""Noting SIGTERM, so that a run can end at a moment of its own choice."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

# The handlers that a `Notice` has replaced, outermost first.
_replaced: list[Any] = []
_masks = threading.local()


class Notice:
    """Whether SIGTERM has come."""

    received = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, frame: Any) -> None:
            # Only a note: Keras has bare `except` clauses that would swallow an exit raised here.
            self.received = True
            if callable(previous):
                previous(number, frame)

        self.received, previous = False, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                _replaced.append(previous)
                undo.callback(_replaced.pop)
                undo.callback(signal.signal, signal.SIGTERM, previous)
                signal.signal(signal.SIGTERM, note)
            yield

    def exit_if_received(self) -> None:
        if self.received:
            self.exit()

    def exit(self) -> NoReturn:
        self.received = False
        raise SystemExit(128 + signal.SIGTERM)


def _before_fork() -> None:
    # SIGTERM is blocked until the child has the old handler back, or it would only note it.
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if _replaced else [])


def _after_fork(is_child: bool = False) -> None:
    if is_child and _replaced:
        signal.signal(signal.SIGTERM, _replaced[0])
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=lambda: _after_fork(True)
    )
