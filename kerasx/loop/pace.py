"""How many steps one call of a train or test function runs, where the user leaves that open.

Only speed may depend on it, since it follows the clock.

Whatever must act at a certain step asks for a period, or sees every batch. A function gets more
than one step only if it `takes_any_count`. The backends make such a function by a loop around the
trace of Keras's single step, which keeps its rounding: see `jax/looping.py`,
`tensorflow/stretches.py` and, for trainers, `tensorflow/chunks.py`.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import keras

from kerasx._keras import pipelines
from kerasx._util._types import Data
from kerasx.backends import backend
from kerasx.backends.cluster import Workers
from kerasx.backends.portion import MOST_STEPS
from kerasx.data import sources
from kerasx.loop import order

# A call should last so long that its own cost vanishes, and so short that a signal acts soon.
_SHORT, _LONG = 0.05, 0.2


class Pace:
    """Doubles the steps of a call while calls are short, and cuts them when one is long."""

    def __init__(self, workers: Workers) -> None:
        self.steps, self._workers = 1, workers

    @contextlib.contextmanager
    def timing(self, steps: int) -> Iterator[None]:
        """A context around a call of `steps` steps. All workers must enter it."""
        start = time.perf_counter()
        yield
        seconds, wanted = time.perf_counter() - start, self.steps
        if seconds > _LONG:
            wanted = max(int(steps * _SHORT / seconds), 1)
        elif seconds < _SHORT and steps == self.steps:
            # No faster, since a device may still be working on the last steps.
            wanted = min(2 * steps, MOST_STEPS)
        self.steps = min(self._workers.numbers(wanted))


def is_unwatched(model: keras.Model, callbacks: Any, kind: str) -> bool:
    """Whether no callback would notice several "train" or "test" steps in one call.

    All workers must call it, since the chief may have callbacks that the others lack.
    """
    is_watched = isinstance(callbacks, keras.callbacks.CallbackList) and order.overrides(
        callbacks, order.BATCH_HOOKS[kind], keras.callbacks.CallbackList
    )
    is_watched |= any(order.watches_batches(each, kind) for each in order.flatten(callbacks))
    if backend.distributes_data(model):  # Other workers never have a pace.
        return not any(backend.workers(model).numbers(is_watched))
    return not is_watched


def may_read_ahead(data: Data, may_hang: bool = False) -> bool:
    """Whether the batches of a call can be read before its first step, and nothing tells.

    A user's Python loader may look at the model, unless the backend reads ahead of it in any case.
    With `may_hang`, a run must not lose the batches that came before one that never comes.
    """
    if not sources.is_loader(data) or (backend.reads_ahead() and not may_hang):
        return True
    if not isinstance(source := sources.of_data(data), sources.Pipeline):
        return False
    return not pipelines.inspect(source.data).calls_python
