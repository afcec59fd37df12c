"""The one rule for the order of callbacks, and what can be told of a callback from outside."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
from keras.callbacks import (
    CallbackList,
    CSVLogger,
    LambdaCallback,
    ModelCheckpoint,
    ProgbarLogger,
    TensorBoard,
)

from kerasx._keras import fit as private
from kerasx._util._types import Function
from kerasx._util._variables import overlap
from kerasx.backends.base import StepHook

Callbacks = list[keras.callbacks.Callback]
HOOKS = [name for name in vars(keras.callbacks.Callback) if name.startswith("on_")]
BATCH_HOOKS = {
    "train": ["on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"],
    "test": ["on_test_batch_begin", "on_test_batch_end"],
}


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
    """A callback that says when it is to be called, and whether it must see every batch."""

    _stage = Stage.LISTED
    _watches_batches = False


class Participant(Ordered):
    """What a run needs of a kerasx callback.

    The loop calls the methods about steps only after `Run.act_between_steps`.
    """

    _hooks: Sequence[StepHook] = ()

    def _is_bound(self) -> bool:
        """False once the model has been compiled again, or trains other weights."""
        raise NotImplementedError

    def _rebind(self) -> None:
        """Makes its hooks for the model as it is now."""
        raise NotImplementedError

    def _period(self) -> int | None:
        """A call of the train function is to end at each multiple of so many batches."""
        return None

    def _begin_steps(self) -> None:
        """Acts after all callbacks have had `on_epoch_begin`, before any data is read."""

    def _around_calls(self, train: Function) -> Function:
        """The function that the loop is to call with each `Portion`, in place of `train`."""
        return train

    def _between_steps(self) -> None:
        """Acts before an epoch's first call of the train function, and after each."""

    def _after_last_step(self) -> None:
        """Acts while the state is still that of the epoch's last step."""

    def _end_steps(self) -> None:
        """Acts when an epoch's training is over, before validation."""

    def _check_before_saving(self) -> None:
        """Raises if no checkpoint should be written at this point inside an epoch."""

    def _mends_weights(self) -> bool:
        """Whether it is going to roll back steps that have left NaN or infinity in the weights."""
        return False


class BringsCallbacks:
    """A callback, model, optimizer or schedule that needs further callbacks in its `fit`."""

    def _brought_callbacks(self) -> Sequence[keras.callbacks.Callback]:
        raise NotImplementedError


class CallbackGroup(keras.callbacks.Callback):
    """Stands in a list for other callbacks, as a `CallbackList` does."""

    callbacks: Callbacks


def flatten(callbacks: Any) -> Callbacks:
    """The callbacks in anything that `fit` takes as `callbacks`, after those that they bring.

    As in Keras, a callback that is listed twice is there twice, unless it is one of kerasx's.
    """
    listed, found = list(_listed(callbacks)), Callbacks()
    for callback in listed:
        brought = callback._brought_callbacks() if isinstance(callback, BringsCallbacks) else []
        found += [other for other in flatten(brought) if not overlap([other], [*listed, *found])]
        if not (isinstance(callback, Ordered) and overlap([callback], found)):
            found.append(callback)
    return found


def _listed(callbacks: Any) -> Iterator[keras.callbacks.Callback]:
    for callback in keras.tree.flatten(callbacks or []):
        if isinstance(callback, CallbackList | CallbackGroup):
            yield from _listed(callback.callbacks)
        else:
            yield callback


def arrange(callbacks: Any) -> Callbacks:
    """Sorts by stage. Within a stage the user's order holds, with one exception.

    A kerasx callback moves ahead of the Keras callbacks just before it, so that a checkpoint holds
    this epoch's reduction of the learning rate. It never moves ahead of a user's callback, which
    may supply the metric that it monitors.
    """
    arranged: Callbacks = []
    for callback in flatten(callbacks):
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


def watches_batches(callback: keras.callbacks.Callback, kind: str) -> bool:
    """Whether the callback would notice several "train" or "test" steps being run in one call."""
    if not overrides(callback, BATCH_HOOKS[kind]):
        return False
    if is_users(callback):
        return True
    if isinstance(callback, Ordered):
        return callback._watches_batches
    if isinstance(callback, TensorBoard):
        return callback.update_freq != "epoch" or private.profiles(callback)
    return not isinstance(callback, ProgbarLogger) and getattr(callback, "save_freq", 1) != "epoch"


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
