"""Reads a file so that an error of its disk or store is never taken for bad content."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from kerasx._util import _paths, _retries, _urls
from kerasx._util._types import T


@contextlib.contextmanager
def opened(path: str) -> Iterator[Any]:
    """Yields the binary file at a path or URL. A failed read is raised on leaving, in any case.

    Parsers hide such an error: zipfile reports it as "not a zip file".
    """
    file = _File(path)
    try:
        yield file
    finally:
        file.close()
        if file.failure is not None:
            raise file.failure from file.failure.__cause__


def content(path: str) -> bytes:
    """The file's bytes, which are empty if there is no such file."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if _paths.is_url(path):  # In one request, since the file may be replaced at any time.
            return bytes(_urls.request("read", path, lambda system, at: system.cat_file(at)))
        with opened(path) as file:
            return bytes(file.read())
    return b""


class _File:
    """Retries each read, from a newly opened file."""

    def __init__(self, path: str) -> None:
        self.failure: OSError | None = None
        self._path, self._position = path, 0
        self._file: IO[bytes] | None = None
        self._size = self._request(_size_of)

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._position, 0)
        wanted = left if size is None or size < 0 else min(size, left)

        def read_all(file: IO[bytes]) -> bytes:
            file.seek(self._position)
            if len(data := file.read(wanted)) < wanted:
                raise OSError(errno.EIO, f"it gave {len(data)} of {wanted} bytes")
            return data

        data = self._request(read_all) if wanted else b""
        self._position += wanted
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "a position before the start of the file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        file, self._file = self._file, None
        with contextlib.suppress(Exception):  # All that was wanted has been read.
            if file is not None:
                file.close()

    def _request(self, action: Callable[[IO[bytes]], T]) -> T:
        def attempt() -> T:
            try:
                with _retries.as_os_errors():
                    if self._file is None:
                        self._file = _open(self._path)
                    return action(self._file)
            except OSError:
                self.close()
                raise

        if self.failure is None:
            try:
                return _retries.retried("read", self._path, attempt)
            except OSError as error:
                self.failure = error
        raise self.failure


def _open(path: str) -> Any:
    if not _paths.is_url(path):
        return open(path, "rb")
    system, inside = _urls.resolve(path)
    return system.open(inside, "rb")


def _size_of(file: IO[bytes]) -> int:
    file.seek(0, os.SEEK_END)
    return file.tell()
