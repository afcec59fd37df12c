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
from kerasx.ensemble import descent, whitening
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
    whole, before = Objective(ensemble, ensemble._combiner.layers), flat(variables)
    layers = [layer for layer in ensemble._combiner.layers if layer.trainable_weights]
    # Former weights may not suit the present members, in ways that rows out of fold cannot show.
    for layer in filter(_is_plain, layers):
        for weight, value in (layer.kernel, 1 / len(ensemble.members)), (_bias(layer), 0.0):
            if weight is not None and weight.trainable:
                _assign([weight], np.full(weight.shape, value))
    if not np.isfinite(first := whole.mean(chunks)):
        _assign(variables, before)
        raise ValueError(f"The combined output has a loss of {first}, so nothing can be learned.")
    # Apart where possible, since in float32 one head's large loss would hide another's.
    share_weights = sum(len(layer.trainable_weights) for layer in layers) > len(variables)
    for group in [layers] if share_weights or whole.joins_heads else [[x] for x in layers]:
        _search(ensemble, group, chunks, iterations)
    return whole.mean(chunks)


def _search(
    ensemble: keras.Model, layers: Sequence[keras.Layer], chunks: Sequence[Chunk], iterations: int
) -> None:
    ways = ensemble._combiner.ways(chunks[0].outputs[0])
    others = [i for i, way in enumerate(ways) if not any(way is layer for layer in layers)]
    objective = Objective(ensemble, layers, others)
    variables = _variables.unique(weight for x in layers for weight in x.trainable_weights)
    counts, start = [math.prod(variable.shape) for variable in variables], flat(variables)
    owners = np.repeat(list(map(id, variables)), counts)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        _assign(variables, point)
        return objective.with_gradient(chunks, variables)

    def first_loss(point: np.ndarray) -> float:
        _assign(variables, point)
        return objective.mean(chunks[:1])

    positive = [isinstance(v.constraint, keras.constraints.NonNeg) for v in variables]
    lowest, blocks = np.repeat(np.where(positive, 0, -np.inf), counts), []
    for head, layer in enumerate(ways):
        if head in others or not _is_plain(layer):
            continue
        kernel, bias = (np.flatnonzero(owners == id(x)) for x in (layer.kernel, _bias(layer)))
        own, negated = np.concatenate([kernel, bias]), start.copy()
        negated[own] *= -1
        if not np.isfinite(first_loss(negated)):
            lowest[own] = 0  # As for rates. No other weights keep all later predictions positive.
        elif len(kernel) == len(ensemble.members) and not any(x.constraint for x in layer.weights):
            blocks.append((own, whitening.axes(ensemble._combiner, chunks, head, len(bias))))
    best = descent.minimize(
        loss_and_gradient, first_loss, start, counts, lowest, blocks, iterations
    )
    _assign(variables, best)


def _is_plain(layer: keras.Layer) -> bool:
    """Whether it is a weighted sum. Another `call` may use its weights in another way."""
    return type(layer).call is Stacking.call


def _bias(layer: Stacking) -> keras.Variable | None:
    return layer.bias if layer.use_bias else None


def _assign(variables: Sequence[keras.Variable], numbers: np.ndarray) -> None:
    ends = np.cumsum([math.prod(variable.shape) for variable in variables])
    for variable, part in zip(variables, np.split(numbers, ends[:-1]), strict=True):
        value = keras.ops.convert_to_tensor(part.reshape(variable.shape), variable.dtype)
        variable.assign(variable.constraint(value) if variable.constraint else value)
