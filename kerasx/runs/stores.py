"""A folder of files that appear whole or not at all: on a disk, or at an fsspec URL."""

import contextlib
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from kerasx._util import _files, _paths
from kerasx._util._secrets import hidden
from kerasx._util._types import Arguments

LOCK = "kerasx.lock"


def at(path: str) -> "Store":
    """The store for a folder's path or URL."""
    return RemoteStore(path) if _paths.is_url(path) else Store(path)


def opened(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    """The file at a path or URL, for reading."""
    folder, name = os.path.split(path)
    return at(folder).open(name)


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
        return os.path.join(self.path, name)

    def names(self) -> list[str]:
        return os.listdir(self.path) if os.path.isdir(self.path) else []

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with open(self.join(name), "rb") as file:
            yield file

    def read(self, name: str) -> bytes:
        """The file's content, which is empty if there is no such file."""
        with contextlib.suppress(FileNotFoundError), self.open(name) as file:
            return file.read()
        return b""

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        """Yields a binary file, which appears under `name` only once it is complete."""
        with _files.replacing(self.join(name)) as partial, _files.writing_behind(partial) as file:
            yield file

    def delete(self, name: str) -> None:
        (shutil.rmtree if os.path.isdir(path := self.join(name)) else os.remove)(path)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder against other runs. The system frees the lock of a killed process."""
        _paths.check_writable("directory", self.join(LOCK))
        Path(self.path).mkdir(parents=True, exist_ok=True)
        # A marker file in place of a lock would outlive a killed run, and keep out the next.
        how: Arguments = {"timeout": 0, "thread_local": False, "fallback_to_soft": False}
        lock = filelock.FileLock(self.join(LOCK), **how)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise RuntimeError(
                f"Another run is using the folder {self.path}. Give each run a folder of its own."
            ) from None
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

    def check_claim(self) -> None:
        """Raises if another run has taken the folder since `claimed`."""


class RemoteStore(Store):
    """A folder at an fsspec URL, which the most recently started run owns.

    Remote stores have no locks, and a pre-empted run could not release one. So each run writes a
    token of its own, and reads it again before it adds or deletes a file.
    """

    _token = b""

    def join(self, name: str) -> str:
        return _paths.join(self.path, name)

    def names(self) -> list[str]:
        with (
            contextlib.suppress(FileNotFoundError),
            _paths.file_system(self.path) as (system, path),
        ):
            return [name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False)]
        return []

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with _paths.file_system(self.join(name)) as (system, path), system.open(path, "rb") as file:
            yield file

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        with _files.uploading(self.join(name)) as (system, partial):
            with system.open(partial, "wb") as file:
                yield file
            self.check_claim()

    def delete(self, name: str) -> None:
        with _paths.file_system(self.join(name)) as (system, path):
            system.rm_file(path)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        self._token = secrets.token_hex(16).encode()
        with _files.uploading(self.join(LOCK)) as (system, partial):
            system.pipe_file(partial, self._token)
        yield

    def check_claim(self) -> None:
        if self.read(LOCK) != self._token:
            raise RuntimeError(
                f"Another run has taken over the folder {self.shown}, so this one saves nothing "
                "more. Give each run a folder of its own."
            )
