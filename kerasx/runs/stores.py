"""A folder of files that appear whole or not at all: on a disk, or at an fsspec URL."""

import contextlib
import errno
import json
import os
import secrets
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from kerasx._util import _files, _paths, _retries, _urls
from kerasx._util._secrets import hidden
from kerasx._util._types import Arguments, State
from kerasx.runs import reading

LOCK = "kerasx.lock"


def at(path: str) -> "Store":
    """The store for a folder's path or URL."""
    return RemoteStore(path) if _paths.is_url(path) else Store(path)


def existing(template: str) -> dict[str, int | None]:
    """The paths that `template` can give and that may exist, each with the epoch in its name."""
    found: dict[tuple[str, ...], int | None] = {(): None}
    for pattern in _paths.patterns(template):
        found = {
            (*names, match[0]): int(match.groupdict().get("epoch", 0)) or epoch
            for names, epoch in found.items()
            for name in at(_paths.below(template, names) or ".").names()
            if (match := pattern.fullmatch(name))
        }
    return {_paths.below(template, names): epoch for names, epoch in found.items()}


class Store:
    """A folder on a local or mounted file system.

    Attributes:
        path: Its path or URL.
        shown: The same for messages, without the secrets of a URL.
    """

    def __init__(self, path: str) -> None:
        self.path, self.shown = path, hidden(path)

    def join(self, name: str) -> str:
        return _paths.join(self.path, name)

    def names(self) -> list[str]:
        """The names in the folder, which are none if it does not exist."""
        try:
            return _retries.retried("list", self.path, lambda: os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read_notes(self, name: str) -> State:
        """The dict in a JSON file that a run can do without. It is empty if the file is damaged."""
        with contextlib.suppress(ValueError):
            if isinstance(notes := json.loads(reading.content(self.join(name))), dict):
                return notes
        return {}

    def write_notes(self, name: str, notes: State) -> None:
        def write() -> None:
            with self.writing(name) as file:
                file.write(json.dumps(notes).encode())

        _retries.retried("write", self.join(name), write)

    def write_quickly(self, name: str, content: bytes) -> None:
        """Replaces a file in one try. It outlasts the process, but perhaps not a power cut."""
        partial = Path(self.join(_urls.PARTIAL + name))
        try:
            partial.write_bytes(content)
            partial.replace(self.join(name))
        finally:
            partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        """Yields a binary file, which appears under `name` only once it is complete.

        A write cannot be repeated by itself, so use this inside `_retries.retried`.
        """
        path = Path(self.join(name))
        with _files.replacing(path) as partial, _files.writing_behind(partial) as file:
            yield file

    def delete(self, name: str) -> None:
        if os.path.isdir(path := self.join(name)):
            _retries.retried("delete", path, lambda: shutil.rmtree(path))
        else:
            _files.delete(path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder against other runs. The system frees the lock of a killed process."""
        _paths.check_writable("directory", self.join(LOCK))
        _retries.retried("make", self.path, lambda: os.makedirs(self.path, exist_ok=True))
        # A marker file in place of a lock would outlive a killed run, and keep out the next.
        how: Arguments = {"timeout": 0, "thread_local": False, "fallback_to_soft": False}
        lock = filelock.FileLock(self.join(LOCK), **how)
        try:
            _retries.retried("lock", self.path, lambda: _acquire(lock, self))
        except OSError as error:
            if error.errno not in _files.UNSUPPORTED:
                raise
            warnings.warn(
                f"The file system of {self.path} has no locks, so kerasx cannot tell whether "
                "another run is using the folder.",
                stacklevel=2,
            )
        try:
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool | None:
        """Whether a run holds the lock, or None if that cannot be told. It changes no file."""
        if sys.platform == "win32":
            return None
        import fcntl

        try:
            with open(self.join(LOCK), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do, if a thread has forked.
        except BlockingIOError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            return None
        return False

    def claim(self) -> None:
        """Makes the folder this run's, where `locked` cannot. Writing a file does that too."""


class RemoteStore(Store):
    """A folder at an fsspec URL, which belongs to the run that has claimed it last.

    Remote stores have no locks, and a pre-empted run could not release one. So each run writes a
    token of its own, and reads it again before it completes a file.
    """

    _token = b""

    def names(self) -> list[str]:
        return _urls.names(self.path)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        self.claim()
        with _urls.uploading(self.join(name)) as partial:
            with contextlib.closing(_Upload(self.path, partial)) as file:
                yield file
            self._check_claim()

    def write_quickly(self, name: str, content: bytes) -> None:
        with self.writing(name) as file:
            file.write(content)

    def delete(self, name: str) -> None:
        _urls.delete(self.join(name))

    def is_locked(self) -> bool | None:
        return None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        yield

    def claim(self) -> None:
        if not self._token:
            token = secrets.token_hex(16).encode()
            with _urls.uploading(lock := self.join(LOCK)) as partial:
                _urls.request("write", lock, lambda system, _: system.pipe_file(partial, token))
            self._token = token

    def _check_claim(self) -> None:
        if not (token := reading.content(self.join(LOCK))):
            raise FileNotFoundError(errno.ENOENT, "the folder was deleted during the run")
        if token != self._token:
            raise RuntimeError(
                f"Another run has taken over the folder {self.shown}, so this one saves nothing "
                "more. Give each run a folder of its own."
            )


class _Upload:
    """A file that is being written at `path` in the store of `url`.

    After an error it raises that again, since zipfile goes on to write the end of its archive.
    """

    def __init__(self, url: str, path: str) -> None:
        self._failure: OSError | None = None
        self._file = self._request(lambda: _urls.resolve(url)[0].open(path, "wb"))

    def write(self, data: bytes) -> int:
        self._request(lambda: self._file.write(data))
        return len(data)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        try:
            self._request(lambda: self._file.__exit__(None, None, None))
        except OSError:
            self._abandon()
            raise

    def _abandon(self) -> None:
        """Left open, the upload would be completed by the garbage collector, on any thread."""
        with contextlib.suppress(AttributeError):  # Not every kind of file has these.
            self._file.closed = True
            with contextlib.suppress(OSError), _retries.as_os_errors():
                self._file.discard()

    def _request(self, action: Callable[[], Any]) -> Any:
        if self._failure is None:
            try:
                with _retries.as_os_errors():
                    return action()
            except OSError as error:
                self._failure = error
        raise self._failure


def _acquire(lock: filelock.BaseFileLock, store: Store) -> None:
    while True:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire()
            return
        # A reader's probe shares the lock for a moment, and keeps out no other probe.
        if store.is_locked() is not False:
            raise RuntimeError(
                f"Another run is using the folder {store.path}. Give each run a folder of its own."
            )
        time.sleep(0.01)
