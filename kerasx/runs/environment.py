"""What a run was started with, beside its settings. It may change without a warning."""

import contextlib
import functools
import importlib.metadata
import platform
import weakref
from typing import Any

import keras
import numpy as np

from kerasx._util._config import describe
from kerasx._util._secrets import hidden
from kerasx.runs import settings

# The absl flags that `kerasx.flags` has defined, by name.
FLAGS = weakref.WeakValueDictionary[str, Any]()


def current() -> dict[str, str]:
    """The versions of the libraries and the values of kerasx's flags, each as its `repr`."""
    flags = {f"--{name}": flag_text(flag.value) for name, flag in sorted(FLAGS.items())}
    return {name: repr(str(text)) for name, text in _libraries().items()} | flags


def flag_text(value: object) -> str:
    """A flag's value as the user gave it, so that it means the same in a run of another length."""
    with settings.as_given(value):
        return hidden(describe(value))


@functools.cache
def _libraries() -> dict[str, str]:
    backend = keras.backend.backend()
    versions = {"kerasx": "unknown", "keras": keras.__version__, "numpy": np.__version__}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # A copy of the source.
        versions["kerasx"] = importlib.metadata.version("kerasx")
    versions[backend] = importlib.import_module(backend).__version__
    versions["python"] = platform.python_version()
    return {"backend": backend} | {f"{name} version": text for name, text in versions.items()}
