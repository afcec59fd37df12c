"""Keeps Keras from importing TensorFlow to make a config on another backend.

`serialize_keras_object` asks of each object whether it is of one of TensorFlow's classes. If
TensorFlow is installed, that takes 4 seconds and 600 MB. `Resume` reads every layer's config.
"""

import contextlib
import importlib.util
from typing import Any

import keras

from kerasx._keras.guard import module, read

_FEATURE = "make configs without TensorFlow"


def avoid_importing_tensorflow() -> None:
    """Changes no result, so if Keras has changed, it is only slower."""
    with contextlib.suppress(RuntimeError, ValueError):
        if keras.backend.backend() != "tensorflow" and importlib.util.find_spec("tensorflow"):
            holder = module("keras.src.saving.serialization_lib", _FEATURE)
            holder.tf = _LazierModule(read(holder, "tf", _FEATURE))


class _LazierModule:
    """Keras's lazy `tf`, which is imported for anything but an `isinstance` that must fail."""

    available = True

    def __init__(self, lazy: Any) -> None:
        self._lazy = lazy
        vars(self).update({n: _LazyClass(lazy, n) for n in ("DType", "TensorShape", "TypeSpec")})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lazy, name)


class _LazyClass:
    def __init__(self, lazy: Any, name: str) -> None:
        self._load = lambda: getattr(lazy, name)

    def __instancecheck__(self, value: object) -> bool:
        modules = (str(base.__module__) for base in type(value).__mro__)
        return any(x.startswith("tensorflow.") for x in modules) and isinstance(value, self._load())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)
