"""Choosing variables by a layer, a variable, or a pattern for their paths."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from kerasx._util import _checks, _variables
from kerasx._util._types import Variables


def matches(key: Any, variable: keras.Variable) -> bool:
    if isinstance(key, str):
        return re.search(f"(^|/)({key})(/|$)", _path(variable)) is not None
    return _variables.overlap([variable], getattr(key, "weights", [key]))


def checked(name: str, value: Any) -> tuple[str, ...]:
    """An argument that is a pattern or a list of them."""
    listed = [value] if isinstance(value, str) else value
    try:
        if not isinstance(listed, list | tuple):
            raise TypeError("not a list")
        return tuple(re.compile(pattern).pattern for pattern in listed)
    except (re.error, TypeError) as error:
        _checks.refuse(name, f"a list of regular expressions ({error})", value)


def warn_if_unmatched(name: str, keys: Sequence[str], variables: Variables) -> None:
    """Warns and does not raise, since the intended variables may only be frozen for now."""
    if keys and not any(matches(key, variable) for key in keys for variable in variables):
        paths = ", ".join(map(_path, variables[:20]))
        warnings.warn(
            f"`{name}={list(keys)}` matches no trainable variable ({paths}).", stacklevel=2
        )


def _path(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name.partition(":")[0])
