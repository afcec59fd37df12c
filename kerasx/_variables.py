"""Reading, setting and comparing variables."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from kerasx._types import T, Tensor


def to_numpy(value: Tensor | keras.Variable) -> np.ndarray:
    """A tensor's or variable's value on the host. It may share memory with the variable."""
    if isinstance(value, keras.Variable):
        value = value.value
    if hasattr(value, "read_value"):  # TensorFlow's. NumPy cannot convert a distributed scalar.
        return np.asarray(value.read_value().numpy())
    return np.asarray(keras.ops.convert_to_numpy(value))


def to_bytes(array: np.ndarray) -> memoryview:
    """The array's bytes, without a copy. `memoryview(array)` refuses bfloat16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def detached(state: Any) -> Any:
    """A copy of lists and dicts in which each variable has become an array of its own."""
    if isinstance(state, list):
        return list(map(detached, state))
    if isinstance(state, dict):
        return {key: detached(value) for key, value in state.items()}
    return to_numpy(state).copy() if isinstance(state, keras.Variable) else state


def assign(variables: Iterable[keras.Variable], values: Iterable[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def is_float(variable: keras.Variable) -> bool:
    return keras.backend.is_float_dtype(variable.dtype)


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


def fingerprint(model: keras.Model) -> int:
    """A checksum of the weights, to tell whether anyone has changed them."""
    checksum = 0
    for weight in filter(is_float, model.weights):
        checksum = zlib.crc32(to_bytes(to_numpy(weight)), checksum)
    return checksum


def non_finite(model: keras.Model) -> list[str]:
    """The paths of the weights that hold NaN or infinity."""
    return [w.path for w in filter(is_float, model.weights) if not np.isfinite(to_numpy(w)).all()]


def new_variable(value: Any, dtype: str = "float32", name: str = "control") -> keras.Variable:
    """A variable that every replica holds and updates for itself."""
    initializer, shape = keras.initializers.Constant(value), np.shape(value)
    return keras.Variable(initializer, shape, dtype, trainable=False, aggregation="none", name=name)
