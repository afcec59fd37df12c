"""Tells datasets apart by what they hold, without reading a batch.

Reading would advance their shuffles. And a dataset may shuffle what it holds in place, so the
checksums here do not depend on order.
"""

import inspect
import math
import os
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasx import _variables, _walk
from kerasx._keras import pipelines
from kerasx._types import Arguments, Data

_MOST_NUMBERS = 2**26  # Of a larger array or list, only the shape is compared.
_PIECE = 2**20


def is_dataset(value: object) -> bool:
    return (
        isinstance(value, keras.utils.PyDataset)
        or inspect.isgenerator(value)
        or hasattr(type(value), "element_spec")
        or _is_of_loader(value)
    )


def of_dataset(data: Data) -> Arguments:
    """A checksum for each array and list in the dataset, and the numbers that it was made with."""
    if hasattr(type(data), "element_spec"):
        held = sorted(map(_checksum, pipelines.constants(data)))
        # Another TensorFlow makes other constants of the same pipeline.
        return {f"content on {pipelines.version()}": zlib.crc32(ascii(held).encode())}
    return dict(_held(data, "content", {id(data)}, 0))


def _held(holder: object, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    arguments = _arguments(holder)
    for name, value in arguments.items() if inspect.isgenerator(holder) else _walk.contents(holder):
        if isinstance(value, int | float | str | os.PathLike):
            if name in arguments and (_walk.is_users(holder) or inspect.isgenerator(holder)):
                yield f"{path} {name}", value
        elif _is_array(value) or _is_plain_list(value):
            yield f"{path} {name}", _checksum(value)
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


def _is_plain_list(value: object) -> bool:
    plain = (int, float, str, bytes, np.number, os.PathLike)
    return bool(isinstance(value, list | tuple | range) and value) and all(
        isinstance(item, plain)
        for item in value  # type: ignore[attr-defined]
    )


def _checksum(values: Any) -> int:
    values = values if hasattr(values, "shape") else np.array(values)
    shape, total = tuple(values.shape), 0
    if math.prod(shape) <= _MOST_NUMBERS:
        values = values if shape else _variables.to_numpy(values).reshape(1)
        rows = max(_PIECE // max(math.prod(shape[1:]), 1), 1)
        total = sum(_sum(values[start : start + rows]) for start in range(0, len(values), rows))
    return zlib.crc32(f"{shape} {total % 2**64}".encode())


def _sum(piece: Any) -> int:
    array = _variables.to_numpy(piece) if keras.ops.is_tensor(piece) else np.asarray(piece)
    if array.dtype.kind in "OSU":  # The repr of most objects holds their address.
        texts = (x for x in array.flat if isinstance(x, int | float | str | bytes | os.PathLike))
        return sum(zlib.crc32(ascii(text).encode()) for text in texts)
    words = np.ascontiguousarray(array).view(f"u{math.gcd(array.itemsize, 8)}").astype("uint64")
    words *= np.uint64(0x9E3779B97F4A7C15)  # Mixed, or other numbers with the same sum would match.
    return int((words ^ (words >> np.uint64(29))).sum())
