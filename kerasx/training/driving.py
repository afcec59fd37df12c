"""How kerasx runs a model's steps, whether it is a `kerasx.Model` or an ensemble's stock member."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasx import _state
from kerasx._patching import patched, together
from kerasx._private import models
from kerasx._private import optimizers as private_optimizers
from kerasx.backends import backend
from kerasx.control.conductor import flatten, without_writers
from kerasx.control.rates import own_rate


def make_train_function(model: keras.Model, force: bool = False) -> None:
    if model.train_function is not None and not force:
        return
    function = backend.make_function(model, training=True)
    accumulating = [
        leaf
        for root in _state.optimizers_of(model).values()
        for leaf in _state.leaves(root).values()
        if leaf.gradient_accumulation_steps
    ]

    def counting_updates(*args: Any) -> Any:
        # Stock optimizers call their schedule with the number of micro-batches.
        with together(map(_rate_by_updates, accumulating)):
            return function(*args)

    model.train_function = counting_updates if accumulating else function


def _rate_by_updates(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    return private_optimizers.with_rate(
        optimizer, lambda: own_rate(optimizer, optimizer.iterations)
    )


def make_test_function(model: keras.Model, force: bool = False) -> None:
    if model.test_function is None or force:
        model.test_function = backend.make_function(model, training=False)


def prepare(model: keras.Model, get_batch: Callable[[], Any]) -> None:
    """Builds what stock Keras would, without its attempt to average the replicas' batches."""
    backend.check(model, list(_state.optimizers_of(model).values()))
    if backend.builds_before_training(model) and not models.is_ready(model):
        with backend.scope(model):
            models.build(model, get_batch())


def for_this_worker(model: keras.Model, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `fit`, with no printing or files except on the chief."""
    private_optimizers.prepare_saving()
    if backend.is_chief(model):
        return arguments
    return arguments | {
        "verbose": 0,
        "callbacks": without_writers(flatten(arguments.get("callbacks"))),
    }


@contextlib.contextmanager
def driven(model: keras.Model) -> Iterator[None]:
    """A context in which a stock model trains and evaluates as a `kerasx.Model` does."""
    with patched(
        model,
        _counts_updates=True,
        train_function=None,
        test_function=None,
        make_train_function=functools.partial(make_train_function, model),
        make_test_function=functools.partial(make_test_function, model),
        **models.build_hooks(prepare, bound_to=model),
    ):
        yield
