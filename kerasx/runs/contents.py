"""Tells datasets apart by what they hold, without reading a batch.

Reading would advance their shuffles. And a dataset may shuffle what it holds in place, so the
checksums here do not depend on the order of rows.
"""

import collections
import inspect
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasx._keras import pipelines, seeds
from kerasx._util import _variables, _walk
from kerasx._util._types import Arguments, Data

_MOST_NUMBERS = 2**26  # Of a larger array, only the shape is compared.
_PIECE = 2**20
_PLAIN = (int, float, str, bytes, np.generic, os.PathLike)


def is_dataset(value: object) -> bool:
    return (
        isinstance(value, keras.utils.PyDataset)
        or inspect.isgenerator(value)
        or hasattr(type(value), "element_spec")
        or _is_of_loader(value)
    )


def of_dataset(data: Data) -> Arguments:
    """Checksums of the arrays and lists in the dataset, and the arguments that it was made with."""
    if hasattr(type(data), "element_spec"):
        held = pipelines.constants(data, seeds.users_seed())
        # Another TensorFlow makes other constants of the same pipeline.
        return {f"content (a checksum, on {pipelines.version()})": _checksum(held)}
    found = dict(_held(data, "content", {id(data)}, 0))
    arrays = [found.pop(path) for path in list(found) if _is_array(found[path])]
    found |= {path: _checksum([x]) for path, x in found.items() if isinstance(x, _Rows)}
    return found | {"content (a checksum of its arrays)": _checksum(arrays)}


class _Rows:
    """A list of examples, file names or indices."""

    def __init__(self, items: Any) -> None:
        self.items = items


def _held(holder: object, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    is_generator = inspect.isgenerator(holder)
    arguments = _arguments(holder) if is_generator or _walk.is_users(holder) else {}
    if isinstance(holder, dict) or _is_of_loader(holder):
        yield f"{path} class", type(holder).__name__
    for name, value in arguments.items() if is_generator else _walk.contents(holder):
        is_given = name in arguments or isinstance(holder, dict)
        if value is None or isinstance(value, _PLAIN) or inspect.isfunction(value):
            yield from [(f"{path} {name}", value)] * is_given
        elif _is_array(value):
            yield f"{path} {name}", value
        elif _is_rows(value):
            yield f"{path} {name}", _Rows(value)
        elif name == "generator" and hasattr(value, "initial_seed"):  # torch's.
            yield f"{path} seed", value.initial_seed()
        elif id(value) not in seen and depth < _walk.MOST_DEPTH and _may_hold_data(value):
            seen.add(id(value))
            yield from _held(value, f"{path} {name}", seen, depth + 1)


def _arguments(holder: Any) -> Arguments:
    if not inspect.isgenerator(holder):
        return _walk.arguments_of(holder)
    code, values = holder.gi_code, inspect.getgeneratorlocals(holder)
    names = [*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars]
    return {name: values[name] for name in names if name in values}


def _may_hold_data(value: object) -> bool:
    is_holder = isinstance(value, dict | list | tuple) or is_dataset(value) or _walk.is_users(value)
    return is_holder and not isinstance(value, keras.Layer | keras.callbacks.Callback | type)


def _is_of_loader(value: object) -> bool:
    packages = ("torch.utils.data", "grain.")
    return any(str(cls.__module__).startswith(packages) for cls in type(value).__mro__)


def _is_array(value: Any) -> bool:
    has_rows = hasattr(type(value), "__array__") and len(getattr(value, "shape", ())) > 0
    return has_rows and not isinstance(value, keras.Variable)


def _is_rows(value: Any) -> bool:
    """A few arrays in a tuple are not rows, but the parts of the examples."""
    if not (isinstance(value, list | tuple | range) and value):
        return False
    first = value[0]
    if isinstance(first, list | tuple):
        return all(isinstance(part, _PLAIN) or hasattr(part, "__array__") for part in first)
    return isinstance(first, _PLAIN) or (_is_array(first) and not isinstance(value, tuple))


def _checksum(held: Iterable[Any]) -> int:
    """Arrays of one length count as the parts of the same examples, unless they are indices."""
    parts = collections.defaultdict[object, list[np.ndarray]](list)
    for index, values in enumerate(held):
        hashes = _row_hashes(values)
        parts[len(hashes) if not _is_index(values) else f"index {index}"].append(hashes)
    totals = []
    for same in parts.values():
        rows = np.zeros(len(same[0]), "uint64")
        for hashes in same:
            rows = _mixed(rows + hashes)
        totals.append(int(rows.sum()))
    return zlib.crc32(repr(totals).encode())


def _is_index(values: Any) -> bool:
    if len(getattr(values, "shape", ())) != 1 or "int" not in str(getattr(values, "dtype", "")):
        return False
    return len(np.unique(_as_array(values))) == len(values)


def _row_hashes(values: Any) -> np.ndarray:
    if isinstance(values, _Rows):
        return np.array([_hash_of_row(row) for row in values.items], "uint64")
    shape = tuple(values.shape)
    if not 0 < math.prod(shape) <= _MOST_NUMBERS:
        return np.array([zlib.crc32(repr(shape).encode())], "uint64")
    values = values if shape else _as_array(values).reshape(1)
    step = max(_PIECE // math.prod(shape[1:]), 1)
    pieces = (_as_array(values[start : start + step]) for start in range(0, len(values), step))
    return np.concatenate([_hashes_of_piece(piece.reshape(len(piece), -1)) for piece in pieces])


def _hashes_of_piece(rows: np.ndarray) -> np.ndarray:
    if rows.dtype.kind in "OSU":
        return np.array([_hash_of_row(row) for row in rows.tolist()], "uint64")
    words = np.ascontiguousarray(rows).view(f"u{math.gcd(rows.itemsize, 8)}").astype("uint64")
    places = _mixed(np.arange(1, words.shape[1] + 1, dtype="uint64"))
    return np.asarray(_mixed(words + places).sum(1))


def _hash_of_row(row: object) -> int:
    found = 0
    for part in row if isinstance(row, list | tuple) else [row]:
        if isinstance(part, _PLAIN):  # The repr of most other objects holds their address.
            found = zlib.crc32(ascii(part).encode(), found)
        elif hasattr(part, "__array__") and not (array := _as_array(part)).dtype.hasobject:
            found = zlib.crc32(array.tobytes(), found)
    return found


def _as_array(values: Any) -> np.ndarray:
    return _variables.to_numpy(values) if keras.ops.is_tensor(values) else np.asarray(values)


def _mixed(words: np.ndarray) -> np.ndarray:
    for shift in (31, 29):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(0x9E3779B97F4A7C15)
    return words
