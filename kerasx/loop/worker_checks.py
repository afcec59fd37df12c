"""Checks that a `fit` on JAX's or torch's workers trains one model, with callbacks that suit it."""

import warnings

import keras
import numpy as np
from keras.callbacks import BackupAndRestore, EarlyStopping, ModelCheckpoint

from kerasx._util import _variables
from kerasx._util._types import Logs
from kerasx.loop.run import Run

_BACKUPS = (
    "Every worker writes the files of BackupAndRestore, so each needs a folder of its own. "
    "`kerasx.callbacks.Resume` has one folder for all."
)


class WorkerChecks(keras.callbacks.Callback):
    """Checks Keras's callbacks, and compares the workers' weights before and after one epoch."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run, self._workers = run, run.workers
        self._is_checked = False

    def on_train_begin(self, logs: Logs = None) -> None:
        for callback in self._run.given:
            is_stock_best = isinstance(callback, EarlyStopping) and callback.restore_best_weights
            if is_stock_best or isinstance(callback, BackupAndRestore | ModelCheckpoint):
                _variables.check_whole(type(callback).__name__, self._run.model.weights)
            if isinstance(callback, BackupAndRestore) and self._workers.count > 1:
                warnings.warn(_BACKUPS, stacklevel=2)
        self._check_weights("before training. Call `keras.utils.set_random_seed` on all of them")

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not self._is_checked:
            self._is_checked = True
            self._check_weights(
                "after an epoch. A `train_step` must hand its gradients to a Keras optimizer that "
                "is an attribute of the model, and callbacks must do the same on all workers"
            )

    def _check_weights(self, when: str) -> None:
        if self._workers.count == 1:
            return
        weights = [w for w in self._run.model.trainable_weights if not _variables.is_sharded(w)]
        # Not bit for bit: two GPUs may round the same sum differently.
        own = [np.abs(_variables.to_numpy(weight)).sum(dtype="float64") for weight in weights]
        norms = self._workers.gather(np.array(own, "float64"))
        if not (same := np.isclose(norms, norms[0], 1e-5, 1e-8, equal_nan=True).all(0)).all():
            raise RuntimeError(f"The workers differ in '{weights[same.argmin()].path}' {when}.")
