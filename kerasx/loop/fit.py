"""The training loop, for all backends."""

import contextlib

import keras
from keras.callbacks import CallbackList

from kerasx._keras import fit as private
from kerasx._keras.functions import takes_any_count
from kerasx._util._optimizers import all_optimizers, recomputes_weights
from kerasx._util._types import Function, State
from kerasx.loop import pace
from kerasx.loop.evaluation import Validation
from kerasx.loop.run import Run


def train(run: Run, callbacks: CallbackList, validation: Validation) -> None:
    """Trains the run's model, and calls `callbacks` as Keras's `fit` would."""
    model, epochs = run.model, run.arguments["epochs"]
    model.stop_training = False
    model.make_train_function()
    with run.waiting():
        callbacks.on_train_begin()  # The callbacks join the run, and `Resume` restores it.
    # TensorFlow would drop the copy of the weights that such an optimizer makes inside a trace.
    if any(not o.built and recomputes_weights(o) for o in all_optimizers(model)):
        run.build()
    run.start()
    logs = run.latest[1]
    calls = _Calls(run, callbacks)
    for epoch in range(private.restored_epoch(model) or run.epoch, epochs):
        with run.waiting():
            model.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            run.begin_steps(epoch)
        _set_training_mode(model, True)
        run.between_steps()
        calls.train_epoch()
        run.after_last_step()
        with run.waiting():
            run.end_steps()
            _set_training_mode(model, False)
            if run.is_paused:
                break
            logs = _training_logs(model, run.logs) | validation.logs(epoch, callbacks)
            callbacks.on_epoch_end(epoch, logs)
        if model.stop_training:
            break
    if isinstance(model.optimizer, keras.Optimizer) and epochs > 0:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end(logs)


class _Calls:
    """Makes the calls of the train function, each with as many steps as nothing needs to see."""

    def __init__(self, run: Run, callbacks: CallbackList) -> None:
        self._run, self._callbacks = run, callbacks
        self._call: Function = run.train
        for callback in run.joined:
            self._call = callback._around_calls(self._call)
        self._reads_ahead = pace.may_read_ahead(run.arguments["x"], run.feed.may_wait)
        self._pace = pace.Pace(run.workers)

    def train_epoch(self) -> None:
        run, model = self._run, self._run.model
        is_free = pace.is_unwatched(model, self._callbacks, "train") and self._reads_ahead
        while True:
            is_paced = is_free and run.feed.unit == 1 and takes_any_count(model.train_function)
            if not (steps := run.steps_until_next_event(self._pace.steps if is_paced else 1)):
                return
            with self._pace.timing(steps) if is_paced else contextlib.nullcontext():
                has_trained = self._train_steps(steps, is_paced)
            if has_trained and not model.stop_training:
                run.between_steps()  # Roll back, pause, save.

    def _train_steps(self, steps: int, is_paced: bool) -> bool:
        """Makes one call. Returns False if the data had no batch left."""
        run = self._run
        first, portion = run.feed.batches, run.feed.take(steps, run.has_periods, is_paced)
        if portion.taken != 0:
            self._callbacks.on_train_batch_begin(first)
            logs = self._call(portion)
        portion.raise_if_failed()
        run.feed.advance(portion)
        if portion.taken:
            run.logs = logs
            last = first + (portion.taken if is_paced else steps) - 1
            self._callbacks.on_train_batch_end(last, logs)
        return bool(portion.taken)


def _training_logs(model: keras.Model, last: State) -> State:
    """The metrics, unless a `train_step` of the user's logs other values than those."""
    metrics = model.get_metrics_result()
    return dict(metrics if isinstance(last, dict) and last.keys() == metrics.keys() else last)


def _set_training_mode(model: keras.Model, is_training: bool) -> None:
    if keras.backend.backend() == "torch":  # For torch's own modules inside the model.
        model.train(is_training)
