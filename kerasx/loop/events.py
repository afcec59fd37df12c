"""The events that several callbacks share, and those of stock callbacks, which record none."""

import contextlib
import itertools
from collections.abc import Iterator

import keras
from keras.callbacks import EarlyStopping, ModelCheckpoint, ReduceLROnPlateau

from kerasx._util import _variables
from kerasx._util._types import State
from kerasx.loop.run import Run
from kerasx.runs.callbacks import Resumable


def best(run: Run, monitor: str, value: float) -> None:
    """Records that best weights are kept. Callbacks that agree in an epoch share one event."""
    message, step = (
        f"{monitor}={_variables.as_array(value).item():.5g} is the best so far.",
        run.root.count_updates(),
    )
    now = itertools.takewhile(
        lambda e: (e[1], e[2]) == (run.root.epoch, step), reversed(run.events)
    )
    if not any(event[3] == run.named(message) for event in now):
        run.record("best", message)


def rate_changed(run: Run, callback: object, changes: dict[str, tuple[float, float]]) -> None:
    """Records the old and new learning rates, given by the names of their optimizers."""
    has_several = len(run.optimizers()) > 1
    parts = [
        f"{f'of {name} ' * has_several}from {old:.4g} to {new:.4g}"
        for name, (old, new) in changes.items()
    ]
    is_raised = all(new > old for old, new in changes.values())
    kind, verb = ("rate_raised", "raises") if is_raised else ("rate_reduced", "reduces")
    run.record(kind, f"{type(callback).__name__} {verb} the learning rate {', and '.join(parts)}.")


def stopped(run: Run) -> None:
    """Records the stop, if the epoch that has just ended is the last because of one."""
    if not run.model.stop_training:
        return
    # One that waits for a later callback's logs stops outside its own hook.
    stoppers = run.stoppers or [c for c in run.joined if getattr(c, "stopped_epoch", None)]
    if stoppers and isinstance(stoppers[0], Resumable) and stoppers[0]._nested_callbacks():
        run.record("stopped", "Every member has stopped.")
    else:
        name = type(stoppers[0]).__name__ if stoppers else "A callback"
        run.record("stopped", f"{name} stops the training.")


@contextlib.contextmanager
def of_stock(run: Run, callback: keras.callbacks.Callback, logs: State) -> Iterator[None]:
    """A context around a callback's `on_epoch_end`, which records what a stock one does in it."""
    if isinstance(callback, ReduceLROnPlateau):
        old = _rate(callback)
        yield
        if (new := _rate(callback)) != old:
            rate_changed(run, callback, {callback.model.optimizer.name: (old, new)})
    elif _keeps_best(callback):
        before = getattr(callback, "best", None)  # Older Keras makes it in the first epoch.
        yield
        if (value := logs.get(callback.monitor, before)) is not before and value is callback.best:
            best(run, callback.monitor, value)
    else:
        yield


def _rate(callback: keras.callbacks.Callback) -> float:
    return float(_variables.to_numpy(getattr(callback.model.optimizer, "learning_rate", 0.0)))


def _keeps_best(callback: keras.callbacks.Callback) -> bool:
    if isinstance(callback, EarlyStopping):
        return bool(callback.restore_best_weights)
    return isinstance(callback, ModelCheckpoint) and bool(callback.save_best_only)
