"""Compiled losses that come out the same however a batch is split between replicas."""

from collections.abc import Callable

import keras

from kerasx._keras import losses
from kerasx._types import Function, Nested, Tensor
from kerasx.backends import backend


def examples_in(batch: Nested) -> Tensor:
    """The number of examples in a batch, or in this replica's part of it."""
    return keras.ops.shape(next(x for x in keras.tree.flatten(batch) if x is not None))[0]


def share_between_replicas(model: keras.Model) -> None:
    """Wraps the losses that `model` has just been compiled with."""
    losses.wrap(model, _shared)


def _shared(loss: keras.Loss, track: Callable[..., None] | None) -> Function:
    def shared(y_true: Tensor, y_pred: Tensor, sample_weight: Nested = None) -> Tensor:
        value = loss(y_true, y_pred, sample_weight)
        value = backend.rescaled_loss(loss, value, y_true, y_pred, sample_weight)
        if track is not None:
            # Keras weights by the static batch size, which is unknown when batches vary.
            track(keras.ops.stop_gradient(value), sample_weight=examples_in(y_pred))
        return value

    return shared
