"""The calls of `evaluate` that kerasx makes: a fit's validation, and those of callbacks."""

import contextvars
from typing import Any

import keras

from kerasx._keras import fit as private
from kerasx._keras import iterators
from kerasx._util._patching import setting
from kerasx._util._types import Arguments, Data, State
from kerasx.loop.arguments import FitArguments
from kerasx.state.inventory import Inventory

# Marks calls that kerasx makes itself, of models that may have nothing of it in them.
is_by_kerasx = contextvars.ContextVar("is_by_kerasx", default=False)


class Validation:
    """Validates through `model.evaluate`, as Keras does, since a subclass may override that."""

    def __init__(self, model: keras.Model, arguments: FitArguments) -> None:
        self._model, self._arguments, self._iterator = model, arguments, None
        self._data: Arguments = {}
        if (data := arguments["validation_data"]) is not None:
            x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
            size = arguments.validation_batch_size
            self._data = {"x": x, "y": y, "sample_weight": weights, "batch_size": size}

    def logs(self, epoch: int, callbacks: keras.callbacks.CallbackList) -> State:
        """The logs of `epoch`, which are empty if no validation is due."""
        if not (self._data and self._arguments.validates(epoch)):
            return {}
        model, steps = self._model, self._arguments["validation_steps"]
        if self._iterator is None:
            self._iterator = iterators.make(model, **self._data, steps_per_epoch=steps)
        with private.validating(model, self._iterator) as cached:
            how: dict[str, Any] = {"steps": steps, "callbacks": callbacks, "return_dict": True}
            logs = model.evaluate(**self._data, **how, **cached)
        return {f"val_{name}": value for name, value in logs.items()}


def aside(
    model: keras.Model, data: Data, batch_size: int | None = None, steps: int | None = None
) -> Arguments:
    """The logs of `model` on `data`. It leaves no trace in the model's training."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    how = {"batch_size": batch_size, "steps": steps, "verbose": 0, "return_dict": True}
    with Inventory(model).undisturbed(), setting(is_by_kerasx, True):
        return model.evaluate(x, y, sample_weight=weights, **how)
