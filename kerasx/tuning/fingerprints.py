"""Tells whether an object of any kind has been changed."""

import collections
import inspect
import pickle
import types
import warnings
import zlib
from typing import Any

import keras
import numpy as np

from kerasx._util import _variables, _walk
from kerasx.state.held import generators_in

SCALARS = type(None), bool, int, float, str, np.number, np.bool_


def fingerprint(value: Any, seen: dict[int, Any], model: keras.Model) -> Any:
    """A result that stays equal while `value` and all that it holds stay as they are.

    It does not look into what is in `seen`, to which it adds what it meets. Nor does it look into
    random generators, since `Resume` keeps those.
    """
    if isinstance(value, SCALARS):
        return repr(value)
    if id(value) in seen or isinstance(value, type | types.ModuleType):
        return id(value)
    seen[id(value)] = value
    if isinstance(value, keras.Variable):
        return zlib.crc32(_variables.to_numpy(value).tobytes())
    if (parts := _parts(value)) is not None:
        code = getattr(value, "__code__", type(value))
        return code, [fingerprint(part, seen, model) for part in parts]
    if generators_in("", value, model):
        return id(value)
    try:
        with warnings.catch_warnings(action="ignore"):
            return zlib.crc32(pickle.dumps(value))
    except Exception:  # Such as an open file.
        return inspect.getgeneratorstate(value) if inspect.isgenerator(value) else repr(value)


def _parts(value: Any) -> list[Any] | None:
    """What `value` holds, or None if it is to be taken whole."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | collections.deque):
        return list(value)
    if isinstance(value, keras.Layer | keras.Optimizer | keras.Metric):
        return list(value.variables)
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return [value.__self__]
    is_code = isinstance(value, types.FunctionType | types.MethodType)
    is_open = _walk.is_users(value) and hasattr(value, "__dict__")
    if is_code or is_open or _walk.is_container(type(value)):
        return [part for _, part in _walk.contents(value)]
    return None
