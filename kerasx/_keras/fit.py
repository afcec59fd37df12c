"""Intercepting Keras's methods, and the parts of its `fit` that kerasx's loop borrows."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import keras

from kerasx._keras.guard import changed, module, read
from kerasx._util._patching import patched
from kerasx._util._types import Arguments, Data, Function

# Keras builds a model ahead of the first step in one of these, by backend and version.
BUILD_METHODS = ("_maybe_symbolic_build", "_symbolic_build")
# TensorBoard's step counters, and ModelCheckpoint's count of batches towards its `save_freq`.
_COUNTER = re.compile("_(global_.*_batch|batches_seen.*|last_batch_seen)")


def intercept(cls: type, name: str, around: Function) -> None:
    """Replaces the method `cls.name` by `around(method, *args, **kwargs)`, for good.

    Keras wraps its methods in a traceback filter. Going inside that filter also reaches a method
    that was bound earlier, and lets others patch and unpatch the class whenever they like. So
    kerasx is the innermost wrapper. Where there is no such filter, it wraps the class's method.
    """

    def wrap(method: Function) -> Function:
        return functools.wraps(method)(lambda *args, **kwargs: around(method, *args, **kwargs))

    inherited = getattr(super(cls, cls), name, None)
    for cell in getattr(inherited, "__closure__", None) or ():
        if cell.cell_contents is getattr(inherited, "__wrapped__", cell):
            cell.cell_contents = wrap(cell.cell_contents)
            return
    setattr(cls, name, wrap(getattr(cls, name)))


def build(model: keras.Model, **data: Any) -> None:
    """Builds what Keras builds before the first step, from an `iterator` or a `data_batch`."""
    methods = [getattr(model, name) for name in BUILD_METHODS if hasattr(model, name)]
    if not methods:
        raise changed("build a model before it trains", f"it has no {BUILD_METHODS[-1]}")
    methods[0](**data)


def split(arrays: tuple[Data, ...], fraction: float) -> tuple[tuple[Data, ...], tuple[Data, ...]]:
    """The arrays for training and for validation, as `validation_split` divides them."""
    feature = "hold out a `validation_split`"
    slicing = module("keras.src.trainers.data_adapters.array_slicing", feature)
    training, held_out = read(slicing, "train_validation_split", feature)(arrays, fraction)
    return training, held_out


@contextlib.contextmanager
def validating(model: keras.Model, iterator: Any) -> Iterator[Arguments]:
    """Yields the arguments by which `evaluate` reads from an epoch iterator, and makes none.

    One iterator for all epochs lets a generator, or `validation_steps`, go on where it stopped.
    """
    with patched(model, _eval_epoch_iterator=iterator):
        yield {"_use_cached_eval_dataset": True}


def validated(model: keras.Model, arguments: Arguments) -> Any:
    """The epoch iterator that a call of `evaluate` is told to read from, or None."""
    is_told = arguments.get("_use_cached_eval_dataset")
    return read(model, "_eval_epoch_iterator", "validate") if is_told else None


def restored_epoch(model: keras.Model) -> int:
    """The epoch at which `BackupAndRestore` has this fit begin, or 0."""
    return int(read(model, "_initial_epoch", "follow BackupAndRestore") or 0)


def counters(callback: keras.callbacks.Callback) -> dict[str, int]:
    """The batch counters of a Keras callback, which would restart from 0 unless restored."""
    own = vars(callback).items()
    return {name: value for name, value in own if type(value) is int and _COUNTER.fullmatch(name)}


def flush_summaries(board: keras.callbacks.Callback) -> None:
    """Writes out what a `TensorBoard` holds. tensorboardX may still have its last points queued."""
    for writer in read(board, "_writers", "keep TensorBoard's summaries").values():
        writer.flush()


def profiles(board: keras.callbacks.TensorBoard) -> bool:
    """Whether it was given a `profile_batch`. If that cannot be told, it may have been."""
    return bool(vars(board).get("_should_trace", True))
