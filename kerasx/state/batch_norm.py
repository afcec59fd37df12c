"""Recomputes BatchNorm statistics for the weights that are now in the model."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasx._keras import models
from kerasx._util import _checks, _variables
from kerasx._util._patching import patched, together
from kerasx._util._types import Data, Nested
from kerasx.state.inventory import Inventory

_BATCH_SIZE = 256


def check_data(name: str, data: Data) -> Any:
    """Refuses data that one pass would use up, or that has no end."""
    endless = hasattr(data, "cardinality") and int(data.cardinality()) == -1
    if isinstance(data, Iterator | str) or endless or not hasattr(data, "__iter__"):
        _checks.refuse(name, "arrays, or a finite dataset that can be read more than once", data)
    return data


def check_fits(name: str, model: keras.Layer, data: Data) -> None:
    """Refuses data that the model cannot be called on."""
    try:
        with Inventory(model).undisturbed(), keras.StatelessScope():
            models.call(model, next(_inputs(data)), training=False)
    except Exception as error:
        raise ValueError(f"`{name}` must hold inputs of '{model.name}': {error!r}") from error


def recompute(model: keras.Model, data: Data) -> None:
    """Sets each trainable BatchNorm layer's statistics to those of one pass over `data`.

    Args:
        model: It is called in training mode, but nothing else in it changes.
        data: Inputs as arrays, `(x, y)`, or a dataset of batches as `fit` takes.
    """
    layers = [
        layer
        for layer in models.all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]
    if layers:
        with Inventory(model).undisturbed():
            _recompute(model, layers, data)


def _recompute(model: keras.Model, layers: list[keras.Layer], data: Data) -> None:
    total, sums = 0, [np.zeros((2, *layer.moving_mean.shape)) for layer in layers]
    for x in _inputs(data):
        size = keras.tree.flatten(x)[0].shape[0]
        # With no momentum a layer assigns the batch's own moments, and the scope catches them.
        with together(patched(layer, momentum=0.0) for layer in layers), keras.StatelessScope():
            models.call(model, x, training=True)
            for layer, moments in zip(layers, sums, strict=True):
                mean = _variables.to_numpy(layer.moving_mean).astype(float)
                moments += size * np.stack(
                    [mean, _variables.to_numpy(layer.moving_variance) + mean**2]
                )
        total += size
    if not total:
        raise ValueError("The data for BatchNorm statistics holds no examples.")
    for layer, moments in zip(layers, sums, strict=True):
        mean, square = moments / total
        layer.moving_mean.assign(mean.astype("float32"))
        layer.moving_variance.assign(np.maximum(square - mean**2, 0).astype("float32"))


def _inputs(data: Data) -> Iterator[Nested]:
    def inputs(batch: Nested) -> Nested:
        return batch[0] if isinstance(batch, tuple) else batch

    if not all(hasattr(leaf, "shape") for leaf in keras.tree.flatten(data)):
        yield from map(inputs, data)
        return
    x = inputs(data)
    count = -(-len(keras.tree.flatten(x)[0]) // _BATCH_SIZE)
    for start in range(count):
        rows = slice(start, None, count)  # Strided, since the examples may be sorted by class.
        yield keras.tree.map_structure(lambda array, rows=rows: array[rows], x)
