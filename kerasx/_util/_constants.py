"""Immutable arrays, which can be kept on disk and need not be copied for a checkpoint."""

import contextlib
import functools
import hashlib
import math
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

# Above this many bytes, it pays to keep state on disk and not in memory.
LARGE = 2**24


def to_bytes(array: np.ndarray) -> memoryview:
    """The array's bytes, without a copy. `memoryview(array)` refuses bfloat16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def digest(array: np.ndarray) -> str:
    return hashlib.sha256(to_bytes(array)).hexdigest()[:32]


class LazyArray:
    """A placeholder, in saved state, for the array that `read()` returns. Never modify that."""

    def __init__(self, read: Callable[[], np.ndarray]) -> None:
        self.read = read

    @classmethod
    def of(cls, array: np.ndarray) -> "LazyArray":
        return cls(lambda: array)

    @functools.cached_property
    def facts(self) -> tuple[str, np.dtype, tuple[int, ...]]:
        """The array's digest, dtype and shape."""
        array = self.read()
        return digest(array), array.dtype, array.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype)

    def __reduce__(self) -> Any:
        return np.array, (self.read(),)


class ShardedArray(LazyArray):
    """A JAX array that is sharded over several processes, so that none can read all of it."""

    def __init__(self, array: Any) -> None:
        super().__init__(lambda: refuse_spread("This operation"))
        self.array = array


def refuse_spread(feature: str) -> NoReturn:
    """Raises the error for a `feature` that cannot work on weights sharded over processes."""
    raise ValueError(
        f"{feature} needs whole weights in one process, but `ModelParallel` has sharded them over "
        "several. `Resume` can save sharded weights, and `PatienceStopping` can keep the best ones."
    )


class Spill:
    """An unnamed temporary file of constants, deleted with the last of them or the process."""

    def __init__(self) -> None:
        self._file, self._lock, self._end = tempfile.TemporaryFile(), threading.Lock(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, array: np.ndarray) -> LazyArray:
        """Writes `array` to the file, and returns the constant that reads it back."""
        # If the temporary folder is full, the array stays in memory and the run continues.
        with contextlib.suppress(OSError), self._lock:
            self._file.seek(start := self._end)
            self._end += self._file.write(to_bytes(array))
            self._file.flush()
            return LazyArray(functools.partial(self._read, start, array.dtype, array.shape))
        return LazyArray.of(array.copy())

    def _read(self, start: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        array = np.empty(math.prod(shape), dtype)
        with self._lock:
            self._file.seek(start)
            self._file.readinto(to_bytes(array))
        return array.reshape(shape)


def loaded(state: Any) -> Any:
    """A copy of lists and dicts in which each constant has become an array."""
    if isinstance(state, list):
        return list(map(loaded, state))
    if isinstance(state, dict):
        return {key: loaded(value) for key, value in state.items()}
    return (
        np.asarray(state)
        if isinstance(state, LazyArray) and not isinstance(state, ShardedArray)
        else state
    )
