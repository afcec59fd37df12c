"""Bagging as sample weights: an example counts as often as a member's resample drew it.

That lets all members share one pass over the data.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasx.data import Batches

_INPUTS, _DRAWS = "bagged_inputs", "bagged_draws"


def draws(seed: int, member: int, size: int) -> np.ndarray:
    """How often each of `size` examples is in the member's resample."""
    generator = np.random.RandomState(np.random.MT19937([seed, member]))
    return np.bincount(generator.randint(size, size=size), minlength=size).astype("float32")


def for_all(arguments: dict[str, Any], seed: int, count: int) -> dict[str, Any]:
    """The arguments of `fit`, with every member's draws travelling beside the inputs."""

    def attach(x: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
        counts = np.stack([draws(seed, member, _size(x)) for member in range(count)], axis=1)
        return {_INPUTS: x, _DRAWS: counts}, y, weights

    return _changed(arguments, attach)


def for_one(arguments: dict[str, Any], seed: int, member: int) -> dict[str, Any]:
    """The arguments of `fit`, with one member's draws in the sample weights."""
    class_weight = arguments.get("class_weight")

    def attach(x: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
        if class_weight:  # Keras refuses it beside sample weights.
            classes = np.argmax(y, -1) if y.ndim > 1 and y.shape[-1] > 1 else np.round(y).ravel()
            weights = np.array([class_weight.get(int(c), 1.0) for c in classes], "float32")
        weights = weighted(weights, draws(seed, member, _size(x)))
        return x, y, keras.tree.map_structure(ops.convert_to_numpy, weights)

    return _changed(arguments, attach) | {"class_weight": None}


def split(x: Any) -> tuple[Any, Any]:
    """A batch's inputs, and its draws if it has any."""
    return (x[_INPUTS], x[_DRAWS]) if isinstance(x, dict) and _DRAWS in x else (x, None)


def weighted(weights: Any, counts: Any) -> Any:
    """Sample weights of any structure and rank, times one member's draws."""

    def times(weight: Any) -> Any:
        shape = (-1,) + (1,) * (len(weight.shape) - 1)
        return ops.cast(weight, "float32") * ops.reshape(counts, shape)

    return counts if weights is None else keras.tree.map_structure(times, weights)


def _size(x: Any) -> int:
    return len(keras.tree.flatten(x)[0])


def _changed(arguments: dict[str, Any], change: Any) -> dict[str, Any]:
    data = arguments.get("x")
    if isinstance(data, Batches):
        arrays = change(*keras.utils.unpack_x_y_sample_weight(data.arrays))
        packed = keras.utils.pack_x_y_sample_weight(*arrays)
        return arguments | {"x": Batches(packed, data.batch_size, data.seed, data.drop_remainder)}
    if not all(hasattr(leaf, "shape") for leaf in keras.tree.flatten(data)):
        raise ValueError(
            "Bagging needs arrays or `kerasx.data.batches`, since it must know each example again "
            f"in every epoch. Received: x={data!r:.200}"
        )
    arrays = data, arguments.get("y"), arguments.get("sample_weight")
    if arguments.get("validation_split") and arguments.get("validation_data") is None:
        cut = int(_size(data) * (1 - arguments["validation_split"]))  # Where Keras cuts.
        arrays, held_out = (_rows(arrays, rows) for rows in (slice(cut), slice(cut, None)))
        arguments = arguments | {"validation_split": 0.0, "validation_data": held_out}
    return arguments | dict(zip(("x", "y", "sample_weight"), change(*arrays), strict=True))


def _rows(arrays: Any, rows: slice) -> Any:
    return keras.tree.map_structure(lambda array: None if array is None else array[rows], arrays)
