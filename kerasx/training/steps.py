"""How kerasx runs a model's steps, whether it is a `kerasx.Model` or an ensemble's stock member."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras

from kerasx._keras import functions, models
from kerasx._util import _optimizers
from kerasx._util._types import Context, Function, Nested
from kerasx.backends import backend
from kerasx.step import builder


def prepare(model: keras.Model, get_batch: Callable[[], Nested]) -> None:
    """Builds what stock Keras would, without its attempt to average the replicas' batches."""
    backend.check(model, list(_optimizers.optimizers_of(model).values()))
    if backend.builds_before_training(model) and not models.is_ready(model):
        with backend.scope(model):
            models.build(model, get_batch())


def driven(
    model: keras.Model,
    steps: int | None = None,
    asked: Mapping[str, Any] | None = None,
    xla: bool = False,
    **methods: Function,
) -> Context:
    """A context in which a stock model trains and evaluates as a `kerasx.Model` does."""
    return functions.set_aside(
        model,
        "train",
        "test",
        _asked=asked or {},
        _asks_for_xla=xla,
        steps_per_execution=steps or model.steps_per_execution,
        make_train_function=functools.partial(builder.make_train_function, model),
        make_test_function=functools.partial(builder.make_test_function, model),
        **models.build_hooks(prepare, bound_to=model),
        **methods,
    )
