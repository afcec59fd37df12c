"""The training loop, for all backends."""

import keras
from keras.callbacks import CallbackList

from kerasx._keras import fit as private
from kerasx._util._types import Function, State
from kerasx.loop.evaluation import Validation
from kerasx.loop.run import Run


def train(run: Run, callbacks: CallbackList, validation: Validation) -> None:
    """Trains the run's model, and calls `callbacks` as Keras's `fit` would."""
    model, epochs = run.model, run.arguments["epochs"]
    model.stop_training = False
    model.make_train_function()
    with run.waiting():
        callbacks.on_train_begin()  # The callbacks join the run, and `Resume` restores it.
    run.start()
    logs = run.latest[1]
    call: Function = run.train
    for callback in run.joined:
        call = callback._around_calls(call)
    for epoch in range(private.restored_epoch(model) or run.epoch, epochs):
        with run.waiting():
            model.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            run.begin_steps(epoch)
        _set_training_mode(model, True)
        run.between_steps()
        while steps := run.steps_until_next_event():
            if _train_steps(run, call, callbacks, steps) and not model.stop_training:
                run.between_steps()  # Roll back, pause, save.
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


def _train_steps(run: Run, call: Function, callbacks: CallbackList, steps: int) -> bool:
    """Makes one call of the train function. Returns False if the data had no batch left."""
    first, portion = run.feed.batches, run.feed.take(steps, run.has_periods)
    if portion.taken != 0:
        callbacks.on_train_batch_begin(first)
        logs = call(portion)
    run.feed.advance(portion)
    if portion.taken:
        run.logs = logs
        callbacks.on_train_batch_end(first + steps - 1, logs)
    return bool(portion.taken)


def _training_logs(model: keras.Model, last: State) -> State:
    """The metrics, unless a `train_step` of the user's logs other values than those."""
    metrics = model.get_metrics_result()
    return dict(metrics if isinstance(last, dict) and last.keys() == metrics.keys() else last)


def _set_training_mode(model: keras.Model, is_training: bool) -> None:
    if keras.backend.backend() == "torch":  # For torch's own modules inside the model.
        model.train(is_training)
