"""Bagging as sample weights: an example counts as often as a member's resample drew it.

That lets all members share one pass over the data.
"""

import keras
import numpy as np
from keras import ops

from kerasx._util._types import Arguments, Function, Nested, Tensor
from kerasx.data.arrays import class_weights, to_arrays
from kerasx.data.batching import Batches
from kerasx.loop.arguments import with_split_made

_INPUTS, _DRAWS = "bagged_inputs", "bagged_draws"


def draws(seed: int, member: int, size: int) -> np.ndarray:
    """How often each of `size` examples is in the member's resample."""
    generator = np.random.RandomState(np.random.MT19937([seed, member]))
    return np.bincount(generator.randint(size, size=size), minlength=size).astype("float32")


def for_all(arguments: Arguments, seed: int, count: int) -> Arguments:
    """The arguments of `fit`, with every member's draws packed into the inputs."""

    def attach(x: Nested, y: Nested, weights: Nested) -> tuple[Nested, Nested, Nested]:
        counts = np.stack([draws(seed, member, _size(x)) for member in range(count)], axis=1)
        return {_INPUTS: x, _DRAWS: counts}, y, weights

    return _changed(arguments, attach)


def for_one(arguments: Arguments, seed: int, member: int) -> Arguments:
    """The arguments of `fit`, with one member's draws in the sample weights."""
    class_weight = arguments.get("class_weight")

    def attach(x: Nested, y: Nested, weights: Nested) -> tuple[Nested, Nested, Nested]:
        if class_weight:  # Keras refuses it beside sample weights.
            weights = class_weights(to_arrays(y), class_weight)
        weights = None if weights is None else to_arrays(weights)
        return x, y, weighted(weights, draws(seed, member, _size(x)))

    return _changed(arguments, attach) | {"class_weight": None}


def split(x: Nested) -> tuple[Nested, Nested]:
    """A batch's inputs, and its draws if it has any."""
    return (x[_INPUTS], x[_DRAWS]) if isinstance(x, dict) and _DRAWS in x else (x, None)


def weighted(weights: Nested, counts: Tensor) -> Nested:
    """Sample weights of any structure and rank, times `counts` along their first axes."""

    def times(weight: Tensor) -> Tensor:
        shape = (-1, *counts.shape[1:]) + (1,) * (len(weight.shape) - len(counts.shape))
        if isinstance(counts, np.ndarray) and isinstance(weight, np.ndarray):
            return weight.astype("float32") * counts.reshape(shape)
        return ops.cast(weight, "float32") * ops.reshape(counts, shape)

    return counts if weights is None else keras.tree.map_structure(times, weights)


def _size(x: Nested) -> int:
    return len(keras.tree.flatten(x)[0])


def _changed(arguments: Arguments, change: Function) -> Arguments:
    data = arguments.get("x")
    if isinstance(data, Batches):
        arrays = change(*keras.utils.unpack_x_y_sample_weight(data.arrays))
        packed = keras.utils.pack_x_y_sample_weight(*arrays)
        same = data.batch_size, data.seed, data.drop_remainder, data.shuffle
        return arguments | {"x": Batches(packed, *same)}
    arguments, names = with_split_made(arguments), ("x", "y", "sample_weight")
    return arguments | dict(zip(names, change(*map(arguments.get, names)), strict=True))
