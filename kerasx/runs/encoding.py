"""A state as JSON and raw arrays in a zip file. docs/formats.md describes the format.

In the JSON, two kinds of value are replaced by a reference:

- An array is `{"__array__": entry, "dtype": ..., "shape": ...}`. The zip entry holds the raw bytes
  in C order, and in a checkpoint it is named after a SHA-256 of its content. "file" names the
  shared file, if the entry is there. For an array that is sharded over processes, the entry is its
  number in the Orbax checkpoint that "shards" names. "axes" then lists the mesh axes that it was
  split along, and "bit_sum" is the sum of its elements' bits as unsigned integers, modulo 2**32.
- A list that grows with the run, a `Journal`, is `{"__journal__": [parts, latest]}`. Each part is
  an array with the bytes of a zip file of this same kind, whose `state.json` is a list of older
  items. `latest` is the list of the items after those.
"""

import contextlib
import functools
import io
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import ml_dtypes
import numpy as np

from kerasx._util import _constants, _variables
from kerasx._util._constants import LazyArray
from kerasx._util._types import State

ARRAY, _JOURNAL = "__array__", "__journal__"
CONTENT = "state.json"
# Each array, with the dict that stands for it in the JSON. That is filled in when it is written.
Arrays = list[tuple[State, Any]]
# One piece is written while the checksum of the next is taken.
_PIECE = 2**22
_LEAST_SEALED = 16
_PLAIN = frozenset((type(None), bool, int, float, str))


class Damaged(Exception):
    """Stored content fails its checksum, or a part of it is gone."""


class Sealed(LazyArray):
    """Items of a journal, as the bytes of a zip file."""


class Journal(list[Any]):
    """A list that only grows, and whose items never change.

    Its older items are sealed in a few arrays, whose lengths are powers of two, so that
    checkpoints can share them.
    """

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self._sealed: dict[tuple[int, int], LazyArray] = {}

    def replace(self, items: list[Any]) -> None:
        self[:], self._sealed = _constants.loaded(items), {}

    def split(self) -> tuple[list[LazyArray], list[Any]]:
        """The sealed parts, and the items after them."""
        start, known, self._sealed = 0, self._sealed, {}
        while (left := len(self) - start) >= _LEAST_SEALED:
            end = start + 2 ** (left.bit_length() - 1)
            self._sealed[start, end] = known.get((start, end)) or Sealed(
                functools.cache(functools.partial(seal, self[start:end]))
            )
            start = end
        return list(self._sealed.values()), self[start:]


def encode(value: Any, arrays: Arrays) -> Any:
    """`value` as JSON. Its arrays, variables and constants are added to `arrays`, unread."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, keras.Variable | LazyArray):
        return _set_aside(value, arrays)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Journal):
        return {_JOURNAL: encode(value.split(), arrays)}
    if isinstance(value, list | tuple):
        if _PLAIN.issuperset(map(type, value)):  # Most of a state is in such lists and dicts.
            return list(value)
        return [encode(item, arrays) for item in value]
    if isinstance(value, Mapping) and _has_proper_keys(value):
        if _PLAIN.issuperset(map(type, value.values())):
            return dict(value)
        return {key: encode(item, arrays) for key, item in value.items()}
    is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
    if not (is_array or keras.ops.is_tensor(value)):
        raise TypeError(
            "A state may hold None, numbers, text, arrays, variables, lists, and dicts with text "
            f"keys. Received: {value!r:.200}"
        )
    return _set_aside(value, arrays)


def _has_proper_keys(value: Mapping[Any, Any]) -> bool:
    is_text = all(issubclass(kind, str) for kind in set(map(type, value)))
    return is_text and ARRAY not in value and _JOURNAL not in value


def _set_aside(array: Any, arrays: Arrays) -> State:
    arrays.append(({}, array))
    return arrays[-1][0]


def storable(logs: State) -> State:
    """A copy of the logs that can be saved. An odd value must not end a long run."""

    def plain(value: Any) -> Any:
        try:
            encode(value, [])
        except TypeError:
            return repr(value)
        return _variables.detached(value)

    return {name: plain(value) for name, value in logs.items()}


def as_constant(value: Any) -> LazyArray:
    """What `encode` has set aside, as it is now."""
    if isinstance(value, LazyArray):
        return value
    array = _variables.to_numpy(value)
    return LazyArray.of(array.astype(bytes) if array.dtype.hasobject else array)  # A string's.


def reference(constant: LazyArray) -> State:
    digest, dtype, shape = constant.facts
    return {ARRAY: f"arrays/{digest}", "dtype": _name_of(dtype), "shape": list(shape)}


@functools.lru_cache(64)  # NumPy takes longer for a name than SHA-256 does for a small array.
def _name_of(dtype: np.dtype) -> str:
    return dtype.str if dtype.kind in "SU" else dtype.name


def write_array(archive: zipfile.ZipFile, entry: str, array: np.ndarray) -> None:
    with archive.open(entry, "w", force_zip64=True) as file:
        content = _constants.to_bytes(array)
        for start in range(0, len(content), _PIECE):
            file.write(content[start : start + _PIECE])


def write_content(archive: zipfile.ZipFile, content: Any) -> None:
    # With no date, so that equal content gives equal bytes.
    archive.writestr(zipfile.ZipInfo(CONTENT), json.dumps(content))


@contextlib.contextmanager
def _noticing_damage() -> Iterator[None]:
    """zipfile meets bad bytes with errors of many classes. `reading` sorts out a failed read."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise Damaged(f"{type(error).__name__}: {error}") from error


@_noticing_damage()
def open_archive(file: Any) -> zipfile.ZipFile:
    return zipfile.ZipFile(file)


@_noticing_damage()
def read_entry(archive: zipfile.ZipFile, entry: str) -> bytes:
    return archive.read(entry)


def read_array(archive: zipfile.ZipFile, node: State) -> np.ndarray:
    """An array that cannot be written to."""
    return np.frombuffer(read_entry(archive, node[ARRAY]), dtype_of(node)).reshape(node["shape"])


def dtype_of(node: State) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, node["dtype"], node["dtype"]))


def decode(value: Any, read: Callable[[State], Any]) -> Any:
    """The reverse of `encode`. `read` gives the array that a dict stands for."""
    if isinstance(value, list):
        return [decode(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    if _JOURNAL in value:
        sealed, rest = decode(value[_JOURNAL], read)
        return [*(item for part in sealed for item in unseal(np.asarray(part))), *rest]
    return read(value) if ARRAY in value else {key: decode(v, read) for key, v in value.items()}


def visit(value: Any, see: Callable[[State], object]) -> None:
    """Calls `see` with each dict that stands for an array in the result of `encode`."""
    if isinstance(value, dict) and ARRAY in value:
        see(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            visit(item, see)


def seal(items: Any) -> np.ndarray:
    """A state as the bytes of a zip file."""
    arrays: Arrays = []
    content = encode(items, arrays)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for index, (node, value) in enumerate(arrays):
            constant = as_constant(value)
            node.update(reference(constant) | {ARRAY: f"arrays/{index}"})
            write_array(archive, node[ARRAY], constant.read())
        write_content(archive, content)
    return np.frombuffer(buffer.getvalue(), "uint8")


def unseal(array: np.ndarray) -> Any:
    with zipfile.ZipFile(io.BytesIO(array.tobytes())) as archive:
        return decode(json.loads(archive.read(CONTENT)), lambda n: read_array(archive, n).copy())
