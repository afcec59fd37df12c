"""The one rule for the order of callbacks, and what can be told of a callback from outside."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
from keras.callbacks import CallbackList, CSVLogger, LambdaCallback, ModelCheckpoint, TensorBoard

from kerasx._variables import unique

Callbacks = list[keras.callbacks.Callback]
HOOKS = [name for name in vars(keras.callbacks.Callback) if name.startswith("on_")]
_BATCH_HOOKS = [name for name in vars(keras.callbacks.Callback) if "batch" in name]


class Stage(enum.IntEnum):
    """When a callback is called."""

    WATCH = enum.auto()  # Before anything can change the weights.
    GUARD = enum.auto()  # Before anything can save broken weights.
    WEIGHTS = enum.auto()  # Settles which weights the rest will see.
    MEASURE = enum.auto()  # Adds to the logs.
    LISTED = enum.auto()
    LAST = enum.auto()


class Later(enum.Enum):
    """The order of the actions that are deferred until a hook has run for every callback."""

    LOOK = enum.auto()  # Still sees the weights that earned the epoch's score.
    CHANGE = enum.auto()
    SWAP_BACK = enum.auto()
    REFUSE = enum.auto()  # The last moment at which nothing has been written.
    SAVE = enum.auto()


class Ordered:
    """A callback that says when it is to be called, and how often it must get between batches."""

    _stage = Stage.LISTED
    _watches_batches = False

    def _period(self) -> int | None:
        """The number of batches after which it acts, if it has one."""
        return None


class BringsCallbacks:
    """A callback, model, optimizer or schedule that needs further callbacks in its `fit`."""

    def _brought_callbacks(self) -> Sequence[keras.callbacks.Callback]:
        raise NotImplementedError


class CallbackGroup(keras.callbacks.Callback):
    """Stands in a list for other callbacks, as a `CallbackList` does."""

    callbacks: Callbacks


def flatten(callbacks: Any) -> Iterator[keras.callbacks.Callback]:
    """The callbacks in anything that `fit` takes as `callbacks`, and those that they bring."""
    for callback in keras.tree.flatten(callbacks or []):
        if isinstance(callback, CallbackList | CallbackGroup):
            yield from flatten(callback.callbacks)
        else:
            yield from flatten(
                isinstance(callback, BringsCallbacks) and callback._brought_callbacks()
            )
            yield callback


def arrange(callbacks: Any) -> Callbacks:
    """Sorts by stage. Within a stage the user's order holds, with one exception.

    A kerasx callback moves ahead of the Keras callbacks just before it, so that a checkpoint holds
    this epoch's reduction of the learning rate. It never moves ahead of a user's callback, which
    may supply the metric that it monitors.
    """
    arranged: Callbacks = []
    for callback in unique(flatten(callbacks)):
        place = len(arranged)
        while isinstance(callback, Ordered) and place and is_stock(arranged[place - 1]):
            place -= 1
        arranged.insert(place, callback)
    return sorted(arranged, key=stage)


def stage(callback: keras.callbacks.Callback) -> Stage:
    return callback._stage if isinstance(callback, Ordered) else Stage.LISTED


def is_users(callback: keras.callbacks.Callback) -> bool:
    """Whether the callback runs the user's code, which may do anything."""
    known = type(callback).__module__.startswith(("keras.", "kerasx."))
    return not known or isinstance(callback, LambdaCallback)


def is_stock(callback: keras.callbacks.Callback) -> bool:
    """Whether the callback runs none of the user's code and has no stage, as Keras's own."""
    return not is_users(callback) and not isinstance(callback, Ordered)


def watches_batches(callback: keras.callbacks.Callback) -> bool:
    """Whether the callback would notice several steps being run in one call."""
    if is_users(callback):
        return overrides(callback, _BATCH_HOOKS)
    if isinstance(callback, Ordered):
        return callback._watches_batches
    return any(getattr(callback, name, "epoch") != "epoch" for name in ("save_freq", "update_freq"))


def changes_after_batches(callback: keras.callbacks.Callback) -> bool:
    """Whether the user's code runs after each batch, and so in step with the training."""
    in_step = is_users(callback) and not getattr(callback, "async_safe", False)
    return in_step and overrides(callback, ["on_batch_end", "on_train_batch_end"])


def without_writers(callbacks: Iterable[keras.callbacks.Callback]) -> Callbacks:
    """The callbacks of a worker that is not the chief. Stock ones write wherever they run."""
    return [c for c in callbacks if not isinstance(c, CSVLogger | ModelCheckpoint | TensorBoard)]


def overrides(
    callback: object, hooks: Sequence[str], base: type = keras.callbacks.Callback
) -> bool:
    own = [getattr(getattr(callback, hook), "__func__", None) for hook in hooks]
    return own != [getattr(base, hook) for hook in hooks]
