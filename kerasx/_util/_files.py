"""Files that are replaced whole or not at all."""

import contextlib
import errno
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from kerasx._util import _paths

PARTIAL = ".partial-"
# The errors of a file system that does not support flushing or locking, as some mounted ones.
UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path`, flushed to disk."""
    if _paths.is_url(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (partial := Path(folder, os.path.basename(path)))
            with uploading(str(path)) as (system, target):
                system.put_file(str(partial), target)
        return
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so that kills leave at most one such file. Keras needs the suffix.
    partial = path.with_name(PARTIAL + path.name)
    try:
        yield partial
        _flush(partial, os.O_RDWR)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":
        _flush(path.parent, os.O_RDONLY)


@contextlib.contextmanager
def uploading(url: str) -> Iterator[tuple[Any, str]]:
    """Yields a file system and a path to write there, which is then moved to `url`.

    Otherwise an error during the upload would leave a truncated file under the final name.
    """
    with _paths.file_system(url) as (system, path):
        folder, _, name = path.rpartition("/")
        partial = f"{folder}/{PARTIAL}{name}"
        _paths.make_folder_of(system, path)
        try:
            yield system, partial
            system.mv(partial, path)
        except Exception:
            with contextlib.suppress(Exception):  # The original error is the one to report.
                system.rm_file(partial)
            raise


def delete(path: str) -> None:
    """Deletes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if _paths.is_url(path):
            with _paths.file_system(path) as (system, inside):
                system.rm_file(inside)
        else:
            os.remove(path)


@contextlib.contextmanager
def writing_behind(path: Path) -> Iterator[Any]:
    """Yields a binary file that background threads write and flush to disk."""
    done = threading.Event()

    def keep_flushing() -> None:
        while not done.wait(0.02):
            _flush(path, os.O_RDWR)

    with path.open("wb") as file, ThreadPoolExecutor(2) as pool:
        try:  # Entered before the thread starts, or after a Ctrl-C the pool could wait forever.
            flushing, behind = pool.submit(keep_flushing), _Behind(file, pool)
            yield behind
            behind.flush()
        finally:
            done.set()
        flushing.result()


class _Behind:
    """A file with at most one write under way. Any other use waits for it, and gets its error."""

    def __init__(self, file: BinaryIO, pool: ThreadPoolExecutor) -> None:
        self._file, self._pool, self._writing = file, pool, pool.submit(int)

    def write(self, data: bytes) -> int:
        self._writing.result()
        self._writing = self._pool.submit(self._file.write, data)
        return len(data)

    def __getattr__(self, name: str) -> Any:
        self._writing.result()
        return getattr(self._file, name)


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
