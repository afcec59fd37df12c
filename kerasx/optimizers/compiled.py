"""Tells an optimizer the model that is compiled with it. Keras gives it only variables."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras

from kerasx._keras.fit import intercept
from kerasx._util import _optimizers
from kerasx._util._types import Function


class KnowsModel:
    """An optimizer that needs the model's layers. Its constructor calls `watch_compile`."""

    _model: Callable[[], keras.Model | None] = staticmethod(lambda: None)

    def _follow(self, model: keras.Model) -> None:
        # Out of sight of Keras, which would track and save the model.
        self._model = functools.partial(weakref.ref(model))


@functools.cache
def watch_compile() -> None:
    """Wraps `compile`, once. A program without such an optimizer keeps Keras's own."""

    def compile(method: Function, model: keras.Model, *args: Any, **kwargs: Any) -> None:
        method(model, *args, **kwargs)
        for part in _optimizers.all_optimizers(model):
            if isinstance(part, KnowsModel):
                part._follow(model)

    intercept(keras.Model, "compile", compile)
