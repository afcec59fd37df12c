"""Trains the layers in `combine` on held-out predictions."""

import math
import warnings
from collections.abc import Sequence

import keras
import numpy as np

from kerasx._util import _variables
from kerasx._util._types import Arguments
from kerasx.backends import backend
from kerasx.data.arrays import DEFAULT_BATCH_SIZE
from kerasx.data.batching import Batches
from kerasx.ensemble import centring, descent
from kerasx.ensemble.held_out import Chunk
from kerasx.ensemble.objective import Objective, flat
from kerasx.ensemble.stacking import Stacking
from kerasx.loop.arguments import with_split_made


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
    whole = Objective(ensemble, ensemble._combiner.layers)
    if not np.isfinite(first := whole.mean(chunks[:1])):
        raise ValueError(f"The combined output has a loss of {first}, so nothing can be learned.")
    # A search for each layer, since in float32 one head's large loss would hide another's.
    layers = [layer for layer in ensemble._combiner.layers if layer.trainable_weights]
    share_weights = sum(len(layer.trainable_weights) for layer in layers) > len(variables)
    for group in [layers] if share_weights else [[layer] for layer in layers]:
        _search(ensemble, group, chunks, iterations)
    return whole.mean(chunks)


def _search(
    ensemble: keras.Model, layers: Sequence[keras.Layer], chunks: Sequence[Chunk], iterations: int
) -> None:
    ways = ensemble._combiner.ways(chunks[0].outputs[0])
    is_own = [any(way is layer for layer in layers) for way in ways]
    objective = Objective(ensemble, layers, [i for i, own in enumerate(is_own) if not own])
    variables = _variables.unique(weight for x in layers for weight in x.trainable_weights)
    counts = [math.prod(variable.shape) for variable in variables]
    means = centring.means(ensemble._combiner, chunks, is_own.index(True), variables)

    def assign(point: np.ndarray) -> None:
        parts = np.split(centring.shifted(point, -means), np.cumsum(counts)[:-1])
        for variable, part in zip(variables, parts, strict=True):
            value = keras.ops.convert_to_tensor(part.reshape(variable.shape), variable.dtype)
            variable.assign(variable.constraint(value) if variable.constraint else value)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        assign(point)
        loss, gradient = objective.with_gradient(chunks, variables)
        return loss, centring.gradient(gradient, means)

    def first_loss(point: np.ndarray) -> float:
        assign(point)
        return objective.mean(chunks[:1])

    positive = [isinstance(v.constraint, keras.constraints.NonNeg) for v in variables]
    lowest = np.repeat(np.where(positive, 0, -np.inf), counts)
    start = centring.shifted(flat(variables), means)
    assign(descent.minimize(loss_and_gradient, first_loss, start, counts, lowest, iterations))
