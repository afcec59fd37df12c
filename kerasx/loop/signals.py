"""Ends a run with a checkpoint when a scheduler signals the job.

The handler only takes note, and the loop acts on that between two steps. But the loop may not get
there: it may wait for a loader whose workers have died of the same signal, in code that runs no
handler. So the loop marks where it is `waiting`, and a thread saves in its place. That thread
interrupts the loop only where it is `reading`: a callback may be in the middle of writing a file.

There are two kinds of wait:

- For the batches of a call. The state is that of the last step, and is saved as it is. Workers
  agree after each such wait, so that none begins a step for which another has no batch. On
  TensorFlow, `backends/tensorflow/relay.py` takes that wait out of the graph.
- Between epochs. Validation and callbacks change the state, so a copy is made before them. The
  chief writes it alone, since the other workers may be inside a validation step.

Some waits cannot take an exception, such as those inside TensorFlow, and a pool whose workers have
died can keep Python from exiting. The thread then ends the process.
"""

import atexit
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
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from kerasx._keras import threads
from kerasx._util._interrupts import uninterrupted
from kerasx._util._secrets import hidden

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
EXIT_CODE = 143
# The seconds that the loop may go on waiting after a signal, and that leaving may then take.
PATIENCE, TIME_TO_LEAVE = 1.0, 5.0
# Makes sure that the last finished step is in a checkpoint. Returns False if it cannot yet.
Save = Callable[[], bool]
_listening: list["Notice"] = []  # Outermost first.
_masks = threading.local()
# Exit handlers run in reverse. So this is set after the script's own, which may take their time,
# and before those of `multiprocessing` and JAX, which wait for other processes.
_is_exiting = threading.Event()
atexit.register(_is_exiting.set)


class Notice:
    """The signals during one fit.

    Attributes:
        received: Whether one has come.
        loaders: The data that may have threads or processes, which may hang when they are closed.
        has_peers, is_chief: Whether there are other workers, and whether this one writes.
        has_finished: Whether the run is complete and saved, and `fit` is only cleaning up.
    """

    has_peers = is_chief = has_finished = False

    def __init__(self) -> None:
        self.received, self.loaders = False, list[object]()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._waits: list[Save] = []  # A new list for each wait, and an empty one in between.
        self._is_rescued = self._is_reading = False
        self._users_exit: BaseException | None = None  # What the user's own handler has raised.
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
            _listening.append(self)
            undo.callback(_listening.remove, self)
            undo.callback(self._restore_handlers)
            for number in SIGNALS:
                if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
                    self._handlers[number] = signal.signal(number, self._note) or signal.SIG_DFL
            if os.name == "posix":
                undo.enter_context(self._listening_on_a_thread())
            yield
        if self.has_finished:
            self.exit_if_received()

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
                    print(f"Ignored after the signal: {hidden(repr(error)):.300}", file=sys.stderr)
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
        self._exit = self._failure or self._users_exit or SystemExit(EXIT_CODE)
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

    def _set_reading(self, is_reading: bool) -> bool:
        with self._lock:
            before, self._is_reading = self._is_reading, is_reading
        if self._is_rescued and not self._exit:
            self.exit()
        return before

    def _note(self, number: int, frame: Any) -> None:
        if self._is_rescued and self._is_reading and not self._exit:
            uninterrupted.then(self.exit)
        elif not self._is_rescued:
            self.received = True
            if callable(previous := self._handlers[number]):
                try:
                    previous(number, frame)
                except (KeyboardInterrupt, SystemExit) as leaving:
                    self._users_exit = leaving

    def _quiet_worker_errors(self) -> None:
        """Keeps torch from raising in the middle of a step or a save when a worker has died.

        The loader notices that by itself when it is next read.
        """
        number = getattr(signal, "SIGCHLD", None)
        if self._handlers and number and number not in self._handlers:
            handler = signal.getsignal(number)
            earlier = getattr(handler, "__self__", None)
            if isinstance(earlier, Notice) and earlier not in _listening:
                handler = earlier._handlers[number]
            if getattr(handler, "__module__", "").startswith("torch."):
                self._handlers[number] = handler
                signal.signal(number, self._note_dead_worker)

    def _note_dead_worker(self, number: int, frame: Any) -> None:
        try:
            self._handlers[number](number, frame)
        except RuntimeError as error:
            self._worker_error = error.with_traceback(None)

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            # A worker may die of the signal only now. torch's error would replace the exit code.
            if number in SIGNALS or not (self.received and self.loaders):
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
        while self._is_rescued and not (self._exit or self._is_reading or self._closed.wait(0.1)):
            pass
        with self._lock:
            if self._is_rescued and self._is_reading:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        if self._is_rescued or (self._exit and self.loaders):
            self._end_process_if_it_hangs()

    def _end_process_if_it_hangs(self) -> None:
        # The other workers would crash if the chief ended before them.
        seconds = TIME_TO_LEAVE * (2 if self.has_peers and self.is_chief else 1)
        if self._closed.wait(seconds):
            while not _waits_for_workers():  # The script may go on. This frame keeps the loaders.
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


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """A context that waits for data, and may be interrupted once the run has been saved."""
    if not _listening or threading.current_thread() is not threading.main_thread():
        yield
        return
    notice = _listening[-1]
    before = notice._set_reading(True)
    try:
        yield
    finally:
        notice._set_reading(before)


def _waits_for_workers() -> bool:
    """Whether the script has ended, and Python is at the point of waiting for others to end."""
    main = threading.main_thread()
    if any(not thread.daemon for thread in set(threading.enumerate()) - {main}):
        try:  # Python first joins the threads of executors, and from then on refuses new work.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(int)
        except RuntimeError:
            return True
    # A child of `multiprocessing` waits for its own children without running exit handlers.
    return _is_exiting.is_set() or multiprocessing.util.is_exiting()


def _before_fork() -> None:
    # The signals are blocked until the child has the old handlers back, or it would only note them.
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS if _listening else [])


def _after_fork(is_child: bool = False) -> None:
    if is_child and _listening:
        signal.set_wakeup_fd(-1)
        for notice in reversed(_listening):
            notice._restore_handlers()
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=lambda: _after_fork(True)
    )

_NOT_MAIN = (
    "Only Python's main thread gets signals, so this `fit` cannot write a checkpoint on SIGTERM. "
    "Call it from the main thread, or give `Resume` an `every_seconds`."
)
