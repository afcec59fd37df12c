"""Calls the callbacks of a `fit` in an order that is right however they were listed."""

import contextlib
import enum
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
from keras.callbacks import (
    CallbackList,
    CSVLogger,
    LambdaCallback,
    LearningRateScheduler,
    ModelCheckpoint,
    TensorBoard,
)

from kerasx import _state
from kerasx._private import fit as private_fit
from kerasx._private import optimizers as private_optimizers
from kerasx.backends import backend
from kerasx.control.run import Run

Logs = dict[str, Any] | None
_RATE_WRITERS = (LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
_FILE_WRITERS = (CSVLogger, ModelCheckpoint, TensorBoard)


class Stage(enum.IntEnum):
    """When a callback is called. Within a stage the user's order holds."""

    GUARD = enum.auto()  # Before anything can save broken weights.
    WEIGHTS = enum.auto()  # Settles which weights the rest will see.
    MEASURE = enum.auto()  # Adds to the logs.
    LISTED = enum.auto()
    LAST = enum.auto()


def is_stock(callback: keras.callbacks.Callback) -> bool:
    """Whether the callback runs none of the user's code, and so adds no metric to the logs."""
    return type(callback).__module__.startswith("keras.") and not isinstance(
        callback, LambdaCallback
    )


def flatten(callbacks: Any) -> Iterator[keras.callbacks.Callback]:
    """The callbacks in anything that `fit` takes as `callbacks`."""
    for callback in keras.tree.flatten(callbacks or []):
        if isinstance(callback, CallbackList | Conductor):
            yield from flatten(callback.callbacks)
        else:
            yield from flatten(getattr(callback, "_brings", None))
            yield callback


def without_writers(callbacks: Iterable[Any]) -> list[keras.callbacks.Callback]:
    """The callbacks of a worker that is not the chief. Stock ones write wherever they run."""
    return [callback for callback in callbacks if not isinstance(callback, _FILE_WRITERS)]


def arrange(callbacks: Iterable[Any]) -> list[keras.callbacks.Callback]:
    """Sorts by stage, and lets controllers pass the stock callbacks just ahead of them.

    A checkpoint then holds this epoch's cut. They pass nothing else: a user's callback may
    supply the metric that they monitor.
    """
    arranged: list[keras.callbacks.Callback] = []
    for callback in _state.unique(flatten(callbacks)):
        place = len(arranged)
        while hasattr(callback, "_stage") and place and is_stock(arranged[place - 1]):
            place -= 1
        arranged.insert(place, callback)
    return sorted(arranged, key=lambda callback: getattr(callback, "_stage", Stage.LISTED))


class Conductor(keras.callbacks.Callback):
    """Stands in for all callbacks of one model, and opens and closes their `Run`.

    Args:
        callbacks: In the user's order.
        steers: Whether to put the pieces in the model's train function. An ensemble runs its
            members' pieces in its own.
    """

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback], steers: bool = True) -> None:
        super().__init__()
        self.callbacks = arrange(callbacks)
        self.run: Run | None = None
        self._steers = steers
        self._uncut_rates: list[float] = []
        self._calls: list[int] | None = None

    @classmethod
    def take_over(cls) -> None:
        """Becomes the only entry of the callback list that is being given its model."""
        owner = private_fit.list_being_set_up()
        if owner is not None and [type(entry) for entry in owner.callbacks] != [cls]:
            conductor = cls(owner.callbacks)
            owner.callbacks = [conductor]
            conductor.set_model(owner.model)

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        if not backend.is_chief(model):
            self.callbacks = without_writers(self.callbacks)
        for callback in self.callbacks:
            callback.set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        for callback in self.callbacks:
            callback.set_params(params)

    def open(self) -> Run:
        """Starts the run, and lets callbacks undo what they did to the weights after the last."""
        fit = private_fit.Loop.innermost()
        if fit is None or fit.name != "fit":
            raise RuntimeError("kerasx callbacks work only inside `model.fit`.")
        self.run = run = Run(self.model, fit, self.callbacks)
        with self._hook():
            for callback in self.callbacks:
                if hasattr(callback, "_reopen"):
                    callback._reopen()
                if isinstance(callback, TensorBoard):
                    run.cleanup.enter_context(private_fit.keeping_logged_rate(callback))
        return run

    def on_train_begin(self, logs: Logs = None) -> None:
        run = self.open() if self._steers or self.run is None else self.run
        fit = run.fit
        with self._hook():
            for callback in self.callbacks:
                callback.on_train_begin(logs)
            run.gather_steering()
            run.run_deferred()
            if broken := _state.non_finite(self.model):
                raise ValueError(
                    f"'{self.model.name}' cannot train: NaN or infinity in {', '.join(broken)}."
                )
            if run.pieces and self._steers:
                self._calls = self._count_calls()
                run.cleanup.enter_context(
                    run.steering.attached(
                        self.model, lambda: run.is_open and fit.running, self._abort
                    )
                )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        assert self.run is not None
        with self._hook():
            for callback in self.callbacks:
                if isinstance(callback, LearningRateScheduler):
                    self._check_cuts()
                    with self.run.steering.rates.uncut():
                        callback.on_epoch_begin(epoch, logs)
                    self._uncut_rates = self.run.float_rates()
                else:
                    callback.on_epoch_begin(epoch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        run = self.run
        assert run is not None and logs is not None
        with self._hook():
            self._check_steered()
            self._check_cuts()
            rates = run.logged_rates()
            logs.update(rates)
            for callback in self.callbacks:
                end_epoch(callback, epoch, logs, run)
                if isinstance(callback, _RATE_WRITERS):
                    logs.update(rates)  # They log the base, and ignore annealing.
                elif hasattr(callback, "_stage"):
                    self._check_cuts()

    def on_train_end(self, logs: Logs = None) -> None:
        assert self.run is not None
        with self._hook():
            self.run.note_last_weights()
            for callback in self.callbacks:
                callback.on_train_end(logs)
        self.run.close()

    @contextlib.contextmanager
    def _hook(self) -> Iterator[None]:
        try:
            yield
            if self.run is not None:
                self.run.run_deferred()
        except BaseException:
            self._abort()
            raise

    def _abort(self) -> None:
        if self.run is not None and self.run.is_open:
            # On JAX a step that was cut short leaves no weights to read.
            with contextlib.suppress(Exception):
                if self.model is not None and self.run.fit.running:
                    self.run.note_last_weights()
            self.run.close()

    def _count_calls(self) -> list[int]:
        assert self.run is not None
        leaves = self.run.optimizers().values()
        return [int(_state.to_numpy(private_optimizers.calls(leaf))) for leaf in leaves]

    def _check_steered(self) -> None:
        """Notices, after the first epoch, a `train_step` that uses some other optimizer."""
        calls, self._calls = self._calls, None
        if calls is None or calls != self._count_calls():
            return
        parts = _state.all_optimizers(self.model)
        may_skip = any(
            isinstance(o, keras.optimizers.LossScaleOptimizer) or hasattr(o, "names") for o in parts
        )
        if not may_skip:
            raise ValueError(
                f"No optimizer of '{self.model.name}' was applied in a whole epoch, so kerasx's "
                "callbacks have nothing to steer. `train_step` must use `self.optimizer`, or an "
                "optimizer that is kept as an attribute of the model."
            )

    def _check_cuts(self) -> None:
        """Warns if someone has written over a rate that a controller had cut."""
        assert self.run is not None
        before, self._uncut_rates = self._uncut_rates, self.run.float_rates()
        pairs = zip(before, self._uncut_rates, strict=False)
        if len(before) == len(self._uncut_rates) and any(new > old * 1.0001 for old, new in pairs):
            warnings.warn(
                "Another callback has overwritten a learning rate that a kerasx callback had cut. "
                "For cuts to last, give the optimizer a schedule such as "
                "`kerasx.schedules.LinearWarmup`, or use `keras.callbacks.LearningRateScheduler`.",
                stacklevel=2,
            )


def end_epoch(
    callback: keras.callbacks.Callback, epoch: int, logs: dict[str, Any], run: Run
) -> None:
    """Calls `on_epoch_end`, with what the stock loggers need to show the logs well."""
    if isinstance(callback, CSVLogger) and callback.keys is None:
        callback.keys = _csv_columns(logs, run)
    if isinstance(callback, keras.callbacks.ProgbarLogger):
        logs = {name: value for name, value in logs.items() if not name.startswith(run.quiet)}
    callback.on_epoch_end(epoch, logs)


def _csv_columns(logs: dict[str, Any], run: Run) -> list[str]:
    """All columns of a run. CSVLogger alone would drop what the first epoch lacks."""
    names = set(logs) | {name for name in run.occasional if not name.endswith("_")}
    if run.fit["validation_data"] is not None and not any(n.startswith("val_") for n in logs):
        names |= {f"val_{name}" for name in names if not name.startswith(("learning_rate", "val_"))}
    return sorted(names)


def _forward(hook: str) -> Any:
    def forward(self: Conductor, *args: Any, **kwargs: Any) -> None:
        try:
            for callback in self.callbacks:
                getattr(callback, hook)(*args, **kwargs)
        except BaseException:
            self._abort()
            raise

    return forward


for _hook in vars(keras.callbacks.Callback):
    if _hook.startswith("on_") and _hook not in vars(Conductor):
        setattr(Conductor, _hook, _forward(_hook))
