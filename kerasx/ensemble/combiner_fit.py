"""Trains the layers in `combine` on held-out predictions."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasx._keras import models
from kerasx._util import _variables
from kerasx._util._types import Arguments, Tensor
from kerasx.backends import backend
from kerasx.data.arrays import DEFAULT_BATCH_SIZE
from kerasx.data.batching import Batches
from kerasx.ensemble import descent
from kerasx.ensemble.centring import Centring
from kerasx.ensemble.held_out import Chunk, tensors
from kerasx.ensemble.stacking import Stacking
from kerasx.loop.arguments import with_split_made
from kerasx.training import losses


class _Objective(keras.Model):
    """Holds the combining layers alone, so that its loss has their penalties and no member's."""

    def __init__(self, ensemble: keras.Model) -> None:
        super().__init__()
        self.parts = list(ensemble._combiner.layers)
        if hasattr(ensemble, "output_names"):
            self.output_names = ensemble.output_names
        given = models.compile_arguments(_loss_holder(ensemble))
        self.compile(None, given["loss"], given["loss_weights"], jit_compile=False)
        losses.share_between_replicas(self)
        losses.weigh_whole_examples(self)


def check_held_out(ensemble: keras.Model, arguments: Arguments) -> None:
    """Refuses a fit after which the combiner could only learn from what the members have seen."""
    layers = [layer for layer in ensemble._combiner.layers if layer.trainable]
    will_learn = trainable_weights(ensemble) or any(isinstance(x, Stacking) for x in layers)
    validates = arguments.get("validation_data") is not None or arguments.get("validation_split")
    if will_learn and not (ensemble._folds or validates):
        raise ValueError(
            "`combine` has weights, but this fit holds no examples out to train them on. Give "
            "`validation_data` or `validation_split`, or make the ensemble with `folds`."
        )


def after_training(ensemble: keras.Model, arguments: Arguments) -> None:
    """Trains the combiner, if it has weights, on the best data that a `fit` was given."""
    if not trainable_weights(ensemble):
        return
    check_held_out(ensemble, arguments)  # A layer may have made its weights since.
    arguments = with_split_made(arguments)
    data, steps = tuple(map(arguments.get, ("x", "y", "sample_weight"))), None
    if not ensemble._folds:
        data = keras.utils.unpack_x_y_sample_weight(arguments["validation_data"])
        steps = arguments.get("validation_steps")
    own_size = data[0].batch_size if isinstance(data[0], Batches) else DEFAULT_BATCH_SIZE
    size = arguments.get("validation_batch_size") or arguments.get("batch_size") or own_size
    try:
        by_class = arguments.get("class_weight")
        ensemble.fit_combiner(*data, class_weight=by_class, batch_size=size, steps=steps)
    except ValueError as error:  # The trained members matter more, and are yet to be saved.
        warnings.warn(f"`combine` is not trained. {error}", stacklevel=3)


def trainable_weights(ensemble: keras.Model) -> list[keras.Variable]:
    layers = ensemble._combiner.layers
    return _variables.unique(weight for layer in layers for weight in layer.trainable_weights)


def minimize(ensemble: keras.Model, chunks: Sequence[Chunk], iterations: int) -> float:
    """Leaves the combiner's weights at the least loss that was found, and returns that."""
    with backend.scope(ensemble):
        ensemble._combiner(chunks[0].masked_outputs())  # Builds the layers.
    if not (variables := trainable_weights(ensemble)):
        raise ValueError("`combine` has no trainable weights. Unfreeze its layers.")
    objective, sizes = _Objective(ensemble), [len(keras.tree.flatten(c.y)[0]) for c in chunks]
    counts = [math.prod(variable.shape) for variable in variables]
    centring = Centring(
        ensemble._combiner.layers, variables, lambda: ensemble._combiner(chunks[0].masked_outputs())
    )

    def assign(point: np.ndarray) -> None:
        parts = np.split(centring.weights(point), np.cumsum(counts)[:-1])
        for variable, part in zip(variables, parts, strict=True):
            value = keras.ops.convert_to_tensor(part.reshape(variable.shape), variable.dtype)
            variable.assign(variable.constraint(value) if variable.constraint else value)

    def loss_of(chunk: Chunk) -> tuple[list[Tensor], Tensor]:
        combined = ensemble._combiner(chunk.masked_outputs(), as_members=True)
        loss = objective.compute_loss(None, tensors(chunk.y), combined, tensors(chunk.weights))
        return [loss], loss

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        assign(point)
        total, gradient = 0.0, np.zeros_like(point)
        for chunk, size in zip(chunks, sizes, strict=True):
            (grads,), loss = backend.gradients(objective, lambda c=chunk: loss_of(c), [variables])
            pairs = zip(grads, variables, strict=True)
            gradient += size * _flat([np.zeros(v.shape) if g is None else g for g, v in pairs])
            total += size * float(_variables.to_numpy(loss))
        return total / sum(sizes), centring.gradient(gradient / sum(sizes))

    def first_loss(point: np.ndarray) -> float:
        assign(point)
        return float(_variables.to_numpy(loss_of(chunks[0])[1]))

    positive = [isinstance(v.constraint, keras.constraints.NonNeg) for v in variables]
    lowest = np.repeat(np.where(positive, 0, -np.inf), counts)
    if not np.isfinite(first := first_loss(point := centring.point(_flat(variables)))):
        raise ValueError(f"The combined output has a loss of {first}, so nothing can be learned.")
    point = descent.minimize(loss_and_gradient, first_loss, point, counts, lowest, iterations)
    return loss_and_gradient(point)[0]


def _loss_holder(ensemble: keras.Model) -> keras.Model:
    for model in (ensemble, *ensemble.members):
        if models.compile_arguments(model).get("loss") is not None:
            return model
    raise ValueError("Training `combine` needs a loss. Give one to the ensemble's `compile`.")


def _flat(values: Sequence[Any]) -> np.ndarray:
    return np.concatenate([_variables.to_numpy(x).astype("float64").ravel() for x in values])
