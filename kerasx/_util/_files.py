"""Files that are replaced whole or not at all, at a path or a URL."""

import contextlib
import errno
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from kerasx._util import _paths, _retries, _urls
from kerasx._util._retries import is_final
from kerasx._util._urls import PARTIAL

# The errors of a file system that does not support flushing or locking, as some mounted ones.
UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
# Fewer bytes than this are gathered. Handing them to a thread would take longer than writing them.
_LEAST_BEHIND = 2**20


def write(path: str, fill: Callable[[Path], object]) -> None:
    """Replaces the file at `path` by the local one that `fill` writes. It may be called again."""
    if not _paths.is_url(path):
        _retries.retried("write", path, functools.partial(_fill, Path(path), fill))
        return
    with tempfile.TemporaryDirectory() as folder:
        local = os.path.join(folder, "file" + "".join(Path(path).suffixes[-2:]))
        write(local, fill)
        with _urls.uploading(path) as partial:
            _urls.request("write", path, lambda system, _: system.put_file(local, partial))


def delete(path: str) -> None:
    """Deletes a file, if it is there."""
    if _paths.is_url(path):
        _urls.delete(path)
    else:
        _retries.retried("delete", path, lambda: Path(path).unlink(missing_ok=True))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a local file to write, which is then flushed to disk and takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so that kills leave at most one such file. Keras needs the suffix.
    partial = path.with_name(PARTIAL + path.name)
    try:
        yield partial
        _flush(partial, os.O_RDWR)  # Only now: a mounted store uploads the file at each flush.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":
        _flush(path.parent, os.O_RDONLY)


@contextlib.contextmanager
def writing_behind(path: Path) -> Iterator[Any]:
    """Yields a binary file that a background thread writes, from its start to its end."""
    with path.open("wb") as file, ThreadPoolExecutor(1) as pool:
        yield (behind := _Behind(file, pool))
        behind.flush()


class _Behind:
    """A file with at most one write under way. It cannot seek, as on some mounted stores."""

    def __init__(self, file: BinaryIO, pool: ThreadPoolExecutor) -> None:
        self._file, self._pool, self._gathered = file, pool, bytearray()
        self._writing: Future[None] | None = None

    def write(self, data: bytes) -> int:
        if len(self._gathered) + len(data) < _LEAST_BEHIND:
            self._gathered += data
        else:
            self._wait()
            pieces, self._gathered = [bytes(self._gathered), data], bytearray()
            self._writing = self._pool.submit(self._file.writelines, pieces)
        return len(data)

    def flush(self) -> None:
        """Writes what is left, and raises the error of any write."""
        self._wait()
        rest, self._gathered = self._gathered, bytearray()
        self._file.write(rest)

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()


def _fill(path: Path, fill: Callable[[Path], object]) -> None:
    handled = sys.exception()
    with replacing(path) as partial:
        try:
            fill(partial)
        except Exception as error:
            # After a failed write, h5py and zipfile raise other errors as they close the file.
            earlier: BaseException | None = error
            while earlier is not None and earlier is not handled:
                if isinstance(earlier, OSError) and earlier.errno and not is_final(earlier):
                    raise OSError(earlier.errno, os.strerror(earlier.errno)) from None
                earlier = None if is_final(earlier) else earlier.__context__
            raise


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
