"""Rows and weights of data that is held in arrays."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasx._util import _checks
from kerasx._util._types import Data, Nested
from kerasx._util._variables import narrowed

DEFAULT_BATCH_SIZE = 32  # Keras's.


def permutation(key: list[int], size: int) -> np.ndarray:
    # RandomState, since NumPy keeps only its streams the same from release to release.
    return np.random.RandomState(np.random.MT19937(key)).permutation(size)


def take(arrays: Nested, rows: np.ndarray) -> Nested:
    """Some rows of NumPy arrays, as Keras can read them."""

    def of(array: np.ndarray) -> Nested:
        # `take` is quicker, but it first copies the whole of an array that is not in C order.
        is_plain = array.flags.c_contiguous and array.flags.aligned
        part = array.take(rows, axis=0) if is_plain else np.ascontiguousarray(array[rows])
        part = narrowed(part)
        # Keras knows no NumPy type for text, and only TensorFlow has tensors of it.
        is_text = part.dtype.kind in "OSU" and keras.backend.backend() == "tensorflow"
        return keras.ops.convert_to_tensor(part.tolist()) if is_text else part

    return keras.tree.map_structure(of, arrays)


def is_arrays(data: Data) -> bool:
    return all(hasattr(leaf, "shape") for leaf in keras.tree.flatten(data))


def in_place(arrays: Nested) -> Nested:
    """Tensors, data frames and the like as NumPy arrays, which share their memory if they can."""
    return keras.tree.map_structure(_to_numpy, arrays)


def to_arrays(arrays: Nested) -> Nested:
    """As `in_place`, but with float64 converted as `fit` converts it."""
    return keras.tree.map_structure(narrowed, in_place(arrays))


def class_weights(y: np.ndarray, class_weight: Mapping[int, float]) -> np.ndarray:
    """The sample weights that Keras makes of `class_weight`."""
    try:
        by_class = {int(label): weight for label, weight in class_weight.items()}
    except (AttributeError, TypeError, ValueError):
        _checks.refuse("class_weight", "a dict whose keys are class indices", class_weight)
    if y.ndim > 1:
        y = np.argmax(y, -1) if y.shape[-1] > 1 else np.squeeze(y, -1)
    weights = np.ones(y.shape, keras.config.floatx())
    for label, weight in by_class.items():
        weights[np.round(y) == label] = weight
    return weights


def _to_numpy(array: Any) -> np.ndarray:
    if keras.ops.is_tensor(array):
        return np.asarray(keras.ops.convert_to_numpy(array))
    # pandas gives Python objects for a mix of booleans and numbers, and for its nullable types.
    if hasattr(array, "iloc") and np.asarray(array.iloc[:1]).dtype.hasobject:
        dtypes = array.dtypes if array.ndim > 1 else [array.dtypes]
        if all(dtype.kind in "biuf" for dtype in dtypes):
            return np.asarray(array.to_numpy(keras.config.floatx(), na_value=np.nan))
    return np.asarray(array)
