"""Passes the hooks of a `CallbackList` on to its callbacks, in the right order."""

import contextlib
import contextvars
from typing import Any

import keras
from keras.callbacks import CSVLogger, LearningRateScheduler, TensorBoard

from kerasx._keras import guard
from kerasx._keras.optimizers import with_rate
from kerasx._util import _variables
from kerasx._util._patching import together
from kerasx._util._types import Arguments, Function, Logs, State
from kerasx.backends import backend
from kerasx.loop import events, rate_log, updates
from kerasx.loop.callback import Callback
from kerasx.loop.ema import Swap, with_exact_swaps
from kerasx.loop.order import HOOKS, CallbackGroup, Later, arrange, flatten, without_writers
from kerasx.loop.run import Run
from kerasx.loop.tables import Table
from kerasx.runs.callbacks import CallbackStates, Counters

_OPEN_FILES = (CSVLogger, TensorBoard)
_RATE_WRITERS = (LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
# The model and arguments of a `fit` that Keras's loop runs. A callback may hide one of kerasx's.
stock_fit = contextvars.ContextVar[tuple[object, Arguments]]("stock_fit", default=(None, {}))


class Dispatcher(CallbackGroup):
    """The only entry of a `CallbackList` that has a kerasx callback in it.

    It serves kerasx's loop, and also a user's own, for which it opens and closes the run.
    """

    _check: updates.SteeringCheck
    _rates: rate_log.RateLog

    def __init__(self, callbacks: Any, model: keras.Model | None = None) -> None:
        """Give `model` if the callbacks have it already."""
        super().__init__()
        super().set_model(model)
        self.callbacks = arrange(with_exact_swaps(flatten(callbacks)))
        self.run: Run | None = None
        self._tables: dict[CSVLogger, Table] = {}
        self._waiting: list[TensorBoard] = []
        self._in_epoch = False

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        if not backend.workers(model).is_chief:
            self.callbacks = without_writers(self.callbacks)
        # TensorBoard writes as soon as it has a model, so in a fit it waits for the checks.
        in_fit = (run := Run.of(model)) is not None and run.is_fit and not run.started
        self._waiting = [c for c in self.callbacks if in_fit and isinstance(c, TensorBoard)]
        for callback in _variables.without(self.callbacks, self._waiting):
            callback.set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        for callback in self.callbacks:
            callback.set_params(params)

    def on_train_begin(self, logs: Logs = None) -> None:
        if (model := self.model) is None:
            raise ValueError("A `CallbackList` with kerasx callbacks needs `model=model`.")
        guard.warn_if_untested(keras.__version__)
        run = Run.of(model)
        if run is not None and not run.started and run.callbacks:
            self.run = None  # This list is inside a user's callback.
            return self.begin(logs)
        if run is None or run.started:
            end_own_loop(model)
            fitted, arguments = stock_fit.get()
            params = arguments if fitted is model else {"epochs": None} | (self.params or {})
            run, model.stop_training = Run(model, params, is_fit=False), False
        try:
            self.open(run)
            self.join()
            self.begin(logs)
        except BaseException:
            end_own_loop(model)
            raise

    def open(self, run: Run) -> None:
        """Lets the callbacks undo what they did to the weights after their last run."""
        self.run, run.callbacks, run.counters = run, self.callbacks, Counters(self.callbacks)
        run.latest = run.root.epoch - 1, {}
        for callback in self._ours():
            callback._reopen(run)

    def join(self) -> None:
        """Binds the kerasx callbacks to the model, and runs their checks."""
        assert self.run is not None
        for callback in self._ours():
            if not callback._joins_late():
                callback._join(self.run)

    def begin(self, logs: Logs = None) -> None:
        """Calls `on_train_begin`. Loggers come last, when nothing can be refused any more."""
        run, loggers = self.run, [c for c in self.callbacks if isinstance(c, _OPEN_FILES)]
        for callback in _variables.without(self.callbacks, loggers):
            callback.on_train_begin(logs)
        if run is not None:
            self._start(run)
        if run is None or run.root is run:
            self._open_files(loggers, logs)
        else:  # A member's loggers wait until the ensemble has been checked and restored.
            run.root.defer(lambda: self._open_files(loggers, logs), Later.SAVE)

    def _start(self, run: Run) -> None:
        """Restores a checkpoint, if `Resume` has one, and starts the run."""
        for callback in self._ours():
            callback._join(run)
        if run.root is run:
            run.rebind_if_recompiled()
        callbacks = [*run.callbacks, *run.joined]
        run.states = CallbackStates(callbacks, run.root.configs, run.stoppers)
        run.inventory.parts["callbacks"] = run.states
        run.run_deferred()
        # A checkpoint from inside an epoch may hold NaN that `Rollback` has yet to undo.
        resumes_in_epoch = run.root.begun > run.root.epoch
        if not resumes_in_epoch and (broken := _variables.non_finite(run.model)):
            raise ValueError(
                f"'{run.model.name}' cannot train: NaN or infinity in {', '.join(broken)}."
            )
        run.start()
        self._check = updates.SteeringCheck(run)
        steps = (self.params or {}).get("steps") if run.root is run else None
        self._rates = rate_log.RateLog(run, steps)
        _variables.release_memory(run.model.weights)

    def _open_files(self, loggers: list[keras.callbacks.Callback], logs: Logs) -> None:
        while self._waiting:
            self._waiting.pop().set_model(self.model)
        for callback in loggers:
            callback.on_train_begin(logs)
            if self.run is not None and isinstance(callback, CSVLogger):
                self._tables[callback] = Table(callback, self.run)
        if self.run is not None:
            self.run.counters.set_again()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if (run := self._running()) is None:
            return self._forward("on_epoch_begin", epoch, logs)
        run.epoch, self._in_epoch = epoch, True
        for callback in self.callbacks:
            sets_base = isinstance(callback, LearningRateScheduler)
            with run.steering.rates.uncut() if sets_base else contextlib.nullcontext():
                callback.on_epoch_begin(epoch, logs)
        run.run_deferred()
        if run.root is run:
            # In a user's loop, `train_on_batch` must build the model and make the first one.
            if run.is_fit or run.model.train_function is not None:
                run.model.make_train_function()
            run.steering.rates.forget_used()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if (run := self.run) is None or not run.is_open:
            return self._forward("on_train_batch_end", batch, logs=logs)
        self._rates.note(batch)
        is_training = not run.model.stop_training
        for callback in self.callbacks:
            callback.on_train_batch_end(batch, logs=logs and _shown_to(callback, logs, run))
            if is_training and run.model.stop_training:
                run.stoppers.append(callback)
                is_training = False

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if (run := self._running()) is None:
            return self._forward("on_epoch_end", epoch, logs)
        if not self._in_epoch:
            raise RuntimeError("kerasx callbacks need `on_epoch_begin` before each `on_epoch_end`.")
        self._in_epoch, logs = False, {} if logs is None else logs
        run.latest = epoch, logs
        self._check.look()
        run.steering.rates.drop_overwritten_cuts()
        used = self._rates.take()
        logs.update(rates := rate_log.as_logs(used))
        swap = next((c for c in self.callbacks if isinstance(c, Swap)), None)
        for callback in self.callbacks:
            if swap is not None:
                swap.show_to(callback)
            # TensorBoard asks the optimizers, and would get their learning rates without factors.
            shown = used.items() if isinstance(callback, TensorBoard) else ()
            with together(with_rate(o, rate.__float__) for o, (_, rate) in shown):
                self._end_epoch(callback, epoch, logs, run)
            if isinstance(callback, _RATE_WRITERS):
                logs.update(rates)  # They have logged the learning rate without its factors.
            elif isinstance(callback, Callback):
                run.steering.rates.drop_overwritten_cuts()
        run.defer(lambda: events.stopped(run), Later.REFUSE)  # Before the checkpoint.
        run.run_deferred()

    def _end_epoch(
        self, callback: keras.callbacks.Callback, epoch: int, logs: State, run: Run
    ) -> None:
        """Calls `on_epoch_end`, with what the stock loggers need to show the logs well."""
        logs = _shown_to(callback, logs, run)
        table = self._tables.get(callback) if isinstance(callback, CSVLogger) else None
        is_training = not run.model.stop_training
        with events.of_stock(run, callback, logs):
            (table.write if table else callback.on_epoch_end)(epoch, logs)
        if is_training and run.model.stop_training:
            run.stoppers.append(callback)

    def on_train_end(self, logs: Logs = None) -> None:
        if (run := self._running()) is None:
            return self._forward("on_train_end", logs)
        ends_here = not run.is_fit or run.root is not run
        with contextlib.closing(run) if ends_here else contextlib.nullcontext():
            self._check.look(only_if_updated=True)  # For a loop that has no epochs.
            run.note_final_weights()
            self._forward("on_train_end", logs)
            run.run_deferred()
            run.note_final_weights()

    def _ours(self) -> list[Callback]:
        return [callback for callback in self.callbacks if isinstance(callback, Callback)]

    def _running(self) -> Run | None:
        """The run, or None for a list whose callbacks have joined that of an outer list."""
        if not (self.run.is_open if self.run else Run.of(self.model)):
            raise RuntimeError(
                "These kerasx callbacks are not training a model: call `on_train_begin` first. A "
                "`fit` of the same model, like `on_train_end`, ends a loop of your own."
            )
        return self.run

    def _forward(self, hook: str, *args: Any, **kwargs: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(*args, **kwargs)


def _shown_to(callback: keras.callbacks.Callback, logs: State, run: Run) -> State:
    """`logs` itself, or for the progress bar a copy without the names that it is to leave out."""
    if not isinstance(callback, keras.callbacks.ProgbarLogger):
        return logs
    return {name: value for name, value in logs.items() if not name.startswith(run.quiet)}


def end_own_loop(model: keras.Model) -> None:
    """Ends the run of a user's loop that raised, and so never reached `on_train_end`."""
    if (run := Run.of(model)) is not None and not run.is_fit:
        run.close()


def _forwarding(hook: str) -> Function:
    return lambda self, *args, **kwargs: self._forward(hook, *args, **kwargs)


for _hook in HOOKS:
    if _hook not in vars(Dispatcher):
        setattr(Dispatcher, _hook, _forwarding(_hook))
