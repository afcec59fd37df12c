"""Builds a model ahead of its first step, for callbacks that need its weights."""

import inspect

import keras

from kerasx._keras import models
from kerasx._util import _optimizers
from kerasx.backends import backend
from kerasx.data.batching import Reading
from kerasx.data.feed import Feed
from kerasx.loop.arguments import FitArguments


def build(model: keras.Model, feed: Feed | None, arguments: FitArguments, everything: bool) -> None:
    """Makes the weights and optimizer slots. With `everything`, the loss and the metrics too."""
    unbuilt = any(not layer.built for layer in models.all_layers(model)[1:])
    with backend.scope(model):
        if everything or (not model.built and (unbuilt or not model.weights)):
            _build_layers(model, feed, arguments, everything)
        only = list(_optimizers.optimizers_of(model)) == [""]
        if only and not model.optimizer.built and model.trainable_variables:
            model.optimizer.build(model.trainable_variables)


def _build_layers(
    model: keras.Model, feed: Feed | None, arguments: FitArguments, everything: bool
) -> None:
    if feed is None and models.is_ready(model):
        return
    if feed is None and (arguments["x"] is None or inspect.isgenerator(arguments["x"])):
        raise ValueError(
            f"kerasx callbacks need '{model.name}' built before the first step, and a loop of "
            "your own shows them no data. Call `test_on_batch` before `on_train_begin`."
        )
    batch = (feed or Feed(model, arguments, Reading())).shapes()
    try:
        if everything:
            models.build(model, batch)
        else:
            model(keras.utils.unpack_x_y_sample_weight(batch)[0])
    except Exception as error:
        raise ValueError(
            f"kerasx callbacks need the weights of '{model.name}' before the first step, and "
            f"calling it on the data's inputs failed. Build all its layers before `fit`. {error}"
        ) from error
