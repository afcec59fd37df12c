"""Reading, setting and comparing variables."""

import ctypes
import math
import platform
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from kerasx import _constants
from kerasx._constants import Constant, to_bytes
from kerasx._types import T, Tensor


def to_numpy(value: Tensor | keras.Variable) -> np.ndarray:
    """A tensor's or variable's value on the host. It may share memory with the variable."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, keras.Variable):
        value = value.value
    if hasattr(value, "read_value"):  # TensorFlow's. NumPy cannot convert a distributed scalar.
        return np.asarray(value.read_value().numpy())
    return np.asarray(keras.ops.convert_to_numpy(value))


def detached(state: Any) -> Any:
    """A copy of lists and dicts in which each variable has become an array of its own."""
    if isinstance(state, list):
        return list(map(detached, state))
    if isinstance(state, dict):
        return {key: detached(value) for key, value in state.items()}
    return to_numpy(state).copy() if isinstance(state, keras.Variable) else state


def assign(variables: Iterable[keras.Variable], values: Iterable[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(np.asarray(value) if isinstance(value, Constant) else value)


def zero(variables: Iterable[keras.Variable]) -> None:
    for variable in variables:
        variable.assign(keras.ops.zeros(tuple(variable.shape), variable.dtype))


def is_finite(variable: keras.Variable) -> bool:
    return not is_float(variable) or bool(np.isfinite(to_numpy(variable)).all())


def is_float(variable: keras.Variable) -> bool:
    return keras.backend.is_float_dtype(variable.dtype)


def is_large(variables: Iterable[keras.Variable]) -> bool:
    return 4 * sum(math.prod(variable.shape) for variable in variables) > _constants.LARGE


def release_memory(variables: Iterable[keras.Variable]) -> None:
    """After work on large variables. glibc would keep each thread's freed copies to itself."""
    if is_large(variables) and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def unique(items: Iterable[T]) -> list[T]:
    """`items` without repeats, by identity: variables compare element by element."""
    return list({id(item): item for item in items}.values())


def without(items: Iterable[T], others: Iterable[object]) -> list[T]:
    """`items` that are not among `others`, by identity."""
    excluded = set(map(id, others))
    return [item for item in items if id(item) not in excluded]


def overlap(items: Sequence[object], others: Iterable[object]) -> bool:
    """Whether any of `items` is among `others`, by identity."""
    return len(without(items, others)) < len(items)


def checksum(variables: Iterable[keras.Variable]) -> int:
    """Tells whether anyone has changed the variables."""
    found = 0
    for variable in filter(is_float, variables):
        found = zlib.crc32(to_bytes(to_numpy(variable)), found)
    return found


def fingerprint(model: keras.Model) -> int:
    return checksum(model.weights)


def non_finite(model: keras.Model) -> list[str]:
    """The paths of the weights that hold NaN, or an infinity that is no mask or bound."""

    def is_broken(weight: keras.Variable) -> bool:
        learned = weight.trainable or weight.name.startswith("moving_")
        return not is_finite(weight) and (learned or np.isnan(to_numpy(weight)).any())

    return [weight.path for weight in model.weights if is_broken(weight)]


def new_variable(value: Any, dtype: str = "float32", name: str = "control") -> keras.Variable:
    """A variable that every replica holds and updates for itself."""
    initializer, shape = keras.initializers.Constant(value), np.shape(value)
    return keras.Variable(initializer, shape, dtype, trainable=False, aggregation="none", name=name)
