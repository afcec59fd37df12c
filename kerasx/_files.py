"""Files that are replaced whole or not at all."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import keras

PARTIAL = ".partial-"
# What a file system answers that has no such thing as a flush or a lock, as some mounted ones.
UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path`, flushed to disk."""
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
def writing_behind(path: Path) -> Iterator[Any]:
    """Yields a binary file that is written, and flushed to disk, while its user goes on."""
    done = threading.Event()

    def keep_flushing() -> None:
        while not done.wait(0.02):
            _flush(path, os.O_RDWR)

    with path.open("wb") as file, ThreadPoolExecutor(2) as pool:
        try:  # From before the thread starts: the pool would wait for it for good after a Ctrl-C.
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


def save_model(model: keras.Model, path: str) -> None:
    """Saves the model, or its weights alone for a `.weights.h5` path."""
    with replacing(path) as partial:
        (model.save if path.endswith(".keras") else model.save_weights)(str(partial))


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
