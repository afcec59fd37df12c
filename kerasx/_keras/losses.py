"""The inside of a model's compiled loss, to weight each output's loss and to train on replicas."""

import functools
from typing import Any

import keras

from kerasx._keras.guard import changed, module, read
from kerasx._util._patching import patched
from kerasx._util._types import Context, Function, Tensor

_FEATURE = "weight the loss of each output"


def compiled(model: keras.Model) -> keras.Loss | None:
    """The loss given to `compile`, with no regularizers."""
    return read(model, "_compile_loss", _FEATURE)


def wrap(model: keras.Model, wrapper: Function) -> None:
    """Replaces each compiled loss by `wrapper(loss, track)`, whenever Keras comes to build them.

    `track(value, sample_weight)` updates that output's logged loss, which is left to `wrapper`.
    """
    loss = compiled(model)
    if loss is not None and "build" not in vars(loss):  # `compile` with no loss keeps the old one.
        _check(loss)
        _wrap(loss, wrapper)


def names(model: keras.Model) -> list[str]:
    """The names of the outputs that have a loss, once that is built."""
    if (loss := compiled(model)) is None:
        return []
    _check(loss)
    return [entry.name for entry in _entries(loss) or []]


def with_weight(loss: keras.Loss, index: int, weight: Tensor) -> Context:
    """A context in which the part of a compiled loss at `index` has `weight`."""
    entries = list(_entries(loss))
    entries[index] = entries[index]._replace(loss_weights=weight)
    return patched(loss, _flat_losses=entries)


def around_parts(loss: keras.Loss, around: Function) -> Context:
    """A context in which each part of a built loss is `around(part, y_true, y_pred, ...)`."""
    entries = [e._replace(loss=functools.partial(around, e.loss)) for e in _entries(loss)]
    return patched(loss, _flat_losses=entries)


def unscaled() -> Context:
    """A context in which Keras does not divide losses by the number of replicas."""
    return patched(
        module("keras.src.losses.loss", "train on several replicas"),
        scale_loss_for_distribution=lambda loss: loss,
        unscale_loss_for_distribution=lambda loss: loss,
    )


def without_replica_scaling(loss: Tensor) -> Tensor:
    """A loss as it is logged. On TensorFlow's replicas, Keras has divided it by their number."""
    scaling = module("keras.src.losses.loss", "train on several replicas")
    return read(scaling, "unscale_loss_for_distribution", "train on several replicas")(loss)


def _entries(loss: keras.Loss) -> list[Any]:
    return read(loss, "_flat_losses", _FEATURE)


def _wrap(loss: keras.Loss, wrapper: Function) -> None:
    build = loss.build

    def build_and_wrap(*args: Any) -> None:
        build(*args)
        entries = _entries(loss)
        for index, metric in enumerate(loss.metrics or [None] * len(entries)):
            track = metric and metric.update_state
            if metric:
                vars(metric)["update_state"] = lambda *args, **kwargs: None
            entries[index] = entries[index]._replace(loss=wrapper(entries[index].loss, track))

    loss.build = build_and_wrap


def _check(loss: keras.Loss) -> None:
    """Raises unless Keras computes the loss from the entries that kerasx puts in its list."""
    probe, one = type(loss)("mse"), keras.ops.ones((1, 1))
    _wrap(probe, lambda *_: lambda *_: 2.0)
    probe(one, one)
    with with_weight(probe, 0, 3.0):
        if float(probe(one, one)) != 6:
            raise changed(_FEATURE, "it ignores a change to its list of losses")
