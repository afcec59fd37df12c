"""Ends a run with a checkpoint when a scheduler signals the job.

The handler only takes note, and the loop acts on that between two steps. But the loop may not get
there: it may wait for a loader whose workers have died of the same signal, in code that runs no
handler. So the loop marks where it is `waiting`, and a thread saves in its place.
"""

import contextlib
import multiprocessing.util
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from kerasx._keras import threads
from kerasx._util._interrupts import uninterrupted

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
EXIT_CODE = 143
# The seconds that the loop may go on waiting after a signal, and that leaving may then take.
PATIENCE, TIME_TO_LEAVE = 1.0, 5.0
# Makes sure that the last finished step is in a checkpoint. Returns False if it cannot yet.
Save = Callable[[], bool]
# The handlers that each `Notice` has replaced, outermost first.
_replaced: list[dict[int, Any]] = []
_masks = threading.local()


class Notice:
    """The signals during one fit.

    Attributes:
        received: Whether one has come.
        loaders: The data that may have threads or processes, which may hang when they are closed.
        leaves_last: Whether other workers would crash if this process ended before them.
    """

    leaves_last = False

    def __init__(self) -> None:
        self.received, self.loaders = False, list[object]()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._waits: list[Save] = []  # A new list for each wait, and an empty one in between.
        self._is_rescued = False
        self._exit: BaseException | None = None
        self._failure: Exception | None = None  # That of a checkpoint.
        self._worker_error: Exception | None = None
        self._handlers: dict[int, Any] = {}
        self._call_as_main = threads.caller_like_this_thread()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            warnings.warn(_NOT_MAIN, stacklevel=2)
            yield
            return
        with contextlib.ExitStack() as undo:
            undo.callback(self._closed.set)
            _replaced.append(self._handlers)
            undo.callback(_replaced.pop)
            undo.callback(self._restore_handlers)
            for number in SIGNALS:
                self._handlers[number] = signal.signal(number, self._note) or signal.SIG_DFL
            if os.name == "posix":
                undo.enter_context(self._listening_on_a_thread())
            yield

    @contextlib.contextmanager
    def waiting(self, save: Save) -> Iterator[None]:
        """A context that need not end after a signal, and whose errors a signal excuses.

        Another thread may call `save` at any moment in it.
        """
        try:
            with self._set_waits([save]):
                yield
        except Exception as error:
            if error is self._failure:
                raise
            if self._is_rescued:
                self.exit()
            if self.loaders and not self.received:
                time.sleep(PATIENCE)  # The signal may have reached the loader's workers first.
            for _ in range(5 if self.received else 0):
                if save():
                    self.exit()
                time.sleep(PATIENCE)
            if self._worker_error is not None:
                error.add_note(str(self._worker_error))
            raise

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """A context inside `waiting` that is not cut short, and whose errors are not excused."""
        with self._set_waits([]):
            try:
                yield
            except Exception as error:
                self._failure = error
                raise

    def exit_if_received(self) -> None:
        if self.received:
            self.exit()

    def exit(self) -> NoReturn:
        # Its frames keep the loaders' iterators, whose destructors could wait for good.
        self._exit = self._failure or SystemExit(EXIT_CODE)
        raise self._exit

    @contextlib.contextmanager
    def _set_waits(self, waits: list[Save]) -> Iterator[None]:
        self._quiet_worker_errors()
        with self._lock:
            before, self._waits = self._waits, waits
        try:
            if self._is_rescued:
                self.exit()
            yield
        finally:
            with self._lock:
                self._waits = before
            self._quiet_worker_errors()
        if self._is_rescued:
            self.exit()

    def _note(self, number: int, frame: Any) -> None:
        if self._is_rescued and self._waits and not self._exit:
            uninterrupted.then(self.exit)
        elif not self._is_rescued:
            self.received = True
            if callable(previous := self._handlers[number]):
                previous(number, frame)

    def _quiet_worker_errors(self) -> None:
        """Keeps torch from raising in the middle of a step or a save when a worker has died.

        The loader notices that by itself when it is next read.
        """
        number = getattr(signal, "SIGCHLD", None)
        if self._handlers and number and number not in self._handlers:
            handler = signal.getsignal(number)
            if getattr(handler, "__module__", "").startswith("torch."):
                self._handlers[number] = signal.signal(number, self._note_dead_worker)

    def _note_dead_worker(self, number: int, frame: Any) -> None:
        try:
            self._handlers[number](number, frame)
        except RuntimeError as error:
            self._worker_error = error.with_traceback(None)

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def _listening_on_a_thread(self) -> Iterator[None]:
        """Python writes each signal's number to a socket, also while no handler can run."""
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        rescuer = threading.Thread(target=self._rescue, name="kerasx-rescue", daemon=True)

        def listen() -> None:
            while numbers := reader.recv(64):
                with contextlib.suppress(OSError):  # An event loop may have had the numbers.
                    os.write(previous, numbers)
                ours = [number for number in numbers if number in SIGNALS]
                self.received |= self._note in map(signal.getsignal, ours)
                if ours and rescuer.ident is None:
                    rescuer.start()

        (listener := threading.Thread(target=listen, name="kerasx-signals", daemon=True)).start()
        with reader, writer:
            try:
                yield
            finally:
                signal.set_wakeup_fd(previous)
                writer.shutdown(socket.SHUT_WR)
                listener.join()

    def _rescue(self) -> None:
        """Runs from the first signal until the fit has ended, or else the process."""
        waits = self._waits
        while not (self._closed.wait(PATIENCE) or self._exit or self._is_rescued):
            with self._lock:
                if self.received and waits and waits is self._waits:
                    self._save_in_place_of_the_loop(waits[0])
                waits = self._waits
        if not (self._is_rescued or (self._exit and self.loaders)):
            return
        seconds = TIME_TO_LEAVE * (2 if self.leaves_last else 1)
        if self._closed.wait(seconds):
            # The script may go on. But if it ends, a pool whose workers have died may not let it.
            while threading.main_thread().is_alive() and not multiprocessing.util.is_exiting():
                time.sleep(0.2)
            time.sleep(seconds)
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        for child in multiprocessing.active_children():  # A pool has replaced its dead workers.
            if child.daemon:
                child.kill()
        os._exit(1 if self._failure else EXIT_CODE)

    def _save_in_place_of_the_loop(self, save: Save) -> None:
        try:
            self._is_rescued = self._call_as_main(save)
        except Exception as error:
            traceback.print_exception(error)  # The loop may never get to raise it.
            self._is_rescued, self._failure = True, error
        if self._is_rescued:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _before_fork() -> None:
    # The signals are blocked until the child has the old handlers back, or it would only note them.
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS if _replaced else [])


def _after_fork(is_child: bool = False) -> None:
    if is_child and _replaced:
        signal.set_wakeup_fd(-1)
        for handlers in reversed(_replaced):
            for number, handler in handlers.items():
                signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=lambda: _after_fork(True)
    )

_NOT_MAIN = (
    "Only Python's main thread gets signals, so this `fit` cannot write a checkpoint on SIGTERM. "
    "Call it from the main thread, or give `Resume` an `every_seconds`."
)
