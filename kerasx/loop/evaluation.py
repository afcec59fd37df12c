"""The calls of `evaluate` that kerasx makes: a fit's validation, and those of callbacks."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Any

import keras

from kerasx._keras import fit as private
from kerasx._keras import iterators
from kerasx._keras.functions import takes_any_count
from kerasx._util._patching import setting
from kerasx._util._types import Arguments, Data, State
from kerasx.backends import backend
from kerasx.loop import pace
from kerasx.loop.arguments import FitArguments
from kerasx.state.inventory import Inventory
from kerasx.step import builder

# Marks calls that kerasx makes itself, of models that may have nothing of it in them.
is_by_kerasx = contextvars.ContextVar("is_by_kerasx", default=False)
# For each epoch iterator, so that a validation goes on at the pace of the last.
_paces = weakref.WeakKeyDictionary[Any, pace.Pace]()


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


@contextlib.contextmanager
def paced(model: keras.Model, given: FitArguments, data: Data) -> Iterator[Arguments]:
    """Yields the arguments by which `evaluate` runs many steps in a call, if nothing would tell."""
    is_free = model.steps_per_execution == 1 and pace.is_unwatched(
        model, given["callbacks"], "test"
    )
    if not (backend.loops and is_free and pace.may_read_ahead(data)):
        yield {}
        return
    if (iterator := private.validated(model, given)) is None:
        own = {name: given[name] for name in ("x", "y", "sample_weight", "batch_size")}
        iterator = iterators.make(model, **own, steps_per_epoch=given["steps"])
    with builder.looping_tests(model), private.validating(model, _Paced(model, iterator)) as how:
        yield how


class _Paced:
    """Stands for Keras's epoch iterator, and joins its steps into portions."""

    def __init__(self, model: keras.Model, iterator: Any) -> None:
        self._model, self._iterator = model, iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        model, iterator = self._model, self._iterator
        steps = iter(iterator)
        if not takes_any_count(model.test_function):
            yield from steps
            return
        own = _paces.setdefault(iterator, pace.Pace(backend.workers(model)))
        length, source = iterator.num_batches or 0, None
        for first, *last, batches in steps:
            if source is None:
                source = backend.source_of_steps(model, iterator, batches)
            count = min(own.steps, length - first) if length > first else own.steps
            count = 1 if model.stop_evaluating else count  # As in Keras, one step still runs.
            portion = backend.portion(source, count, 1, is_paced=True)
            with own.timing(count):
                yield first, *[first + count - 1 for _ in last], portion
            portion.raise_if_failed()
            for _ in range((portion.taken or 1) - 1):
                next(steps, None)
