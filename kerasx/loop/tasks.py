"""Lets keras-hub's tasks take `Batches`. It never imports keras-hub.

A task's `fit`, `evaluate` and `predict` map its preprocessor over the data before Keras's are
called, and refuse a `PyDataset`. So a call with `Batches` goes straight to Keras's, and the entry
maps the preprocessor over the view that it makes. The run then has the user's own data.
"""

import functools
from typing import Any

import keras
import numpy as np

from kerasx._util import _variables
from kerasx._util._types import Arguments, Data, Function, Nested
from kerasx.data.batching import Batches, batches
from kerasx.loop.arguments import FitArguments, named_arguments

_METHODS = ("fit", "evaluate", "predict")
_pipelines: list[type] = []


def is_task(model: keras.Model) -> bool:
    return isinstance(model, tuple(_pipelines))


def with_lists_as_arrays(data: Nested) -> Nested:
    """A task reads a list as examples, where Keras would read it as several inputs."""
    if isinstance(data, tuple):
        return tuple(map(with_lists_as_arrays, data))
    if isinstance(data, dict):
        return {name: with_lists_as_arrays(part) for name, part in data.items()}
    return np.asarray(data) if isinstance(data, list) else data


def preprocessed(model: keras.Model, given: FitArguments, views: Arguments) -> Arguments:
    """`views`, the changed arguments of a call, with what a task's own method would have added."""
    if not (is_task(model) and isinstance(given["x"], Batches)):
        return views
    data = {name: views.get(name, given[name]) for name in ("x", "validation_data")}
    preprocess = model.preprocess_samples
    return views | {name: _mapped(x, preprocess) for name, x in data.items() if x is not None}


def _mapped(data: Data, preprocess: Function) -> Data:
    if isinstance(data, keras.utils.PyDataset):
        return _Preprocessed(data, preprocess)
    if hasattr(data, "element_spec"):  # tf.data
        return data.map(preprocess)
    return data.map(functools.partial(_in_python, preprocess))  # Grain


def _in_python(preprocess: Function, batch: Nested) -> Nested:
    def as_text(array: Any) -> Any:
        return (
            array.tolist() if isinstance(array, np.ndarray) and array.dtype.kind in "OSU" else array
        )

    def as_array(tensor: Any) -> Any:
        return _variables.to_numpy(tensor) if keras.ops.is_tensor(tensor) else tensor

    parts = keras.utils.unpack_x_y_sample_weight(keras.tree.map_structure(as_text, batch))
    return keras.tree.map_structure(as_array, preprocess(*parts))


class _Preprocessed(keras.utils.PyDataset):
    def __init__(self, view: keras.utils.PyDataset, preprocess: Function) -> None:
        super().__init__()
        self._view, self._preprocess = view, preprocess

    def __len__(self) -> int:
        return len(self._view)

    def __getitem__(self, index: int) -> Nested:
        return _in_python(self._preprocess, self._view[index])

    def on_epoch_begin(self) -> None:
        self._view.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._view.on_epoch_end()


def _around(cls: Any, method: Function) -> Function:
    @functools.wraps(method)
    def wrapper(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        given = named_arguments(method, args, kwargs)
        x, validation = given.get("x"), given.get("validation_data")
        if not isinstance(x, Batches):
            if isinstance(validation, Batches):  # Its order plays no part in validation.
                steps = given.pop("validation_steps", None)
                rows = slice(steps * validation.batch_size if steps and steps > 0 else None)
                arrays = keras.tree.map_structure(lambda array: array[rows], validation.arrays)
                given["validation_data"] = arrays
            return method(model, **given)
        is_dataset = isinstance(validation, keras.utils.PyDataset) or hasattr(validation, "map")
        if validation is not None and not is_dataset:
            arrays = tuple(validation) if isinstance(validation, list) else validation
            size = given.pop("validation_batch_size", None) or x.batch_size
            given["validation_data"] = batches(with_lists_as_arrays(arrays), size)
        return getattr(super(cls, model), method.__name__)(**given)

    return wrapper


def _notice(cls: type) -> None:
    """Wraps the methods of `cls` if it is keras-hub's `PipelineModel`, the base of all tasks."""
    defines = vars(cls).keys() >= {"preprocess_samples", *_METHODS}
    if defines and cls.__module__.startswith("keras_hub."):
        _pipelines.append(cls)
        for name in _METHODS:
            setattr(cls, name, _around(cls, vars(cls)[name]))


def watch() -> None:
    """Finds keras-hub's base class, whether it is imported before kerasx or after."""
    earlier = vars(keras.Model).get("__init_subclass__")

    def init_subclass(cls: Any, **kwargs: Any) -> None:
        if earlier is None:
            super(keras.Model, cls).__init_subclass__(**kwargs)
        else:
            earlier.__func__(cls, **kwargs)
        _notice(cls)

    keras.Model.__init_subclass__ = classmethod(init_subclass)
    # Making a task puts Keras's class for graphs of layers between its base and `keras.Model`.
    classes = [keras.Model]
    for cls in classes:
        classes += _variables.without(type.__subclasses__(cls), classes)
        _notice(cls)
