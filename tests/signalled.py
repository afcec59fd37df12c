"""A training script with a loader, and a scheduler that signals all of its processes."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import keras
import numpy as np

import kerasx
from kerasx import callbacks
from tests import quick, warm
from tests.helpers import BACKEND, HUNG, mlp, outcome, regression, values

X, Y = regression(48)
BATCHES = 12


class Rows:
    """Gives single examples. At the example `stall` it tells the scheduler, and waits for good."""

    def __init__(self, folder="", stall=None):
        self.folder, self.stall = folder, stall

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        if index == self.stall and Path(self.folder, "armed").exists():
            Path(self.folder, "stalled").touch()
            threading.Event().wait()
        return X[index], Y[index]

    def batch(self, index):
        noise = np.float32(np.random.normal() * self.is_noisy)  # Drawn before any wait.
        x, y = map(np.stack, zip(*(self[4 * index + i] for i in range(4)), strict=True))
        return x + noise, y

    is_noisy = False


class Batches(keras.utils.PyDataset):
    def __init__(self, rows, **workers):
        super().__init__(**workers)
        self.rows = rows

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        return self.rows.batch(index)


def jitter(examples):
    import torch

    return torch.utils.data.default_collate([(x + torch.randn(4).numpy(), y) for x, y in examples])


def data(kind, rows):
    if kind == "processes":
        return Batches(rows, workers=2, use_multiprocessing=True, max_queue_size=2)
    if kind in ("PyDataset", "noisy PyDataset"):
        rows.is_noisy = "noisy" in kind
        return Batches(rows)
    if kind == "generator":
        return (rows.batch(step % BATCHES) for step in itertools.count())
    if kind == "tf.data":
        import tensorflow as tf

        spec = tf.TensorSpec((4, 4)), tf.TensorSpec((4, 2))
        batches = lambda: map(rows.batch, range(BATCHES))  # noqa: E731
        return tf.data.Dataset.from_generator(batches, output_signature=spec)
    if kind == "Grain":
        import grain

        return grain.MapDataset.source(rows).batch(4).to_iter_dataset(grain.ReadOptions(2, 2))
    import torch

    workers = 2 * (kind == "DataLoader with workers")
    return torch.utils.data.DataLoader(rows, 4, num_workers=workers, collate_fn=jitter)


class Telling(keras.callbacks.Callback):
    """Counts the steps in a file, and lets the data stall from the second epoch on."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            (self.folder / "armed").touch()

    def on_train_batch_end(self, batch, logs=None):
        if BACKEND != "tensorflow":  # There the data draws at the same time.
            np.random.normal()
        if kerasx.distribute.is_chief():
            (self.folder / "steps").write_text(str(values([self.model.optimizer.iterations])[0]))


def train(folder, kind, stalls=None, steps=1, cls=keras.Model, resume=True):
    """`stalls` is "training" or "validation". Returns the outcome."""
    keras.utils.set_random_seed(0)
    model = mlp(cls, middle=[keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)])
    model.compile(keras.optimizers.Adam(0.05), "mse", steps_per_execution=steps)
    given = {
        name: data(kind, Rows(folder, 29 if name == stalls else None))
        for name in ("training", "validation")
    }
    if kind == "generator":  # It would start over in a resumed run.
        given["validation"] = Batches(Rows(folder, 29 if stalls == "validation" else None))
    if "noisy" in kind:  # TensorFlow reads ahead, so two readers would draw in no fixed order.
        given["validation"] = X, Y
    listed = [Telling(folder), callbacks.PolyakAveraging()]
    listed += [callbacks.Resume(Path(folder, "run"), every_epochs=9)] * resume
    how = {"epochs": 3, "shuffle": False, "verbose": 0, "callbacks": listed}
    if kind == "generator":
        how["steps_per_epoch"] = BATCHES
    model.fit(given["training"], validation_data=given["validation"], **how)
    return repr(outcome(model))


def begin_job():
    """Makes this process the leader of a new group."""
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)  # As in a script on Linux.
    quick.speed_up_tracing()


def end_job(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _job(function, arguments, result):
    begin_job()
    Path(result).write_text(json.dumps(function(*arguments)))


@contextlib.contextmanager
def job(result, function, *arguments):
    """Yields a process that leads a group of its own, and writes what `function` returns."""
    (process := warm.CONTEXT.Process(target=_job, args=(function, arguments, result))).start()
    try:
        yield process
    finally:
        end_job(process)


def wait_until(condition, process):
    deadline = time.monotonic() + HUNG
    while not condition():
        process.join(0.02)
        assert process.is_alive() and time.monotonic() < deadline, process.exitcode


def skip_if_impossible(kind):
    import pytest

    if "DataLoader" in kind and BACKEND != "torch":
        pytest.skip("torch and TensorFlow are not loaded into one process")
    pytest.importorskip({"tf.data": "tensorflow", "Grain": "grain"}.get(kind, "keras"))
